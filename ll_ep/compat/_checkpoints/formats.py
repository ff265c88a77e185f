"""How publishers store a quantized matrix: as several tensors, whose names end differently."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._abi.shape import ceil_div
from ...moe._weights.forms import FP8
from ...moe._weights.packing import pack, unpack
from .files import Header
from .matrices import INTEGER_BITS, Block, Kind, Matrix
from .settings import Settings

Headers = dict[str, Header]
_VALUES = ("weight", "weight_packed", "weight_blocks")
_SCALES = ("weight_scale_inv", "weight_scale", "weight_scales", "scale", "qscale_weight")
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_MX = (1, 32)  # the block of all microscaling formats
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word in which each of its outputs lies


class Format(NamedTuple):
    """That of one matrix. It is found from the headers, so a bad one is refused before any read."""

    kind: Kind
    block: Block
    shape: tuple[int, ...]  # [N, D]
    parts: tuple[str, ...]
    decode: Callable[..., Matrix]  # takes this format, and the tensors of `parts`

    @property
    def name(self) -> str:
        """Matrices can be joined and stacked if it is the same."""
        outputs, channels = self.block
        if self.kind not in ("FP8", *INTEGER_BITS):
            return self.kind
        if outputs > 1:
            return f"{self.kind} in blocks of {outputs} x {channels}"
        is_whole = channels == self.shape[1]
        return f"{self.kind} by channel" if is_whole else f"{self.kind} in groups of {channels}"

    def matrix(self, tensors: dict[str, Tensor]) -> Matrix:
        return self.decode(self, *(tensors[part] for part in self.parts))


def format_of(headers: Headers, depth: int, settings: Settings) -> Format:
    """It uses every one of the tensors. `depth` is the D of config.json."""
    found = _recognize(headers, depth, settings)
    if found is None:
        listed = ", ".join(f"{part} in {h.dtype} {list(h.shape)}" for part, h in headers.items())
        raise ValueError(f"it has {listed}, which is no format that ll_ep knows")
    if unused := [part for part in headers if part not in found.parts]:
        raise ValueError(
            f"it has {unused[0]}, which ll_ep does not apply to {found.name} weights; "
            "load a checkpoint without it"
        )
    return found


def _recognize(headers: Headers, depth: int, settings: Settings) -> Format | None:
    if "qweight" in headers and settings.packing:
        return _gptq_or_awq_format(headers, depth, settings)
    values, scales = (next((n for n in names if n in headers), "") for names in (_VALUES, _SCALES))
    if not values:
        return None
    dtype, shape = headers[values]
    if headers[values].is_plain_float:
        return Format("unquantized", (1, 1), shape, (values,), _plain)
    if not scales or len(shape) < 2 or 0 in shape:
        return None
    if dtype in (torch.uint8, torch.int8) and not headers[scales].is_plain_float:
        return _fp4_format(headers, values, scales)
    if len(shape) == 2 and dtype in FP8:
        return _fp8_format(headers, values, scales, settings)
    if len(shape) == 2 and dtype in (torch.int8, torch.int32) and headers[scales].is_plain_float:
        return _signed_format(headers, values, scales, depth, settings)
    return None


def _require_shape(headers: Headers, part: str, *shapes: tuple[int, ...]) -> None:
    if headers[part].shape not in shapes:
        raise ValueError(
            f"its {part} has shape {list(headers[part].shape)}, where its values need "
            + " or ".join(str(list(shape)) for shape in shapes)
        )


def _by_output(width: int) -> list[tuple[int, ...]]:
    """The shapes of one number for all outputs, or for each."""
    return [(), (1,), (1, 1), (width,), (width, 1)]


def _grid(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def _block(grid: tuple[int, ...], shape: tuple[int, ...], stated: Iterable[Block]) -> Block:
    """With a short last block, the scales' shape alone would suggest smaller blocks of one size."""
    if grid in _by_output(shape[0]):
        return (1, shape[1])
    grid = grid[::2] if grid[1::2] == (1, 1) else grid  # modelopt has [rows, 1, columns, 1]
    fitting = [block for block in stated if _grid(shape, block) == grid]
    if len(fitting) != 1:
        blocks = " or ".join(str(list(block)) for block in sorted(fitting or stated))
        raise ValueError(
            f"its {list(shape)} weights have {list(grid)} scales, which "
            + (f"fit blocks of {blocks} alike" if fitting else f"fit no blocks of {blocks}")
            + "; correct the group_size or the block size in its settings"
        )
    return fitting[0]


