"""Keeps the launches of GEMMs for calls that differ from an earlier one only in their addresses.

Checking the arguments and finding the compiled kernel takes the host ten times as long as a launch,
and a decode step asks for the same in every layer.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..._abi.outputs import TensorSpec
from ..._calls import Received
from ..._devices import allocator_on
from ..._tensors import ALIGNMENT
from .._weights.stored import Parts
from .rows import SortedRows

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KEPT_CALLS = 1024  # each exact size of a batch is one
_LAUNCHES: dict[Hashable, list["_Launch"]] = {}  # all layers of a model share them
_OF_A_MATRIX = ("values", "scales", "bias", "factors")


class Description(NamedTuple):
    """A call of some GEMMs, each of which takes the result of the one before."""

    key: Hashable  # all that the checks and the compiler look at
    addresses: list[int]  # of x, its scales, row weights, homes, the result, and each matrix's four
    rows: list[Any]  # the addresses of what says whose rows are which
    stream: int


class _Launch:
    """A `Launch` without its tensors."""

    def __init__(self, launch: Any) -> None:
        x, w, result = launch.operands
        matrix = (w.items, w.scales, w.bias, w.factors) if w else (None,) * 4
        parts = (*x, *matrix, *result)
        self._strides = [part and part[1:] for part in parts]
        self._run = functools.partial(launch.kernel.run, *launch.grid)
        # No hooks for Triton's profiler: calling them takes microseconds, even if none is set.
        self._kernel = (launch.kernel.function, launch.kernel.packed_metadata, None, None, None)
        self.has_weights, self._step = w is not None, w and w.step
        self._sizes_of_rows = launch.rows[3:]
        self._last = (launch.capacity, launch.constants)
        self.new_result = _allocator(result.items)
        self.new_scales = _allocator(result.scales)

    def __call__(self, addresses: Sequence[int], rows: list[Any], stream: int) -> None:
        x, x_scales, values, scales, bias, factors, out, out_scales, row_weights, homes = [
            strides and (address, *strides)
            for address, strides in zip(addresses, self._strides, strict=True)
        ]
        weights = values and (values, self._step, scales, bias, factors)
        operands = ((x, x_scales), weights, (out, out_scales, row_weights, homes))
        self._run(stream, *self._kernel, operands, (*rows, *self._sizes_of_rows), *self._last)


def keep(call: Description, launches: Iterable[Any]) -> None:
    if len(_LAUNCHES) >= _KEPT_CALLS:
        _LAUNCHES.clear()
    _LAUNCHES[call.key] = list(map(_Launch, launches))


def launch_again(call: Description, out: torch.Tensor | None) -> torch.Tensor | None:
    """The result, unless no call like this one has been kept."""
    if (launches := _LAUNCHES.get(call.key)) is None:
        return None
    x, x_scales, row_weights, homes, _, *matrices = call.addresses
    results: list[Any] = []  # which the next GEMM reads
    for launch in launches:
        result = out if out is not None and launch is launches[-1] else launch.new_result()
        scales = launch.new_scales and launch.new_scales()
        results += result, scales
        outputs = (result.data_ptr(), 0 if scales is None else scales.data_ptr())
        launch((x, x_scales, *matrices[:4], *outputs, row_weights, homes), call.rows, call.stream)
        x, x_scales = outputs
        if launch.has_weights:
            del matrices[:4]
    return result


def describe(
    options: Hashable,
    x: Any,
    weights: Sequence[Parts],
    rows: Any,
    row_weights: Any,
    out: Any,
    homes: Any,
) -> Description | None:
    """None if a tensor is unusual, needs a gradient, or is not on the current GPU."""
    data, scales = x if type(x) is tuple and len(x) == 2 else (x, None)
    if type(data) not in _PLAIN_TYPES or torch.compiler.is_compiling():
        return None
    stream = 0
    if data.is_cuda:
        if (index := data.get_device()) != torch._C._cuda_getDevice():
            return None
        stream = torch._C._cuda_getCurrentRawStream(index)
    key: list[Any] = [options]
    tensors = [data, scales, row_weights, homes, out]
    for matrix in weights:
        key += matrix.kind, matrix.numbers
        tensors += map(matrix.tensors.get, _OF_A_MATRIX)
    operands, planned = len(tensors), []
    if type(rows) is Received:
        spec, plan = rows._handle.spec, rows._handle.plan.data_ptr()
        key += spec.layout, spec.rows, spec.experts, spec.shape.dtype, spec.device
        ends = plan + spec.plan["offsets"].offset if spec.layout == "packed" else None
        planned = [plan + spec.plan["counts"].offset, ends]
    elif type(rows) is SortedRows:
        key += rows.block_size, rows.top_k
        tensors += rows.sorted_token_ids, rows.expert_ids, rows.num_tokens_post_pad
    else:
        tensors.append(rows)
        planned = [None]  # the counts have no ends

    addresses, has_gradients = [0] * len(tensors), torch.is_grad_enabled()
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            addresses[place] = address = _address_of(tensor)
            if not address or (has_gradients and tensor.requires_grad):
                return None
            key.append((place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
    return Description(tuple(key), addresses[:operands], addresses[operands:] + planned, stream)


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
    return spec.allocator(allocator_on(tensor.device))
