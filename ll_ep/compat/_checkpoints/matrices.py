"""A matrix in one layout for each kind of number, whichever tool stored it."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...moe import Weights
from ...moe._weights.forms import BLOCK, FLOATS, in_steps
from ...moe._weights.fp4 import SIZES
from ...moe._weights.packing import pack, unpack

Kind = Literal["unquantized", "FP8", "MXFP8", "MXFP4", "NVFP4", "int4", "int8"]
Block = tuple[int, int]  # the outputs and the channels that share a scale

INTEGER_BITS = {"int4": 4, "int8": 8}
_SMALLEST_GROUP = 16  # of integers in the GEMM
_AT_A_TIME = 2**18  # weights in float32, as a whole output layer would take gigabytes


class Matrix(NamedTuple):
    """Each weight is `(value - zero) * scale * factor`. All tensors have a row for each output.

    Attributes:
        values: `[N, D]`, or for 4 bits `[N, D/2]` with the even channel in the low half.
            Integers are unsigned.
        scales: `[N, groups]`. Bytes stand for powers of two.
        zeros: uint8 `[N, groups]`, for integers.
        factors: `[N]`, for NVFP4.
    """

    kind: Kind
    block: Block
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factors: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if isinstance(each, Tensor)}

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Matrix":
        return Matrix(self.kind, self.block, **tensors)


def joined(pieces: list[Matrix], interleaved: bool) -> Matrix:
    """From the gates and the ups, or from a matrix that is whole already."""
    if len(pieces) == 1:
        return pieces[0]
    gates, ups = (piece.tensors() for piece in pieces)
    stacks = {name: torch.stack([gates[name], ups[name]], int(interleaved)) for name in gates}
    return pieces[0].with_tensors({name: each.flatten(0, 1) for name, each in stacks.items()})


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    if matrix.kind == "unquantized":
        return matrix._replace(values=matrix.values.to(dtype))
    width, depth = len(matrix.values), _depth(matrix)
    result = matrix.values.new_empty((width, depth), dtype=dtype)
    step = max(1, _AT_A_TIME // depth)
    for first in range(0, width, step):
        rows = {name: each[first : first + step] for name, each in matrix.tensors().items()}
        result[first : first + step] = _in_float32(matrix.with_tensors(rows))
    return Matrix("unquantized", (1, 1), result)


def _depth(matrix: Matrix) -> int:
    return matrix.values.shape[1] * (2 if matrix.kind in ("MXFP4", "NVFP4", "int4") else 1)


def _as_floats(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _in_float32(matrix: Matrix) -> Tensor:
    def by_channel(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(matrix.block[1], 1)[:, : _depth(matrix)]

    assert matrix.scales is not None
    if matrix.zeros is not None:
        codes = unpack(matrix.values, INTEGER_BITS[matrix.kind])
        numbers = codes.float() - by_channel(matrix.zeros)
    elif matrix.kind in ("MXFP4", "NVFP4"):
        sizes = matrix.values.new_tensor(SIZES, dtype=torch.float32)
        numbers = torch.cat([sizes, -sizes])[unpack(matrix.values, 4).int()]
    else:
        numbers = matrix.values.float()
    numbers *= by_channel(_as_floats(matrix.scales))
    return numbers if matrix.factors is None else numbers * matrix.factors[:, None]


def obstacle_to_gemms(kind: Kind, block: Block, depth: int, dtype: torch.dtype) -> str | None:
    """Why `as_weights` cannot keep such a matrix exactly, if it cannot."""
    if kind in ("FP8", "MXFP8") and block not in ((1, depth), (BLOCK, BLOCK)):
        return f"the GEMMs read FP8 with a scale for each output or each {BLOCK} x {BLOCK} block"
    if kind in INTEGER_BITS and math.gcd(block[1], depth) % _SMALLEST_GROUP:
        return f"the GEMMs read groups of a multiple of {_SMALLEST_GROUP} channels"
    if kind in INTEGER_BITS and dtype not in FLOATS[:2]:
        return f"integers run in dtype=torch.bfloat16 or torch.float16, not in {dtype}"
    return None


def as_weights(matrix: Matrix, dtype: torch.dtype) -> Weights:
    """Those of a single expert."""
    kind, block, values, scales, zeros, factors = matrix
    if scales is None:
        return Weights(values[None])
    if kind == "MXFP4":
        return Weights.mxfp4(values[None], scales[None])
    if factors is not None:
        return Weights.nvfp4(values[None], scales[None], factors[None])
    if zeros is None:
        scales = scales[::BLOCK] if block == (BLOCK, BLOCK) else scales[:, 0]
        return in_steps(Weights(values[None], _as_floats(scales)[None]))
    # The GEMM's groups are all alike, so a short last one splits the others into smaller ones.
    bits, depth = INTEGER_BITS[kind], _depth(matrix)
    owners = torch.arange(0, depth, math.gcd(block[1], depth), device=values.device) // block[1]
    scales, zeros = scales[:, owners].to(dtype), pack(zeros[:, owners].T, bits).T
    return Weights.wna16(values[None], scales[None], zeros[None], bits=bits)
