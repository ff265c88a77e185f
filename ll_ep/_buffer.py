"""The public face of the library."""

import functools
import math
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self, overload

import torch
from torch.compiler import is_compiling

from . import _arguments, _expert_map, _groups
from ._abi.layout import COMBINE, DISPATCH
from ._abi.shape import Shape, whole_number
from ._arguments import check_tensor, check_weights
from ._compiled import traced
from ._compiled.operators import Port
from ._core import exchange
from ._core.comm import HURRIED_SECONDS, Comm
from ._core.connect import connect, connect_in_process
from ._core.handle import Combine, Handle
from ._core.kernels import Kernels
from ._errors import Error
from ._results import Pending, Received, Stats
from ._settings import Settings

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_IDS = (torch.int64, torch.int32)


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
        in_place: The layouts whose combine input, and for "rank" whose rows, live in the heap.
        max_sms: The most multiprocessors that the kernels occupy.
        expert_map: Integers `[ids, replicas]`: the experts that stand for each id, padded with -1.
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
        in_place: str | Iterable[str] = (),
        max_sms: int | None = None,
        expert_map: torch.Tensor | None = None,
    ) -> None:
        ranks = _groups.wrap(group)

        def settings() -> Settings:
            return Settings(
                Shape(ranks.size, num_experts, hidden, top_k, max_tokens, dtype),
                device=device,
                transport=transport,
                timeout=timeout,
                on_timeout=on_timeout,
                unmapped=unmapped,
                in_place=in_place,
                max_sms=max_sms,
                expert_map=expert_map,
            )

        checked = ranks.attempt(settings)
        self._adopt(connect(ranks, checked), checked, ranks)

    @classmethod
    def local(cls, world_size: int, **arguments: Any) -> list[Self]:
        """All ranks in this process. Send on each with `async_op=True`, then wait on each."""
        settings = Settings.of(world_size, **arguments)
        buffers = []
        for comm in connect_in_process(settings):
            buffers.append(cls.__new__(cls))
            buffers[-1]._adopt(comm, settings, _groups.wrap(None))
        return buffers

    @staticmethod
    def heap_bytes(world_size: int, *, staging: bool = False, **arguments: Any) -> int:
        """What each rank will allocate. Pass `staging=True` if any peer will be unmapped."""
        arguments.update(device="cpu", transport="auto")  # neither affects the size
        settings = Settings.of(world_size, **arguments)
        return settings.heap((staging or bool(settings.unmapped)) and world_size > 1).nbytes

    def _adopt(self, comm: Comm, settings: Settings, group: _groups.Group) -> None:
        """Returns once every rank has compiled, so that nobody's wait covers a compiler."""
        self._comm, self._group, self._map_size = comm, group, settings.expert_map_size
        self._finalizer = weakref.finalize(self, comm.abandon)
        parts = (comm, settings.layout(comm.has_put_peers), settings.max_sms, settings.expert_table)
        try:
            self._kernels = group.attempt(lambda: Kernels(*parts))
        except BaseException:
            self.close()
            raise
        self._port = Port(self, self._kernels)

    @property
    def rank(self) -> int:
        return self._kernels.rank

    @property
    def world_size(self) -> int:
        return self._kernels.shape.world_size

    @property
    def local_experts(self) -> range:
        """The global ids of this rank's experts."""
        return self._kernels.experts

    @property
    def device(self) -> torch.device:
        return self._kernels.device

    @property
    def transport(self) -> str:
        """The transport in use, which is never "auto"."""
        return self._comm.transport

    @property
    def nbytes(self) -> int:
        """The size of this rank's heap."""
        return self._kernels.layout.heap.nbytes

    @overload
    def dispatch(self, *args: Any, async_op: Literal[True], **kwargs: Any) -> Pending[Received]: ...

    @overload
    def dispatch(self, *args: Any, async_op: Literal[False] = False, **kwargs: Any) -> Received: ...

    def dispatch(  # type: ignore[misc]
        self,
        x: Rows,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: torch.Tensor | None = None,
        layout: str = "expert",
        alignment: int = 1,
        out: Rows | None = None,
        async_op: bool = False,
    ) -> Received | Pending[Received]:
        """Sends each token to the ranks of its experts, and receives this rank's.

        Args:
            x: `[T, H]`, with T from 0 to `max_tokens` and free on each rank.
                Or `(data, scales)`, quantized already, which pass through untouched.
            topk_idx: int64 or int32 `[T, K]`. A negative id chooses no expert.
            topk_weights: float32 `[T, K]`, kept for `combine`.
            quant: "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8" or "nvfp4".
            global_scale: NVFP4's, as one float32 on the device. None means 1.
            layout: Of the result: "expert", "packed" or "rank".
            alignment: In a packed result, each expert starts at a multiple of this many rows.
            out: Where to put the result's `x`, or its `(x, scales)`.
            async_op: Only send. `wait()` on the result receives.
        """
        end = self._open()
        if is_compiling():
            options = (quant, global_scale, layout, alignment, out)
            sent = traced.dispatch(self._port, end, x, (topk_idx, topk_weights), *options)
            return sent if async_op else sent.wait()
        shape, device = end.shape, end.device
        format_, data, scales = _arguments.check_rows(x, quant, end.layout, device)
        tokens = data.shape[0]
        check_tensor("topk_idx", topk_idx, (tokens, shape.top_k), _IDS, device, "[tokens, top_k]")
        check_weights(topk_weights, tokens, shape, device)
        if global_scale is not None:
            _arguments.check_global_scale(global_scale, format_, device)
        _arguments.check_layout(layout, alignment)
        spec = end.spec(format_, layout, alignment)
        outputs = None if out is None else _arguments.check_outputs(out, spec, device)

        stream = exchange.admit(end, DISPATCH, async_op)
        call = Handle(
            self._port.key, spec, tokens, end.new_plan(), stream, global_scale is not None
        )
        if spec.by_rank and out is None and layout in end.layout.in_place:
            call.rows_slot, call.resets = end.order.rows.take(), end.order.resets
        end.send_dispatch(call, data, scales, topk_idx, topk_weights, global_scale)
        receive = functools.partial(exchange.receive_dispatch, end, call, outputs)
        return exchange.defer(end, DISPATCH, stream, receive) if async_op else receive(stream)

    def combine_input(self, recv: Received) -> torch.Tensor:
        """A tensor in the heap for the experts to write their answers to `recv` into.

        Given it as `y`, `combine` copies nothing for mapped peers, which read it in place.
        `recv` must then be combined exactly once, and that hands the tensor back.
        """
        end, call = self._open(), self._call_of(recv)
        if call.spec.layout not in end.layout.in_place:
            raise Error(
                f"this buffer has no room for a combine input of layout={call.spec.layout!r}; "
                f"make it with in_place={call.spec.layout!r}"
            )
        if is_compiling():  # the compiler decides where the experts write
            return recv.x.new_empty(call.spec.answers.size, dtype=end.shape.dtype)
        return exchange.combine_input(end, call)

    @overload
    def combine(
        self, *args: Any, async_op: Literal[True], **kwargs: Any
    ) -> Pending[torch.Tensor]: ...

    @overload
    def combine(
        self, *args: Any, async_op: Literal[False] = False, **kwargs: Any
    ) -> torch.Tensor: ...

    def combine(  # type: ignore[misc]
        self,
        y: torch.Tensor,
        recv: Received,
        topk_weights: torch.Tensor | None = None,
        *,
        reduce: str = "exact",
        quant: str | None = None,
        out: torch.Tensor | None = None,
        async_op: bool = False,
    ) -> torch.Tensor | Pending[torch.Tensor]:
        """Returns the experts' rows to their tokens, and sums this rank's to `[T, H]`.

        Args:
            y: Row for row the answer to `recv.x`, in the buffer's dtype.
            recv: What `dispatch` returned. Unless in place, it may be combined any number of times.
            topk_weights: float32 `[T, K]`, in place of those given to `dispatch`.
                With neither, each weight is 1.
            reduce: "local" sums a token's rows on each rank before they travel.
            quant: "fp8" quantizes the rows for their way back.
            out: Where to put the result.
            async_op: Only send. `wait()` on the result receives.
        """
        end, origin = self._open(), self._call_of(recv)
        if is_compiling():
            options = (reduce, quant, async_op)
            sent = traced.combine(self._port, y, origin, topk_weights, options, out)
            return sent if async_op else sent.wait()
        shape, device, spec = end.shape, end.device, origin.spec
        check_tensor("y", y, spec.answers.size, (shape.dtype,), device, "a row for each of recv.x")
        check_weights(topk_weights, origin.tokens, shape, device)
        by_token = _arguments.check_combine_options(reduce, quant, spec, topk_weights)
        if out is not None:
            size = (origin.tokens, shape.hidden)
            check_tensor("out", out, size, (shape.dtype,), device, "[tokens, hidden]")

        stream = exchange.admit(end, COMBINE, async_op)
        if stream != origin.stream:
            end.runtime.keep([origin.plan])
        unchanged = quant is None and by_token == spec.by_rank
        pulled = unchanged and origin.input is not None and origin.input.data_ptr() == y.data_ptr()
        call = Combine(origin, by_token, quant is not None, pulled, origin.in_place)
        end.send_combine(stream, call, _arguments.aligned(y))
        origin.spent = origin.in_place
        receive = functools.partial(exchange.receive_combine, end, call, topk_weights, out, stream)
        return exchange.defer(end, COMBINE, stream, receive) if async_op else receive(stream)

    def set_expert_map(self, expert_map: torch.Tensor) -> None:
        """Replaces the expert map with one of the same shape, in stream order, also in graphs."""
        end = self._open()
        if end.expert_table is None:
            raise Error("set_expert_map() needs a buffer that was made with an expert_map")
        table = _expert_map.table_of(expert_map, end.shape.num_experts, self._map_size)
        end.expert_table.copy_(table)

    def check(self) -> None:
        """Waits for enqueued work and raises what the kernels reported."""
        end = self._open()
        end.comm.synchronize()
        end.status.raise_reported()

    def mask(self, rank: int) -> None:
        """Goes on without `rank`, in stream order. Call it on every rank that remains."""
        end = self._masking("mask")
        rank = whole_number("rank", rank, 0, self.world_size - 1)
        if rank == self.rank:
            raise ValueError(f"rank={rank} is this buffer's own; call mask({rank}) on the others")
        end.comm.region("lost")[rank].fill_(1)
        end.order.masked.add(rank)

    def masked_ranks(self) -> list[int]:
        """Waits for enqueued work and returns the ranks that timed out or were masked."""
        end = self._masking("masked_ranks")
        end.comm.synchronize()
        ranks = [rank for rank, lost in enumerate(end.comm.region("lost").tolist()) if lost]
        end.order.masked.update(ranks)
        return ranks

    def reset(self) -> None:
        """Collective: forgets outstanding calls, errors, masks and statistics."""
        end = self._open()
        end.drain(end.runtime.stream())
        end.comm.reset(self._group)

    def stats(self) -> Stats:
        """Waits for enqueued work and returns the totals that the kernels keep."""
        end = self._open()
        end.comm.synchronize()
        tokens = dict(zip(end.experts, end.comm.region("expert_tokens").tolist(), strict=False))
        return Stats(tokens, [waited / 1e9 for waited in end.comm.region("waited_ns").tolist()])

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
        self._close(math.inf if error is None else HURRIED_SECONDS)

    def _close(self, patience: float) -> None:
        if self._finalizer.detach():
            self._comm.close(patience)

    def _open(self) -> Kernels:
        self._comm.require_open()
        return self._kernels

    def _masking(self, method: str) -> Kernels:
        if not self._open().layout.masking:
            raise Error(f'{method}() needs a buffer that was made with on_timeout="mask"')
        return self._kernels

    def _call_of(self, recv: Any) -> Handle:
        if not isinstance(recv, Received):
            fix = "its wait()" if isinstance(recv, Pending) else "dispatch"
            raise TypeError(f"recv is a {type(recv).__name__}; pass what {fix} returns")
        call = recv._call
        if call.owner != self._port.key:
            raise ValueError("recv is from another buffer; combine it on the one that returned it")
        if call.in_place and (call.spent or call.resets != self._kernels.order.resets):
            raise ValueError(
                "recv was in place, and a combine or reset released it; dispatch again"
            )
        return call
