"""Chooses the tiles of a grouped GEMM, and launches its kernel."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .._shape import ceil_div
from ._kernel import grouped_gemm
from ._product import Product
from ._rows import SortedRows
from ._weights import BLOCK, FP8, IntegerWeights

_ROWS = 64  # of a tile
_TYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    **dict(zip(FP8, (tl.float8e4nv, tl.float8e5, tl.float8e4b8, tl.float8e5b16), strict=True)),
}


class Strided(NamedTuple):
    """A tensor and its strides. One of 0 repeats it."""

    data: torch.Tensor
    expert: int
    row: int
    column: int


class Operand(NamedTuple):
    items: Strided
    scales: Strided | None


class Matrices(NamedTuple):
    items: Strided
    step: int  # from the items of one step along D to the next
    scales: Strided | None
    zeros: Strided | None
    bias: Strided | None


class Order(NamedTuple):
    ids: torch.Tensor
    experts: torch.Tensor
    length: torch.Tensor
    room: int
    block: int
    fan_out: int


class Tiling(NamedTuple):
    """It depends on the weights and the device alone, as the order of the sums follows from it."""

    outputs: int
    run: int  # channels in one matrix instruction
    warps: int
    stages: int


def _strided(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return None
    expert, row, column = (0, *tensor.stride())[-3:]
    return Strided(tensor, expert, row, column if tensor.shape[-1] > 1 else 0)


def _by_row(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else _strided(tensor[..., None])


@functools.cache
def _capacities(device: torch.device) -> tuple[int, bool]:
    """The multiprocessors, and whether each has shared memory for the deepest pipelines."""
    if device.type != "cuda":
        return 1, False
    properties = torch.cuda.get_device_properties(device)
    shared = getattr(properties, "shared_memory_per_block_optin", 0)
    return properties.multi_processor_count, shared >= 200_000


def _tiling(p: Product, dtype: torch.dtype) -> Tiling:
    weights = p.weights
    if isinstance(weights, IntegerWeights):
        tiling = Tiling(128, weights.values.shape[3], 4, 4)
    elif dtype == torch.float32:
        tiling = Tiling(64, 32, 4, 2)
    elif weights.scales is not None:
        tiling = Tiling(128, 128, 4, 4)
    else:
        tiling = Tiling(128, 64, 4, 4)
    return tiling if _capacities(p.x.device)[1] else tiling._replace(outputs=64, stages=2)


def _nvidia(p: Product) -> bool:
    return p.x.is_cuda and not torch.version.hip


def _matrices(p: Product, run: int) -> tuple[Matrices, int, int]:
    """Also the outputs or channels that share a scale, and the bits of an integer or 0."""
    w, bias = p.weights, _by_row(p.weights.bias)
    if isinstance(w, IntegerWeights):
        expert, step, row, column = w.values.stride()
        scales, zeros = (None if t is None else _strided(t.mT) for t in (w.scales, w.zeros))
        values = Strided(w.values, expert, row, column)
        return Matrices(values, step, scales, zeros, bias), w.group, w.bits
    by_block = w.scales is not None and w.scales.ndim == 3
    values, scales = _strided(w.values), (_strided if by_block else _by_row)(w.scales)
    return Matrices(values, run * values.column, scales, None, bias), BLOCK if by_block else 1, 0


def multiply(p: Product) -> None:
    (experts, _, depth), (capacity, width) = p.weights.shape, p.out.shape[-2:]
    dtype = p.x.dtype if p.x.dtype == p.weights.values.dtype else p.out.dtype
    tiling, rows, order = _tiling(p, dtype), _ROWS, None
    matrices, group, bits = _matrices(p, tiling.run)
    if isinstance(sort := p.rows, SortedRows):
        ids, rows = sort.sorted_token_ids, math.gcd(sort.block_size, rows)
        room = len(ids) - len(ids) % sort.block_size
        parts = (sort.expert_ids, sort.num_tokens_post_pad, room, sort.block_size, p.fan_out)
        order = Order(ids, *parts)
    # Only the kernel knows the tiles. Most experts have one, and programs loop over any more.
    across = ceil_div(width * (1 + p.gated), tiling.outputs)
    down = max(experts, ceil_div(2 * _capacities(p.x.device)[0], across))
    with torch.cuda.device_of(p.x):
        grouped_gemm[across, down](
            Operand(_strided(p.x), _strided(p.scales)),
            matrices,
            Operand(_strided(p.out), _by_row(p.row_weights)),
            None if order else p.rows,
            order,
            capacity,
            EXPERTS=experts,
            PACKED=p.x.ndim == 2,
            N=width,
            D=depth,
            GROUP=group,
            BITS=bits,
            GATED=p.gated,
            ACTIVATION=p.activation,
            DTYPE=_TYPES[dtype],
            NVIDIA=_nvidia(p),
            ROWS=rows,
            OUTPUTS=tiling.outputs,
            RUN=tiling.run,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
