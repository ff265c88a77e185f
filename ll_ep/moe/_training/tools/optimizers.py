"""Optimizers, whose states are split as their parameters are, wherever they came from."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _foreach_supported_types,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils import _foreach_utils

from ...._errors import Error
from ..tensor import ExpertShard, mark, own_part, require_same_placement, split_of
from .patching import around


def install() -> None:
    # Otherwise one shard would put all of a model's parameters on the slow path.
    for types in (_foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(ExpertShard)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_mark_states)
    around("torch.optim.optimizer", "Optimizer.load_state_dict", _load_state_dict)


def _parameters(groups: list[dict[str, Any]]) -> Iterator[Any]:
    return (each for group in groups for each in group["params"])


def shards_of(optimizer: Optimizer) -> list[ExpertShard]:
    groups = getattr(optimizer, "param_groups", [])  # accelerate's DummyOptim has none
    return [each for each in _parameters(groups) if type(each) is ExpertShard]


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not (shards := shards_of(optimizer)):
        return
    name, split = type(optimizer).__name__, split_of(shards[0])
    group = getattr(optimizer, "process_group", None)  # as ZeroRedundancyOptimizer has
    if group is not None and not split.is_replicated_in(group, shards[0].device):
        raise Error(
            f"{name} would copy one rank's experts over the others'; give the experts' "
            "parameters to a plain optimizer, since their states are split over the ranks already"
        )
    if any("Adafactor" in kind.__name__ for kind in type(optimizer).__mro__):
        raise Error(
            f"{name} scales a step by the size of a whole parameter, but this rank holds {split}; "
            "give the experts' parameters to an elementwise optimizer, such as AdamW"
        )
    for shard in shards:
        states = optimizer.state.get(shard, {}).values()
        require_same_placement(f"a step of {name}", [shard, *states])
    for shard, state, key in _plain_states(optimizer):  # which date from before the sharding
        state[key] = mark(_own_part(state[key], shard, key).detach(), split_of(shard))


def _mark_states(optimizer: Optimizer, *_: Any) -> None:
    """A state that has just been loaded, or made from a mere shape, is this rank's."""
    for shard, state, key in _plain_states(optimizer):
        state[key] = mark(state[key].detach(), split_of(shard))


def _plain_states(optimizer: Optimizer) -> Iterator[tuple[ExpertShard, dict[str, Any], str]]:
    """The entries that belong to a shard, and do not know it."""
    for shard in shards_of(optimizer):
        state = optimizer.state.get(shard, {})
        for key, value in state.items():
            if type(value) is Tensor and (value.numel() > 1 or value.shape == shard.shape):
                yield shard, state, key


def _load_state_dict(
    original: Callable[..., None], optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    if shards_of(optimizer):
        states = dict(state_dict["state"])
        keys = _parameters(state_dict["param_groups"])
        # PyTorch reports unequal counts.
        for key, shard in zip(keys, _parameters(optimizer.param_groups), strict=False):
            if type(shard) is ExpertShard and key in states:
                states[key] = {
                    name: _own_part(value, shard, f"{name} of parameter {key}")
                    for name, value in states[key].items()
                }
        state_dict = {**state_dict, "state": states}
    original(optimizer, state_dict)
    _mark_states(optimizer)


def _own_part(value: Any, shard: ExpertShard, where: str) -> Any:
    """Of one entry of a parameter's state. Those of another form, such as counts, stay."""
    if not isinstance(value, Tensor) or value.shape[1:] != shard.shape[1:]:
        return value
    part = own_part(value, split_of(shard), where)
    if part.shape != shard.shape:
        raise Error(
            f"state_dict has {len(value)} experts in {where}, but this rank holds "
            f"{split_of(shard)}; load each rank's own state, or the whole model's"
        )
    return part
