"""State dicts, of models or optimizers and however nested, that have shards in them."""

from collections.abc import Iterator, Mapping
from typing import Any

from .split import LABEL
from .tensor import ExpertShard, gather


def paths_to_shards(state: Any) -> Iterator[tuple[Any, ...]]:
    """The keys and indices that lead to each."""
    if type(state) is ExpertShard:
        yield ()
    elif isinstance(state, Mapping | list | tuple):
        for key, each in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from ((key, *path) for path in paths_to_shards(each))


def without_labels(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A label differs between ranks, so it is no part of the whole model's state."""
    labels = set()
    for key, value in state.items():
        if type(value) is ExpertShard and isinstance(key, str):
            path = key.split(".")
            labels |= {".".join((*path[:depth], LABEL)) for depth in range(len(path))}
    return {key: value for key, value in state.items() if key not in labels}


def gathered(state: Any, keep: bool = True, offload: bool = True) -> Any:
    """Collective: with the whole tensor in the place of each shard.

    Args:
        keep: False for a rank that only contributes. Its result holds None in their place.
        offload: Leave the whole tensors on the CPU.
    """
    if type(state) is ExpertShard:
        whole = gather(state)
        return whole.to("cpu" if offload else state.device) if keep else None
    if isinstance(state, Mapping):
        return {key: gathered(each, keep, offload) for key, each in without_labels(state).items()}
    if type(state) in (list, tuple):
        return type(state)(gathered(each, keep, offload) for each in state)
    return state
