"""The calls as torch.compile traces them. The operators check their arguments when they run."""

from typing import Any

import torch

from .. import _arguments
from .._abi.outputs import OutputSpec
from .._core.handle import Handle
from .._errors import Error
from .._results import Pending, Received
from . import operators
from .operators import Port


def dispatch(
    port: Port,
    x: Any,
    choices: tuple[torch.Tensor, torch.Tensor | None],
    quant: str | None,
    global_scale: torch.Tensor | None,
    layout: str,
    alignment: int,
    out: Any,
    tag: int,
) -> Pending[Received]:
    _arguments.check_layout(layout, alignment)
    format_ = _arguments.format_of(x, quant)
    data, scales = x if isinstance(x, tuple) else (x, None)
    exchange = port.exchange
    experts = len(exchange.experts)
    spec = OutputSpec(exchange.layout, exchange.device, experts, format_, layout, alignment)
    place, placement = (port.order, port.key), (format_.name, layout, alignment)
    ticket = operators.dispatch_send(*place, data, scales, *choices, global_scale, *placement, tag)

    def receive() -> Received:
        plan, *parts = operators.dispatch_receive(*place, ticket, *placement)
        tensors = [part if has else None for part, has in zip(parts, spec.parts, strict=True)]
        if out is not None:
            for i, given in enumerate(out if isinstance(out, tuple) else (out,)):
                tensors[i] = given.copy_(tensors[i])
        handle = Handle(port.key, spec, data.shape[0], plan, scaled=global_scale is not None)
        return Received(handle, tensors)

    return Pending(receive)


def combine(
    port: Port,
    y: torch.Tensor,
    handle: Handle,
    topk_weights: torch.Tensor | None,
    options: tuple[str, str | None, bool],
    out: torch.Tensor | None,
) -> Pending[torch.Tensor]:
    """`options` are reduce, quant and async_op."""
    if handle.in_place:
        raise Error("recv is in place; combine it outside torch.compile, or dispatch inside too")
    spec, place, plan = handle.spec, (port.order, port.key), handle.plan
    placement = (spec.format.name, spec.layout, spec.alignment)
    ticket = operators.combine_send(
        *place, y, plan, topk_weights, handle.tokens, *placement, *options
    )

    def receive() -> torch.Tensor:
        sums = operators.combine_receive(*place, ticket, plan, handle.tokens)
        return sums if out is None else out.copy_(sums)

    return Pending(receive)
