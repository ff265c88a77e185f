"""What normal mode and the elastic buffer both ask of the core, and how they read its results."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._abi.shape import round_up
from ..._calls import (
    Combine,
    CombineOptions,
    DispatchOptions,
    Exchange,
    Handle,
    Received,
    Schedule,
    combine_weights,
)
from ..._calls.options import check_alignment
from ..._tensors import aligned, for_kernel, strides_of

Combined = tuple[torch.Tensor, torch.Tensor | None]


def options_for(
    x: Any, layout: str = "dense", alignment: Any = 1, in_columns: bool = False, **others: Any
) -> DispatchOptions:
    """`others` are further fields."""
    check_alignment("expert_alignment", alignment)
    quant = "opaque" if isinstance(x, tuple) else None
    own = {"is_batch": True, "like_deep_ep": True, "scales_in_columns": bool(in_columns)}
    return DispatchOptions(quant, layout, alignment, **own, **others)  # type: ignore[arg-type]


def received_x(recv: Received) -> Any:
    return recv.x if recv.scales is None else (recv.x, recv.scales)


def aligned_counts(batch: Handle) -> list[int]:
    """Each expert's rows, rounded up. Without a wait on the host there are none to give."""
    if batch.host_summary is None:
        return []
    counts = batch.spec.plan["counts"].view(batch.host_summary, torch.int32).tolist()
    return [round_up(count, batch.spec.form.alignment) for count in counts[: batch.spec.experts]]


def tokens_up_to_each_rank(batch: Handle) -> list[int]:
    """The running total of the tokens from each rank, for a batch that the host has waited for."""
    assert batch.host_summary is not None
    return batch.spec.plan["next_rows"].view(batch.host_summary, torch.int32)[-1, 1:].tolist()


def exchange_named(key: str, exchanges: Mapping[Any, Exchange]) -> Exchange:
    if (exchange := exchanges.get(key)) is None:
        raise ValueError("handle is from another buffer; use it on the one that returned it")
    return exchange


def marked(index: torch.Tensor, size: int) -> torch.Tensor:
    """Bool `[T, size]`: which values each row names. Those outside the range name none."""
    marks = index.new_zeros((len(index), size + 1), dtype=torch.bool)
    return marks.scatter_(1, index.where(index >= 0, size).clamp(max=size), True)[:, :size]


def begin_combine(
    exchange: Exchange,
    batch: Handle,
    x: Any,
    topk_weights: Any,
    bias: Any,
    options: CombineOptions,
    schedule: Schedule,
    sums_weights: bool = False,  # over all ranks, and not only from the one that has the expert
) -> Callable[[], Combined]:
    """Checks everything and sends. What it returns does the rest."""
    if options.reduce == "node" and not exchange.layout.topology.has_put_peers:  # one node
        options = options._replace(reduce="local")
    combine = Combine(exchange, options, batch, x, name="x")
    biases, values = [] if bias is None else _biases(exchange, batch, bias), topk_weights
    if values is not None:
        form = (batch.spec.labels, (torch.float32,), exchange.device, "recv_topk_weights'")
        values = aligned(for_kernel("topk_weights", values, *form))
    if schedule.copies_inputs:
        biases = [each.clone() for each in biases]
    call = combine.start(schedule)
    receive = call.pending().wait if schedule.deferred else call.outcome

    def finish() -> Combined:
        out, home = receive(), None
        if values is not None:  # peers are in the same call, so no error may come between
            returning = combine_weights(exchange, batch, values, sums_weights)
            home = returning.start(Schedule(raises=False)).outcome()
        return sum(biases, out.float()).to(out.dtype) if biases else out, home

    return finish


def _biases(exchange: Exchange, batch: Handle, bias: Any) -> list[torch.Tensor]:
    shape, given = exchange.shape, bias if isinstance(bias, tuple | list) else [bias]
    form = ((batch.tokens, shape.hidden), (shape.dtype,), exchange.device, "[tokens, hidden]")
    return [for_kernel("bias", each, *form, strides_of(each)) for each in given if each is not None]
