"""Checks on the tensors of a call. They run before anything is sent."""

from typing import Any

import torch

_ALIGNMENT = 16


def check_tensor(
    name: str,
    tensor: Any,
    size: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    meaning: str,
) -> None:
    """`meaning` names the dimensions. A size of -1 leaves the first one free."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor of shape {meaning}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it with .to({dtypes[0]})")
    actual = tensor.shape
    if actual != size and (size[0] != -1 or actual[1:] != size[1:]):
        wanted = ", ".join("T" if length == -1 else str(length) for length in size)
        raise ValueError(f"{name} has shape {list(actual)}; pass {meaning} = [{wanted}]")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it with .to('{device}')")
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise ValueError(f"{name} is sparse or lazily negated; pass a plain dense tensor")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; pass a contiguous tensor")


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is a view that starts where wide accesses cannot."""
    return tensor if is_aligned(tensor) else tensor.clone()
