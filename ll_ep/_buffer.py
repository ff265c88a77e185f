"""The public face of the library."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

import torch

from . import _groups
from ._arguments import aligned, check_tensor, is_aligned
from ._connect import Settings, check_settings, connect, connect_in_process, is_masking
from ._endpoint import Endpoint
from ._errors import Error
from ._layout import COMBINE, DISPATCH, KINDS, Layout
from ._results import Origin, Pending, Received, Stats
from ._shape import Shape, whole_number

T = TypeVar("T")
_IDS = (torch.int64, torch.int32)
_HURRIED_SECONDS = 2.0  # for each wait, once nobody is going to read the results


def _abandon(endpoint: Endpoint, process: int) -> None:
    """Closes a buffer that was dropped, or is still open at exit."""
    # A forked child owns none of it, and synchronising would ruin a graph capture.
    if os.getpid() == process and not endpoint.runtime.capturing():
        endpoint.close(_HURRIED_SECONDS)


class Buffer:
    """One rank's share of the memory through which tokens reach their experts and come back.

    Making one is collective, and all ranks then issue the same sequence of calls.

    Args:
        group: A torch.distributed process group, an mpi4py communicator, or None for one rank.
        num_experts: E, over all ranks.
        hidden: H, the channels of a token.
        top_k: K, the choices of a token.
        max_tokens: The most tokens that one rank dispatches in one call.
        dtype: Of tokens and expert outputs: bfloat16, float16 or float32.
        device: None means the current GPU, or else the CPU.
        transport: "auto", "nvshmem", "ipc", "shm", "openshmem" or "local".
        timeout: Seconds to wait for a silent peer.
        on_timeout: "raise" a `PeerTimeout`, or "mask" the peer and go on without it.
        unmapped: Ranks that exchange data by puts even if they could be mapped, or True for all.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        transport: str = "auto",
        timeout: float = 60.0,
        on_timeout: Literal["raise", "mask"] = "raise",
        unmapped: bool | Iterable[int] = False,
    ) -> None:
        ranks = _groups.wrap(group)

        def settings() -> Settings:
            shape = Shape(ranks.size, num_experts, hidden, top_k, max_tokens, dtype)
            return check_settings(shape, device, transport, timeout, on_timeout, unmapped)

        self._adopt(connect(ranks, ranks.attempt(settings)), ranks)

    @classmethod
    def local(
        cls,
        world_size: int,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        transport: str = "auto",
        timeout: float = 60.0,
        on_timeout: Literal["raise", "mask"] = "raise",
        unmapped: bool | Iterable[int] = False,
    ) -> list[Self]:
        """All ranks in this process. Send on each with `async_op=True`, then wait on each."""
        shape = Shape(world_size, num_experts, hidden, top_k, max_tokens, dtype)
        settings = check_settings(shape, device, transport, timeout, on_timeout, unmapped)
        buffers = []
        for endpoint in connect_in_process(settings):
            buffers.append(cls.__new__(cls))
            buffers[-1]._adopt(endpoint, _groups.wrap(None))
        return buffers

    @staticmethod
    def heap_bytes(
        world_size: int,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        on_timeout: Literal["raise", "mask"] = "raise",
        staging: bool = False,
    ) -> int:
        """What each rank will allocate. Pass `staging=True` if any peer will be unmapped."""
        shape = Shape(world_size, num_experts, hidden, top_k, max_tokens, dtype)
        return Layout(shape, staging and world_size > 1, is_masking(on_timeout)).heap.nbytes

    def _adopt(self, endpoint: Endpoint, group: _groups.Group) -> None:
        self._endpoint, self._group = endpoint, group
        self._identity = object()
        self._finalizer = weakref.finalize(self, _abandon, endpoint, os.getpid())

    @property
    def rank(self) -> int:
        return self._endpoint.rank

    @property
    def world_size(self) -> int:
        return self._endpoint.shape.world_size

    @property
    def local_experts(self) -> range:
        """The global ids of this rank's experts."""
        return self._endpoint.experts

    @property
    def device(self) -> torch.device:
        return self._endpoint.device

    @property
    def transport(self) -> str:
        """The transport in use, which is never "auto"."""
        return self._endpoint.transport

    @property
    def nbytes(self) -> int:
        """The size of this rank's heap."""
        return self._endpoint.layout.heap.nbytes

    @overload
    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        async_op: Literal[False] = False,
    ) -> Received: ...

    @overload
    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        async_op: Literal[True],
    ) -> Pending[Received]: ...

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        async_op: bool = False,
    ) -> Received | Pending[Received]:
        """Sends each token to the ranks of its experts, and receives this rank's.

        Args:
            x: `[T, H]`, with T from 0 to `max_tokens` and free on each rank.
            topk_idx: int64 or int32 `[T, K]`. A negative id chooses no expert.
            topk_weights: float32 `[T, K]`, kept for `combine`.
            quant: "fp8" quantizes to E4M3 with a scale for every 128 channels.
            async_op: Only send. `wait()` on the result receives.
        """
        end = self._open()
        shape = end.shape
        check_tensor("x", x, (-1, shape.hidden), (shape.dtype,), end.device, "[tokens, hidden]")
        tokens = x.shape[0]
        if tokens > shape.max_tokens:
            raise ValueError(
                f"x has {tokens} tokens but max_tokens={shape.max_tokens}; "
                "dispatch fewer at a time, or make the buffer with a larger max_tokens"
            )
        size = (tokens, shape.top_k)
        check_tensor("topk_idx", topk_idx, size, _IDS, end.device, "[tokens, top_k]")
        self._check_weights(topk_weights, tokens)
        if quant is not None and quant != "fp8":
            raise ValueError(f'quant={quant!r} is not supported; pass None or "fp8"')
        fp8 = quant is not None

        stream = self._admit(DISPATCH, async_op)
        plan = end.send_dispatch(stream, aligned(x), topk_idx, topk_weights, fp8)
        origin = Origin(self._identity, end.layout, plan, tokens, stream)

        def receive(stream: int) -> Received:
            if stream != origin.stream:
                end.runtime.keep([plan])
            return Received(*end.receive_dispatch(stream, plan, fp8), origin)

        return self._defer(DISPATCH, stream, receive) if async_op else receive(stream)

    @overload
    def combine(
        self,
        y: torch.Tensor,
        recv: Received,
        topk_weights: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> torch.Tensor: ...

    @overload
    def combine(
        self,
        y: torch.Tensor,
        recv: Received,
        topk_weights: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[torch.Tensor]: ...

    def combine(
        self,
        y: torch.Tensor,
        recv: Received,
        topk_weights: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        async_op: bool = False,
    ) -> torch.Tensor | Pending[torch.Tensor]:
        """Returns the experts' rows to their tokens, and sums this rank's to `[T, H]`.

        Args:
            y: `[L, C, H]`, row for row the answer to `recv.x`.
            recv: What `dispatch` returned. It may be combined any number of times.
            topk_weights: float32 `[T, K]`, in place of those given to `dispatch`.
                With neither, each weight is 1.
            out: Where to put the result.
            async_op: Only send. `wait()` on the result receives.
        """
        end = self._open()
        shape, origin = end.shape, self._origin_of(recv)
        size = (len(end.experts), shape.capacity, shape.hidden)
        check_tensor("y", y, size, (shape.dtype,), end.device, "the shape of recv.x")
        self._check_weights(topk_weights, origin.tokens)
        out_size = (origin.tokens, shape.hidden)
        if out is not None:
            check_tensor("out", out, out_size, (shape.dtype,), end.device, "[tokens, hidden]")

        sent_on = self._admit(COMBINE, async_op)
        if sent_on != origin.stream:
            end.runtime.keep([origin.plan])
        end.send_combine(sent_on, origin.plan, aligned(y))

        def receive(stream: int) -> torch.Tensor:
            if stream != sent_on:
                end.runtime.keep([origin.plan, topk_weights, out])
            sums = out
            if sums is None or not is_aligned(sums):
                sums = torch.empty(out_size, dtype=shape.dtype, device=end.device)
            end.receive_combine(stream, origin.plan, topk_weights, sums)
            return sums if out is None or out is sums else out.copy_(sums)

        return self._defer(COMBINE, sent_on, receive) if async_op else receive(sent_on)

    def check(self) -> None:
        """Waits for enqueued work and raises what the kernels reported."""
        end = self._open()
        end.runtime.synchronize()
        end.status.raise_reported()

    def mask(self, rank: int) -> None:
        """Goes on without `rank`, in stream order. Call it on every rank that remains."""
        end = self._masking("mask")
        rank = whole_number("rank", rank, 0, self.world_size - 1)
        if rank == self.rank:
            raise ValueError(f"rank={rank} is this buffer's own; call mask({rank}) on the others")
        with torch.inference_mode():
            end.region("lost")[rank].fill_(1)
        end.schedule.masked.add(rank)

    def masked_ranks(self) -> list[int]:
        """Waits for enqueued work and returns the ranks that timed out or were masked."""
        end = self._masking("masked_ranks")
        end.runtime.synchronize()
        ranks = [rank for rank, lost in enumerate(end.region("lost").tolist()) if lost]
        end.schedule.masked.update(ranks)
        return ranks

    def reset(self) -> None:
        """Collective: forgets outstanding calls, errors, masks and statistics."""
        end = self._open()
        end.status.limit_waits(0)
        end.drain(end.runtime.stream())
        self._group.attempt(end.runtime.synchronize)
        self._group.attempt(end.wipe)
        end.schedule.restart()

    def stats(self) -> Stats:
        """Waits for enqueued work and returns the totals that the kernels keep."""
        end = self._open()
        end.runtime.synchronize()
        tokens = dict(zip(end.experts, end.region("expert_tokens").tolist(), strict=False))
        return Stats(tokens, [waited / 1e9 for waited in end.region("waited_ns").tolist()])

    def close(self) -> None:
        """Waits for enqueued work and frees the heap. It is not collective, and is idempotent."""
        self._close(math.inf)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(math.inf if error is None else _HURRIED_SECONDS)

    def _close(self, patience: float) -> None:
        if self._finalizer.detach():
            self._endpoint.close(patience)

    def _open(self) -> Endpoint:
        if not self._finalizer.alive:
            raise Error("this buffer is closed; make a new one")
        return self._endpoint

    def _masking(self, method: str) -> Endpoint:
        if not self._open().layout.masking:
            raise Error(f'{method}() needs a buffer that was made with on_timeout="mask"')
        return self._endpoint

    def _origin_of(self, recv: Any) -> Origin:
        if not isinstance(recv, Received):
            fix = "its wait()" if isinstance(recv, Pending) else "dispatch"
            raise TypeError(f"recv is a {type(recv).__name__}; pass what {fix} returns")
        if recv._origin.owner is not self._identity:
            raise ValueError("recv is from another buffer; combine it on the one that returned it")
        return recv._origin

    def _check_weights(self, weights: torch.Tensor | None, tokens: int) -> None:
        if weights is not None:
            size, device = (tokens, self._endpoint.shape.top_k), self._endpoint.device
            check_tensor("topk_weights", weights, size, (torch.float32,), device, "[tokens, top_k]")

    def _admit(self, kind: int, async_op: bool) -> int:
        """The last checks before a send. Returns the stream for it."""
        end = self._endpoint
        end.status.raise_reported()
        end.schedule.admit_send(kind, async_op)
        return end.runtime.stream()

    def _defer(self, kind: int, sent_on: int, receive: Callable[[int], T]) -> Pending[T]:
        runtime, schedule = self._endpoint.runtime, self._endpoint.schedule
        ticket, captured = schedule.latest(kind), runtime.capturing()
        runtime.mark(kind, sent_on)

        def finish() -> T:
            self._open()
            schedule.admit_receive(kind, ticket)
            if runtime.capturing() != captured:
                raise Error(
                    f"only one half of this {KINDS[kind]} is in a graph; capture the call and its "
                    "wait() together (reset() forgets an outstanding call)"
                )
            stream = runtime.stream()
            if stream != sent_on:
                runtime.follow(kind, stream)
            return receive(stream)

        return Pending(finish)
