"""The public face of the library."""

import functools
import math
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from . import _groups
from ._abi.constants import COMBINE
from ._abi.shape import Shape, whole_number
from ._calls import (
    DEFERRED,
    Batch,
    Call,
    Combine,
    CombineOptions,
    Dispatch,
    DispatchOptions,
    Exchange,
    Handle,
    Pending,
    Received,
    autograd,
    combine_weights,
    dispatch_again,
    homes,
    maps,
    operators,
    sizes,
    traced,
)
from ._calls.autograd import needs_gradient
from ._comm import HURRIED_SECONDS, Comm, CommOwner, Settings, connect, reconnect
from ._comm.expert_map import ExpertMap
from ._comm.topology import predicted_topology
from ._errors import Error
from ._tensors import aligned, for_kernel

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Rows = Tensor | tuple[Tensor, Tensor]


class _Sizes(TypedDict):
    num_experts: int
    hidden: int
    top_k: int
    max_tokens: int


class BufferArguments(_Sizes, total=False):
    """The keyword arguments of `Buffer`."""

    dtype: torch.dtype
    device: torch.device | str | int | None
    transport: str
    timeout: float
    on_timeout: Literal["raise", "mask"]
    unmapped: bool | Iterable[int]
    in_place: str | Iterable[str]
    max_sms: int | None
    max_send_sms: int | None
    expert_map: Tensor | None
    ranks_per_node: int | None
    route: Literal["auto", "direct", "relay"]


