"""Dispatch and combine as operators, which is how torch.compile sees them.

Each runs one half of a call. Each also claims to write to an `order` tensor that all buffers share,
so a compiler can neither drop a call nor change the sequence that all ranks must keep.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from .._abi.formats import format_named
from .._abi.outputs import OutputSpec
from .._arguments import combine_request, dispatch_request, identity_for
from .._core.exchange import Exchange
from .._core.handle import Handle
from .._core.order import Call
from .._core.requests import BORROWING, DEFERRED
from .._devices import outside_pools
from .._results import Pending

_PORTS: "weakref.WeakValueDictionary[str, Port]" = weakref.WeakValueDictionary()


@functools.cache
@torch.inference_mode(False)
def _order_on(device: torch.device) -> Tensor:
    order = outside_pools(device, lambda: torch.zeros(1, device=device))
    # What mark_static_address sets, without importing the compiler. CUDA graphs need it.
    order._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return order


class Port:
    """An exchange as operators reach it, whose arguments can only be tensors and plain values."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.key, self.order = exchange, exchange.key, _order_on(exchange.device)
        self._sent: dict[int, Pending[Any]] = {}
        _PORTS[self.key] = self

    def spec(self, quant: str | None, layout: str, alignment: int) -> OutputSpec:
        return self.exchange.spec(format_named(quant), layout, alignment)

    def ticket_for(self, call: Call[Any]) -> Tensor:
        """A tensor that stands for the call. If an exception drops it, the call is dropped too."""
        ticket = torch.empty_like(self.order)
        self._sent[ticket.data_ptr()] = self.exchange.pending(call)
        weakref.finalize(ticket.untyped_storage(), self._sent.pop, ticket.data_ptr(), None)
        return ticket

    def redeem(self, ticket: Tensor) -> Any:
        result = self._sent[ticket.data_ptr()].wait()
        del self._sent[ticket.data_ptr()]
        return result


@torch.library.custom_op("ll_ep::dispatch_send", mutates_args=["order"])
def dispatch_send(
    order: Tensor,
    key: str,
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    global_scale: Tensor | None,
    quant: str | None,
    layout: str,
    alignment: int,
    tag: int,
) -> Tensor:
    port, rows = _PORTS[key], x if scales is None else (x, scales)
    request = dispatch_request(
        port.exchange, rows, topk_idx, topk_weights, quant, global_scale, layout, alignment
    )
    request.identity = identity_for(tag)
    request.may_stay_in_place = False  # the compiler owns an operator's results
    return port.ticket_for(port.exchange.dispatch(request, DEFERRED))


@torch.library.custom_op("ll_ep::dispatch_receive", mutates_args=["order"])
def dispatch_receive(
    order: Tensor, key: str, ticket: Tensor, quant: str | None, layout: str, alignment: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The plan, data, scales, ids and weights. Those that the result lacks are empty."""
    recv = _PORTS[key].redeem(ticket)
    ids = recv.expert_ids if recv.topk_idx is None else recv.topk_idx
    optional = (recv.scales, ids, recv.topk_weights)
    scales, ids, weights = (order.new_empty(0) if part is None else part for part in optional)
    return recv._handle.plan, recv.x, scales, ids, weights


@torch.library.custom_op("ll_ep::combine_send", mutates_args=["order"])
def combine_send(
    order: Tensor,
    key: str,
    y: Tensor,
    plan: Tensor,
    topk_weights: Tensor | None,
    tokens: int,
    dispatch_quant: str | None,
    layout: str,
    alignment: int,
    reduce: str,
    quant: str | None,
    deferred: bool,
) -> Tensor:
    port = _PORTS[key]
    exchange, spec = port.exchange, port.spec(dispatch_quant, layout, alignment)
    handle = Handle(key, spec, tokens, plan, exchange.runtime.stream())
    request = combine_request(exchange, handle, y, topk_weights, reduce, quant)
    return port.ticket_for(exchange.combine(request, DEFERRED if deferred else BORROWING))


@torch.library.custom_op("ll_ep::combine_receive", mutates_args=["order"])
def combine_receive(order: Tensor, key: str, ticket: Tensor, plan: Tensor, tokens: int) -> Tensor:
    """Naming the plan keeps the compiler from reusing its memory sooner."""
    return _PORTS[key].redeem(ticket)


@dispatch_send.register_fake
@combine_send.register_fake
def _(order: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(order)


@dispatch_receive.register_fake
def _(order: Tensor, key: str, ticket: Tensor, *placement: Any) -> tuple[Tensor, ...]:
    spec = _PORTS[key].spec(*placement)
    plan = order.new_empty(spec.plan.nbytes, dtype=torch.uint8)
    return plan, *(
        part.allocate(order.device) if part else order.new_empty(0) for part in spec.parts
    )


@combine_receive.register_fake
def _(order: Tensor, key: str, ticket: Tensor, plan: Tensor, tokens: int) -> Tensor:
    shape = _PORTS[key].exchange.shape
    return order.new_empty((tokens, shape.hidden), dtype=shape.dtype)
