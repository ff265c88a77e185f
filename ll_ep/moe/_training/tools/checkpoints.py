"""torch.distributed.checkpoint, where it asks for a DTensor and not for a tensor's chunks."""

import functools
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...._errors import Error
from ..split import LABEL, shards_in
from ..states import gathered, paths_to_shards, without_labels
from ..tensor import ExpertShard, mark, split_of, whole_shape
from .patching import around

_PACKAGE = "torch.distributed.checkpoint"


def install() -> None:
    around(f"{_PACKAGE}.default_planner", "create_default_local_save_plan", _save_plan)
    around(f"{_PACKAGE}.default_planner", "create_default_local_load_plan", _load_plan)
    around(f"{_PACKAGE}.state_dict", "_gather_state_dict", _full_state_dict)
    around(f"{_PACKAGE}.state_dict", "_load_model_state_dict", _set_model_state)
    around(f"{_PACKAGE}.staging", "DefaultStager._stage", _stage)
    around(f"{_PACKAGE}.staging", "BlockingAsyncStager.stage", _stage)


def _save_plan(
    original: Callable[..., Any], state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    return original(without_labels(state_dict), *args, **kwargs)


class _Whole:
    """A shard with the size of its whole, which is what a plan compares with the checkpoint's."""

    def __init__(self, shard: ExpertShard) -> None:
        self._shard = shard

    def size(self) -> torch.Size:
        return whole_shape(self._shard)

    def __create_chunk_list__(self) -> list[Any]:
        return self._shard.__create_chunk_list__()


def _load_plan(
    original: Callable[..., Any], state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    wanted = {
        key: _Whole(value) if type(value) is ExpertShard else value
        for key, value in without_labels(state_dict).items()
    }
    return original(wanted, *args, **kwargs)


def _full_state_dict(original: Callable[..., Any], state_dict: Any, **options: Any) -> Any:
    if any(paths_to_shards(state_dict)):
        keepers = options.get("ranks_only")
        keep = not keepers or dist.get_rank() in keepers
        state_dict = gathered(state_dict, keep, options.get("cpu_offload", False))
    return original(state_dict, **options)


def _set_model_state(
    original: Callable[..., Any], model: nn.Module, state_dict: dict[str, Any], info: Any
) -> Any:
    """PyTorch puts the prefixes of wrappers such as DDP back on all keys but the labels."""
    from torch.distributed.checkpoint.state_dict import _get_fqns

    for prefix, *_ in shards_in(model):
        (key,) = _get_fqns(model, prefix + LABEL)
        if key in state_dict:
            if info.broadcast_from_rank0:
                raise Error(
                    f"broadcast_from_rank0=True needs the whole model's state, but {key} says "
                    "that this is one rank's; get it with full_state_dict=True"
                )
            state_dict = dict(state_dict)
            state_dict[prefix + LABEL] = state_dict.pop(key)
    return original(model, state_dict, info)


def _stage(original: Callable[..., Any], stager: Any, state_dict: Any, **options: Any) -> Any:
    """`async_save` first copies the state into plain tensors."""
    staged = original(stager, state_dict, **options)
    for path in paths_to_shards(state_dict):
        copy, shard = (functools.reduce(getitem, path, each) for each in (staged, state_dict))
        mark(copy, split_of(shard))
    return staged
