"""What a sharded model calls in the place of a module of experts."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._abi.shape import ceil_div
from .._buffer import Buffer
from .._errors import Error
from ..moe import MoE, _compiled
from ._layer_schedule import MANY, LayerRequest, LayerSchedule


class ShardedExperts:
    """A layer's place among all those of its group. A copy of the layer gets one of its own."""

    def __init__(
        self, schedule: LayerSchedule, layer: MoE, home: Buffer, number: int | None = None
    ) -> None:
        self._schedule, self._layer, self._home = schedule, layer, home
        self._place, buffer = schedule.admit(layer, home, number), layer.buffer
        self._key, self._device = _compiled.key_for(self, buffer), buffer.device
        self._is_alone, self._max_tokens = buffer.world_size == 1, buffer.max_tokens

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedExperts":
        return ShardedExperts(
            self._schedule, deepcopy(self._layer, memo), self._home, self._place[0]
        )

    def __call__(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if torch.is_grad_enabled() and parametrize.is_parametrized(module):
            raise Error(
                f"an adapter on {type(module).__name__} gets no gradient; "
                "train it without sharding, or run under torch.no_grad()"
            )
        if not torch.compiler.is_compiling():
            return self._routed(x, ids, weights, None)
        if not _compiled.can_trace(module, x, ids, weights):
            return torch.compiler.disable(self._routed)(x, ids, weights, None)
        # A replay cannot wait for its turn, so all ranks' replays must ask for the same ones.
        replays = self._is_alone or (self._schedule.has_one_model and len(x) <= self._max_tokens)
        return _compiled.routed(self._key, self._device, (x, ids, weights), module, None, replays)

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, _: int | None) -> Tensor:
        layer, buffer = self._layer, self._layer.buffer
        if fewer := buffer.top_k - ids.shape[-1]:  # than the model's other layers choose
            ids = nn.functional.pad(ids, (0, max(fewer, 0)), value=-1)
            weights = nn.functional.pad(weights, (0, max(fewer, 0)))
        batch, chunks = (x.to(buffer.dtype), ids, weights), ceil_div(len(x), self._max_tokens) or 1
        if self._is_alone:
            return layer(*batch, chunks=chunks).to(x.dtype)
        layer._checked(*batch)  # once it has its turn, a rank must take it
        request = LayerRequest(not buffer._comm.capturing(), *self._place, min(chunks, MANY))
        with self._schedule.waiting(request, self._home) as turn:
            return layer(*batch, chunks=turn.fixed_chunks).to(x.dtype)
