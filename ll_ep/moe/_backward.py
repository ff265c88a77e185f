"""The layer's gradients. Dispatch and combine are each other's transpose.

The experts run again, so the forward pass keeps only its inputs and loses none of its speed.
Every rank makes the same calls here, whichever gradients it needs. It goes a chunk at a time, which
bounds the memory that autograd takes and fixes the order in which parameters' gradients are summed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._abi.constants import Purpose
from .._calls import Batch, DispatchOptions, Received
from .._calls.choices import choices_of, first_choices, merged_weights
from .._errors import Error
from .._tensors import unwrapped
from ._round_trips import RoundTrips
from ._shards import follow_maps
from ._training.replicas import require_no_replicas
from ._training.tensor import local

_INPUTS = DispatchOptions(layout="packed", is_batch=True, purpose=Purpose.LAYER_INPUTS)


def _through_experts(
    experts: nn.Module, parameters: Sequence[Tensor], recv: Received, back: Any
) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
    """The gradients of the rows' weights, of the rows, and twice over of the parameters."""
    unused = back.expert_ids[:, None] < 0
    grad_y = (back.x * back.row_weights[:, None]).to(back.x.dtype).masked_fill_(unused, 0)
    # A hook on a parameter itself would run here, and again for the total.
    names: dict[Tensor, str] = {each: name for name, each in experts.named_parameters()}
    twins: dict[str, Tensor] = {names[p]: nn.Parameter(local(p).detach()) for p in parameters}
    with torch.enable_grad():
        rows = recv.x.masked_fill_(unused, 0).requires_grad_()
        y = torch.func.functional_call(experts, twins, ((rows, None), recv, None))
    # A module that keeps a reference of its own to a parameter uses that, and not the twin.
    inputs = [rows, *twins.values(), *parameters]
    grads: Sequence[Tensor | None] = [None] * len(inputs)
    if y.requires_grad:  # it does not if no row came
        grads = torch.autograd.grad(y, inputs, grad_y, allow_unused=True)
    grad_rows = torch.zeros_like(rows) if grads[0] is None else grads[0].contiguous()
    return (y.detach().float() * back.x).sum(1), grad_rows, grads[1:]


def _chunk_gradients(
    trips: RoundTrips,
    experts: nn.Module,
    parameters: Sequence[Tensor],
    chunk: Sequence[Tensor],
    first: int,
    expert_table: Tensor | None,
) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
    x, ids, weights, grad_out = chunk
    exchange = trips.exchange
    again = Batch(exchange, _INPUTS, x, ids, tag=trips.tag, bound=exchange.shape.max_tokens)
    again.first_token, again.expert_table = first, expert_table  # that of the forward pass
    recv = trips.result_of(again)
    chosen, _ = choices_of(exchange, recv._handle)  # after the expert map
    back = trips.dispatch_gradients(grad_out, recv, merged_weights(chosen, weights))
    computed = trips.attempt(_through_experts, experts, parameters, recv, back)
    # After a failure the combines still go out, and tell the peers of it.
    grad_row_weights, grad_rows, grads = computed or (None, None, [])
    grad_x = trips.combine(recv, grad_rows, first_choices(chosen)).outcome()
    return grad_x, trips.combine_weights(recv, grad_row_weights), grads


class Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Any, run: Callable[[], tuple[Tensor, int]], *tensors: Tensor
    ) -> Tensor:
        """`tensors` are x, the ids, the weights and the experts' parameters."""
        out, ctx.chunks = run()
        table = layer._expert_table
        # The next layer may set another map.
        ctx.expert_table = None if table is None else table.clone()
        ctx.layer, ctx.parameters = layer, tensors[3:]
        ctx.moves = layer._moves
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.moves != ctx.layer._moves:
            raise Error("the experts have moved since the forward pass; run that again")
        grad_out = unwrapped("the gradient", grad_out).contiguous()
        layer, inputs = ctx.layer, (*ctx.saved_tensors[:3], grad_out)
        if layer.quant is not None:
            raise Error(f"quant={layer.quant!r} has no gradient; train with quant=None")
        if ctx.parameters:
            follow_maps(layer.experts)
        size, totals = layer.buffer.max_tokens, [torch.zeros_like(p) for p in ctx.parameters]
        by_chunk = []
        with RoundTrips(layer.buffer, layer.tag) as trips:
            if ctx.parameters:
                trips.attempt(require_no_replicas, ctx.expert_table)
            for first in range(0, ctx.chunks * size, size):
                chunk = [tensor[first : first + size] for tensor in inputs]
                *own, grads = _chunk_gradients(
                    trips, layer.experts, ctx.parameters, chunk, first, ctx.expert_table
                )
                by_chunk.append(own)
                for total, grad in zip(itertools.cycle(totals), grads):
                    total += 0 if grad is None else grad
        grad_x, grad_weights = map(torch.cat, zip(*by_chunk, strict=True))
        return None, None, grad_x, None, grad_weights, *totals
