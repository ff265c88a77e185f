"""What the results of calls take, without making any."""

import torch

from .._abi.formats import FORMATS
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec
from .options import DispatchOptions, check_bound, form_of


def result_bytes(heap: HeapLayout, options: DispatchOptions, bound: int | None) -> int:
    """On the rank with the most experts. A batch has a bound."""
    form = form_of(options, None, heap, FORMATS.values())
    rows, plans = None, heap.plan.nbytes
    if bound is not None:
        bound = check_bound(bound)
        rows, rounds = form.batch_rows(heap, bound), heap.rounds(bound)
        plans = rounds * heap.round_plan_bytes + (rounds > 1) * heap.plan.fixed_bytes
    parts = OutputSpec(heap, torch.device("meta"), heap.local_experts, form, rows).parts
    if form.layout == "rank" and "rank" in heap.in_place:
        parts = parts[2:]  # type: ignore[assignment]
    return plans + sum(part.nbytes for part in parts if part)
