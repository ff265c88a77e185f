"""Gradients of the plain calls. Dispatch and combine are each other's transpose.

A call is made as ever, and its result is then entered in autograd's graph. The backward passes are
calls too, which the ranks pair as they do any others.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._abi.constants import Payload, Purpose
from .._errors import Error
from .._tensors import aligned, unwrapped
from .batches import dispatch_again
from .choices import choices_of, first_choices, merged_weights, share_a_row
from .combine import Combine, combine_weights
from .exchange import Exchange
from .options import CombineOptions, DispatchOptions
from .results import Pending, Received, Trace
from .traced import outside_graph

_OUTPUT_GRADIENTS = DispatchOptions(purpose=Purpose.PLAIN_BACKWARD)
_ROW_GRADIENTS = CombineOptions(payload=Payload.ROW_GRADIENTS)
_QUANTIZED_ROWS = "quantized rows have no gradient; dispatch with quant=None, or pass x.detach()"


def needs_gradient(x: Any, weights: Any = None) -> bool:
    """`x` may be a pair, and either may be anything that the call will refuse."""
    if type(x) is tuple:
        return any(map(needs_gradient, (*x, weights)))
    return getattr(x, "requires_grad", False) or getattr(weights, "requires_grad", False)


@outside_graph
def dispatch(exchange: Exchange, call: Callable[[], Any], x: Any, weights: Any, out: Any) -> Any:
    """Makes the `call`, and returns its `Received` or its `Pending`."""
    with torch.no_grad():
        sent = call()
    # Copies are immune to what the caller does to the originals before a wait or a combine.
    parts = [_entered(part, isinstance(sent, Pending)) for part in _parts(x)]
    weights = _entered(weights, copies=True)

    def attach(recv: Received) -> Received:
        link, rows, scales, row_weights = _Dispatch.apply(exchange, recv, weights, *parts)
        if isinstance(out, Tensor) and rows.requires_grad:
            rows = out.copy_(rows)
        recv.x, recv.scales, recv._weights = rows, scales, row_weights
        refusing = functools.partial(_Refusal.apply, _QUANTIZED_ROWS)
        recv._trace = Trace(link, weights, refusing if needs_gradient(tuple(parts)) else None)
        return recv

    return _finishing(sent, attach)


@outside_graph
def combine(
    exchange: Exchange,
    call: Callable[[], Any],
    y: Any,
    recv: Received,
    weights: Any,
    quant: str | None,
    out: Tensor | None,
    async_op: bool,
) -> Any:
    trace = recv._trace
    y = _entered(y, copies=async_op or recv._handle.in_place)
    weights = _entered(weights, copies=True)
    with torch.no_grad():
        sent = call()
    if weights is None and trace and not recv._handle.spec.by_rank:
        weights = trace.weights
    inputs = (y, weights, trace and trace.link)

    def attach(sums: Tensor) -> Tensor:
        if quant:
            message = f"combine with quant={quant!r} has no gradient; train with quant=None"
            sums = _Refusal.apply(message, sums, *inputs)
        else:
            sums = _Combine.apply(exchange, recv, sums.detach(), *inputs)
        return sums if out is None else out.copy_(sums)

    return _finishing(sent, attach)


def refuse_weights(call: Callable[[], Any], values: Tensor) -> Any:
    """Makes a `call` of combine_weights."""
    with torch.no_grad():
        sent = call()
    message = "combine_weights has no gradient; pass values.detach()"
    return _finishing(sent, lambda sums: _Refusal.apply(message, sums, values))


def _parts(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def _entered(given: Any, copies: bool) -> Any:
    """An argument as autograd is to know it. The call itself refuses what is no tensor."""
    tensor = unwrapped("an argument", given, differentiable=True)
    return tensor.clone() if copies and isinstance(tensor, Tensor) else tensor


def _finishing(sent: Any, attach: Callable[[Any], Any]) -> Any:
    if isinstance(sent, Pending):
        return Pending(torch.enable_grad()(lambda: attach(sent.wait())), sent.wait)
    return attach(sent)


def _unused_rows(recv: Received) -> Tensor:
    """Bool `[*rows, 1]`."""
    if recv.topk_idx is not None:
        return (recv.topk_idx < 0).all(1, keepdim=True)
    if recv.expert_ids is not None:
        return recv.expert_ids[:, None] < 0
    rows = torch.arange(recv.x.shape[1], device=recv.x.device)
    return (rows >= recv.counts[:, None])[..., None]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, result: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.message = message
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise Error(ctx.message)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, recv: Received, weights: Tensor | None, *x: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Unused rows become zeros, or they would spoil the gradients of the experts' weights."""
        ctx.exchange, ctx.handle = exchange, recv._handle.without_slots()
        ctx.is_quantized, ctx.choices = recv.scales is not None, recv.topk_idx
        rows, scales, unused = recv.x, recv.scales, _unused_rows(recv)
        if recv._handle.in_place:  # autograd may keep them for longer than the heap does
            rows, scales = rows.clone(), None if scales is None else scales.clone()
        if scales is None:
            rows.masked_fill_(unused, 0)
        else:
            scales = scales.detach()
        rows = rows.detach()
        if recv.topk_weights is not None:
            row_weights = recv.topk_weights.clone()
        else:
            row_weights = recv.row_weights.masked_fill(unused[..., 0], 0)  # type: ignore[union-attr]
        constants = [] if any(ctx.needs_input_grad[3:]) else [rows, scales]
        constants += [] if ctx.needs_input_grad[2] else [row_weights]
        ctx.mark_non_differentiable(*(part for part in constants if part is not None))
        return row_weights.new_zeros(()), rows, scales, row_weights

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, link: Tensor, grad_rows: Tensor, scales: Any, grad_row_weights: Tensor
    ) -> tuple[Tensor | None, ...]:
        exchange, handle, by_rank = ctx.exchange, ctx.handle, ctx.handle.spec.by_rank
        grad_x: list[Tensor | None] = [None] * len(ctx.needs_input_grad[3:])
        grad_weights, ids = None, choices_of(exchange, handle)[0]
        if any(ctx.needs_input_grad[3:]):
            if ctx.is_quantized:
                raise Error(_QUANTIZED_ROWS)
            once = None if by_rank else first_choices(ids)
            call = Combine(exchange, _ROW_GRADIENTS, handle, _for_kernel(grad_rows), once)
            grad_x = [call.start().outcome()]
        if ctx.needs_input_grad[2]:
            values = grad_row_weights.where(ctx.choices >= 0, 0) if by_rank else grad_row_weights
            payload = Payload.WEIGHT_GRADIENTS
            call = combine_weights(exchange, handle, _for_kernel(values), by_rank, payload)
            grad_weights = call.start().outcome()
            if not by_rank:  # a row's weight is the mean of its choices'
                grad_weights /= share_a_row(ids).sum(2)
        return None, None, grad_weights, *grad_x


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        exchange: Exchange,
        recv: Received,
        sums: Tensor,
        y: Tensor,
        weights: Tensor | None,
        link: Tensor | None,
    ) -> Tensor:
        ctx.exchange, ctx.handle = exchange, recv._handle.without_slots()
        ctx.save_for_backward(y if needs_gradient(weights) else None, weights, _unused_rows(recv))
        return sums.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        exchange, handle, (y, weights, unused) = ctx.exchange, ctx.handle, ctx.saved_tensors
        ids, dispatched = choices_of(exchange, handle)
        weights = dispatched if weights is None else weights
        merged = merged_weights(ids, weights)
        again = dispatch_again(exchange, _OUTPUT_GRADIENTS, _for_kernel(grad_out), handle, merged)
        back = again.start().outcome()
        grad_y, grad_weights = back.x, None
        if back.row_weights is not None:  # by rank, the experts' side has applied the weights
            grad_y = (grad_y * back.row_weights[..., None]).to(grad_y.dtype)
        if y is not None:
            values = (y.float() * back.x).sum(-1)
            call = combine_weights(exchange, handle, values, payload=Payload.WEIGHT_GRADIENTS)
            grad_weights = call.start().outcome()
        return None, None, None, grad_y.masked_fill(unused, 0), grad_weights, None


def _for_kernel(gradient: Tensor) -> Tensor:
    return aligned(unwrapped("the gradient", gradient).contiguous())
