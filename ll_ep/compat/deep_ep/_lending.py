"""Tensors that a handle lends to its caller, although later calls depend on their values."""

import torch


@torch.inference_mode(False)  # where tensors do not count their edits
def lend(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with a count of edits of its own. Nothing is launched."""
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), *place)
    alias._ll_ep_version = alias._version  # type: ignore[attr-defined]
    return alias


def require_unedited(name: str, tensor: torch.Tensor) -> None:
    """PyTorch counts only what its own operators write."""
    if hasattr(tensor, "_ll_ep_version") and tensor._ll_ep_version != tensor._version:
        raise ValueError(
            f"{name} has been written to, but calls can only follow the routing as it was "
            "dispatched; edit a clone of it"
        )
