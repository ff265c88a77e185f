"""Keeps PyTorch's tools from taking one rank's experts for a copy of every other rank's."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._buffer import Buffer
from .._errors import Error
from .._groups import wrap
from .._tensors import class_if_loaded

LABEL = "local_experts"  # in a state dict: the first expert that it holds, and one past the last


class Share(NamedTuple):
    """The part of a layer's experts that a module holds."""

    own: range
    experts: int  # of the whole layer
    ranks: int
    names: tuple[str, ...]  # of the tensors that have an entry for each own expert

    def __str__(self) -> str:
        return f"experts {self.own.start} to {self.own.stop - 1} of {self.experts}"


def shares_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, Share]]:
    """With each module's prefix in a state dict."""
    for name, module in model.named_modules():
        if share := vars(module).get("_ll_ep_share"):
            yield name and f"{name}.", module, share


def declare_share(module: nn.Module, buffer: Buffer, attributes: Collection[str]) -> None:
    """The tensors in or under `attributes` have an entry for each of the buffer's own experts."""
    held = itertools.chain(module.named_parameters(), module.named_buffers())
    names = tuple(name for name, _ in held if name.partition(".")[0] in attributes)
    share = Share(buffer.local_experts, buffer.num_experts, buffer.world_size, names)
    is_new = "_ll_ep_share" not in vars(module)
    vars(module)["_ll_ep_share"] = share
    if not is_new:
        return
    module.register_load_state_dict_pre_hook(_take_own_experts)
    if share.ranks > 1:
        module.register_state_dict_post_hook(_add_label)
        for path in {name.rpartition(".")[0] for name in share.names}:
            holder = module.get_submodule(path)
            holder._parameters = _Unshardable(holder._parameters)
        _watch_wrappers()


def _add_label(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    own = vars(module)["_ll_ep_share"].own
    state[prefix + LABEL] = torch.tensor([own.start, own.stop], device="cpu")


def require_loadable(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """As a hook on a whole model, this refuses a state before any of it has been copied."""
    for inner, _module, share in shares_in(model):
        start = prefix + inner
        label = state.get(start + LABEL)
        if label is not None and (held := range(*map(int, label))) != share.own:
            raise Error(
                f"state_dict has {share._replace(own=held)} in {start + LABEL}, "
                f"but this rank holds {share}; load each rank's own state, or the whole model's"
            )


def _take_own_experts(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is PyTorch's own copy of the caller's."""
    require_loadable(module, state, prefix)
    share = vars(module)["_ll_ep_share"]
    state.pop(prefix + LABEL, None)
    for matrix, _dot, field in (name.partition(".") for name in share.names):
        if field == "values" and prefix + matrix in state:  # from a model that is not quantized
            whole = state.pop(prefix + matrix)
            turns = getattr(module, "is_transposed", False)
            state[f"{prefix}{matrix}.values"] = whole.mT if turns else whole
    for key in (prefix + name for name in share.names):
        if isinstance(value := state.get(key), Tensor) and value.shape[:1] == (share.experts,):
            part = value[share.own.start : share.own.stop]
            state[key] = part.clone() if share.ranks > 1 else part  # in case it is assigned


class _Unshardable(dict[str, Any]):
    """A module's parameters. FSDP writes to this directly, so no hook would see it."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, class_if_loaded("torch.distributed.tensor", "DTensor")):
            raise Error(
                f"{name} holds different experts on each rank, which a DTensor would mix up; "
                "give the experts' parameters to fully_shard as ignored_params"
            )
        super().__setitem__(name, value)


@functools.cache
def _watch_wrappers() -> None:
    """Nothing tells a module that it is being wrapped, except this hook for all modules."""
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        _keep_from_ddp(parent, child)
    # These are how peft and PyTorch change a module's weights while it runs.
    adapted = {"base_layer": child, "parametrizations": parent}.get(name)
    if adapted is not None and (share := vars(adapted).get("_ll_ep_share")) and share.ranks > 1:
        raise adapters_refused(adapted)


def adapters_refused(module: nn.Module) -> Error:
    return Error(
        f"an adapter on {type(module).__name__} would not reach the tokens that other ranks send; "
        "leave the experts out of target_parameters, or merge the adapter before sharding"
    )


def _keep_from_ddp(ddp: Any, model: nn.Module) -> None:
    """DDP would copy rank 0's experts over all others, and then average unlike gradients."""
    held = {
        prefix + name: (module, name, share)
        for prefix, module, share in shares_in(model)
        for name in share.names
        if share.ranks > 1 and prefix + name not in ddp.parameters_to_ignore
    }
    if not held:
        return
    share, ranks = next(iter(held.values()))[2], dist.get_world_size(ddp.process_group)
    kinds = len({(own.start, own.stop) for own in wrap(ddp.process_group).all_gather(share.own)})
    if kinds == 1:  # the ranks are replicas, as DDP assumes
        return
    if ranks != share.ranks:
        raise Error(
            f"DistributedDataParallel has {ranks} ranks, but the experts are spread over "
            f"{share.ranks}; give it the group that they were sharded over"
        )
    ddp.parameters_to_ignore |= set(held)
    for module, name, _ in held.values():
        weights = dict(module.named_parameters()).get(name)
        # Their gradient is the sum over all ranks' tokens, where DDP's is the mean.
        if weights is not None and weights.requires_grad and not hasattr(weights, "_ll_ep_mean"):
            vars(weights)["_ll_ep_mean"] = weights.register_hook(lambda grad: grad / ranks).id
