"""A whole layer as one operator, which is how torch.compile sees it."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._buffer import Buffer


class Opaque(Protocol):
    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, chunks: int | None) -> Tensor: ...


_LAYERS: "weakref.WeakValueDictionary[str, Opaque]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def key_for(layer: Opaque) -> str:
    """An operator's arguments can only be tensors and plain values."""
    key = f"layer {next(_NUMBERS)}"
    _LAYERS[key] = layer
    return key


def _run(
    order: Tensor,
    key: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    held: Sequence[Tensor],
    chunks: int | None,
) -> Tensor:
    """`held` is named so that a CUDA graph is captured anew when the experts' tensors move."""
    with torch.no_grad():
        return _LAYERS[key]._routed(x, ids, weights, chunks)


def _operator(name: str, *tags: torch.Tag) -> Any:
    operator = torch.library.custom_op(f"ll_ep::{name}", _run, mutates_args=["order"], tags=tags)
    operator.register_fake(lambda order, key, x, *_: x.new_empty(x.shape))
    return operator


_IN_GRAPHS = _operator("layer")
_BETWEEN_GRAPHS = _operator("layer_between_graphs", torch.Tag.cudagraph_unsafe)


def can_trace(experts: nn.Module, *inputs: Any) -> bool:
    """The operator has no gradient. Bad arguments are left to the layer's own messages too."""
    if not all(isinstance(each, Tensor) for each in inputs):
        return False
    tensors = (*inputs, *experts.parameters())
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


def routed(
    key: str,
    buffer: Buffer,
    experts: nn.Module,
    batch: tuple[Tensor, Tensor, Tensor],
    chunks: int | None,
    can_replay: bool,  # it needs nothing of the host, whatever the other ranks do
) -> Tensor:
    operator = _IN_GRAPHS if can_replay else _BETWEEN_GRAPHS
    held = [*experts.parameters(), *experts.buffers()]
    return operator(buffer._port.order, key, *batch, held, chunks)
