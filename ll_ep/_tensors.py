"""Checks on one tensor. Kernels take raw addresses, so nothing about it may be left to chance."""

import sys
from typing import Any

import torch

ALIGNMENT = 16  # of the widest access


def check_tensor(
    name: str,
    tensor: Any,
    size: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    meaning: str,
    strides: tuple[int, ...] | None = None,
) -> None:
    """`meaning` names the dimensions. A size of -1 leaves the first one free."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor of shape {meaning}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; {_dtype_advice(tensor.dtype, dtypes)}")
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_neg():
        raise ValueError(f"{name} is sparse, nested or lazily negated; pass a plain dense tensor")
    actual = tensor.shape
    if actual != size and (size[:1] != (-1,) or actual[1:] != size[1:]):
        wanted = ", ".join("T" if length == -1 else str(length) for length in size)
        raise ValueError(f"{name} has shape {list(actual)}; pass {meaning} = [{wanted}]")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it with .to('{device}')")
    if not tensor.is_contiguous() if strides is None else tensor.stride() != strides:
        fix = "a contiguous tensor" if strides is None else f"one with strides {list(strides)}"
        raise ValueError(f"{name} has strides {list(tensor.stride())}; pass {fix}")


def _dtype_advice(found: torch.dtype, wanted: tuple[torch.dtype, ...]) -> str:
    """Converting keeps the meaning of numbers, but would destroy quantized or packed values."""
    is_number = found.is_floating_point and found.itemsize > 1
    if wanted[0].itemsize > 1 and (is_number or wanted[0] in (torch.int32, torch.int64)):
        return f"convert it with .to({wanted[0]})"
    return f"pass one of {', '.join(map(str, wanted))}"


def for_kernel(
    name: str,
    tensor: Any,
    size: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    meaning: str,
    strides: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """A tensor that a kernel can read or write, for one that passes `check_tensor`.

    Each question to a tensor takes 0.1 us, so a plain, contiguous one gets as few as can be.
    """
    if type(tensor) is torch.Tensor and tensor.dtype in dtypes and tensor.device == device:
        try:
            actual, storage = tensor.shape, tensor.untyped_storage()
            start = storage.data_ptr()
            if (
                (
                    actual == size
                    or (len(actual) == 2 == len(size) and size[0] < 0 and actual[1] == size[1])
                )
                and 0 < start <= tensor.data_ptr() <= start + storage.nbytes() - tensor.nbytes
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and (strides is None or tensor.stride() == strides)
            ):
                return tensor
        except RuntimeError:  # it is sparse or nested, or has no storage
            pass
    elif type(tensor) is not torch.Tensor:
        tensor = unwrapped(name, tensor)
    check_tensor(name, tensor, size, dtypes, device, meaning, strides)
    return with_memory(name, tensor)


def strides_of(tensor: Any) -> tuple[int, ...] | None:
    """For `check_tensor`, to accept any."""
    is_strided = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided
    return tensor.stride() if is_strided and not tensor.is_nested else None


def class_if_loaded(module: str, name: str) -> Any:
    """No instance can exist otherwise, and these modules are slow to import."""
    return getattr(sys.modules.get(module), name, ())


def unwrapped(name: str, tensor: Any, differentiable: bool = False) -> Any:
    """The tensor inside a DTensor or a functional collective's result. Anything else as it is."""
    if isinstance(tensor, class_if_loaded("torch.distributed.tensor", "DTensor")):
        splits = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        if any(ranks > 1 and not placement.is_replicate() for placement, ranks in splits):
            raise ValueError(
                f"{name} is a DTensor with placements {tensor.placements}; pass its .to_local() "
                "for this rank's part, or its .full_tensor()"
            )
        tensor = tensor.to_local()
    collectives = "torch.distributed._functional_collectives"
    if isinstance(tensor, class_if_loaded(collectives, "AsyncCollectiveTensor")):
        return tensor.clone() if differentiable and tensor.requires_grad else tensor.wait()
    return tensor


def with_memory(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Refuses a tensor whose elements are not where its address says."""
    if not (count := tensor.numel()):
        return tensor
    if not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    try:
        needed = (int(tensor.storage_offset()) + count) * tensor.itemsize
        storage = tensor.untyped_storage()
        if storage.data_ptr() and storage.nbytes() >= needed:
            return tensor
    except RuntimeError:  # as under torch.func
        pass
    raise ValueError(
        f"{name} is a {type(tensor).__name__} with no memory behind it, such as a wrapper, a fake "
        "tensor or one whose storage was freed; pass an ordinary tensor that holds its values"
    )


def require_aligned(name: str, tensor: torch.Tensor) -> None:
    if tensor.data_ptr() % ALIGNMENT:
        raise ValueError(f"{name} starts at {tensor.data_ptr():#x}; pass a 16-byte aligned tensor")


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is a view that starts where wide accesses cannot."""
    if tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.view(torch.uint8).clone().view(tensor.dtype)


def overlap(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    """Whether a contiguous tensor may have memory in common with another."""
    if second is None:
        return False
    extent = second.nbytes if second.is_contiguous() else second.untyped_storage().nbytes()
    return -first.nbytes < first.data_ptr() - second.data_ptr() < extent
