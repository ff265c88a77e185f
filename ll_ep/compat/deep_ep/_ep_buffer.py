"""DeepEP 2.5's `EPBuffer`: the elastic buffer with a few arguments fewer, so in other places."""

from typing import Any

from ._elastic import ElasticBuffer
from ._lacking import NotOffered


def _named(names: str, positional: tuple[Any, ...]) -> dict[str, Any]:
    if len(positional) > len(names.split()):
        raise TypeError(f"there are {len(positional)} positional arguments; pass at most {names}")
    return dict(zip(names.split(), positional, strict=False))


class EPBuffer(ElasticBuffer):
    lb_get_theoretical_num_sms = NotOffered("moving experts' weights")
    lb_prefetch_weights = NotOffered("moving experts' weights")
    lb_reduce_grads = NotOffered("moving experts' weights")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = (
            "group num_bytes num_max_tokens_per_rank hidden num_topk use_fp8_dispatch "
            "lb_allocation_plan_or_num_bytes deterministic allow_hybrid_mode "
            "allow_multiple_reduction prefer_overlap_with_compute sl_idx num_allocated_qps "
            "num_cpu_timeout_secs num_gpu_timeout_secs explicitly_destroy"
        )
        arguments = dict(**_named(names, args), **kwargs)
        if plan := arguments.pop("lb_allocation_plan_or_num_bytes", 0):
            raise NotImplementedError(
                f"lb_allocation_plan_or_num_bytes={plan!r} is for moving experts' weights, which "
                "ll_ep does not offer; pass 0"
            )
        super().__init__(**arguments)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        """With `defer_epilogue=True` it returns only an event, whose `wait()` gives the rest."""
        names = (
            "x topk_idx topk_weights cumulative_local_expert_recv_stats num_experts "
            "num_max_tokens_per_rank expert_alignment num_sms num_qps previous_event "
            "async_with_compute_stream allocate_on_comm_stream handle do_handle_copy do_cpu_sync "
            "do_expand do_zero_padding use_tma_aligned_col_major_sf defer_epilogue"
        )
        return super().dispatch(**_named(names, args), **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        names = (
            "x handle topk_weights bias num_sms num_qps previous_event async_with_compute_stream "
            "allocate_on_comm_stream defer_epilogue"
        )
        return super().combine(**_named(names, args), **kwargs)
