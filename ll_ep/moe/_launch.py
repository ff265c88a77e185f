"""Chooses the tiles of a grouped GEMM, and launches its kernel."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .._abi.shape import ceil_div
from .._devices import platform_of
from .._tensors import unwrapped, with_memory
from ._kernel import gemm_on_runs, gemm_on_sorted
from ._product import Product
from ._rows import Runs, SortedRows
from ._weights import BLOCK, IntegerWeights, Weights

_ROWS = 64  # of a tile
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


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
    bias: Strided | None


class Order(NamedTuple):
    ids: torch.Tensor
    experts: torch.Tensor
    length: torch.Tensor
    room: int
    block: int
    fan_out: int


class Constants(NamedTuple):
    """What a kernel is compiled for. None follows the batch, as the order of the sums must not."""

    experts: int
    width: int
    depth: int
    packed: bool
    gated: bool
    activation: str | None
    dtype: Any  # of the result
    bits: int  # of an integer weight, or 0
    group: int  # the channels of integers, or the outputs of FP8, that share a scale
    nvidia: bool
    # A program's tile, and how many steps it fetches ahead.
    rows: int
    outputs: int
    step: int
    stages: int


class Launch(NamedTuple):
    """One that has been made."""

    kernel: Any  # compiled, or None under Triton's interpreter
    grid: tuple[int, int, int]
    operands: tuple[Operand, Matrices, Operand]
    capacity: int
    constants: Constants


@functools.cache
def _constants(*values: Any) -> Constants:
    return Constants(*map(tl.constexpr, values))


def _addressable(tensor: torch.Tensor) -> torch.Tensor:
    name = "an operand of the GEMM"
    return with_memory(name, tensor if type(tensor) is torch.Tensor else unwrapped(name, tensor))


def _strided(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return None
    tensor = _addressable(tensor)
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


def _tiling(p: Product) -> tuple[int, int, int, int]:
    """The outputs, channels and stages of a step, and the warps. Measured on an H100."""
    weights = p.weights
    if isinstance(weights, IntegerWeights):
        tiling = (128, weights.values.shape[3] * 16 // weights.bits, 4, 4)
    elif p.out.dtype == torch.float32:
        tiling = (64, 32, 2, 4)
    else:  # only FP8 on both sides gains from the wider tile
        tiling = (128 if p.scales is not None and weights.scales is not None else 64, 128, 3, 4)
    return tiling if _capacities(p.x.device)[1] else (64, tiling[1], 2, 4)


def _matrices(w: Weights, step: int) -> tuple[Matrices, int, int]:
    """Also their `bits` and `group`."""
    bias = _by_row(w.bias)
    if isinstance(w, IntegerWeights):
        values = _addressable(w.values)
        expert, stride, row, column = values.stride()
        items, pairs = Strided(values, expert, row, column), w.scales.view(torch.int32)[..., 0]
        return Matrices(items, stride, _strided(pairs.mT), bias), w.bits, w.group
    by_block = w.scales is not None and w.scales.ndim == 3
    items, scales = _strided(w.values), (_strided if by_block else _by_row)(w.scales)
    return Matrices(items, step * items.column, scales, bias), 0, BLOCK if by_block else 1


def multiply(p: Product) -> Launch:
    (experts, _, depth), (capacity, width) = p.weights.shape, p.out.shape[-2:]
    outputs, step, stages, warps = _tiling(p)
    matrices, bits, group = _matrices(p.weights, step)
    x = Operand(_strided(p.x), _strided(p.scales))
    operands = (x, matrices, Operand(_strided(p.out), _by_row(p.row_weights)))

    groups: Any
    kernel, groups, rows = gemm_on_runs, p.rows, _ROWS
    if isinstance(sort := p.rows, SortedRows):
        ids, block = _addressable(sort.sorted_token_ids), sort.block_size
        kernel, rows, room = gemm_on_sorted, math.gcd(block, _ROWS), len(ids) - len(ids) % block
        owners, used = map(_addressable, (sort.expert_ids, sort.num_tokens_post_pad))
        groups = Order(ids, owners, used, room, block, p.fan_out)
    else:
        groups = Runs(_addressable(sort.counts), sort.ends)
    problem = (experts, width, depth, p.x.ndim == 2, p.gated, p.activation)
    numbers = (_TYPES[p.out.dtype], bits, group, platform_of(p.x.device) == "cuda")
    constants = _constants(*problem, *numbers, rows, outputs, step, stages)
    # Only the kernel knows the tiles. Most experts have one, and programs loop over any more.
    across = ceil_div(width * (1 + p.gated), outputs)
    down = max(experts, ceil_div(2 * _capacities(p.x.device)[0], across))
    with torch.cuda.device_of(p.x):
        compiled = kernel[across, down](operands, groups, capacity, constants, num_warps=warps)
    return Launch(compiled, (across, down, 1), operands, capacity, constants)
