"""Dispatch and combine as operators, which is how torch.compile sees them.

One operator starts a call, and another returns its result. Each claims to write to an `order`
tensor that all buffers share, so a compiler can neither drop a call nor change the sequence that
all ranks must keep. Arguments can only be tensors and plain values, so a key names the exchange.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._abi.formats import PLAIN
from .._abi.layout import HeapLayout
from .._abi.outputs import Form, OutputSpec, dense
from .._devices import outside_pools
from .batches import Batch
from .call import AT_ONCE, DEFERRED, Call
from .combine import Combine
from .dispatch import Dispatch
from .exchange import Exchange
from .options import CombineOptions, DispatchOptions, Pair, form_of
from .results import Handle, Pending

_LIBRARY = torch.library.Library("ll_ep", "FRAGMENT")
_EXCHANGES: "weakref.WeakValueDictionary[str, Exchange]" = weakref.WeakValueDictionary()
_STARTED: dict[tuple[torch.device, int], Pending[Any]] = {}  # by their tickets


def operator(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """`torch.library.custom_op` would do this too, but its wrappers cost 30 us a call."""
    schema = torch.library.infer_schema(function, mutates_args=["order"])
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ll_ep::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.ll_ep, name).default


def admit(exchange: Exchange) -> Tensor:
    """Lets operators find an exchange, and returns the `order` that they take."""
    _EXCHANGES[exchange.key] = exchange
    return _order_on(exchange.device)


@functools.cache
@torch.inference_mode(False)
def _order_on(device: torch.device) -> Tensor:
    order = outside_pools(device, lambda: torch.zeros(1, device=device))
    # What mark_static_address sets, without importing the compiler. CUDA graphs need it.
    order._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return order


def _ticket_for(order: Tensor, call: Call[Any]) -> Tensor:
    """A tensor that stands for the call. If an exception drops it, the call is dropped too."""
    ticket = torch.empty_like(order)
    name = (ticket.device, ticket.data_ptr())
    _STARTED[name] = call.pending()
    weakref.finalize(ticket.untyped_storage(), _STARTED.pop, name, None)
    return ticket


def _redeem(ticket: Tensor) -> Any:
    return _STARTED.pop((ticket.device, ticket.data_ptr())).wait()


def result_spec(
    exchange: Exchange, options: DispatchOptions, pair: Pair | None, bound: int | None
) -> OutputSpec:
    heap = exchange.layout
    form = form_of(options, pair, heap, exchange.kernels.formats)
    rows = None if bound is None else form.batch_rows(heap, bound)
    return OutputSpec(heap, exchange.device, len(exchange.experts), form, rows)


def _options(quant: str | None, layout: str, alignment: int, bound: int | None) -> DispatchOptions:
    """The compiler owns an operator's results, so none may lie in the heap."""
    return DispatchOptions(quant, layout, alignment, bound is not None, may_stay_in_place=False)


def _start_dispatch(
    order: Tensor,
    key: str,
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    global_scale: Tensor | None,
    expert_table: Tensor | None,
    quant: str | None,
    layout: str,
    alignment: int,
    bound: int | None,
    tag: int,
    async_op: bool,
) -> Tensor:
    options, rows = _options(quant, layout, alignment, bound), x if scales is None else (x, scales)
    inputs = (rows, topk_idx, topk_weights, global_scale, tag, expert_table)
    arguments = (_EXCHANGES[key], options, *inputs)
    call = Dispatch(*arguments) if bound is None else Batch(*arguments, bound=bound)
    return _ticket_for(order, call.start(DEFERRED if async_op else AT_ONCE))


def _finish_dispatch(
    order: Tensor,
    key: str,
    ticket: Tensor,
    data_dtype: torch.dtype | None,
    scale_dtype: torch.dtype | None,
    scale_width: int | None,
    quant: str | None,
    layout: str,
    alignment: int,
    bound: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result's parts, its plan, and its rounds' plans. Those that it lacks are empty.

    The arguments after the ticket only tell the compiler their sizes.
    """
    recv = _redeem(ticket)
    handle = recv._handle
    parts = (
        recv.x,
        recv.scales,
        recv._ids,
        recv._weights,
        handle.sources,
        handle.plan,
        handle.plans,
    )
    return tuple(order.new_empty(0) if part is None else part for part in parts)  # type: ignore[return-value]


def _fake_result(order: Tensor, key: str, ticket: Tensor, *form: Any) -> tuple[Tensor, ...]:
    exchange, heap, bound = _EXCHANGES[key], _EXCHANGES[key].layout, form[-1]
    pair = Pair(*form[:3]) if form[0] else None
    spec = result_spec(exchange, _options(*form[3:]), pair, bound)
    plan_bytes, plans = heap.plan.nbytes if bound is None else heap.round_plan_bytes, None
    if bound is not None and bound > heap.shape.max_tokens:
        plan_bytes = heap.plan.fixed_bytes
        plans = dense((heap.rounds(bound), heap.round_plan_bytes), torch.uint8)
    parts = (*spec.parts, dense((plan_bytes,), torch.uint8), plans)
    return tuple(part.allocate(order.device) if part else order.new_empty(0) for part in parts)


@functools.lru_cache(64)
def _spec_for_combine(
    heap: HeapLayout,
    device: torch.device,
    experts: int,
    layout: str,
    alignment: int,
    rows: int | None,
) -> OutputSpec:
    """The dispatch's format makes no difference to it."""
    return OutputSpec(heap, device, experts, Form(PLAIN, layout, alignment), rows)


def _start_combine(
    order: Tensor,
    key: str,
    y: Tensor,
    plan: Tensor,
    plans: Tensor | None,
    topk_weights: Tensor | None,
    tokens: int,
    layout: str,
    alignment: int,
    rows: int | None,
    reduce: str,
    quant: str | None,
    async_op: bool,
) -> Tensor:
    """`rows` are those of a batch's result."""
    exchange = _EXCHANGES[key]
    spec = _spec_for_combine(
        exchange.layout, exchange.device, len(exchange.experts), layout, alignment, rows
    )
    handle = Handle(key, spec, tokens, plan, exchange.runtime.stream())
    if plans is not None:
        handle.plans, handle.rounds = plans, len(plans)
    call = Combine(exchange, CombineOptions(reduce, quant), handle, y, topk_weights)
    return _ticket_for(order, call.start(DEFERRED if async_op else AT_ONCE))


def _finish_combine(order: Tensor, key: str, ticket: Tensor, plan: Tensor, tokens: int) -> Tensor:
    """Naming the plan keeps the compiler from reusing its memory sooner."""
    return _redeem(ticket)


def _fake_sums(order: Tensor, key: str, ticket: Tensor, plan: Tensor, tokens: int) -> Tensor:
    shape = _EXCHANGES[key].shape
    return order.new_empty((tokens, shape.hidden), dtype=shape.dtype)


def _fake_ticket(order: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(order)


start_dispatch = operator("start_dispatch", _start_dispatch, _fake_ticket)
finish_dispatch = operator("finish_dispatch", _finish_dispatch, _fake_result)
start_combine = operator("start_combine", _start_combine, _fake_ticket)
finish_combine = operator("finish_combine", _finish_combine, _fake_sums)
