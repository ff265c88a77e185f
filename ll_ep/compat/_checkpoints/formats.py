"""How publishers store a quantized matrix: as several tensors, whose names end differently."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._abi.shape import ceil_div
from ...moe import Weights
from ...moe._packing import pack
from ...moe._weights import BLOCK, FLOATS, FP8
from .files import Header
from .settings import Integers

Headers = dict[str, Header]
_VALUES = ("weight", "weight_packed", "weight_blocks")
_SCALES = ("weight_scale_inv", "weight_scale", "weight_scales")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word in which each of its outputs lies
_MIDDLE = 8  # the zero of symmetric 4-bit integers


class Matrix(NamedTuple):
    """`make` takes the tensors, which have the outputs, or blocks of them, in the first place."""

    make: Callable[..., Weights]
    tensors: tuple[Tensor, ...]

    def weights(self) -> Weights:
        return self.make(*(tensor[None] for tensor in self.tensors))


class Format(NamedTuple):
    """That of one matrix. It is found from the headers, so a bad one is refused before any read."""

    name: str  # matrices can be joined and stacked if it is the same
    shape: tuple[int, ...]  # [N, D]
    parts: tuple[str, ...]
    decode: Callable[..., Matrix]  # takes the tensors of `parts`

    def matrix(self, tensors: dict[str, Tensor]) -> Matrix:
        return self.decode(*(tensors[part] for part in self.parts))


def format_of(headers: Headers, integers: Integers | None, dtype: torch.dtype) -> Format:
    """It uses every one of the tensors."""
    found = _recognize(headers, integers, dtype)
    if found is None:
        listed = ", ".join(f"{part} in {h.dtype} {list(h.shape)}" for part, h in headers.items())
        raise ValueError(f"it has {listed}, which is no format that ll_ep knows")
    if unused := [part for part in headers if part not in found.parts]:
        raise ValueError(
            f"it has {unused[0]}, which ll_ep does not apply to {found.name}; "
            "load a checkpoint without it"
        )
    return found


def _recognize(headers: Headers, integers: Integers | None, dtype: torch.dtype) -> Format | None:
    if "qweight" in headers and integers:
        return _integer_format(headers, integers, dtype)
    values, scales = (next((n for n in names if n in headers), "") for names in (_VALUES, _SCALES))
    if not values:
        return None
    if headers[values].is_plain_float:
        decode = functools.partial(_plain, dtype=dtype)
        return Format("unquantized weights", headers[values].shape, (values,), decode)
    if not scales or len(headers[values].shape) < 2:
        return None
    if headers[values].dtype in FP8:
        return _fp8_format(headers, values, scales)
    return _fp4_format(headers, values, scales) if headers[values].dtype == torch.uint8 else None


def _require_shape(headers: Headers, part: str, *shapes: tuple[int, ...]) -> None:
    if headers[part].shape not in shapes:
        raise ValueError(
            f"its {part} has shape {list(headers[part].shape)}, where its values need "
            + " or ".join(str(list(shape)) for shape in shapes)
        )


def _by_output(width: int) -> list[tuple[int, ...]]:
    """The shapes of one number for all outputs, or for each."""
    return [(), (1,), (1, 1), (width,), (width, 1)]


def joined_shape(formats: list[Format]) -> tuple[int, ...]:
    """Of the gates, and then the ups."""
    first, *others = formats
    if any(other.name != first.name for other in others):
        raise ValueError("its gates and its ups have different formats")
    if any(other.shape != first.shape for other in others):
        shapes = " and ".join(str(list(each.shape)) for each in formats)
        raise ValueError(f"its gates and ups have shapes {shapes}, where config.json says one")
    if others and first.decode is _fp8_blocks and first.shape[0] % BLOCK:
        raise ValueError(f"its {first.shape[0]} gates do not fill whole blocks of {BLOCK}")
    return (len(formats) * first.shape[0], *first.shape[1:]) if others else first.shape


def joined(matrices: list[Matrix]) -> Matrix:
    first, *others = matrices
    columns = zip(*(matrix.tensors for matrix in matrices), strict=True)
    return Matrix(first.make, tuple(map(torch.cat, columns))) if others else first


def _plain(values: Tensor, dtype: torch.dtype) -> Matrix:
    return Matrix(Weights, (values.to(dtype),))


def _fp8_format(headers: Headers, values: str, scales: str) -> Format | None:
    dtype, shape = headers[values]
    are_exponents = headers[scales].dtype in (torch.uint8, torch.float8_e8m0fnu)
    if len(shape) != 2 or not (are_exponents or headers[scales].is_plain_float):
        return None
    blocks = tuple(ceil_div(length, BLOCK) for length in shape)
    _require_shape(headers, scales, blocks, *_by_output(shape[0]))
    if headers[scales].shape == blocks != (1, 1):
        return Format(f"{dtype} by block", shape, (values, scales), _fp8_blocks)
    return Format(f"{dtype} by tensor or channel", shape, (values, scales), _fp8_channels)


def _fp8_blocks(values: Tensor, scales: Tensor) -> Matrix:
    return Matrix(Weights, (values, _as_floats(scales)))


def _fp8_channels(values: Tensor, scales: Tensor) -> Matrix:
    return Matrix(Weights, (values, _as_floats(scales).flatten().expand(len(values))))


def _as_floats(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _fp4_format(headers: Headers, values: str, scales: str) -> Format | None:
    width, *rest = headers[values].shape
    depth = 2 * torch.Size(rest).numel()
    if headers[scales].dtype == torch.uint8:
        _require_shape(headers, scales, (width, ceil_div(depth, 32)))
        return Format("MXFP4", (width, depth), (values, scales), _mxfp4)
    if headers[scales].dtype != torch.float8_e4m3fn:
        return None
    divides = "weight_global_scale" in headers  # compressed-tensors' does
    factor = "weight_global_scale" if divides else "weight_scale_2"
    _require_shape(headers, scales, (width, ceil_div(depth, 16)))
    _require_shape(headers, factor, *_by_output(width))
    decode = functools.partial(_nvfp4, divides=divides)
    found = Format("NVFP4", (width, depth), (values, scales, factor), decode)
    return found if headers[factor].is_plain_float else None


def _mxfp4(values: Tensor, scales: Tensor) -> Matrix:
    return Matrix(Weights.mxfp4, (values.flatten(1), scales))


def _nvfp4(values: Tensor, scales: Tensor, factor: Tensor, divides: bool) -> Matrix:
    factor = 1 / factor.float() if divides else factor.float()
    return Matrix(Weights.nvfp4, (values, scales, factor.flatten().expand(len(values))))


def _integer_format(headers: Headers, integers: Integers, dtype: torch.dtype) -> Format | None:
    """Both methods store `[D, N]`. AWQ packs the outputs, and GPTQ the inputs."""
    if dtype not in FLOATS[:2]:
        raise ValueError(f"its integers do not run in {dtype}; pass dtype=torch.float16")
    parts = ("qweight", "qzeros", "scales")
    codes, zeros, scales = (headers[part] for part in parts)
    are_words = codes.dtype == zeros.dtype == torch.int32 and scales.is_plain_float
    if not are_words or any(len(h.shape) != 2 or 0 in h.shape for h in (codes, scales)):
        return None
    (rows, columns), groups = codes.shape, scales.shape[0]
    depth, width = (rows, 8 * columns) if integers.method == "awq" else (8 * rows, columns)
    _require_shape(headers, "scales", (groups, width))
    _require_shape(headers, "qzeros", (groups, ceil_div(width, 8)))
    _require_whole_groups(depth, groups, integers.group_sizes)
    decode = functools.partial(_int4, integers, dtype)
    name = f"int4 in groups of {depth // groups}"
    if "g_idx" in headers or (integers.may_reorder and integers.method == "gptq" and groups > 1):
        _require_shape(headers, "g_idx", (depth,))
        return Format(name, (width, depth), (*parts, "g_idx"), decode)
    return Format(name, (width, depth), parts, decode)


def _require_whole_groups(depth: int, groups: int, stated: frozenset[int]) -> None:
    """With a short last group, the shapes alone would suggest smaller groups of one size."""
    fitting = [size for size in stated if groups > 1 and ceil_div(depth, size) == groups]
    if fitting and all(depth % size for size in fitting):
        raise ValueError(
            f"group_size={fitting[0]} leaves a short last group of its {depth} channels; "
            "load a checkpoint whose group_size divides them"
        )
    if depth % (16 * groups):
        raise ValueError(
            f"it has {groups} groups for {depth} channels; "
            "load a checkpoint whose group_size is a multiple of 16"
        )


def require_in_order(g_idx: Tensor, groups: int) -> None:
    """It has the group of each channel."""
    depth = g_idx.shape[-1]
    if (g_idx != torch.arange(depth, device="cpu") // (depth // groups)).any():
        raise ValueError("its channels are reordered; load a checkpoint without desc_act")


def _fields(words: Tensor) -> Tensor:
    """The eight 4-bit numbers of each int32, in a new last dimension."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8)


