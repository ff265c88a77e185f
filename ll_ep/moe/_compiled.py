"""A whole layer as one operator, which is how torch.compile sees it."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._buffer import Buffer
from .._calls.operators import operator
from ._training.tensor import ExpertShard


class Opaque(Protocol):
    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, chunks: int | None, /) -> Tensor: ...


_LAYERS: "weakref.WeakValueDictionary[str, Opaque]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
# Found through each layer's buffer, these would cost a compiled model some guards for every layer.
_ORDERS: dict[torch.device, Tensor] = {}


def key_for(layer: Opaque, buffer: Buffer) -> str:
    """An operator's arguments can only be tensors and plain values."""
    key = f"layer {next(_NUMBERS)}"
    _LAYERS[key], _ORDERS[buffer.device] = layer, buffer._order
    return key


def _layer(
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


def _fake_layer(order: Tensor, key: str, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


_IN_GRAPHS = operator("layer", _layer, _fake_layer)
_BETWEEN_GRAPHS = operator("layer_between_graphs", _layer, _fake_layer, torch.Tag.cudagraph_unsafe)


def can_trace(experts: nn.Module, *inputs: Any) -> bool:
    """The operator has no gradient. Bad arguments are left to the layer's own messages too."""
    if not all(isinstance(each, Tensor) for each in inputs):
        return False
    if not torch.is_grad_enabled():
        return True
    return not any(each.requires_grad for each in (*inputs, *experts.parameters()))


def _tensors_of(module: nn.Module | None) -> list[Tensor]:
    """`parameters()` and `buffers()` would need twice as many guards."""
    if module is None:
        return []
    parameters = (p._plain if type(p) is ExpertShard else p for p in module._parameters.values())
    own = (*parameters, *module._buffers.values())
    below = (each for child in module._modules.values() for each in _tensors_of(child))
    return [each for each in (*own, *below) if each is not None]


def routed(
    key: str,
    device: torch.device,
    batch: tuple[Tensor, Tensor, Tensor],
    experts: nn.Module,
    chunks: int | None,
    can_replay: bool,  # it needs nothing of the host, whatever the other ranks do
) -> Tensor:
    run = _IN_GRAPHS if can_replay else _BETWEEN_GRAPHS
    x, ids, weights = batch
    if weights.dtype in (torch.bfloat16, torch.float16):  # out here, the compiler fuses the cast
        weights = weights.float()
    return run(_ORDERS[device], key, x, ids, weights, _tensors_of(experts), chunks)
