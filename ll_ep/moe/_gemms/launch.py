"""Chooses the tiles of a grouped GEMM, and launches its kernel."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..._abi.shape import ceil_div
from ..._devices import E4M3, E4M3_FNUZ, multiplies_fp8, platform_of
from ..._tensors import unwrapped, with_memory
from .._weights import fp4
from .._weights.forms import BLOCK, Fp4Weights, IntegerWeights, SteppedWeights, Weights
from .kernel import gemm_on_runs, gemm_on_sorted
from .product import Product
from .rows import Runs, SortedRows

_ROWS = 64  # of a tile
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_AMD_FP8 = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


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
    factors: Strided | None = None


class Result(NamedTuple):
    items: Strided
    scales: Strided | None  # to write, if the items are FP8
    row_weights: Strided | None
    homes: Strided | None


Operands = tuple[Operand, Matrices | None, Result]


class Order(NamedTuple):
    ids: torch.Tensor
    experts: torch.Tensor
    length: torch.Tensor
    room: int
    block: int
    fan_out: int


class Tiling(NamedTuple):
    outputs: int  # of a program
    step: int  # channels at a time
    stages: int  # steps in flight
    warps: int
    registers: int | None = None  # at most, for a thread


class Constants(NamedTuple):
    """What a kernel is compiled for. None follows the batch, as the order of the sums must not."""

    experts: int
    width: int
    depth: int
    packed: bool
    gated: bool
    activation: str | None
    homes: int  # the addresses of each row of the result, or 0
    dtype: Any  # of the result
    bits: int  # of a packed weight, or 0
    group: int  # the channels of packed weights, or the outputs of FP8, that share a scale
    in_fp8: bool
    nvidia: bool
    starts_early: bool
    rows: int  # of a tile
    # Those of its `Tiling`.
    outputs: int
    step: int
    stages: int
    warps: int


class Capacities(NamedTuple):
    multiprocessors: int
    is_roomy: bool  # each has shared memory for the deepest pipelines
    nvidia: bool
    starts_early: bool  # a kernel may, before the one ahead of it has ended
    has_fp8: bool


class Launch(NamedTuple):
    """One that has been made."""

    kernel: Any  # compiled, or None under Triton's interpreter
    grid: tuple[int, int, int]
    operands: Operands
    rows: Runs | Order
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
def _capacities(device: torch.device) -> Capacities:
    if device.type != "cuda":
        return Capacities(1, False, False, False, True)
    properties, nvidia = torch.cuda.get_device_properties(device), platform_of(device) == "cuda"
    is_roomy = getattr(properties, "shared_memory_per_block_optin", 0) >= 200_000
    starts_early = nvidia and properties.major >= 9
    has_fp8 = multiplies_fp8(device)
    return Capacities(properties.multi_processor_count, is_roomy, nvidia, starts_early, has_fp8)


def _readable(name: str, items: Strided, gpu: Capacities, as_fnuz: bool = False) -> Strided:
    """The kernel decodes E4M3's bytes itself on a GPU without FP8, and to multiply them by FNUZ."""
    dtype = items.data.dtype
    if gpu.nvidia and dtype in _AMD_FP8:
        raise TypeError(
            f"{name} has dtype {dtype}, which only AMD's GPUs have; quantize to torch.float8_e4m3fn"
        )
    if dtype == E4M3 and (as_fnuz or not gpu.has_fp8):
        return items._replace(data=items.data.view(torch.int8))
    return items


def _in_fp8(p: Product, gpu: Capacities) -> bool:
    """Whether the tensor cores can take both sides as FP8."""
    if not gpu.has_fp8:
        return False
    if isinstance(p.weights, Fp4Weights):
        return p.scales is not None and p.weights.group == 32 and gpu.nvidia
    weights, x = p.weights.values.dtype, p.x.dtype
    return p.scales is not None and (weights == x or (weights, x) == (E4M3, E4M3_FNUZ))