def _true_zeros(stored: Tensor, integers: Integers) -> Tensor:
    """Writers of GPTQ store the symmetric zero as 7 or as 8, whichever format they name."""
    middles = (_MIDDLE - 1, _MIDDLE) if integers.method == "gptq" else (_MIDDLE,)
    if integers.symmetric is not False and any((stored == each).all() for each in middles):
        return torch.full_like(stored, _MIDDLE)
    if integers.symmetric:
        setting = "sym=True" if integers.method == "gptq" else "zero_point=False"
        raise ValueError(
            f"its qzeros are {stored.unique().tolist()}, but with {setting} each zero is "
            f"{_MIDDLE}; correct that setting if the weights are asymmetric"
        )
    return stored + 1 & 15 if integers.zeros_less_one else stored


def _int4(
    integers: Integers,
    dtype: torch.dtype,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Matrix:
    if g_idx is not None:
        require_in_order(g_idx, len(scales))
    codes, zeros = _fields(qweight), _fields(qzeros)
    if integers.method == "awq":
        codes, zeros = (each[..., _AWQ_ORDER].flatten(1) for each in (codes, zeros))
    else:
        codes, zeros = codes.mT.flatten(0, 1), zeros.flatten(1)[:, : scales.shape[1]]
    zeros = _true_zeros(zeros, integers)
    make = functools.partial(Weights.wna16, bits=4)
    return Matrix(make, (pack(codes.T, 4), scales.T.to(dtype), pack(zeros, 4).T))
