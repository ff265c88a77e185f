"""Puts layers in the place of a transformers model's experts."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.integrations.moe import ExpertsInterface

from .. import balance
from .._abi.shape import LIMITS, whole_number
from .._buffer import Buffer
from .._errors import Error
from .._groups import wrap
from ..moe import MoE, _shards, expert_loads, move_experts
from ..moe._balancing import Plans
from ..moe._training.split import LABEL, shards_in
from ..moe._training.states import gathered
from ._layer_schedule import LayerSchedule
from ._models import PER_EXPERT, LocalExperts, experts_in
from ._sharded_experts import ShardedExperts

_NAME = "ll_ep"


def _through_layer(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if (experts := getattr(module, "_ll_ep_experts", None)) is None:
        raise ValueError(f"experts_implementation={_NAME!r} is set by shard(); call that instead")
    return experts(module, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(_NAME, _through_layer)


class Shards:
    """What `shard` and `load` return. Leaving its `with` block finishes, and closes the buffers.

    Attributes:
        model: The sharded model.
        buffer: That of its first layer, which layers of the same sizes share.
    """

    def __init__(self, model: nn.Module, layers: list[MoE], schedule: LayerSchedule) -> None:
        self.model = model
        self.buffer = layers[0].buffer
        self._layers = layers
        self._buffers = list(dict.fromkeys(layer.buffer for layer in layers))
        self._schedule = schedule

    def finish(self) -> None:
        """Serves the other ranks' tokens until they too have called this. Then all may go on."""
        self._schedule.finish(self.buffer)

    def whole_state_dict(self) -> dict[str, Tensor]:
        """Collective: finishes, and gives every rank the state of the whole model, on the CPU."""
        self.finish()
        return {key: tensor.cpu() for key, tensor in gathered(self.model.state_dict()).items()}

    def expert_loads(self, layers: Sequence[int] | None = None) -> Tensor:
        """Collective: finishes, and returns `[layers, experts]` as `ll_ep.moe.expert_loads` does.

        `layers` counts only those that have experts, from 0. None means all.
        """
        self.finish()
        return expert_loads(self._chosen(layers))

    def move_experts(self, plan: Plans, layers: Sequence[int] | None = None) -> None:
        """Collective: finishes, and moves the experts as `ll_ep.moe.move_experts` does.

        The model must have been sharded with `spare_slots`. `layers` is as for `expert_loads`.
        """
        self.finish()
        move_experts(self._chosen(layers), plan)

    def _chosen(self, numbers: Any) -> list[MoE]:
        def chosen() -> list[MoE]:
            if numbers is None:
                return self._layers
            if not isinstance(numbers, Sequence) or not numbers:
                raise ValueError(f"layers={numbers!r} names no layers; pass a list such as [0, 1]")
            last = len(self._layers) - 1
            return [self._layers[whole_number("layers", each, 0, last)] for each in numbers]

        return self.buffer._group.attempt(chosen)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with contextlib.ExitStack() as buffers:
            buffers.callback(self._schedule.close_if_unused)
            for buffer in self._buffers:
                if error is None:
                    buffers.enter_context(buffer)
                else:
                    buffers.callback(buffer.__exit__, kind, error, traceback)
            if error is None:
                self.finish()
            elif isinstance(error, Exception):  # the other ranks still need this one's experts
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self.finish()


def require_shardable(model: nn.Module) -> None:
    modules = experts_in(model)
    if any("_ll_ep_experts" in vars(module) for module in modules):
        raise ValueError(f"model is a {type(model).__name__} that is sharded; load it afresh")
    wrapped = {getattr(module, "base_layer", None) for module in model.modules()}
    for module in modules:
        if module in wrapped or parametrize.is_parametrized(module):
            raise _shards.adapters_refused(module)


def connect_experts(
    group: Any,
    sizes: list[dict[str, Any]],
    quant: str | None,
    spare_slots: int | None,
    **options: Any,
) -> list[MoE]:
    """Collective: a layer for each of `sizes`, as yet without experts."""
    ranks = wrap(group, options["device"])

    def checked_spare_slots() -> int | None:
        most = LIMITS["num_experts"] - max(each["num_experts"] for each in sizes)
        return None if spare_slots is None else whole_number("spare_slots", spare_slots, 0, most)

    spare = ranks.attempt(checked_spare_slots)

    @functools.cache
    def connect(num_experts: int, **rest: Any) -> tuple[Buffer, Tensor | None]:
        slots, expert_map = num_experts + (spare or 0), None
        if spare is not None:
            first = balance.first_plan(num_experts, world_size=ranks.size, slots=slots)
            expert_map = first.expert_map
        buffer = Buffer(group, num_experts=slots, expert_map=expert_map, **rest, **options)
        return buffer, expert_map

    return [
        MoE(buffer, nn.Identity(), quant=quant, expert_map=expert_map)
        for buffer, expert_map in (connect(**each) for each in sizes)
    ]


def install(model: nn.Module, group: Any, layers: list[MoE], moves: bool) -> Shards:
    """Collective: for a model that holds only this rank's experts."""
    schedule, modules = LayerSchedule.of(group, layers[0].buffer.device), experts_in(model)
    configs = {id(module.config): copy.copy(module.config) for module in modules}
    for module, layer in zip(modules, layers, strict=True):
        layer.experts = LocalExperts(module, layer)
        vars(module)["_ll_ep_experts"] = ShardedExperts(schedule, layer, layers[0].buffer)
        _shards.declare_shard(module, layer.buffer, PER_EXPERT, layer.expert_map)
        # With a config of their own, no later switch can run whole-model code on the shards.
        module.config = configs[id(module.config)]
        module.config._experts_implementation_internal = _NAME
    model.register_load_state_dict_pre_hook(_shards.require_loadable)
    for part in model.modules():
        if hasattr(type(part), "save_pretrained") and any(shards_in(part)):
            vars(part)["save_pretrained"] = functools.partial(_save_if_whole, part)
    if moves:
        model.to(layers[0].buffer.device)
    # So that no wait covers another rank's loading.
    wrap(group, layers[0].buffer.device).barrier()
    return Shards(model, layers, schedule)


def _save_if_whole(model: Any, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict") or model.state_dict()
    for prefix, _, shard in shards_in(model):
        if any("." in name for name in shard.names):
            raise Error(
                "save_pretrained cannot write experts that were loaded quantized; keep their "
                "checkpoint, and save what has changed from state_dict()"
            )
        if prefix + LABEL in state:
            raise Error(
                f"save_pretrained would write only {shard.split}; call whole_state_dict() of the "
                "Shards on all ranks, and pass its result as state_dict="
            )
    return type(model).save_pretrained(model, *args, **kwargs)
