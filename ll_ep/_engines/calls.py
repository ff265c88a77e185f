"""What a plug-in knows about a call, and DeepEP's arguments cannot say."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._calls import Combine, CombineOptions, Dispatch, Exchange, Handle, Received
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
    """Sums by the tree. The router's weights travel with the tokens, so that outputs can be summed
    before they return. If a combine has other weights, it makes the same sums at home. Only its
    kernel can tell that the same tensor has been changed, and reports that."""

    def __init__(self, exchange: Exchange, reduce: str) -> None:
        super().__init__(exchange)
        self._early = CombineOptions(reduce)
        self._at_home = CombineOptions(reduce, weighs_late=True)
        self._sent_weights: WeakKeyDictionary[Handle, torch.Tensor | None] = WeakKeyDictionary()

    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        quant: str | None,
        global_scale: Any,
        tag: int,
        weights: Any = None,
    ) -> Dispatch:
        return super().dispatch(x, topk_idx, quant, global_scale, tag, _router_weights())

    def dispatch_results(self, recv: Received) -> tuple[Any, torch.Tensor, tuple[Any, ...]]:
        self._sent_weights[recv._handle] = _router_weights()
        return super().dispatch_results(recv)

    def combine(
        self, handle: Handle, x: Any, topk_idx: Any, topk_weights: Any, zero_copy: bool, out: Any
    ) -> Combine:
        # All ranks must find the same. So not by address, which is null for all empty tensors.
        sent = self._sent_weights.get(handle)
        were_sent = sent is topk_weights or (
            sent is not None and type(topk_weights) is type(sent) and sent.is_set_to(topk_weights)
        )
        self.options = self._early if were_sent else self._at_home
        return super().combine(handle, x, topk_idx, topk_weights, zero_copy, out)


def _router_weights() -> torch.Tensor | None:
    """None unless a combine could be given them as they are."""
    weights = ROUTER_WEIGHTS.get()
    return weights if weights is not None and weights.dtype == torch.float32 else None
