"""The public face of the library."""

import functools
import math
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self, overload

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from . import _autograd, _expert_map, _groups, _sizes
from ._abi.constants import MAX_TAG
from ._abi.shape import Shape, whole_number
from ._arguments import combine_request, dispatch_request, identity_for
from ._autograd import needs_gradient
from ._batch_calls import BatchCalls, Rows, outside_graph
from ._compiled import traced
from ._compiled.operators import Port
from ._core.batches import Batches
from ._core.comm import HURRIED_SECONDS, Comm
from ._core.connect import connect
from ._core.exchange import Exchange
from ._core.handle import BatchHandle, Handle
from ._core.owner import CommOwner
from ._core.requests import DEFERRED
from ._core.topology import predicted_topology
from ._errors import Error
from ._results import BatchReceived, Pending, Received, Stats, Traffic
from ._settings import Settings


class Buffer(BatchCalls, CommOwner):
    """One rank's share of the memory through which tokens reach their experts and come back.

    Making one is collective, and all ranks then issue the same sequence of calls.

    Args:
        group: A torch.distributed process group, an mpi4py communicator, or None for one rank.
        num_experts: E, over all ranks.
        hidden: H, the channels of a token.
        top_k: K, the choices of a token.
        max_tokens: The most tokens that one rank dispatches in one call, or round of a batch.
        dtype: Of tokens and expert outputs: bfloat16, float16 or float32.
        device: None means the current GPU, or else the CPU.
        transport: "auto", "nvshmem", "ipc", "shm", "openshmem" or "local".
        timeout: Seconds to wait for a silent peer.
        on_timeout: "raise" a `PeerTimeout`, or "mask" the peer and go on without it.
        unmapped: Ranks that exchange data by puts even if they could be mapped, or True for all.
        in_place: The layouts whose combine input, and for "rank" whose rows, live in the heap.
        max_sms: The most multiprocessors that the kernels occupy.
        max_send_sms: The same for sends alone, which leaves receives their speed.
        expert_map: Integers `[ids, replicas]`: the experts that stand for each id, padded with -1.
        ranks_per_node: Treats runs of so many ranks as nodes that only puts join. None finds them.
        route: "direct" puts to each peer on another node, and "relay" once to each node.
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
        max_send_sms: int | None = None,
        expert_map: torch.Tensor | None = None,
        ranks_per_node: int | None = None,
        route: Literal["direct", "relay"] = "direct",
    ) -> None:
        ranks = _groups.wrap(group, device)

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
                max_send_sms=max_send_sms,
                expert_map=expert_map,
                ranks_per_node=ranks_per_node,
                route=route,
            )

        checked = ranks.attempt(settings)
        self._adopt(connect(ranks, checked), checked, ranks)

    @classmethod
    def local(cls, world_size: int, **arguments: Any) -> list[Self]:
        """All ranks in this process. Send on each with `async_op=True`, then wait on each."""
        return cls._in_process(Settings.of(world_size, **arguments))

    @staticmethod
    def heap_bytes(world_size: int, *, staging: bool = False, **arguments: Any) -> int:
        """What each rank will allocate. Pass `staging=True` if any peer will be unmapped."""
        arguments.update(device="cpu", transport="auto")  # neither affects the size
        settings = Settings.of(world_size, **arguments)
        return settings.heap(predicted_topology(settings, staging)).nbytes

    @staticmethod
    def result_bytes(
        world_size: int,
        *,
        quant: str | None = None,
        layout: str = "expert",
        alignment: int = 1,
        bound: int | None = None,
        **arguments: Any,
    ) -> int:
        """What `dispatch` will allocate on the rank with the most experts, for any tokens.

        With a `bound`, what `dispatch_any` will.
        """
        arguments.update(device="cpu", transport="auto")
        settings = Settings.of(world_size, **arguments)
        heap = settings.layout(predicted_topology(settings, staging=False))
        if bound is None:
            return _sizes.of_dispatch(heap, quant, layout, alignment)
        return _sizes.of_batch(heap, quant, layout, alignment, bound)

    def _adopt(self, comm: Comm, settings: Settings, group: _groups.Group) -> None:
        """Returns once every rank has compiled, so that nobody's wait covers a compiler."""
        self._own(comm)
        self._group, self._map_size = group, settings.expert_map_size
        parts = (comm, settings.layout(comm.topology), settings.max_sms, settings.expert_table)
        try:
            self._exchange = group.attempt(lambda: Exchange(*parts, settings.max_send_sms))
        except BaseException:
            self.close()
            raise
        self._port, self._batches = Port(self._exchange), Batches(self._exchange)
        # The options of the last dispatch that a shortcut can repeat, and the spec of its result.
        self._usual: tuple[Any, Any] = (None, None)

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def world_size(self) -> int:
        return self._comm.world_size

    @property
    def num_experts(self) -> int:
        return self._exchange.shape.num_experts

    @property
    def hidden(self) -> int:
        return self._exchange.shape.hidden

    @property
    def top_k(self) -> int:
        return self._exchange.shape.top_k

    @property
    def max_tokens(self) -> int:
        return self._exchange.shape.max_tokens

    @property
    def dtype(self) -> torch.dtype:
        return self._exchange.shape.dtype

    @property
    def local_experts(self) -> range:
        """The global ids of this rank's experts."""
        return self._exchange.experts

    @property
    def device(self) -> torch.device:
        return self._comm.device

    @property
    def transport(self) -> str:
        """The transport in use, which is never "auto"."""
        return self._comm.transport

    @property
    def nbytes(self) -> int:
        """The size of this rank's heap."""
        return self._exchange.layout.heap.nbytes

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
        tag: int = 0,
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
            tag: A number that all ranks agree on, such as the layer's. Ranks that have fallen out
                of step then get an error, and not each other's experts.
            async_op: Only send. `wait()` on the result receives.
        """
        options = (quant, global_scale, layout, alignment, out)
        if is_grad_enabled() and needs_gradient(x, topk_weights):
            return self._dispatch_with_gradient((x, topk_idx, topk_weights), options, tag, async_op)
        if is_compiling():
            sent = traced.dispatch(self._port, x, (topk_idx, topk_weights), *options, tag)
            return sent if async_op else sent.wait()
        is_usual = not async_op and out is None and global_scale is None and type(alignment) is int
        is_usual = is_usual and type(tag) is int and 0 <= tag <= MAX_TAG
        if is_usual and (usual := self._usual)[0] == (quant, layout, alignment):
            recv = self._exchange.shortcuts.dispatch(usual[1], x, topk_idx, topk_weights, tag)
            if recv is not None:
                return recv
        exchange = self._open()
        request = dispatch_request(exchange, x, topk_idx, topk_weights, *options)
        request.identity = identity_for(tag)
        if async_op:
            return exchange.pending(exchange.dispatch(request, DEFERRED))
        recv = exchange.dispatch(request).result
        if is_usual and request.scales is None and not request.spec.by_rank:
            self._usual = ((quant, layout, alignment), request.spec)
        return recv

    @outside_graph
    def _dispatch_with_gradient(
        self, inputs: tuple[Any, Any, Any], options: tuple[Any, ...], tag: int, async_op: Any
    ) -> Any:
        named = dict(
            zip(("quant", "global_scale", "layout", "alignment", "out"), options, strict=True)
        )
        call = functools.partial(self.dispatch, *inputs, **named, tag=tag, async_op=async_op)
        return _autograd.dispatch(self._batches, call, inputs[0], inputs[2], named["out"])

    def combine_input(self, recv: Received) -> torch.Tensor:
        """A tensor in the heap for the experts to write their outputs for `recv` into.

        Given it as `y`, `combine` copies nothing for mapped peers, which read it in place.
        `recv` must then be combined exactly once, and that hands the tensor back.
        """
        exchange, handle = self._exchange, self._handle_of(recv)
        if isinstance(handle, BatchHandle):
            raise Error("a batch's rows are never in place; pass combine an ordinary tensor")
        if handle.spec.layout not in exchange.layout.in_place:
            raise Error(
                f"this buffer has no room for a combine input of layout={handle.spec.layout!r}; "
                f"make it with in_place={handle.spec.layout!r}"
            )
        if is_compiling():  # the compiler decides where the experts write
            return recv.x.new_empty(handle.spec.y.size, dtype=self.dtype)
        return exchange.combine_input(handle)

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
            y: Row for row the experts' output for `recv.x`, in the buffer's dtype.
            recv: What `dispatch` returned. Unless in place, it may be combined any number of times.
            topk_weights: float32 `[T, K]`, in place of those given to `dispatch`.
                With neither, each weight is 1.
            reduce: "local" sums a token's rows on each rank before they travel. "node" also
                sums those of each other node there, and between nodes needs route="relay".
            quant: "fp8" quantizes the rows for their way back.
            out: Where to put the result.
            async_op: Only send. `wait()` on the result receives.
        """
        if is_grad_enabled() and (getattr(recv, "_trace", None) or needs_gradient(y, topk_weights)):
            return self._combine_with_gradient(y, recv, topk_weights, reduce, quant, out, async_op)
        if type(recv) is BatchReceived:
            return self._combine_batch(y, recv, (topk_weights, reduce, quant, out), async_op)
        if is_compiling():
            options = (reduce, quant, async_op)
            sent = traced.combine(self._port, y, self._handle_of(recv), topk_weights, options, out)
            return sent if async_op else sent.wait()
        exchange, handle = self._open(), self._handle_of(recv)
        if not async_op and quant is None and reduce == "exact":
            sums = exchange.shortcuts.combine(handle, y, topk_weights, out)
            if sums is not None:
                return sums
        request = combine_request(exchange, handle, y, topk_weights, reduce, quant, out)
        if async_op:
            return exchange.pending(exchange.combine(request, DEFERRED))
        return exchange.combine(request).result

    @outside_graph
    def _combine_with_gradient(
        self, y: Any, recv: Received, weights: Any, reduce: str, quant: Any, out: Any, async_op: Any
    ) -> Any:
        self._handle_of(recv)
        options = {"reduce": reduce, "quant": quant, "out": out, "async_op": async_op}
        call = functools.partial(self.combine, y, recv, weights, **options)
        return _autograd.combine(self._batches, call, y, recv, weights, (quant, out, async_op))

    def set_expert_map(self, expert_map: torch.Tensor) -> None:
        """Replaces the expert map with one of the same shape, in stream order, also in graphs."""
        if (table := self._open().expert_table) is None:
            raise Error("set_expert_map() needs a buffer that was made with an expert_map")
        table.copy_(_expert_map.table_of(expert_map, self.num_experts, self._map_size))

    def check(self) -> None:
        """Waits for enqueued work and raises what the kernels reported."""
        self._open().comm.serve_dropped()
        self._synchronized().status.raise_reported()

    def mask(self, rank: int) -> None:
        """Goes on without `rank`, in stream order. Call it on every rank that remains."""
        self._require_masking("mask")
        rank = whole_number("rank", rank, 0, self.world_size - 1)
        if rank == self.rank:
            raise ValueError(f"rank={rank} is this buffer's own; call mask({rank}) on the others")
        self._comm.set_masked(rank, True)

    def masked_ranks(self) -> list[int]:
        """Waits for enqueued work and returns the ranks that timed out or were masked."""
        self._require_masking("masked_ranks")
        ranks = self._synchronized().region("lost").cpu().nonzero().flatten().tolist()
        self._comm.order.masked.update(ranks)
        self._comm.status.log_masks()
        return ranks

    def reset(self) -> None:
        """Collective: forgets outstanding calls, errors, masks and statistics."""
        self._open().reset(self._group)

    def stats(self) -> Stats:
        """Waits for enqueued work and returns the totals that the kernels keep."""
        comm = self._synchronized()
        tokens = dict(zip(self.local_experts, comm.region("expert_tokens").tolist(), strict=False))
        return Stats(tokens, [waited / 1e9 for waited in comm.region("waited_ns").tolist()])

    def traffic(self) -> Traffic:
        """Waits for enqueued work and returns what this rank has handed to the network."""
        puts, put_bytes, words = self._synchronized().region("traffic").tolist()
        return Traffic(puts + words, put_bytes + 8 * words)

    def close(self) -> None:
        """Waits for enqueued work, frees the heap, and raises what nobody has collected.

        While another exception is being handled, that is logged instead. It is not collective,
        and is idempotent.
        """
        self._close(math.inf, sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(math.inf if error is None else HURRIED_SECONDS, error)

    def _open(self) -> Exchange:
        self._comm.access.require()
        return self._exchange

    def _synchronized(self) -> Comm:
        self._open().comm.synchronize()
        return self._open().comm  # it may have been closed meanwhile

    def _require_masking(self, method: str) -> None:
        if not self._open().layout.masking:
            raise Error(f'{method}() needs a buffer that was made with on_timeout="mask"')

    def _handle_of(self, recv: Any) -> Handle:
        if not isinstance(recv, Received):
            fix = "its wait()" if isinstance(recv, Pending) else "dispatch"
            raise TypeError(f"recv is a {type(recv).__name__}; pass what {fix} returns")
        if recv._handle.owner != self._port.key:
            raise ValueError("recv is from another buffer; combine it on the one that returned it")
        return recv._handle
