"""DistributedDataParallel, which copies and averages parameters from C++."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...._errors import Error
from ..split import shares_in
from ..tensor import require_replicas
from .patching import around


def install() -> None:
    # Nothing tells a module that it is being wrapped, except this hook for all modules.
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    if dist.is_available() and torch.__version__ < "2.13":  # later ones tell the tensor themselves
        for name in ("broadcast", "reduce"):
            around("torch.distributed", name, functools.partial(_among_replicas, name))


def _among_replicas(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    require_replicas(name, args, kwargs)
    return original(*args, **kwargs)


def _on_wrapping(parent: nn.Module, name: str, child: Any) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        _keep_from_ddp(parent, child)


def _keep_from_ddp(ddp: Any, model: nn.Module) -> None:
    """DDP would copy rank 0's experts over all others, and then average unlike gradients."""
    held = {
        prefix + name: (module.state_dict(keep_vars=True)[name], share.split)
        for prefix, module, share in shares_in(model)
        for name in share.names
        if share.split.ranks > 1 and prefix + name not in ddp.parameters_to_ignore
    }
    if not held:
        return
    tensor, split = next(iter(held.values()))
    if split.is_replicated_in(ddp.process_group, tensor.device):  # as DDP assumes
        return
    if (ranks := dist.get_world_size(ddp.process_group)) != split.ranks:
        raise Error(
            f"DistributedDataParallel has {ranks} ranks, but the experts are spread over "
            f"{split.ranks}; give it the group that they were sharded over"
        )
    ddp.parameters_to_ignore |= set(held)
    for tensor, _ in held.values():
        # Their gradient is the sum over all ranks' tokens, where DDP's is the mean.
        if tensor.requires_grad and "_ll_ep_mean" not in vars(tensor):
            vars(tensor)["_ll_ep_mean"] = tensor.register_hook(lambda grad: grad / ranks).id