class Buffer(CommOwner):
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
        route: "direct" puts a token to each peer on another node, and "relay" once to each node.
            "auto" takes relays where they can serve.
    """

    _deferred = DEFERRED  # the schedule of `async_op`
    _group = _groups.wrap(None)  # ranks in one process need none

    def __init__(
        self,
        group: "ProcessGroup | Any | None" = None,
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
        expert_map: Tensor | None = None,
        ranks_per_node: int | None = None,
        route: Literal["auto", "direct", "relay"] = "auto",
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
        connect(ranks, checked, lambda comm, setup: self._adopt(comm, checked, setup))
        self._group = ranks

    @classmethod
    def local(cls, world_size: int, **arguments: Unpack[BufferArguments]) -> list[Self]:
        """All ranks in this process. Send on each with `async_op=True`, then wait on each."""
        return cls._in_process(Settings.of(world_size, **arguments))

    @staticmethod
    def heap_bytes(
        world_size: int, *, staging: bool = False, **arguments: Unpack[BufferArguments]
    ) -> int:
        """What each rank will allocate.

        Between hosts pass `ranks_per_node`. With only `staging=True`, which says that some peer
        will be unmapped, it is the heap of the direct route.
        """
        arguments.update({"device": "cpu", "transport": "auto"})  # neither affects the size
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
        **arguments: Unpack[BufferArguments],
    ) -> int:
        """What `dispatch` will allocate on the rank with the most experts, for any tokens.

        With a `bound`, what `dispatch_any` will.
        """
        arguments.update({"device": "cpu", "transport": "auto"})
        settings = Settings.of(world_size, **arguments)
        heap = settings.layout(predicted_topology(settings, staging=False))
        options = DispatchOptions(quant, layout, alignment, is_batch=bound is not None)
        return sizes.result_bytes(heap, options, bound)

    def _adopt(self, comm: Comm, settings: Settings, group: _groups.Group) -> None:
        """Returns once every rank has compiled, so that nobody's wait covers a compiler."""
        self._own(comm)
        self._settings = settings
        heap, limits = settings.layout(comm.topology), (settings.max_sms, settings.max_send_sms)
        self._exchange = group.attempt(lambda: Exchange(comm, heap, *limits, settings.expert_table))
        self._order = operators.admit(self._exchange)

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
    def route(self) -> Literal["direct", "relay"]:
        """The route in use, which is never "auto". Within one node it is "direct"."""
        return self._comm.route

    @property
    def nbytes(self) -> int:
        """The size of this rank's heap."""
        return self._exchange.layout.heap.nbytes

    @overload
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "expert",
        alignment: int = 1,
        out: Rows | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Received: ...

    @overload
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "expert",
        alignment: int = 1,
        out: Rows | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Received]: ...

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "expert",
        alignment: int = 1,
        out: Rows | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: bool = False,
    ) -> Received | Pending[Received]:
        """Sends each token to the ranks of its experts, and receives this rank's.

        Args:
            x: `[T, H]`, with T from 0 to `max_tokens` and free on each rank.
                Or `(data, scales)`, quantized already, which pass through untouched.
                Such a pair may also have one scale for each token.
            topk_idx: int64 or int32 `[T, K]`. A negative id chooses no expert.
            topk_weights: float32 `[T, K]`, kept for `combine`.
            quant: "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8" or "nvfp4". Or "opaque", for a pair
                whose 32-bit scales only pass through.
            global_scale: NVFP4's, as one float32 on the device. None means 1.
            layout: Of the result: "expert", "packed" or "rank".
            alignment: In a packed result, each expert starts at a multiple of this many rows.
            out: Where to put the result's `x`, or its `(x, scales)`.
            tag: A number that all ranks agree on, such as the layer's. Ranks that have fallen out
                of step then get an error, and not each other's experts.
            expert_map: For this call, in place of the buffer's. One from `new_expert_map` costs
                nothing and serves in graphs. A plain tensor is read and checked by the host.
            async_op: Only send. `wait()` on the result receives.
        """
        options, ids, weights = (quant, layout, alignment), topk_idx, topk_weights
        table = None if expert_map is None else maps.table_for_call(self._exchange, expert_map)
        if is_compiling() or (is_grad_enabled() and needs_gradient(x, weights)):
            inputs = (x, ids, weights, global_scale, tag, table)
            return self._recorded(DispatchOptions(*options), inputs, out, None, async_op)
        call = Dispatch(self._exchange, options, x, ids, weights, global_scale, tag, table, out)
        return call.start(self._deferred).pending() if async_op else call.start().result

    @overload
    def dispatch_any(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "packed",
        alignment: int = 1,
        bound: int | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Received: ...

    @overload
    def dispatch_any(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "packed",
        alignment: int = 1,
        bound: int | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Received]: ...

    def dispatch_any(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        layout: str = "packed",
        alignment: int = 1,
        bound: int | None = None,
        tag: int = 0,
        expert_map: ExpertMap | Tensor | None = None,
        async_op: bool = False,
    ) -> Received | Pending[Received]:
        """Dispatches any number of tokens, which pass through the heap in rounds of `max_tokens`.

        The other arguments are those of `dispatch`.

        Args:
            layout: "packed", or "dense" for one row for each token that chose this rank.
            bound: The most tokens that any rank has, the same on all. With it the result has room
                for any routing, and a graph can hold the call. With None the host waits once, and
                the result has its exact size.
            async_op: Only begin. `wait()` does the rest, if need be from copies of the inputs.
        """
        options = DispatchOptions(quant, layout, alignment, is_batch=True)
        table = None if expert_map is None else maps.table_for_call(self._exchange, expert_map)
        inputs = (x, topk_idx, topk_weights, global_scale, tag, table)
        if is_compiling() or (is_grad_enabled() and needs_gradient(x, topk_weights)):
            return self._recorded(options, inputs, None, bound, async_op)
        call = Batch(self._exchange, options, *inputs, bound=bound)
        return self._start(call, async_op)

    def _recorded(
        self,
        options: DispatchOptions,
        inputs: tuple[Rows, Tensor, Tensor | None, Tensor | None, int, Tensor | None],
        out: Rows | None,
        bound: int | None,
        async_op: bool,
    ) -> Received | Pending[Received]:
        """A dispatch that autograd or the compiler has to know of."""
        exchange, (x, _, weights, *_) = self._exchange, inputs

        def send() -> Any:
            call: Dispatch
            if options.is_batch:
                call = Batch(exchange, options, *inputs, bound=bound)
            else:
                call = Dispatch(exchange, options, *inputs, out)
            return self._start(call, async_op)

        if is_grad_enabled() and needs_gradient(x, weights):
            return autograd.dispatch(exchange, send, x, weights, out)
        if options.is_batch and bound is None:  # its size depends on the peers
            return torch.compiler.disable(send)()
        return traced.dispatch(exchange, self._order, options, *inputs, out, bound, async_op)

    @overload
    def dispatch_again(
        self,
        x: Rows,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Received: ...

    @overload
    def dispatch_again(
        self,
        x: Rows,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Received]: ...

    @traced.outside_graph
    def dispatch_again(
        self,
        x: Rows,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: Tensor | None = None,
        async_op: bool = False,
    ) -> Received | Pending[Received]:
        """Sends other rows the way that those of an earlier dispatch went.

        The result is row for row like `recv`. It has the same weights, unless others are given.
        """
        exchange, origin = self._open(), self._handle_of(recv)
        if topk_weights is None and recv._trace:
            topk_weights = recv._trace.weights

        def send() -> Any:
            options = DispatchOptions(quant)
            call = dispatch_again(exchange, options, x, origin, topk_weights, global_scale)
            return self._start(call, async_op)

        if is_grad_enabled() and needs_gradient(x, topk_weights):
            return autograd.dispatch(exchange, send, x, topk_weights, out=None)
        return send()

    def combine_input(self, recv: Received) -> Tensor:
        """A tensor in the heap for the experts to write their outputs for `recv` into.

        Given it as `y`, `combine` copies nothing for mapped peers, which read it in place.
        `recv` must then be combined exactly once, and that hands the tensor back.
        """
        exchange, handle = self._exchange, self._handle_of(recv)
        if handle.spec.is_batch:
            raise Error("a batch's rows are never in place; pass combine an ordinary tensor")
        if handle.spec.layout not in exchange.layout.in_place:
            raise Error(
                f"this buffer has no room for a combine input of layout={handle.spec.layout!r}; "
                f"make it with in_place={handle.spec.layout!r}"
            )
        if is_compiling():  # the compiler decides where the experts write
            return recv.x.new_empty(handle.spec.y.size, dtype=self.dtype)
        return self._comm.access.run(COMBINE, exchange.in_place.combine_input, handle)

    @traced.outside_graph
    def combine_homes(self, y: Tensor, recv: Received) -> Tensor:
        """int64, one for each row of `recv.x`: the address at which its output belongs.

        A GEMM that stores its rows there sends them as it computes. Some addresses are in `y`, and
        `combine(y, recv)` must be this buffer's next combine.
        """
        exchange, handle = self._open(), self._handle_of(recv)
        if is_grad_enabled() and (recv._trace or needs_gradient(y)):
            raise homes.no_gradient()
        return homes.combine_homes(exchange, handle, y)

    @overload
    def combine(
        self,
        y: Tensor,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        reduce: str = "exact",
        quant: str | None = None,
        out: Tensor | None = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def combine(
        self,
        y: Tensor,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        reduce: str = "exact",
        quant: str | None = None,
        out: Tensor | None = None,
        async_op: Literal[True],
    ) -> Pending[Tensor]: ...

    def combine(
        self,
        y: Tensor,
        recv: Received,
        topk_weights: Tensor | None = None,
        *,
        reduce: str = "exact",
        quant: str | None = None,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Tensor | Pending[Tensor]:
        """Returns the experts' rows to their tokens, and sums this rank's to `[T, H]`.

        Args:
            y: Row for row the experts' output for `recv.x`, in the buffer's dtype.
            recv: What `dispatch` returned. Unless in place, it may be combined any number of times.
            topk_weights: float32 `[T, K]`, in place of those given to `dispatch`.
                With neither, each weight is 1.
            reduce: "local" and "node" sum by a fixed tree, with the same bits. Where they can,
                they sum a token's rows on each rank, and "node" also at relays, before they travel.
            quant: "fp8" quantizes the rows for their way back. "block12" rounds the tree's sums
                to 12 bits for each channel.
            out: Where to put the result.
            async_op: Only send. `wait()` on the result receives.
        """
        exchange, handle = self._exchange, self._handle_of(recv)
        options, weights = (reduce, quant), topk_weights
        has_gradient = is_grad_enabled() and (recv._trace or needs_gradient(y, weights))
        if has_gradient or is_compiling():
            keywords = {"reduce": reduce, "quant": quant, "out": out, "async_op": async_op}
            again = functools.partial(self.combine, y, recv, weights, **keywords)
            if has_gradient and self._comm.order.homes:
                raise homes.no_gradient()
            if has_gradient:
                return autograd.combine(exchange, again, y, recv, weights, quant, out, async_op)
            if handle.host_summary is not None:  # each exact size would be compiled anew
                return torch.compiler.disable(again)()
            arguments = (CombineOptions(*options), handle, y, weights, out, async_op)
            return traced.combine(exchange, self._order, *arguments)
        call = Combine(exchange, options, handle, y, weights, out)
        return call.start(self._deferred).pending() if async_op else call.start().outcome()

    @overload
    def combine_weights(
        self, values: Tensor, recv: Received, *, async_op: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def combine_weights(
        self, values: Tensor, recv: Received, *, async_op: Literal[True]
    ) -> Pending[Tensor]: ...

    @traced.outside_graph
    def combine_weights(
        self, values: Tensor, recv: Received, *, async_op: bool = False
    ) -> Tensor | Pending[Tensor]:
        """Returns a value for each choice to its token: float32 `[T, K]`, with 0 for no expert.

        Args:
            values: Such as the gradients of `recv.row_weights`, or by rank of `recv.topk_weights`.
            recv: What any dispatch returned.
            async_op: Only send. `wait()` on the result does the rest.
        """
        exchange, handle = self._open(), self._handle_of(recv)
        form = (handle.spec.labels, (torch.float32,), self.device, "the size of recv's weights")

        def send() -> Any:
            own, by_rank = (
                aligned(for_kernel("values", values, *form)),
                handle.spec.layout == "rank",
            )
            if by_rank:  # the plan does not say which choices are this rank's
                own = own.where(recv._ids >= 0, 0)
            call = combine_weights(exchange, handle, own, sums_ranks=by_rank)
            return self._start(call, async_op)

        if is_grad_enabled() and needs_gradient(values):
            return autograd.refuse_weights(send, values)
        return send()

    def new_expert_map(self, expert_map: Tensor) -> ExpertMap:
        """A copy of a map on the device, for the `expert_map` of any number of dispatches."""
        return maps.new_map(self._exchange, expert_map)

    def set_expert_map(self, expert_map: Tensor) -> None:
        """Replaces the map of calls that are given none, in stream order, also in graphs."""
        maps.own_map(self._exchange, "set_expert_map()").set(expert_map)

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

    def reset(self, group: "ProcessGroup | Any | None" = None) -> None:
        """Collective: forgets outstanding calls, errors, masks and statistics.

        Args:
            group: A new group of the same size, in which this process keeps its rank. A process
                that takes a dead rank's place calls `Buffer(group, ...)` meanwhile. Heaps and
                captured graphs stay. None keeps the group.
        """
        if group is None:
            return self._open().reset(self._group)
        ranks = _groups.wrap(group, self.device)
        ranks.attempt(lambda: self._require_place_in(ranks))  # as newcomers check their arguments
        self._exchange.reset(ranks, functools.partial(reconnect, settings=self._settings))
        self._group = ranks

    def _require_place_in(self, group: _groups.Group) -> None:
        if self._open().comm.roster is None:
            raise Error(
                "reset(group) replaces processes, and Buffer.local has one", fix="call reset()"
            )
        if (group.rank, group.size) != (self.rank, self.world_size):
            raise ValueError(
                f"group makes this process rank {group.rank} of {group.size}, and its buffer is "
                f"rank {self.rank} of {self.world_size}; pass a group of the same size in which "
                "each survivor keeps its rank"
            )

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

    def _start(self, call: Call[Any], async_op: bool) -> Any:
        """`dispatch` and `combine` spell this out, to spare the host a call in each layer."""
        return call.start(self._deferred).pending() if async_op else call.start().outcome()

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
        if recv._handle.owner != self._exchange.key:
            raise ValueError("recv is from another buffer; combine it on the one that returned it")
        return recv._handle
