"""What a plug-in knows about a call, and DeepEP's arguments cannot say."""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .._abi.constants import SLOTS
from .._abi.formats import Format
from .._abi.outputs import OutputSpec
from .._arguments import weights_in
from .._core.exchange import Exchange
from .._core.handle import Handle
from .._core.requests import CombineRequest, DispatchRequest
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
        self._by_node = by_node and exchange.layout.topology.relays
        self._sent_weights: deque[torch.Tensor] = deque(maxlen=SLOTS)
        self.combine_shortcut = lambda *arguments: None

    def dispatch_shortcut(self, spec: OutputSpec, x: Any, topk_idx: Any, tag: int) -> None:
        return None

    def dispatch_request(
        self, x: Any, topk_idx: Any, format_: Format, global_scale: Any
    ) -> DispatchRequest:
        request = super().dispatch_request(x, topk_idx, format_, global_scale)
        if (weights := ROUTER_WEIGHTS.get()) is None:
            raise _cannot_sum("dispatches without its router weights")
        request.weights = weights_in(self.exchange, len(request.x), weights)
        self._sent_weights.append(weights)
        return request

    def combine_request(
        self, handle: Handle, x: Any, topk_idx: Any, topk_weights: Any, zero_copy: bool, out: Any
    ) -> CombineRequest:
        request = super().combine_request(handle, x, topk_idx, topk_weights, zero_copy, out)
        if not any(topk_weights.data_ptr() == sent.data_ptr() for sent in self._sent_weights):
            raise _cannot_sum("combines with other router weights than it dispatched with")
        request.weights, request.by_token, request.by_node = None, True, self._by_node
        return request


def _cannot_sum(deed: str) -> ValueError:
    return ValueError(
        f"this model {deed}, so its outputs cannot be summed early; set LL_EP_REDUCE=exact"
    )
