"""The calls as torch.compile traces them. The operators check their tensors when they run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import Error
from . import operators
from .exchange import Exchange
from .options import CombineOptions, DispatchOptions, Pair
from .results import Handle, Pending, Received

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graph(function: Function) -> Function:
    """torch.compile breaks its graph there. Its own `disable` would import the compiler now."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling()
        return (torch.compiler.disable(function) if is_traced else function)(*args, **kwargs)

    # torch.compile limits the variants of each code object, so the wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def dispatch(
    exchange: Exchange,
    order: Tensor,
    options: DispatchOptions,
    x: Any,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    global_scale: Tensor | None,
    tag: int,
    expert_table: Tensor | None,
    out: Any,
    bound: int | None,
    async_op: bool,
) -> Received | Pending[Received]:
    pair = Pair.of(x) if isinstance(x, tuple) else None
    key, spec = exchange.key, operators.result_spec(exchange, options, pair, bound)
    data, scales = x if pair else (x, None)
    form = (options.quant, options.layout, options.alignment, bound)
    tensors = (data, scales, topk_idx, topk_weights, global_scale, expert_table)
    ticket = operators.start_dispatch(order, key, *tensors, *form, tag, async_op)

    def receive() -> Received:
        dtypes = pair or (None, None, None)
        *parts, plan, plans = operators.finish_dispatch(order, key, ticket, *dtypes, *form)
        parts = [part if has else None for part, has in zip(parts, spec.parts, strict=True)]
        if out is not None:
            for i, given in enumerate(out if isinstance(out, tuple) else (out,)):
                parts[i] = given.copy_(parts[i])
        handle = Handle(key, spec, data.shape[0], plan, is_scaled=global_scale is not None)
        if bound is not None:
            handle.bound, handle.sources = bound, parts[-1]
            if plans.ndim == 2:
                handle.plans, handle.rounds = plans, plans.shape[0]
        return Received(handle, parts)

    return Pending(receive) if async_op else receive()


def combine(
    exchange: Exchange,
    order: Tensor,
    options: CombineOptions,
    handle: Handle,
    y: Tensor,
    topk_weights: Tensor | None,
    out: Tensor | None,
    async_op: bool,
) -> Tensor | Pending[Tensor]:
    if handle.in_place:
        raise Error("recv is in place", "combine it outside torch.compile, or dispatch inside too")
    key, spec, plan, plans = exchange.key, handle.spec, handle.plan, handle.plans
    form = (spec.layout, spec.form.alignment, spec.rows[0] if spec.is_batch else None)
    how = (options.reduce, options.quant, async_op)
    ticket = operators.start_combine(
        order, key, y, plan, plans, topk_weights, handle.tokens, *form, *how
    )

    def receive() -> Tensor:
        read = plan if plans is None else plans
        sums = operators.finish_combine(order, key, ticket, read, handle.tokens)
        return sums if out is None else out.copy_(sums)

    return Pending(receive) if async_op else receive()
