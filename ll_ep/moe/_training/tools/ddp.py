"""DistributedDataParallel, which copies and averages parameters from C++."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...._errors import Error
from ..split import shards_in
from ..tensor import REPLICA_COLLECTIVES, ExpertShard, require_replicas, split_of
from .patching import around


def install() -> None:
    # Nothing tells a module that it is being wrapped, except this hook for all modules.
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    if dist.is_available() and torch.__version__ < "2.13":  # later ones tell the tensor themselves
        for name in REPLICA_COLLECTIVES.keys() - {"all_reduce"}:
            around("torch.distributed", name, functools.partial(_among_replicas, name))


def _among_replicas(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    require_replicas(name, args, kwargs)
    return original(*args, **kwargs)


def _on_wrapping(parent: nn.Module, name: str, child: Any) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        _refuse_unknown_experts(parent, child)
        _keep_from_ddp(parent, child)


def _refuse_unknown_experts(ddp: Any, model: nn.Module) -> None:
    """Only its author knows which tensors of a module of experts differ between the ranks."""
    for path, layer in model.named_modules():
        if (split := vars(layer).get("_ll_ep_split")) is None or any(shards_in(layer.experts)):
            continue
        tensors = layer.experts.state_dict(prefix=f"{path}.experts.".lstrip("."))
        copied = [name for name in tensors if name not in ddp.parameters_to_ignore]
        if copied and not split.is_replicated_in(ddp.process_group, layer.buffer.device):
            raise Error(
                f"DistributedDataParallel would copy rank 0's {copied[0]} over the other ranks' "
                "experts; use ll_ep.moe.Experts, or list the experts' tensors in the model's "
                "_ddp_params_and_buffers_to_ignore"
            )


def _keep_from_ddp(ddp: Any, model: nn.Module) -> None:
    """DDP would copy rank 0's experts over all others, and then average unlike gradients."""
    tensors: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module, _ in shards_in(model):  # quantized experts are shards only in a state
        tensors |= module.state_dict(prefix=prefix, keep_vars=True)
    held = {
        name: tensor
        for name, tensor in tensors.items()
        if type(tensor) is ExpertShard and name not in ddp.parameters_to_ignore
    }
    if not held:
        return
    first = next(iter(held.values()))
    split = split_of(first)
    if split.is_replicated_in(ddp.process_group, first.device):  # as DDP assumes
        return
    if (ranks := dist.get_world_size(ddp.process_group)) != split.ranks:
        raise Error(
            f"DistributedDataParallel has {ranks} ranks, but the experts are spread over "
            f"{split.ranks}; give it the group that they were sharded over"
        )
    # Its reducer names the outermost module's own parameters with a leading dot.
    ddp.parameters_to_ignore |= {*held, *(f".{name}" for name in held if "." not in name)}
    for tensor in held.values():
        # Their gradient is the sum over all ranks' tokens, where DDP's is the mean.
        if tensor.requires_grad and "_ll_ep_mean" not in vars(tensor):
            vars(tensor)["_ll_ep_mean"] = tensor.register_hook(lambda grad: grad / ranks).id
