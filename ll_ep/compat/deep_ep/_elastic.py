"""DeepEP V2's `ElasticBuffer`, and `EPBuffer`, which is its name from 2.5 on."""

from collections.abc import Callable
from typing import Any, Self

import torch

from ... import _groups
from ..._abi.constants import MAX_BLOCKS
from ..._abi.shape import whole_number
from ..._calls import (
    AT_ONCE,
    DEFERRED,
    Batch,
    CombineOptions,
    Exchange,
    Schedule,
    dispatch_again,
)
from ..._calls.options import check_bound
from ..._calls.traced import outside_graph
from ..._comm import Comm
from . import _batches, _sizes
from ._ep_handle import EPHandle
from ._events import EventHandle
from ._heap import SharedHeap
from ._lacking import NotOffered
from ._statistics import checked_totals

Finish = Callable[[], tuple[Any, ...]]
Begin = Callable[[Schedule], Finish]  # sends, and returns what does the rest
# On an H100, sends on this many SMs are as fast as DeepEP's on as many. Receives take all.
_SMS_BESIDE_COMPUTE = 16


class ElasticBuffer(SharedHeap):
    """A heap through which calls of any shape and size pass in rounds. Making one is collective.

    The arguments are DeepEP's. `device`, `transport` and `ranks_per_node` are `ll_ep.Buffer`'s.
    """

    _interface = "V2"

    runtime = NotOffered("its compiled runtime")
    get_engram_storage_size_hint = NotOffered("Engram")
    engram_write = NotOffered("Engram")
    engram_fetch = NotOffered("Engram")
    get_pp_buffer_size_hint = NotOffered("pipeline parallelism")
    pp_set_config = NotOffered("pipeline parallelism")
    pp_send = NotOffered("pipeline parallelism")
    pp_recv = NotOffered("pipeline parallelism")
    get_agrs_num_max_session_bytes = NotOffered("all-gathers")
    get_agrs_buffer_size_hint = NotOffered("all-gathers")
    create_agrs_session = NotOffered("all-gathers")
    destroy_agrs_session = NotOffered("all-gathers")
    agrs_new_session = NotOffered("all-gathers")
    agrs_set_config = NotOffered("all-gathers")
    agrs_get_inplace_tensor = NotOffered("all-gathers")
    all_gather = NotOffered("all-gathers")

    @outside_graph
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: torch.device | str | int | None = None,
        transport: str | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        if num_cpu_bytes:
            raise NotImplementedError(
                f"num_cpu_bytes={num_cpu_bytes} is for Engram, which ll_ep does not offer; pass 0"
            )
        ranks = _groups.wrap(group, device)
        sizes = (num_max_tokens_per_rank, hidden, num_topk)

        def checked() -> _sizes.ElasticSettings:
            variables = self._variables
            return _sizes.ElasticSettings(
                *(ranks.size, num_bytes, *sizes),
                device=device,
                transport=variables.transport if transport is None else transport,
                timeout=variables.timeout or num_gpu_timeout_secs,
                ranks_per_node=ranks_per_node,
                route=variables.route or ("auto" if allow_hybrid_mode else "direct"),
            )

        self._connect(ranks, checked, transport)
        self.group, self.deterministic = group, deterministic
        self.explicitly_destroy = explicitly_destroy
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1

    @classmethod
    def _local(cls, world_size: int, *sizes: int, **comm: Any) -> list[Self]:
        """All ranks in this process, to be driven with `EPBuffer`'s `defer_epilogue`."""
        return cls._in_process(_sizes.ElasticSettings(world_size, None, *sizes, **comm))

    def _adopt(self, comm: Comm, settings: Any, ranks: _groups.Group) -> None:
        super()._adopt(comm, settings, ranks)
        self._all_sms = 1
        if comm.device.type == "cuda":
            self._all_sms = torch.cuda.get_device_properties(comm.device).multi_processor_count
        self.rank_idx, self.num_ranks = comm.rank, comm.world_size
        self.num_bytes, self.num_max_tokens_per_rank = settings.given_bytes, settings.max_tokens
        self.allow_hybrid_mode, self.allow_multiple_reduction = settings.route != "direct", True
        self.prefer_overlap_with_compute, self.num_allocated_qps = True, 1
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, comm.rank

    @staticmethod
    @outside_graph
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Enough for so many tokens in one round, up to a limit beyond which they take several."""
        world_size = _groups.wrap(group).size
        return _sizes.elastic_hint(world_size, num_max_tokens_per_rank, hidden, num_topk)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """A `num_sms` for the sends. Callers give their GEMMs the rest."""
        if self.prefer_overlap_with_compute:
            return min(_SMS_BESIDE_COMPUTE, self._all_sms)
        return self._all_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """A `num_qps` for the calls, on which it has no effect."""
        return self.num_allocated_qps

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks in each."""
        return self._nodes()

    def get_logical_domain_size(self) -> tuple[int, int]:
        """One domain of all ranks. On any route, handles are laid out as DeepEP's are for that."""
        return 1, self._comm.world_size

    @outside_graph
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Returns once every rank's device is idle. That is more than any of the flags asks for."""
        comm = self._comm
        comm.access.require()
        if comm.capturing():
            raise NotImplementedError("barrier() waits on the host; call it outside the graph")
        comm.serve_peers()
        self._ranks.attempt(comm.synchronize)

    @outside_graph
    def dispatch(
        self,
        x: Any,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool | None = None,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns `(recv_x, recv_topk_idx, recv_topk_weights, handle, event)`."""
        if handle is None:
            exchange = self._exchange_for(x, topk_idx, num_experts)
            cap, waits = num_max_tokens_per_rank, do_cpu_sync is not False
            cap = self.num_max_tokens_per_rank if cap is None else cap
            cap = check_bound(cap, "num_max_tokens_per_rank")
        elif topk_idx is not None or do_cpu_sync:
            raise ValueError("handle brings its own routing; leave topk_idx and do_cpu_sync out")
        else:
            exchange, cap, waits = self._exchange_of(handle), handle._batch.bound, False
            _require_as_in(
                handle,
                num_experts=num_experts,
                expert_alignment=expert_alignment,
                do_expand=do_expand,
            )
        totals, sms = cumulative_local_expert_recv_stats, self._sms(num_sms)
        if totals is not None:
            totals = checked_totals(exchange, totals)
        form = (
            "packed" if do_expand else "dense",
            expert_alignment or 1,
            use_tma_aligned_col_major_sf,
        )
        options = _batches.options_for(x, *form, zeroes_padding=bool(do_zero_padding), send_sms=sms)

        def begin(schedule: Schedule) -> Finish:
            if handle is not None:
                handle._require_original_routing()
                batch = dispatch_again(exchange, options, x, handle._batch, topk_weights)
            else:
                arguments = (exchange, options, x, topk_idx, topk_weights, None, self._tag())
                bound, name = None if waits and cap == 0 else cap, "num_max_tokens_per_rank"
                batch = Batch(*arguments, bound=bound, is_exact=waits, bound_name=name)
            call = batch.start(schedule)
            receive = call.pending().wait if schedule.deferred else call.outcome

            def finish() -> tuple[Any, ...]:
                recv = receive()
                if totals is not None:
                    totals.add_(recv.counts)
                weights = None if topk_weights is None else recv._weights
                theirs = handle or EPHandle(exchange, recv, topk_idx, do_handle_copy, cap, sms)  # type: ignore[arg-type]
                return _batches.received_x(recv), recv.topk_idx, weights, theirs

            return finish

        is_short = handle is None and not waits and cap <= exchange.shape.max_tokens
        events = (previous_event, previous_event_before_epilogue)
        inputs = (x, topk_idx, topk_weights, totals, handle)
        return self._call(
            begin, inputs, events, async_with_compute_stream, defer_epilogue, is_short
        )

    @outside_graph
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns each token's unweighted sum, its choices' `topk_weights`, and an event."""
        exchange, tensors = self._exchange_of(handle), (x, topk_weights, bias)
        reduce = self._variables.reduce or ("node" if self.allow_multiple_reduction else "exact")
        options = CombineOptions(reduce, send_sms=self._sms(num_sms or handle.num_sms))

        def begin(schedule: Schedule) -> Finish:
            rows, weights = handle._for_plan(x, topk_weights)
            arguments = (exchange, handle._batch, rows, weights, bias, options)
            return _batches.begin_combine(*arguments, schedule)

        is_short = handle._batch.rounds == 1 and topk_weights is None
        events, inputs = (previous_event, previous_event_before_epilogue), (tensors, handle)
        return self._call(
            begin, inputs, events, async_with_compute_stream, defer_epilogue, is_short
        )

    def _exchange_of(self, handle: Any) -> Exchange:
        if not isinstance(handle, EPHandle):
            raise TypeError(f"handle is a {type(handle).__name__}; pass what dispatch returned")
        return _batches.exchange_named(handle._batch.owner, self._for_batches)

    def _sms(self, num_sms: Any) -> int:
        return whole_number("num_sms", num_sms, 0, MAX_BLOCKS) or self._all_sms

    def _call(
        self,
        begin: Begin,
        inputs: tuple[Any, ...],  # the last is the handle, or None
        events: tuple[Any, Any],  # before the call, and before its receives
        is_async: bool,
        defers: bool,  # the results come from the event's wait()
        is_short: bool,  # one send and one receive. A longer call is left to run in the meantime
    ) -> Any:
        if defers and not is_async:
            raise ValueError("defer_epilogue=True needs async_with_compute_stream=True; pass both")

        # Metadata is computed when it is first read, which may be after the caller's own event.
        handle = inputs[-1]
        reads = EventHandle() if is_async and handle and handle._has_lent_metadata() else None

        def work() -> Any:
            for earlier in filter(None, (events[1], reads)):
                earlier.current_stream_wait()
            return begin(DEFERRED) if defers and is_short else begin(AT_ONCE)()

        results, event = self._enqueue(work, inputs, events[0], is_async)
        if defers and is_short:
            event.register_hook_after_wait(outside_graph(results))
            return event
        if handle is None:  # so the last result is a new one
            results[-1]._ready = event.event
        if not defers:
            return *results, event
        event.register_hook_after_wait(lambda: results)
        return event


def _require_as_in(handle: EPHandle, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value != (kept := getattr(handle, name)):
            raise ValueError(f"{name}={value!r} but the handle has {kept}; leave it out")
