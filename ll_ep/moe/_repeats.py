"""Launches the experts' GEMMs again, for tensors that differ from earlier ones only in address.

Checking the arguments and finding the compiled kernel takes the host ten times as long as a launch,
and a decode step asks for the same in every layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._abi.outputs import dense
from .._results import Received
from .._tensors import ALIGNMENT

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class ExpertsCall(NamedTuple):
    form: tuple[Any, ...]  # all that the checks and the compiler look at
    addresses: list[int]  # of x, its scales, out, and each matrix's values, scales and bias
    rows: Received
    out: torch.Tensor | None


def repeatable(
    x: Any, rows: Any, out: Any, up: Sequence[Any], down: Sequence[Any], activation: Any
) -> ExpertsCall | None:
    """None unless the call is for a decode step's result on the current GPU, without gradients.

    `up` and `down` are the fields of `Weights`.
    """
    if type(rows) is not Received or not rows.x.is_cuda or torch.is_grad_enabled():
        return None
    if torch.compiler.is_compiling() or rows.x.get_device() != torch.cuda.current_device():
        return None
    data, scales = x if type(x) is tuple and len(x) == 2 else (x, None)
    spec = rows._spec
    form, addresses = [spec.layout, spec.rows, spec.experts, spec.shape.dtype, activation], []
    for tensor in (data, scales, out, *up[:3], *down[:3]):
        if tensor is None:
            form.append(None)
            addresses.append(0)
        elif type(tensor) in _PLAIN_TYPES and (address := _address_of(tensor)):
            form.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()))
            addresses.append(address)
        else:
            return None
    return ExpertsCall((*form, *up[3:], *down[3:]), addresses, rows, out)


def _address_of(tensor: torch.Tensor) -> int:
    """0 if it has no memory, or if a kernel compiled for aligned tensors cannot take it."""
    try:
        address = tensor.data_ptr() if tensor.untyped_storage().nbytes() else 0
    except RuntimeError:  # it is sparse, or has no storage
        return 0
    return 0 if address % ALIGNMENT or tensor.is_neg() else address


class _Gemm:
    """A `Launch` without its tensors."""

    def __init__(self, launch: Any) -> None:
        x, matrices, out = launch.operands
        parts = (x.items, x.scales, matrices.items, matrices.scales, matrices.bias, out.items)
        self._strides = [part and part[1:] for part in parts]
        self._run, self._step = launch.kernel[launch.grid], matrices.step
        self._last = (launch.capacity, launch.constants)
        result = out.items.data
        self.new_result = dense(tuple(result.shape), result.dtype).allocator(result.device)

    def __call__(self, runs: tuple[int, int | None], *addresses: int) -> None:
        x, x_scales, values, scales, bias, out = [
            strides and (address, *strides)
            for address, strides in zip(addresses, self._strides, strict=True)
        ]
        self._run(
            ((x, x_scales), (values, self._step, scales, bias), (out, None)), runs, *self._last
        )


class Repeat:
    def __init__(self, first: Any, second: Any) -> None:
        self._first, self._second = _Gemm(first), _Gemm(second)

    def __call__(self, call: ExpertsCall) -> torch.Tensor:
        (x, scales, _, *weights), rows = call.addresses, call.rows
        ends = rows._planned_address("offsets") if rows._spec.layout == "packed" else None
        runs, inner = (rows._planned_address("counts"), ends), self._first.new_result()
        out = self._second.new_result() if call.out is None else call.out
        self._first(runs, x, scales, *weights[:3], inner.data_ptr())
        self._second(runs, inner.data_ptr(), 0, *weights[3:], out.data_ptr())
        return out
