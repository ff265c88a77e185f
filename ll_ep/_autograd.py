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

from ._abi.constants import Payload, Purpose
from ._abi.formats import PLAIN
from ._batch_arguments import again_request
from ._core.batches import Batches
from ._core.choices import choices_of, first_choices, merged_weights, share_a_row
from ._core.handle import BatchHandle, Handle
from ._core.requests import CombineRequest, DispatchRequest, Identity
from ._errors import Error
from ._results import Pending, Received, Trace
from ._tensors import aligned, unwrapped

_BACKWARD = Identity(purpose=Purpose.PLAIN_BACKWARD)
_QUANTIZED_ROWS = "quantized rows have no gradient; dispatch with quant=None, or pass x.detach()"


def needs_gradient(*arguments: Any) -> bool:
    """Each is a tensor, a pair of them, or anything else."""
    for each in arguments:
        if needs_gradient(*each) if type(each) is tuple else getattr(each, "requires_grad", False):
            return True
    return False


def dispatch(batches: Batches, call: Callable[[], Any], x: Any, weights: Any, out: Any) -> Any:
    """Makes the `call`, and returns its `Received` or its `Pending`."""
    with torch.no_grad():
        sent = call()
    # Copies are immune to what the caller does to the originals before a wait or a combine.
    parts = [_entered(part, isinstance(sent, Pending)) for part in _parts(x)]
    weights = _entered(weights, copies=True)

    def attach(recv: Received) -> Received:
        link, rows, scales, row_weights = _Dispatch.apply(batches, recv, weights, *parts)
        if isinstance(out, Tensor) and rows.requires_grad:
            rows = out.copy_(rows)
        recv._attach(rows, scales, row_weights)
        refusing = functools.partial(_Refusal.apply, _QUANTIZED_ROWS)
        recv._trace = Trace(link, weights, refusing if needs_gradient(*parts) else None)
        return recv

    return _finishing(sent, attach)


def combine(
    batches: Batches,
    call: Callable[[], Any],
    y: Any,
    recv: Received,
    weights: Any,
    options: tuple[str | None, Tensor | None, bool],  # quant, out and async_op
) -> Any:
    (quant, out, is_deferred), trace = options, recv._trace
    y = _entered(y, copies=is_deferred or recv._handle.in_place)
    weights = _entered(weights, copies=True)
    with torch.no_grad():
        sent = call()
    if weights is None and trace and not recv._spec.by_rank:
        weights = trace.weights
    inputs = (y, weights, trace and trace.link)

    def attach(sums: Tensor) -> Tensor:
        if quant:
            message = f"combine with quant={quant!r} has no gradient; train with quant=None"
            sums = _Refusal.apply(message, sums, *inputs)
        else:
            sums = _Combine.apply(batches, recv, sums.detach(), *inputs)
        return sums if out is None else out.copy_(sums)

    return _finishing(sent, attach)


def combine_weights(call: Callable[[], Any], values: Tensor) -> Any:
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
        return Pending(torch.enable_grad()(lambda: attach(sent.wait())))
    return attach(sent)


def _without_slots(handle: Handle) -> Handle:
    """The backward pass has nothing in place."""
    if isinstance(handle, BatchHandle):
        return handle
    return Handle(handle.owner, handle.spec, handle.tokens, handle.plan, handle.stream)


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
        ctx: Any, batches: Batches, recv: Received, weights: Tensor | None, *x: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Unused rows become zeros, or they would spoil the gradients of the experts' weights."""
        ctx.batches, ctx.handle = batches, _without_slots(recv._handle)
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
        batches, handle, by_rank = ctx.batches, ctx.handle, ctx.handle.spec.by_rank
        grad_x: list[Tensor | None] = [None] * len(ctx.needs_input_grad[3:])
        grad_weights, ids = None, choices_of(batches.exchange, handle)[0]
        if any(ctx.needs_input_grad[3:]):
            if ctx.is_quantized:
                raise Error(_QUANTIZED_ROWS)
            once = None if by_rank else first_choices(ids)
            request = CombineRequest(handle, _for_kernel(grad_rows), once, by_token=by_rank)
            request.payload = Payload.ROW_GRADIENTS
            grad_x = [batches.combine(request).wait()]
        if ctx.needs_input_grad[2]:
            values = grad_row_weights.where(ctx.choices >= 0, 0) if by_rank else grad_row_weights
            grad_weights = batches.combine_weights(
                handle, _for_kernel(values), sums_ranks=by_rank, payload=Payload.WEIGHT_GRADIENTS
            ).wait()
            if not by_rank:  # a row's weight is the mean of its choices'
                grad_weights /= share_a_row(ids).sum(2)
        return None, None, grad_weights, *grad_x


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        batches: Batches,
        recv: Received,
        sums: Tensor,
        y: Tensor,
        weights: Tensor | None,
        link: Tensor | None,
    ) -> Tensor:
        ctx.batches, ctx.handle = batches, _without_slots(recv._handle)
        ctx.save_for_backward(y if needs_gradient(weights) else None, weights, _unused_rows(recv))
        return sums.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        batches, handle, (y, weights, unused) = ctx.batches, ctx.handle, ctx.saved_tensors
        ids, dispatched = choices_of(batches.exchange, handle)
        weights = dispatched if weights is None else weights
        merged = merged_weights(ids, weights)
        back = _send_again(batches, handle, _for_kernel(grad_out), ids, merged)
        grad_y, grad_weights = back.x, None
        if back.row_weights is not None:  # by rank, the experts' side has applied the weights
            grad_y = (grad_y * back.row_weights[..., None]).to(grad_y.dtype)
        if y is not None:
            values = (y.float() * back.x).sum(-1)
            payload = Payload.WEIGHT_GRADIENTS
            grad_weights = batches.combine_weights(handle, values, payload=payload).wait()
        return None, None, None, grad_y.masked_fill(unused, 0), grad_weights, None


def _for_kernel(gradient: Tensor) -> Tensor:
    return aligned(unwrapped("the gradient", gradient).contiguous())


def _send_again(
    batches: Batches, origin: Handle, x: Tensor, ids: Tensor, weights: Tensor
) -> Received:
    exchange = batches.exchange
    if isinstance(origin, BatchHandle):
        request = again_request(exchange, x, origin, weights)
        request.identity = _BACKWARD
        return batches.dispatch(request).wait()
    spec = exchange.spec(PLAIN, origin.spec.layout, origin.spec.alignment)
    return exchange.repeat(DispatchRequest(spec, x, ids, weights, identity=_BACKWARD), origin)
