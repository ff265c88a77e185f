"""Keeps each GEMM's launch for calls that differ from an earlier one only in their addresses.

Checking the arguments and finding the compiled kernel takes the host ten times as long as a launch,
and a decode step asks for the same in every layer.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..._abi.outputs import TensorSpec
from ..._calls import Received
from ..._tensors import ALIGNMENT
from .._weights.stored import Parts
from .product import GemmOptions
from .rows import SortedRows

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KEPT_LAUNCHES = 1024  # each exact size of a batch is one
_LAUNCHES: dict[Hashable, "CachedLaunch"] = {}  # all layers of a model share them


class CachedLaunch:
    """A `Launch` without its tensors."""

    def __init__(self, launch: Any) -> None:
        x, w, result = launch.operands
        parts = (*x, w.items, w.scales, w.bias, w.factors, result.row_weights, *result[:2])
        self._strides = [part and part[1:] for part in parts]
        self._run = launch.kernel[launch.grid]
        self._step = w.step
        self._sizes_of_rows = launch.rows[3:]
        self._last = (launch.capacity, launch.constants)
        self._new_result = _allocator(result.items)
        self._new_scales = _allocator(result.scales)

    def __call__(self, addresses: list[int], rows: Sequence[int | None], out: Any) -> Any:
        """The first two are as `describe` gives them."""
        out = self._new_result() if out is None else out
        scales = self._new_scales and self._new_scales()
        addresses[-1:] = out.data_ptr(), 0 if scales is None else scales.data_ptr()
        x, x_scales, values, *of_weights, row_weights, items, out_scales = [
            strides and (address, *strides)
            for address, strides in zip(addresses, self._strides, strict=True)
        ]
        weights = (values, self._step, *of_weights)
        operands = ((x, x_scales), weights, (items, out_scales, row_weights))
        self._run(operands, (*rows, *self._sizes_of_rows), *self._last)
        return out if scales is None else (out, scales)


def find(key: Hashable) -> CachedLaunch | None:
    return _LAUNCHES.get(key)


def keep(key: Hashable, launch: Any) -> None:
    if len(_LAUNCHES) >= _KEPT_LAUNCHES:
        _LAUNCHES.clear()
    _LAUNCHES[key] = CachedLaunch(launch)


def describe(
    options: GemmOptions, x: Any, weights: Parts, rows: Any, row_weights: Any, out: Any
) -> tuple[Hashable, list[int], list[Any]] | None:
    """All that the checks and the compiler look at, the operands' addresses, and those of `rows`.

    None if a tensor is unusual, needs a gradient, or is not on the current GPU.
    """
    data, scales = x if type(x) is tuple and len(x) == 2 else (x, None)
    if type(data) not in _PLAIN_TYPES or torch.compiler.is_compiling():
        return None
    if data.is_cuda and data.get_device() != torch.cuda.current_device():
        return None
    key: list[Any] = [options, weights.kind, weights.numbers]
    tensors = [data, scales, *weights.operands(), row_weights, out]
    operands, planned = len(tensors), []
    if type(rows) is Received:
        spec, plan = rows._handle.spec, rows._handle.plan
        key += spec.layout, spec.rows, spec.experts, spec.shape.dtype, spec.device
        ends = plan.data_ptr() + spec.plan["offsets"].offset if spec.layout == "packed" else None
        planned = [plan.data_ptr() + spec.plan["counts"].offset, ends]
    elif type(rows) is SortedRows:
        key += rows.block_size, rows.top_k
        tensors += rows.sorted_token_ids, rows.expert_ids, rows.num_tokens_post_pad
    else:
        tensors.append(rows)
        planned = [None]  # the counts have no ends

    addresses, has_gradients = [], torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            addresses.append(0)
        elif (address := _address_of(tensor)) and not (has_gradients and tensor.requires_grad):
            key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
            addresses.append(address)
        else:
            return None
    return tuple(key), addresses[:operands], addresses[operands:] + planned


def _address_of(tensor: Any) -> int:
    """0 if it has no memory, or if a kernel compiled for aligned tensors cannot take it."""
    if type(tensor) not in _PLAIN_TYPES:
        return 0
    try:
        address = tensor.data_ptr() if tensor.untyped_storage().nbytes() else 0
    except RuntimeError:  # it is sparse, or has no storage
        return 0
    return 0 if address % ALIGNMENT or tensor.is_neg() or tensor.is_nested else address


def _allocator(like: Any) -> Any:
    """For a `Strided`."""
    if like is None:
        return None
    tensor = like.data
    spec = TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype)
    return spec.allocator(tensor.device)
