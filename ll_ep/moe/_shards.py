"""Makes a module hold its experts as shards, and save and load them as such."""

import functools
import itertools
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._buffer import Buffer
from .._comm.expert_map import ExpertMap
from .._errors import Error
from .._tensors import class_if_loaded
from ._slots import experts_of_slots
from ._training import tools
from ._training.split import LABEL, Shard, Split, experts_in_label, shards_in
from ._training.tensor import ExpertShard, mark, own_part, split_of


class _Entry(NamedTuple):
    """Of a state dict that shares its memory with the module's tensor `name`."""

    name: str
    label: Tensor


# For each module with a map, the entries that are still in use. A move changes what they hold.
_ENTRIES: "weakref.WeakKeyDictionary[nn.Module, WeakIdKeyDictionary]" = weakref.WeakKeyDictionary()


def declare_layer(layer: nn.Module, buffer: Buffer) -> None:
    """For a layer whose experts may be of any kind."""
    vars(layer)["_ll_ep_split"] = Split.of(buffer)
    tools.install()


def declare_shard(
    module: nn.Module,
    buffer: Buffer,
    attributes: Collection[str],
    expert_map: ExpertMap | None = None,
) -> None:
    """The tensors in or under `attributes` have an entry for each of this rank's slots."""
    names = tuple(name for name in _tensors_in(module) if name.partition(".")[0] in attributes)
    split = Split.of(buffer)
    if expert_map is not None:
        split = split.with_placement(experts_of_slots(expert_map._table))
    if "_ll_ep_shard" not in vars(module):
        module.register_load_state_dict_pre_hook(_take_own_experts)
        module.register_state_dict_post_hook(_label_own_experts)
    _mark_module(module, Shard(split, names, expert_map))
    tools.install()
    if not split.is_whole:
        _watch_adapters()


def _tensors_in(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def tensors_by_slot(module: nn.Module) -> dict[str, Tensor]:
    """Those of a declared module that have an entry for each of this rank's slots."""
    names = vars(module)["_ll_ep_shard"].names
    return {name: each for name, each in _tensors_in(module).items() if name in names}


def _mark_module(module: nn.Module, shard: Shard) -> None:
    split = shard.split
    vars(module)["_ll_ep_shard"] = shard
    vars(module)[LABEL] = split.own  # `get_state_dict` looks up every key as an attribute
    tensors = tensors_by_slot(module)
    for name, tensor in tensors.items():
        # It may be a shard already, of an earlier buffer.
        if isinstance(tensor, nn.Parameter) and (not split.is_whole or type(tensor) is ExpertShard):
            mark(tensor, split)
            holder = module.get_submodule(name.rpartition(".")[0])
            if type(holder._parameters) is not _ShardedParameters:
                holder._parameters = _ShardedParameters(holder._parameters)
    for tensor, entry in list(_ENTRIES.get(module, {}).items()):
        if entry.name in tensors and tensor.data_ptr() == tensors[entry.name].data_ptr():
            mark(tensor, split)
            entry.label.data = _label_of(split)


def follow_maps(model: nn.Module) -> None:
    """Tells the experts' tensors which expert each slot holds, after a map has been set."""
    for _, module, shard in shards_in(model):
        if shard.expert_map is not None:
            placement = experts_of_slots(shard.expert_map._table)
            if placement != shard.split.placement:
                _mark_module(module, shard._replace(split=shard.split.with_placement(placement)))


def _label_of(split: Split) -> Tensor:
    with torch.inference_mode(False):  # it may be replaced in any mode
        return torch.tensor(split.label, dtype=torch.int64, device="cpu")


def _label_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    follow_maps(module)
    split, names, expert_map = vars(module)["_ll_ep_shard"]
    if split.is_whole:
        return
    # Formats such as safetensors keep nothing of a tensor but its values.
    state[prefix + LABEL] = label = _label_of(split)
    for name in names:
        tensor = state.get(prefix + name)
        if type(tensor) is Tensor:  # quantized experts are buffers, which stay plain
            tensor = tensor.detach()
        elif type(tensor) is not ExpertShard:
            continue
        state[prefix + name] = mark(tensor, split)
        if expert_map is not None:
            _ENTRIES.setdefault(module, WeakIdKeyDictionary())[tensor] = _Entry(name, label)


def require_loadable(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """As a hook on a whole model, this refuses a state before any of it has been copied."""
    follow_maps(model)
    for inner, _module, shard in shards_in(model):
        key = prefix + inner + LABEL
        if (label := state.get(key)) is not None:
            shard.split.rows_in(experts_in_label(label), key)


def _take_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is PyTorch's own copy of the caller's."""
    require_loadable(module, state, prefix)
    split, names, _map = vars(module)["_ll_ep_shard"]
    label = state.pop(prefix + LABEL, None)
    for matrix, _dot, field in (name.partition(".") for name in names):
        if field == "values" and prefix + matrix in state:  # from a model that is not quantized
            whole = state.pop(prefix + matrix)
            is_transposed = getattr(module, "is_transposed", False)
            state[f"{prefix}{matrix}.values"] = whole.mT if is_transposed else whole
    for key in (prefix + name for name in names):
        if isinstance(value := state.get(key), Tensor):
            state[key] = own_part(value, split, key, label)


class _ShardedParameters(dict[str, Any]):
    """A module's parameters, of which one that replaces a shard is a shard too.

    FSDP and `Module.to` write to this directly, so no hook would see them.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if type(earlier := self.get(name)) is ExpertShard:
            if isinstance(value, class_if_loaded("torch.distributed.tensor", "DTensor")):
                raise Error(
                    f"{name} holds different experts on each rank, which a DTensor would mix up; "
                    "give the experts' parameters to fully_shard as ignored_params"
                )
            if isinstance(value, nn.Parameter):
                mark(value, split_of(earlier))
        super().__setitem__(name, value)


@functools.cache
def _watch_adapters() -> None:
    """Nothing tells a module that it is being wrapped, except this hook for all modules."""
    nn.modules.module.register_module_module_registration_hook(_refuse_adapters)


def _refuse_adapters(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # These are how peft and PyTorch change a module's weights while it runs.
    adapted = {"base_layer": child, "parametrizations": parent}.get(name)
    shard = None if adapted is None or child is None else vars(adapted).get("_ll_ep_shard")
    if adapted is not None and shard and not shard.split.is_whole:
        raise adapters_refused(adapted)


def adapters_refused(module: nn.Module) -> Error:
    return Error(
        f"an adapter on {type(module).__name__} would not reach the tokens that other ranks send; "
        "leave the experts out of target_parameters, or merge the adapter before sharding"
    )
