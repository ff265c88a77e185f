"""DeepEP's `Buffer`."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch

from ... import _groups
from ..._abi.layout import COMBINE, DISPATCH
from ..._abi.shape import Shape, whole_number
from ..._arguments import check_tensor
from ..._core.comm import Comm
from ..._core.connect import connect, connect_in_process
from ..._core.kernels import Kernels
from ..._errors import Error
from . import _sizes
from ._calls import Calls, call_of, format_for
from ._events import EventHandle, EventOverlap
from ._high_throughput import HighThroughput, refuse
from ._timeline import Hook, Timeline


class Buffer(HighThroughput):
    """A heap of `num_rdma_bytes` for any shapes that fit. Making one is collective.

    The arguments are DeepEP's. `device`, `transport` and `timeout` are those of `ll_ep.Buffer`.
    """

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: torch.device | str | int | None = None,
        transport: str = "auto",
        timeout: float = 100.0,
    ) -> None:
        if not low_latency_mode:
            refuse("low_latency_mode=False")
        ranks = _groups.wrap(comm if group is None else group)
        settings = ranks.attempt(
            lambda: _sizes.HeapSettings(
                ranks.size,
                num_rdma_bytes,
                num_qps_per_rank,
                device=device,
                transport=transport,
                timeout=timeout,
                on_timeout="mask" if enable_shrink else "raise",
                unmapped=not allow_nvlink_for_low_latency_mode,
            )
        )
        self._adopt(connect(ranks, settings), settings, ranks)
        self.group = comm if group is None else group
        self.num_nvl_bytes, self.explicitly_destroy = num_nvl_bytes, explicitly_destroy

    @classmethod
    def _local(cls, world_size: int, nbytes: int, **comm: Any) -> list[Self]:
        """All ranks in this process, to be driven with hooks."""
        settings = _sizes.HeapSettings(world_size, nbytes, nbytes, **comm)
        buffers = []
        for each in connect_in_process(settings):
            buffers.append(cls.__new__(cls))
            buffers[-1]._adopt(each, settings, _groups.wrap(None))
        return buffers

    def _adopt(self, comm: Comm, settings: _sizes.HeapSettings, ranks: _groups.Group) -> None:
        self._comm, self._settings, self._ranks = comm, settings, ranks
        self._finalizer = weakref.finalize(self, comm.abandon)
        self._timeline = Timeline(comm, settings.nbytes)
        self._shapes: dict[tuple[Any, ...], Calls] = {}
        self.rank, self.group_size = comm.rank, settings.world_size
        self.num_rdma_bytes, self.enable_shrink = settings.nbytes, settings.masking
        self.low_latency_mode = True

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that this shape needs, and that serve any smaller one too."""
        return _sizes.size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """DeepEP has its low-latency mode and FP8 only if this is true."""
        return True

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of `async_finish`. The CPU has none."""
        return self._timeline.side_stream

    def destroy(self) -> None:
        if self._finalizer.detach():
            self._comm.close(math.inf)

    def _calls_for(self, x: Any, topk_idx: Any, max_tokens: int, num_experts: int) -> Calls:
        for name, tensor in (("x", x), ("topk_idx", topk_idx)):
            if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2:
                found = getattr(tensor, "shape", type(tensor).__name__)
                raise TypeError(f"{name} is {found}; pass a tensor with a row for each token")
        key = (num_experts, x.shape[1], topk_idx.shape[1], max_tokens, x.dtype)
        if (calls := self._shapes.get(key)) is None:
            comm = self._comm
            comm.require_open()
            layout = self._settings.layout(Shape(self.group_size, *key), comm.has_put_peers)
            if (
                comm.has_put_peers and comm.capturing()
            ):  # the library synchronises as it takes kernels on
                raise Error("over puts, dispatch each shape once before capturing it in a graph")
            calls = self._shapes[key] = Calls(Kernels(comm, layout))
        return calls

    def _owner_of(self, handle: Any) -> Calls:
        owner = call_of(handle).owner
        if not isinstance(owner, Calls) or owner.end.comm is not self._comm:
            raise ValueError("handle is from another buffer; use it on the one that returned it")
        return owner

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
        format_ = format_for(use_fp8, round_scale, use_ue8m0, use_nvfp4)
        calls = self._calls_for(x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts)
        statistics = (cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
        results, halves, tensors = calls.dispatch(x, topk_idx, format_, x_global_scale, *statistics)
        completion = (async_finish, return_recv_hook)
        return *results, *self._timeline.run(calls.end, DISPATCH, halves, tensors, *completion)

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> torch.Tensor:
        """The tensor that the next combine with `zero_copy=True` reads in place of its `x`."""
        return self._owner_of(handle).next_input()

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
        calls = self._owner_of(handle)
        sums, halves, tensors = calls.combine(
            call_of(handle), x, topk_idx, topk_weights, zero_copy, out, combine_wait_recv_cost_stats
        )
        completion = (async_finish, return_recv_hook)
        return sums, *self._timeline.run(calls.end, COMBINE, halves, tensors, *completion)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Collective: returns to the initial state, whatever the heap holds.

        Calls never need it. So it does nothing where the ranks cannot meet: in a graph capture, or
        while one is masked.
        """
        comm = self._comm
        comm.require_open()
        if comm.capturing():
            return
        self._timeline.receive_all()
        for calls in list(self._shapes.values())[:1]:
            calls.end.drain(calls.end.runtime.stream())
        comm.synchronize()
        if not (comm.masking and comm.region("lost").any()):
            comm.reset(self._ranks)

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
            refuse("use_rdma_buffer=False")
        self._comm.require_open()
        nbytes, width = self.num_rdma_bytes, dtype.itemsize
        room = (nbytes - whole_number("offset", offset, 0, nbytes)) // width
        count = room if size is None else math.prod(size)
        if offset % width or count > room:
            raise ValueError(
                f"size={size} of {dtype} at offset={offset} is misaligned or beyond "
                f"num_rdma_bytes={nbytes}; ask for less, at a multiple of {width}"
            )
        part = self._timeline.raw_memory()[offset : offset + count * width].view(dtype)
        return part if size is None else part.view(*size)

    def _masks(self, method: str) -> torch.Tensor:
        self._comm.require_open()
        if not self.enable_shrink:
            raise Error(f"{method}() needs a buffer that was made with enable_shrink=True")
        return self._comm.region("lost")

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        masks, masked = self._masks("low_latency_update_mask_buffer"), self._comm.order.masked
        rank = whole_number("rank_to_mask", rank_to_mask, 0, self.group_size - 1)
        if mask and rank == self.rank:
            raise ValueError(f"rank_to_mask={rank} is this buffer's own; mask it on the others")
        masks[rank].fill_(bool(mask))
        (masked.add if mask else masked.discard)(rank)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        masks = self._masks("low_latency_query_mask_buffer")
        check_tensor(
            "mask_status", mask_status, masks.shape, (torch.int32,), masks.device, "[num_ranks]"
        )
        torch.ne(masks, 0, out=mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks("low_latency_clean_mask_buffer").zero_()
        self._comm.order.masked.clear()