def _for_each_output(found: Format, by_block: Tensor) -> Tensor:
    """`[N, groups]`, from scales or zeros in any shape that `_block` takes."""
    if by_block.dtype == torch.float8_e8m0fnu:
        by_block = by_block.view(torch.uint8)
    width, grid = found.shape[0], _grid(found.shape, found.block)
    if by_block.numel() == 1:
        return by_block.reshape(1, 1).expand(width, 1)
    return by_block.reshape(grid).repeat_interleave(found.block[0], 0)[:width]


def _plain(found: Format, values: Tensor) -> Matrix:
    return Matrix(found.kind, found.block, values)


def _fp8_format(headers: Headers, values: str, scales: str, settings: Settings) -> Format | None:
    shape, are_exponents = headers[values].shape, headers[scales].dtype in _EXPONENTS
    if not (are_exponents or headers[scales].is_plain_float):
        return None
    stated = settings.blocks | {_MX} if are_exponents else settings.blocks
    block = _block(headers[scales].shape, shape, stated)
    kind: Kind = "MXFP8" if are_exponents and block == _MX else "FP8"
    return Format(kind, block, shape, (values, scales), _fp8)


def _fp8(found: Format, values: Tensor, scales: Tensor) -> Matrix:
    return Matrix(found.kind, found.block, values, _for_each_output(found, scales))


def _fp4_format(headers: Headers, values: str, scales: str) -> Format | None:
    width, *pairs = headers[values].shape
    shape = (width, 2 * math.prod(pairs))
    if headers[scales].dtype in _EXPONENTS:
        _require_shape(headers, scales, _grid(shape, _MX))
        return Format("MXFP4", _MX, shape, (values, scales), _fp4)
    if headers[scales].dtype != torch.float8_e4m3fn:
        return None
    factor = "weight_global_scale" if "weight_global_scale" in headers else "weight_scale_2"
    found = Format("NVFP4", (1, 16), shape, (values, scales, factor), _fp4)
    _require_shape(headers, scales, _grid(shape, found.block))
    _require_shape(headers, factor, *_by_output(width))
    return found if headers[factor].is_plain_float else None


def _fp4(found: Format, values: Tensor, scales: Tensor, factors: Tensor | None = None) -> Matrix:
    if factors is not None:
        factors = factors.float().flatten().expand(len(values))
        if "weight_global_scale" in found.parts:  # compressed-tensors divides by it
            factors = 1 / factors
    pairs, scales = values.flatten(1).view(torch.uint8), _for_each_output(found, scales)
    return Matrix(found.kind, found.block, pairs, scales, factors=factors)


def _integer_kind(bits: float, settings: Settings) -> Kind:
    """`bits` follows from the shapes."""
    if bits not in settings.bits:
        raise ValueError(
            f"its shapes give {bits:g} bits to a weight, where its settings say "
            f"{sorted(settings.bits)}; correct the sizes or the bits in config.json"
        )
    if bits not in INTEGER_BITS.values():
        raise ValueError(f"it is int{bits:g}; load a checkpoint with int4 or int8")
    return "int4" if bits == 4 else "int8"


def _bytes(words: Tensor) -> Tensor:
    """Each format puts its first number in a word's lowest bits, so its bytes are in order."""
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def _signed_format(
    headers: Headers, values: str, scales: str, depth: int, settings: Settings
) -> Format | None:
    """Those of compressed-tensors: an int8 for each weight, or int32 words of several."""
    dtype, (width, columns) = headers[values]
    kind: Kind = "int8"
    if dtype == torch.int32:
        kind, columns = _integer_kind(32 * columns / depth, settings), depth
    shape, parts = (width, columns), (values, scales)
    block = _block(headers[scales].shape, shape, settings.blocks)
    found = Format(kind, block, shape, parts, functools.partial(_signed, settings))
    if "weight_zero_point" not in headers and settings.symmetric is not False:
        return found
    zeros, grid = headers["weight_zero_point"], _grid(shape, block)
    packed = (ceil_div(grid[0] * INTEGER_BITS[kind], 32), grid[1])
    is_packed = zeros.dtype == torch.int32
    _require_shape(headers, "weight_zero_point", packed if is_packed else headers[scales].shape)
    found = found._replace(parts=(*parts, "weight_zero_point"))
    return found if is_packed or zeros.dtype == torch.int8 else None


