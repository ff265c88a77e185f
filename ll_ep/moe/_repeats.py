"""Launches the experts' GEMMs again, for tensors that differ from earlier ones only in address.

Checking the arguments and finding the compiled kernel takes the host ten times as long as a launch,
and a decode step asks for the same in every layer.
"""

from typing import Any, NamedTuple

import torch

from .._abi.outputs import dense
from .._results import Received
from .._tensors import ALIGNMENT
from ._held import Parts
from ._product import Between

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OF_MATRIX = ("values", "scales", "bias", "factors")


class ExpertsCall(NamedTuple):
    form: tuple[Any, ...]  # all that the checks and the compiler look at
    addresses: list[int]  # of x, its scales, out, and each matrix's tensors
    rows: Received
    out: torch.Tensor | None


def repeatable(
    x: Any, rows: Any, out: Any, up: Parts, down: Parts, how: Between
) -> ExpertsCall | None:
    """None unless the call is for a decode step's result on the current GPU, without gradients."""
    if type(rows) is not Received or not rows.x.is_cuda or torch.is_grad_enabled():
        return None
    if torch.compiler.is_compiling() or rows.x.get_device() != torch.cuda.current_device():
        return None
    data, scales = x if type(x) is tuple and len(x) == 2 else (x, None)
    spec = rows._spec
    form: list[Any] = [spec.layout, spec.rows, spec.experts, spec.shape.dtype, how]
    addresses = []
    weights = [matrix.tensors.get(name) for matrix in (up, down) for name in _OF_MATRIX]
    for tensor in (data, scales, out, *weights):
        if tensor is None:
            form.append(None)
            addresses.append(0)
        elif type(tensor) in _PLAIN_TYPES and (address := _address_of(tensor)):
            form.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()))
            addresses.append(address)
        else:
            return None
    return ExpertsCall((*form, up.numbers, down.numbers), addresses, rows, out)


def _address_of(tensor: torch.Tensor) -> int:
    """0 if it has no memory, or if a kernel compiled for aligned tensors cannot take it."""
    try:
        address = tensor.data_ptr() if tensor.untyped_storage().nbytes() else 0
    except RuntimeError:  # it is sparse, or has no storage
        return 0
    return 0 if address % ALIGNMENT or tensor.is_neg() else address


def _allocator(like: Any) -> Any:
    """For a `Strided`. Its tensor is dense in some order, and a kernel has the strides already."""
    return like and dense(tuple(like.data.shape), like.data.dtype).allocator(like.data.device)


class _Gemm:
    """A `Launch` without its tensors."""

    def __init__(self, launch: Any) -> None:
        x, w, result = launch.operands
        parts = (*x, w.items, w.scales, w.bias, w.factors, result.items, result.scales)
        self._strides = [part and part[1:] for part in parts]
        self._run, self._step = launch.kernel[launch.grid], w.step
        self._last = (launch.capacity, launch.constants)
        self.new_result, self.new_scales = _allocator(result.items), _allocator(result.scales)

    def __call__(self, runs: tuple[int, int | None], *addresses: int) -> None:
        x, x_scales, values, *of_weights, out, out_scales = [
            strides and (address, *strides)
            for address, strides in zip(addresses, self._strides, strict=True)
        ]
        operands = ((x, x_scales), (values, self._step, *of_weights), (out, out_scales, None))
        self._run(operands, runs, *self._last)


class Repeat:
    def __init__(self, first: Any, second: Any) -> None:
        self._first, self._second = _Gemm(first), _Gemm(second)

    def __call__(self, call: ExpertsCall) -> torch.Tensor:
        (x, x_scales, _, *weights), rows, first = call.addresses, call.rows, self._first
        ends = rows._planned_address("offsets") if rows._spec.layout == "packed" else None
        runs = (rows._planned_address("counts"), ends)
        inner, scales = first.new_result(), first.new_scales and first.new_scales()
        between = (inner.data_ptr(), 0 if scales is None else scales.data_ptr())
        out = self._second.new_result() if call.out is None else call.out
        first(runs, x, x_scales, *weights[:4], *between)
        self._second(runs, *between, *weights[4:], out.data_ptr(), 0)
        return out