def _tiling(p: Product, gpu: Capacities, in_fp8: bool) -> Tiling:
    """Measured on an H100."""
    weights = p.weights
    if isinstance(weights, IntegerWeights):
        tiling = Tiling(128, weights.values.shape[3] * 16 // weights.bits, 4, 4)
    elif isinstance(weights, Fp4Weights):
        tiling = Tiling(128, fp4.STEP, 5 if in_fp8 else 4, 4)
        if not in_fp8 and p.dtype != torch.bfloat16:  # decoding takes more registers
            tiling = Tiling(64, fp4.STEP, 3, 4, 128)
    elif p.dtype == torch.float32 and type(weights) is Weights:
        tiling = Tiling(64, 32, 2, 4)
    else:
        tiling = Tiling(128, 128, 3, 4) if in_fp8 else Tiling(64, 128, 3, 4)
    if p.dtype == torch.float32 and not in_fp8:
        tiling = tiling._replace(stages=2)
    return tiling if gpu.is_roomy else tiling._replace(outputs=64, stages=2)


def _matrices(w: Weights, step: int) -> tuple[Matrices, int, int]:
    """Also their `bits` and `group`."""
    if isinstance(w, SteppedWeights):
        values = _addressable(w.values)
        expert, stride, row, column = values.stride()
        items = Strided(values, expert, row, column)
    else:
        items = _strided(w.values)
        stride = step * items.column
    bias = _by_row(w.bias)
    if isinstance(w, IntegerWeights):
        pairs = w.scales.view(torch.int32)[..., 0]
        return Matrices(items, stride, _strided(pairs.mT), bias), w.bits, w.group
    if isinstance(w, Fp4Weights):  # a step's scales are loaded as one integer
        scales = w.scales.view(torch.int32 if w.group == 32 else torch.int64)[..., 0]
        return Matrices(items, stride, _strided(scales.mT), bias, _by_row(w.factors)), 4, w.group
    by_block = w.scales is not None and w.scales.ndim == 3
    scales = (_strided if by_block else _by_row)(w.scales)
    return Matrices(items, stride, scales, bias), 0, BLOCK if by_block else 1


def multiply(p: Product) -> list[Launch]:
    gpu = _capacities(p.x.device)
    in_fp8 = _in_fp8(p, gpu)
    tiling = _tiling(p, gpu, in_fp8)
    matrices, bits, group = _matrices(p.weights, tiling.step)
    as_fnuz = in_fp8 and p.x.dtype == E4M3_FNUZ
    matrices = matrices._replace(items=_readable("weights", matrices.items, gpu, as_fnuz))
    x = Operand(_readable("x", _strided(p.x), gpu), _strided(p.scales))
    result = Result(_strided(p.out), None, _by_row(p.row_weights), _strided(p.homes))
    launches = [_launch(p, (x, matrices, result), tiling, bits, group, in_fp8)]
    if p.quantized:
        # To do this in the epilogue, a program would have to hold all the outputs that share a
        # scale. Such large tiles cost more time than this launch does.
        data, scales = map(_strided, p.quantized)
        operands = (Operand(result.items, None), None, Result(data, scales, None, None))
        launches.append(_launch(p._replace(gated=False), operands, Tiling(BLOCK, 0, 1, 4)))
    return launches


def _launch(
    p: Product,
    operands: Operands,
    tiling: Tiling,
    bits: int = 0,
    group: int = 0,
    in_fp8: bool = False,
) -> Launch:
    (experts, _, depth), (capacity, width) = p.weights.shape, p.out.shape[-2:]
    gpu = _capacities(p.x.device)
    groups: Any
    kernel, groups, rows = gemm_on_runs, p.rows, _ROWS
    if isinstance(sort := p.rows, SortedRows):
        ids, block = _addressable(sort.sorted_token_ids), sort.block_size
        kernel, rows, room = gemm_on_sorted, math.gcd(block, _ROWS), len(ids) - len(ids) % block
        owners, used = map(_addressable, (sort.expert_ids, sort.num_tokens_post_pad))
        groups = Order(ids, owners, used, room, block, p.fan_out)
    else:
        groups = Runs(_addressable(sort.counts), sort.ends)
    homes = 0 if p.homes is None else p.homes.shape[-1]
    problem = (experts, width, depth, p.x.ndim == 2, p.gated, p.activation, homes)
    numbers = (_TYPES[p.dtype], bits, group, in_fp8, gpu.nvidia, gpu.starts_early)
    constants = _constants(*problem, *numbers, rows, *tiling[:4])
    # Only the kernel knows the tiles. Most experts have one, and programs loop over any more.
    across = ceil_div(width * (1 + p.gated), tiling.outputs)
    down = max(experts, ceil_div(2 * gpu.multiprocessors, across))
    # Fusing changes bits, and Triton's default for it depends on the version.
    options: dict[str, Any] = {"num_warps": tiling.warps, "enable_fp_fusion": True}
    if gpu.nvidia:
        options |= {"maxnreg": tiling.registers, "launch_pdl": gpu.starts_early}
    with torch.cuda.device_of(p.x):
        compiled = kernel[across, down](operands, groups, capacity, constants, **options)
    return Launch(compiled, (across, down, 1), operands, groups, capacity, constants)
