"""What a plug-in knows about a call, and DeepEP's arguments cannot say."""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .._abi.constants import SLOTS
from .._calls import Combine, CombineOptions, Dispatch, Exchange, Handle
from ..compat.deep_ep._translation import Translation

ROUTER_WEIGHTS: ContextVar[torch.Tensor | None] = ContextVar("router weights", default=None)
# The engine does nothing between the call and its hook, so the call can be one kernel.
AT_ONCE = ContextVar("at once", default=False)
TAG = ContextVar("tag", default=0)  # of the layer that is running


@contextlib.contextmanager
def telling(fact: ContextVar[Any], value: Any) -> Iterator[None]:
    token = fact.set(value)
    try:
        yield
    finally:
        fact.reset(token)


class SummingTranslation(Translation):
    """The weights travel with the tokens, so that outputs can be summed before they return."""

    def __init__(self, exchange: Exchange, by_node: bool) -> None:
        super().__init__(exchange)
        self.options = CombineOptions(
            "node" if by_node and exchange.layout.topology.relays else "local"
        )
        self._sent_weights: deque[torch.Tensor] = deque(maxlen=SLOTS)

    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        quant: str | None,
        global_scale: Any,
        tag: int,
        weights: Any = None,
    ) -> Dispatch:
        if (weights := ROUTER_WEIGHTS.get()) is None:
            raise _cannot_sum("dispatches without its router weights")
        call = super().dispatch(x, topk_idx, quant, global_scale, tag, weights)
        self._sent_weights.append(weights)
        return call

    def combine(
        self, handle: Handle, x: Any, topk_idx: Any, topk_weights: Any, zero_copy: bool, out: Any
    ) -> Combine:
        call = super().combine(handle, x, topk_idx, topk_weights, zero_copy, out)
        if not any(topk_weights.data_ptr() == sent.data_ptr() for sent in self._sent_weights):
            raise _cannot_sum("combines with other router weights than it dispatched with")
        call.weights = None
        return call


def _cannot_sum(deed: str) -> ValueError:
    return ValueError(
        f"this model {deed}, so its outputs cannot be summed early; set LL_EP_REDUCE=exact"
    )