def _signed(
    settings: Settings, found: Format, values: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Matrix:
    """Numbers in words have been made unsigned already."""
    bits, rows = INTEGER_BITS[found.kind], _grid(found.shape, found.block)[0]
    middle = 2 ** (bits - 1)
    values = _bytes(values) if values.dtype == torch.int32 else values.view(torch.uint8) + middle
    if zeros is None:
        zeros = torch.full_like(scales, middle, dtype=torch.uint8)
    elif zeros.dtype == torch.int32:
        zeros = unpack(_bytes(zeros.T), bits).T[:rows]
    else:
        zeros = zeros.view(torch.uint8) + middle
    if settings.symmetric and (zeros != middle).any():
        raise ValueError(
            "its weight_zero_point is not zero, but its settings say symmetric=True; "
            "correct that if the weights are asymmetric"
        )
    by_output = (_for_each_output(found, each) for each in (scales, zeros))
    return Matrix(found.kind, found.block, values, *by_output)


def _gptq_or_awq_format(headers: Headers, depth: int, settings: Settings) -> Format | None:
    """Both store `[D, N]`. AWQ packs the outputs, and GPTQ the inputs."""
    parts: tuple[str, ...] = ("qweight", "qzeros", "scales")
    codes, zeros, scales = (headers[part] for part in parts)
    are_words = codes.dtype == zeros.dtype == torch.int32 and scales.is_plain_float
    if not are_words or any(len(h.shape) != 2 or 0 in h.shape for h in (codes, scales)):
        return None
    (groups, width), is_awq = scales.shape, settings.packing == "awq"
    kind = _integer_kind(32 * math.prod(codes.shape) / (width * depth), settings)
    if is_awq and kind != "int4":
        raise ValueError(f"it is AWQ's {kind}; load a checkpoint with int4")
    shape, in_word = (width, depth), 32 // INTEGER_BITS[kind]
    words = (depth, width // in_word) if is_awq else (depth // in_word, width)
    _require_shape(headers, "qweight", words)
    _require_shape(headers, "qzeros", (groups, ceil_div(width, in_word)))
    if "g_idx" in headers or (settings.may_reorder and not is_awq and groups > 1):
        _require_shape(headers, "g_idx", (depth,))
        parts += ("g_idx",)
    block = _block((width, groups), shape, settings.blocks)
    return Format(kind, block, shape, parts, functools.partial(_gptq_or_awq, settings))


def require_in_order(g_idx: Tensor) -> None:
    """It has the group of each channel."""
    if (g_idx.diff() < 0).any():
        raise ValueError("its channels are reordered; load a checkpoint without desc_act")


def _true_zeros(stored: Tensor, bits: int, settings: Settings) -> Tensor:
    """Writers of GPTQ store the symmetric zero as it is or less 1, whichever format they name."""
    middle = 2 ** (bits - 1)
    middles = (middle,) if settings.packing == "awq" else (middle - 1, middle)
    if settings.symmetric is not False and any((stored == each).all() for each in middles):
        return torch.full_like(stored, middle)
    if settings.symmetric:
        setting = "zero_point=False" if settings.packing == "awq" else "sym=True"
        raise ValueError(
            f"its qzeros are {stored.unique().tolist()}, but with {setting} each zero is "
            f"{middle}; correct that setting if the weights are asymmetric"
        )
    return (stored + 1) & (2**bits - 1) if settings.packing == "gptq" else stored


def _awq_numbers(words: Tensor) -> Tensor:
    return unpack(_bytes(words), 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)


def _gptq_or_awq(
    settings: Settings,
    found: Format,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Matrix:
    (width, depth), group, bits = found.shape, found.block[1], INTEGER_BITS[found.kind]
    if g_idx is not None and (g_idx != torch.arange(depth, device=g_idx.device) // group).any():
        require_in_order(g_idx)
        raise ValueError(f"its g_idx does not have groups of {group}; correct its group_size")
    if settings.packing == "awq":
        values, zeros = pack(_awq_numbers(qweight).T, 4), _awq_numbers(qzeros)
    else:
        values, zeros = _bytes(qweight.T), unpack(_bytes(qzeros), bits)[:, :width]
    return Matrix(found.kind, found.block, values, scales.T, _true_zeros(zeros, bits, settings).T)
