"""DeepEP's `Buffer`."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist

from ... import _groups
from ..._abi.shape import Shape, whole_number
from ..._calls import AT_ONCE, DEFERRED, Call, Exchange, Handle
from ..._calls.traced import outside_graph
from ..._comm import Comm
from ..._errors import Error
from ..._tensors import for_kernel
from . import _sizes
from ._events import EventHandle, EventOverlap
from ._heap import require_rows
from ._lacking import NotOffered
from ._normal import NormalMode
from ._roll_call import RollCall
from ._statistics import Statistics
from ._translation import Translation, handle_in, quant_for

Hook = Callable[[], None]
_KEPT_SHAPES = 64  # of about 100 KB each. Every token cap is one


class Buffer(NormalMode):
    """A heap that both modes and any shapes share. Making one is collective.

    The arguments are DeepEP's. `device`, `transport` and `timeout` are those of `ll_ep.Buffer`,
    and go before the environment's variables.
    """

    _interface = "V1"
    _roll_call: RollCall | None = None

    runtime = NotOffered("its compiled runtime")
    internode_dispatch = NotOffered("that step, which `dispatch` takes by itself here")
    internode_combine = NotOffered("that step, which `combine` takes by itself here")

    @outside_graph
    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: float = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: torch.device | str | int | None = None,
        transport: str | None = None,
        timeout: float | None = None,
    ) -> None:
        ranks = _groups.wrap(comm if group is None else group, device)

        def checked() -> _sizes.HeapSettings:
            variables = self._variables
            options: dict[str, Any] = {
                "device": device,
                "transport": variables.transport if transport is None else transport,
                "timeout": (variables.timeout or 100.0) if timeout is None else timeout,
                "on_timeout": "mask" if enable_shrink else "raise",
                "prefers_nics": not allow_mnnvl,
                "route": variables.route or "auto",
            }
            if low_latency_mode:
                unmapped = not allow_nvlink_for_low_latency_mode
                sizes = (ranks.size, num_rdma_bytes, num_qps_per_rank)
                return _sizes.HeapSettings(*sizes, unmapped=unmapped, **options)
            return _sizes.NormalSettings(ranks.size, num_nvl_bytes, num_rdma_bytes, **options)

        self._connect(ranks, checked, transport)
        self.group = comm if group is None else group
        if enable_shrink and isinstance(group, dist.ProcessGroup):  # MPI ends with any rank
            self._roll_call = RollCall(group)
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = bool(low_latency_mode), explicitly_destroy

    @classmethod
    def _local(cls, world_size: int, nbytes: int, **comm: Any) -> list[Self]:
        """All ranks in this process, to be driven with hooks."""
        return cls._in_process(_sizes.HeapSettings(world_size, nbytes, nbytes, **comm))

    def _adopt(self, comm: Comm, settings: _sizes.HeapSettings, ranks: _groups.Group) -> None:
        super()._adopt(comm, settings, ranks)
        # A handle keeps its own translation, so only the latest few need to stay here.
        self._by_shape: dict[tuple[Any, ...], Translation] = {}
        self._by_key: weakref.WeakValueDictionary[str, Translation] = weakref.WeakValueDictionary()
        self.rank, self.group_size = comm.rank, settings.world_size
        self.num_rdma_bytes, self.enable_shrink = settings.nbytes, settings.masking
        self.low_latency_mode = True

    @staticmethod
    @outside_graph
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that this shape needs, and that serve any smaller one too."""
        sizes = (num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)
        return _sizes.size_hint(*sizes)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """DeepEP has its low-latency mode and FP8 only if this is true."""
        return True

    def _for_shape(self, x: Any, topk_idx: Any, max_tokens: int, num_experts: int) -> Translation:
        require_rows("x", x)
        require_rows("topk_idx", topk_idx)
        key = (num_experts, x.shape[1], topk_idx.shape[1], max_tokens, x.dtype)
        if (translation := self._by_shape.get(key)) is None:
            layout = self._settings.layout(Shape(self.group_size, *key), self._comm.topology)
            translation = self._by_shape[key] = self._translate(
                Exchange.on_shared(self._comm, layout)
            )
            self._by_key[translation.exchange.key] = translation
            for oldest in list(self._by_shape)[:-_KEPT_SHAPES]:
                self._by_shape.pop(oldest, None)
        return translation

    def _sums(self) -> str | None:
        """A low-latency dispatch is not given the weights."""
        return self._variables.reduce and f"{self._variables.reduce} sums in normal mode"

    def _translate(self, exchange: Exchange) -> Translation:
        return Translation(exchange)

    def _for_handle(self, handle: Handle) -> Translation:
        if (translation := self._by_key.get(handle.owner)) is None:
            raise ValueError("handle is from another buffer; use it on the one that returned it")
        return translation

    def _start(
        self,
        call: Call[Any],
        async_finish: bool,
        return_recv_hook: bool,
        statistics: Statistics | None,
    ) -> tuple[EventOverlap, Hook | None]:
        if async_finish and return_recv_hook:
            raise ValueError("async_finish and return_recv_hook are both True; pass one of them")
        # Statistics are taken round the receive, which must then be a launch of its own.
        schedule = DEFERRED if return_recv_hook or statistics else AT_ONCE
        side = self._side_stream if async_finish else None
        call.start(schedule._replace(stream=side.cuda_stream) if side else schedule)
        if return_recv_hook:
            return EventOverlap(), partial(self._hook, call, statistics)
        if statistics:
            self._hook(call, statistics)
        if not async_finish:
            return EventOverlap(), None
        with torch.cuda.stream(side):
            return EventOverlap(EventHandle()), None

    @outside_graph
    def _hook(self, call: Call[Any], statistics: Statistics | None) -> None:
        self._comm.notice_zeroing()
        is_forgotten = not (call.is_received or self._comm.order.is_outstanding(call))
        if is_forgotten and self._comm.access.open:
            return
        if statistics:
            statistics.wait(call)
        else:
            call.wait(on_its_stream=True)

    @outside_graph
    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Returns `(recv_x, recv_count, handle, event, hook)`. A new shape compiles its kernels."""
        quant = quant_for(use_fp8, round_scale, use_ue8m0, use_nvfp4)
        shape = self._for_shape(x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts)
        call = shape.dispatch(x, topk_idx, quant, x_global_scale, self._tag())
        costs, totals = dispatch_wait_recv_cost_stats, cumulative_local_expert_recv_stats
        statistics = Statistics.of(shape.exchange, "dispatch", costs, totals)
        completion = self._start(call, async_finish, return_recv_hook, statistics)
        return *shape.dispatch_results(call.result), *completion

    @outside_graph
    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """The tensor that the next combine with `zero_copy=True` reads in place of its `x`."""
        return self._for_handle(handle_in(handle)).next_input()

    @outside_graph
    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        *,
        overlap: bool = False,
        # These describe the signals of an overlap, and mean nothing without one.
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns `(combined_x, event, hook)`. Rows travel exactly, also with `use_logfmt`."""
        if overlap:
            raise NotImplementedError(
                "overlap=True sends rows while their GEMM still runs, which ll_ep does not offer; "
                "start SGLang without --enable-single-batch-overlap"
            )
        shape = self._for_handle(ours := handle_in(handle))
        call = shape.combine(ours, x, topk_idx, topk_weights, zero_copy, out)
        statistics = Statistics.of(shape.exchange, "combine", combine_wait_recv_cost_stats)
        completion = self._start(call, async_finish, return_recv_hook, statistics)
        if zero_copy:
            shape.forget_next_input()
        return call.result, *completion

    @outside_graph
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Collective: returns to the initial state, whatever the heap holds.

        Calls never need it. So it does nothing where the ranks cannot meet: in a graph capture, or
        while one is masked. With `enable_shrink` it masks those that do not come in time.
        """
        comm = self._comm
        comm.access.require()
        if comm.capturing():
            return
        exchanges = [
            *(shape.exchange for shape in self._by_key.values()),
            *self._for_batches.values(),
        ]
        for exchange in exchanges[:1]:  # any one of them reaches all calls
            exchange.drain()
        comm.synchronize()
        if comm.masking and comm.region("lost").any():
            return
        if not self._masks_the_absent(num_max_dispatch_tokens_per_rank, hidden, num_experts):
            comm.reset(self._ranks)

    def _masks_the_absent(self, max_tokens: int, hidden: int, num_experts: int) -> bool:
        """Returns whether a rank is gone."""
        comm = self._comm
        if self._roll_call is None:
            return False
        try:
            absent = self._roll_call.absent(comm.status.timeout)
        except dist.DistError:  # the store has died with a rank, which an empty dispatch finds
            x = torch.empty((0, hidden), dtype=torch.bfloat16, device=comm.device)
            ids = x.new_empty((0, 1), dtype=torch.int64)
            self.low_latency_dispatch(x, ids, max_tokens, num_experts, use_fp8=False)
            return True
        for rank in absent:
            comm.set_masked(rank, True)
        return bool(absent)

    @outside_graph
    @torch.inference_mode(False)  # where writes to the view would go unnoticed
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """The heap from byte `offset` on. Zeroing it on all live ranks starts afresh."""
        if not use_rdma_buffer:
            raise NotImplementedError("ll_ep has one heap for all links; pass use_rdma_buffer=True")
        self._comm.access.require()
        nbytes, width = self._settings.nbytes, dtype.itemsize
        room = (nbytes - whole_number("offset", offset, 0, nbytes)) // width
        count = room if size is None else math.prod(size)
        if offset % width or count > room:
            raise ValueError(
                f"size={size} of {dtype} at offset={offset} is misaligned or beyond "
                f"num_rdma_bytes={nbytes}; ask for less, at a multiple of {width}"
            )
        part = self._comm.exposed_memory()[offset : offset + count * width].view(dtype)
        return part if size is None else part.view(*size)

    def _with_masks(self, method: str) -> Comm:
        self._comm.access.require()
        if not self.enable_shrink:
            raise Error(f"{method}() needs a buffer that was made with enable_shrink=True")
        self._comm.notice_zeroing()
        return self._comm

    @outside_graph
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        comm = self._with_masks("low_latency_update_mask_buffer")
        rank = whole_number("rank_to_mask", rank_to_mask, 0, self.group_size - 1)
        if mask and rank == self.rank:
            raise ValueError(f"rank_to_mask={rank} is this buffer's own; mask it on the others")
        comm.set_masked(rank, bool(mask))

    @outside_graph
    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        lost = self._with_masks("low_latency_query_mask_buffer").region("lost")
        form = (lost.shape, (torch.int32,), lost.device, "[num_ranks]")
        torch.ne(lost, 0, out=for_kernel("mask_status", mask_status, *form))

    @outside_graph
    def low_latency_clean_mask_buffer(self) -> None:
        self._with_masks("low_latency_clean_mask_buffer").unmask_all()
