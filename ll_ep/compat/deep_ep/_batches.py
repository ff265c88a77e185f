"""What normal mode and the elastic buffer both ask of the core, and how they read its results."""

from collections.abc import Callable
from typing import Any

import torch

from ..._abi.batch_outputs import BatchForm
from ..._abi.formats import PLAIN
from ..._abi.shape import round_up
from ..._arguments import check_alignment, choices_in, combine_request, rows_in
from ..._batch_arguments import SentRows, opaque_rows, values_in
from ..._core.batches import Batches
from ..._core.exchange import Exchange
from ..._core.handle import BatchHandle
from ..._core.requests import BatchRequest, Schedule
from ..._results import BatchReceived
from ..._tensors import for_kernel, strides_of

Combined = tuple[torch.Tensor, torch.Tensor | None]


def rows_of(exchange: Exchange, x: Any, in_columns: bool = False) -> SentRows:
    if isinstance(x, tuple):
        return opaque_rows(exchange, x, in_columns)
    return *rows_in(exchange, x, PLAIN), PLAIN, None


def request_for(
    exchange: Exchange, rows: SentRows, choices: tuple[Any, Any], layout: str, alignment: Any
) -> BatchRequest:
    data, scales, format_, given = rows
    check_alignment("packed", alignment, "expert_alignment")
    form = BatchForm(format_, layout, alignment, given, torch.int64, unweighted=layout == "packed")
    return BatchRequest(form, data, *choices_in(exchange, len(data), *choices), scales)


def received_x(recv: BatchReceived) -> Any:
    return recv.x if recv.scales is None else (recv.x, recv.scales)


def planned(batch: BatchHandle, name: str, on_host: bool = False) -> torch.Tensor:
    """One of the int32 arrays of a batch's summary."""
    summary: Any = batch.host_summary if on_host else batch.plan
    return batch.spec.plan[name].view(summary, torch.int32)


def aligned_counts(batch: BatchHandle) -> list[int]:
    """Each expert's rows, rounded up. Without a wait on the host there are none to give."""
    if batch.host_summary is None:
        return []
    counts = planned(batch, "counts", on_host=True)[: batch.spec.experts].tolist()
    return [round_up(count, batch.spec.alignment) for count in counts]


def begin_combine(
    batches: Batches,
    batch: BatchHandle,
    tensors: tuple[Any, Any, Any],  # x, topk_weights and bias
    schedule: Schedule,
    *,
    reduce: str,
    sums_weights: bool = False,  # over all ranks, and not only from the one that has the expert
    send_sms: int,
) -> Callable[[], Combined]:
    """Checks everything and sends. What it returns does the rest."""
    exchange, (x, weights, bias) = batches.exchange, tensors
    if reduce == "node" and not exchange.layout.topology.relays:
        reduce = "local"
    request = combine_request(exchange, batch, x, reduce=reduce, name="x")
    request.send_sms, biases = send_sms, _biases(exchange, batch, bias)
    values = None if weights is None else values_in(exchange, "topk_weights", weights, batch)
    if schedule.copies_inputs:
        biases = [each.clone() for each in biases]
    pending = batches.combine(request, schedule)

    def finish() -> Combined:
        out, home = pending.wait(), None
        if values is not None:  # peers are in the same call, so no error may come between
            home = batches.combine_weights(
                batch, values, Schedule(raises=False), sums_weights
            ).wait()
        return sum(biases, out.float()).to(out.dtype) if biases else out, home

    return finish


def _biases(exchange: Exchange, batch: BatchHandle, bias: Any) -> list[torch.Tensor]:
    shape, given = exchange.shape, bias if isinstance(bias, tuple | list) else [bias]
    form = ((batch.tokens, shape.hidden), (shape.dtype,), exchange.device, "[tokens, hidden]")
    return [for_kernel("bias", each, *form, strides_of(each)) for each in given if each is not None]
