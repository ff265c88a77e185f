"""Makes a module hold its experts as shards, and save and load them as such."""

import functools
import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._buffer import Buffer
from .._errors import Error
from .._tensors import class_if_loaded
from ._training import tools
from ._training.split import LABEL, Shard, Split, shards_in
from ._training.tensor import ExpertShard, mark, own_part, split_of


def declare_layer(layer: nn.Module, buffer: Buffer) -> None:
    """For a layer whose experts may be of any kind."""
    vars(layer)["_ll_ep_split"] = _split_of(buffer)
    tools.install()


def _split_of(buffer: Buffer) -> Split:
    return Split(buffer.local_experts, buffer.num_experts, buffer.world_size, buffer._group)


def declare_shard(module: nn.Module, buffer: Buffer, attributes: Collection[str]) -> None:
    """The tensors in or under `attributes` have an entry for each of the buffer's own experts."""
    held = itertools.chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    tensors = {name: each for name, each in held if name.partition(".")[0] in attributes}
    split = _split_of(buffer)
    if "_ll_ep_shard" not in vars(module):
        module.register_load_state_dict_pre_hook(_take_own_experts)
        module.register_state_dict_post_hook(_label_own_experts)
    vars(module)["_ll_ep_shard"] = Shard(split, tuple(tensors))
    vars(module)[LABEL] = split.own  # `get_state_dict` looks up every key as an attribute
    for name, tensor in tensors.items():
        # It may be a shard already, of an earlier buffer.
        if isinstance(tensor, nn.Parameter) and (split.ranks > 1 or type(tensor) is ExpertShard):
            mark(tensor, split)
            holder = module.get_submodule(name.rpartition(".")[0])
            holder._parameters = _ShardedParameters(holder._parameters)
    tools.install()
    if split.ranks > 1:
        _watch_adapters()


def _label_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    split, names = vars(module)["_ll_ep_shard"]
    if split.ranks == 1:
        return
    for key in (prefix + name for name in names):
        if type(state.get(key)) is Tensor:  # quantized experts are buffers, which stay plain
            state[key] = mark(state[key].detach(), split)
    # Formats such as safetensors keep nothing of a tensor but its values.
    state[prefix + LABEL] = torch.tensor([split.own.start, split.own.stop], device="cpu")


def require_loadable(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """As a hook on a whole model, this refuses a state before any of it has been copied."""
    for inner, _module, shard in shards_in(model):
        key = prefix + inner + LABEL
        if (label := state.get(key)) is not None:
            shard.split.require_own(range(*map(int, label)), key)


def _take_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is PyTorch's own copy of the caller's."""
    require_loadable(module, state, prefix)
    split, names = vars(module)["_ll_ep_shard"]
    state.pop(prefix + LABEL, None)
    for matrix, _dot, field in (name.partition(".") for name in names):
        if field == "values" and prefix + matrix in state:  # from a model that is not quantized
            whole = state.pop(prefix + matrix)
            is_transposed = getattr(module, "is_transposed", False)
            state[f"{prefix}{matrix}.values"] = whole.mT if is_transposed else whole
    for key in (prefix + name for name in names):
        if isinstance(value := state.get(key), Tensor):
            state[key] = own_part(value, split, key)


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
    if adapted is not None and shard and shard.split.ranks > 1:
        raise adapters_refused(adapted)


def adapters_refused(module: nn.Module) -> Error:
    return Error(
        f"an adapter on {type(module).__name__} would not reach the tokens that other ranks send; "
        "leave the experts out of target_parameters, or merge the adapter before sharding"
    )
