"""Dispatch and combine as operators, which is how torch.compile sees them.

Each runs the eager call. Each also claims to write to an `order` tensor that all buffers share,
so a compiler can neither drop a call nor change the sequence that all ranks must keep.
"""

import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._abi.formats import format_named
from .._abi.outputs import OutputSpec
from .._core.handle import Handle
from .._core.kernels import Kernels
from .._results import Pending, Received
from .._version import __version__

if TYPE_CHECKING:
    from .._buffer import Buffer

_KEYS = itertools.count()
_PORTS: "weakref.WeakValueDictionary[str, Port]" = weakref.WeakValueDictionary()


@functools.cache
@torch.inference_mode(False)
def _order_on(device: torch.device) -> Tensor:
    order = torch.zeros(1, device=device)
    # What mark_static_address sets, without importing the compiler. CUDA graphs need it.
    order._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return order


class Port:
    """What operators, whose arguments are tensors and numbers, need of a buffer."""

    def __init__(self, buffer: "Buffer", end: Kernels) -> None:
        # The sizes of results follow from the key, as the compiler's cache on disk assumes.
        self.key = f"{next(_KEYS)} {__version__} {end.shape} {len(end.experts)}"
        self.buffer = weakref.proxy(buffer)
        self.order = _order_on(end.device)
        self._sent: dict[int, tuple[Tensor, Pending[Any]]] = {}
        _PORTS[self.key] = self

    def spec(self, quant: str | None, layout: str, alignment: int) -> OutputSpec:
        return self.buffer._kernels.spec(format_named(quant), layout, alignment)

    def ticket_for(self, pending: Pending[Any]) -> Tensor:
        ticket = torch.empty_like(self.order)
        self._sent[ticket.data_ptr()] = ticket, pending
        return ticket

    def redeem(self, ticket: Tensor) -> Any:
        result = self._sent[ticket.data_ptr()][1].wait()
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
) -> Tensor:
    port = _PORTS[key]
    out = None
    if layout == "rank":  # the compiler owns an operator's results, so they cannot be in the heap
        data, own_scales = (each() for each in port.spec(quant, layout, alignment).allocators[:2])
        out = data if own_scales is None else (data, own_scales)
    rows = x if scales is None else (x, scales)
    options = {"quant": quant, "global_scale": global_scale, "layout": layout, "out": out}
    pending = port.buffer.dispatch(
        rows, topk_idx, topk_weights, **options, alignment=alignment, async_op=True
    )
    return port.ticket_for(pending)


@torch.library.custom_op("ll_ep::dispatch_receive", mutates_args=["order"])
def dispatch_receive(
    order: Tensor, key: str, ticket: Tensor, quant: str | None, layout: str, alignment: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The plan, data, scales, ids and weights. Those that the result lacks are empty."""
    recv = _PORTS[key].redeem(ticket)
    ids = recv.expert_ids if recv.topk_idx is None else recv.topk_idx
    optional = (recv.scales, ids, recv.topk_weights)
    scales, ids, weights = (order.new_empty(0) if part is None else part for part in optional)
    return recv._call.plan, recv.x, scales, ids, weights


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
    buffer, spec = port.buffer, port.spec(dispatch_quant, layout, alignment)
    call = Handle(key, spec, tokens, plan, buffer._kernels.runtime.stream())
    if deferred and topk_weights is not None:  # the compiler may reuse theirs before the receive
        topk_weights = topk_weights.clone()
    options = {"reduce": reduce, "quant": quant, "async_op": True}
    return port.ticket_for(buffer.combine(y, Received(call, [None] * 4), topk_weights, **options))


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
    shape = _PORTS[key].buffer._kernels.shape
    return order.new_empty((tokens, shape.hidden), dtype=shape.dtype)
