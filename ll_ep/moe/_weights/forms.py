"""The matrices of a rank's experts, in each form that the GEMMs read."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..._abi.shape import DTYPES, ceil_div
from ..._tensors import check_tensor
from . import fp4
from .packing import by_step, integer_words, unpack

BLOCK = 128  # channels that share an FP8 scale
_STEP = 64  # channels of integers that the kernel takes at a time
FLOATS = tuple(DTYPES.values())
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def check_strided(
    name: str, tensor: Any, size: Any, dtypes: tuple[torch.dtype, ...], like: Any, meaning: str
) -> None:
    """As `check_tensor`, for any strides. `size=None` takes any size."""
    given = isinstance(tensor, torch.Tensor)
    strides = tensor.stride() if given else None
    size = tensor.shape if given and size is None else size
    device: Any = getattr(like, "device", None)
    check_tensor(name, tensor, size, dtypes, device, meaning, strides)


def check_planes(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], meaning: str) -> None:
    check_strided(name, tensor, None, dtypes, tensor, meaning)
    if tensor.ndim != 3 or 0 in tensor.shape[1:]:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass {meaning}")


@dataclass(frozen=True, eq=False)
class Weights:
    """An `[N, D]` matrix for each of L experts. It maps D channels to N.

    Args:
        values: `[L, N, D]` with any strides: bfloat16, float16, float32 or FP8.
        scales: For FP8, float32 `[L, N]` by channel or `[L, ceil(N/128), ceil(D/128)]` by block.
        bias: `[L, N]`.
    """

    values: torch.Tensor
    scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        self._check_values()
        if self.bias is not None:
            check_strided("bias", self.bias, self.shape[:2], FLOATS, self.values, "[L, N]")

    def _check_values(self) -> None:
        if (dtype := getattr(self.values, "dtype", None)) and not dtype.is_floating_point:
            raise TypeError(
                f"values has dtype {dtype}, so they seem to be packed; pass them to Weights.mxfp4, "
                ".nvfp4 or .wna16, or load their checkpoint with ll_ep.compat.transformers.load"
            )
        check_planes("values", self.values, FLOATS + FP8, "[experts, outputs, inputs]")
        if (self.scales is None) == (self.values.dtype in FP8):
            fix = "pass their scales" if self.scales is None else "only FP8 takes scales"
            raise ValueError(f"values has dtype {self.values.dtype}; {fix}")
        if self.scales is not None:
            experts, width, depth = self.shape
            size = (experts, ceil_div(width, BLOCK), ceil_div(depth, BLOCK))
            if getattr(self.scales, "ndim", 0) == 2:
                size = (experts, width)  # type: ignore[assignment]
            meaning = "[L, N] or [L, N/128, D/128]"
            check_strided("scales", self.scales, size, (torch.float32,), self.values, meaning)

    @staticmethod
    def wna16(
        qweight: torch.Tensor,
        scales: torch.Tensor,
        qzeros: torch.Tensor | None = None,
        *,
        bits: int,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """Repacks integers that lie as in vLLM's `moe_wna16`. Each stands for `(q - zero) * scale`.

        Args:
            qweight: uint8 `[L, N, D * bits / 8]`.
            scales: `[L, N, groups]`, in the dtype of the activations.
            qzeros: uint8 `[L, N * bits / 8, groups]`. None means 8 or 128.
            bits: 4 or 8. Of two that share a byte, the even one is in the low half.
            bias: `[L, N]`.
        """
        if bits not in (4, 8):
            raise ValueError(f"bits={bits!r} is not supported; pass 4 or 8")
        check_planes("qweight", qweight, (torch.uint8,), "[L, N, D * bits / 8]")
        check_planes("scales", scales, FLOATS[:2], "[L, N, groups]")
        (experts, width, _), groups = qweight.shape, scales.shape[2]
        check_strided("scales", scales, (experts, width, groups), FLOATS, qweight, "[L, N, groups]")
        depth = qweight.shape[2] * 8 // bits
        if depth % (16 * groups):
            raise ValueError(
                f"scales has {groups} groups for {depth} channels; "
                "quantize in groups of a multiple of 16"
            )
        zeros = torch.full_like(scales.mT, 2 ** (bits - 1))
        if qzeros is not None:
            size = (experts, ceil_div(width * bits, 8), groups)
            check_strided("qzeros", qzeros, size, (torch.uint8,), qweight, "[L, N*bits/8, groups]")
            zeros.copy_(unpack(qzeros.mT, bits)[..., :width])
        run = math.gcd(depth // groups, _STEP * bits // 16)
        steps = ceil_div(depth, run * 16 // bits)
        words = qweight.new_empty((experts, steps, width, run), dtype=torch.int16)
        for target, matrix in zip(words, qweight, strict=True):
            target.copy_(integer_words(unpack(matrix, bits), bits, run))
        pairs = torch.stack([scales.mT.flatten(), zeros.flatten()], 1).view(*zeros.shape, 2)
        return IntegerWeights(words, pairs, bias, depth, bits, depth // groups)

    @staticmethod
    def mxfp4(
        blocks: torch.Tensor, scales: torch.Tensor, *, bias: torch.Tensor | None = None
    ) -> "Weights":
        """Repacks E2M1 values with a power of two for each 32, as gpt-oss stores them.

        Args:
            blocks: uint8 `[L, N, D/2]` or `[L, N, D/32, 16]`. The even channel is the low half.
            scales: uint8 exponents `[L, N, D/32]`, biased by 127.
            bias: `[L, N]`.
        """
        blocks = _fp4_values(blocks, scales, 32, torch.uint8)
        weights = Fp4Weights._empty(blocks, 32, bias)
        for expert, (pairs, exponents) in enumerate(zip(blocks, scales, strict=True)):
            weights._fill(expert, *fp4.split_exponents(unpack(pairs, 4), exponents))
        return weights

    @staticmethod
    def nvfp4(
        values: torch.Tensor,
        scales: torch.Tensor,
        factors: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """Repacks E2M1 values with an FP8 scale for each 16. Each is `value * scale * factor`.

        Args:
            values: uint8 `[L, N, D/2]`. The even channel is the low half.
            scales: float8_e4m3fn `[L, N, D/16]`.
            factors: float32 `[L, N]`: each matrix's global scale, repeated for its outputs.
            bias: `[L, N]`.
        """
        packed = _fp4_values(values, scales, 16, torch.float8_e4m3fn)
        check_strided("factors", factors, packed.shape[:2], (torch.float32,), packed, "[L, N]")
        weights = Fp4Weights._empty(packed, 16, bias)
        for expert, (pairs, own) in enumerate(zip(packed, scales, strict=True)):
            weights._fill(expert, unpack(pairs, 4), own.view(torch.uint8), factors[expert])
        return weights

    @property
    def shape(self) -> tuple[int, ...]:
        """`(L, N, D)`."""
        return tuple(self.values.shape)

    def _dequantized(self, expert: int, matrix: torch.Tensor) -> torch.Tensor:
        """One expert's float32 matrix, given its `values`."""
        if self.scales is None:
            return matrix.float()
        scales = self.scales[expert]
        if scales.ndim == 1:
            return matrix.float() * scales[:, None]
        return scaled(matrix, scales.repeat_interleave(BLOCK, 0)[: len(matrix)])


@dataclass(frozen=True, eq=False)
class SteppedWeights(Weights):
    """`values` are `[L, steps, N, items]`, as memory serves a step fastest when it is in one piece.

    In this class itself the items are 128 channels of FP8.
    """

    depth: int = 0

    def _check_values(self) -> None:
        """The function that repacked them has."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.values.shape[0], self.values.shape[2], self.depth)

    def _dequantized(self, expert: int, matrix: torch.Tensor) -> torch.Tensor:
        return super()._dequantized(expert, matrix.transpose(0, 1).flatten(1)[:, : self.depth])


def in_steps(weights: Weights) -> Weights:
    """A repacked copy if they are plain FP8, and otherwise themselves. In a layer on an H100, that
    gains 7%."""
    if type(weights) is not Weights or weights.scales is None:
        return weights
    values = by_step(weights.values, BLOCK)
    return SteppedWeights(values, weights.scales, weights.bias, weights.shape[2])


@dataclass(frozen=True, eq=False)
class IntegerWeights(SteppedWeights):
    """`values` are 16-bit words `[L, steps, N, run]`; `scales` `[L, groups, N, 2]` hold zeros too.

    Field f of word i in step s is channel `(s * fields + f) * run + i`. So a field is a matrix of
    its own, which masking alone extracts, and one step of any outputs is contiguous.
    """

    scales: torch.Tensor = None  # type: ignore[assignment]
    bits: int = 4
    group: int = 0

    def _dequantized(self, expert: int, matrix: torch.Tensor) -> torch.Tensor:
        fields = [matrix >> shift & 2**self.bits - 1 for shift in range(0, 16, self.bits)]
        codes = torch.stack(fields, 2).transpose(0, 1).flatten(1)[:, : self.depth]
        scales, zeros = self.scales[expert].transpose(0, 1).chunk(2, -1)
        return ((codes.unflatten(1, (-1, self.group)) - zeros) * scales).flatten(1).float()


@dataclass(frozen=True, eq=False)
class Fp4Weights(SteppedWeights):
    """`values` are words `[L, steps, N, 16]`, in the order of `fp4.py`.

    `scales` are bytes `[L, steps, N, 128 / group]`: E5M2 for MXFP4's groups of 32, and E4M3 for
    NVFP4's of 16. `factors` `[L, N]` scale each output.
    """

    scales: torch.Tensor = None  # type: ignore[assignment]
    factors: torch.Tensor = None  # type: ignore[assignment]
    group: int = 0

    @classmethod
    def _empty(cls, pairs: torch.Tensor, group: int, bias: torch.Tensor | None) -> "Fp4Weights":
        experts, width, depth = *pairs.shape[:2], 2 * pairs.shape[2]
        size = (experts, ceil_div(depth, fp4.STEP), width)
        words = pairs.new_empty((*size, 16), dtype=torch.int32)
        factors = pairs.new_empty((experts, width), dtype=torch.float32)
        return cls(words, pairs.new_empty((*size, fp4.STEP // group)), bias, depth, factors, group)

    def _fill(
        self, expert: int, codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor
    ) -> None:
        self.values[expert] = fp4.to_words(codes)
        self.scales[expert] = by_step(scales, self.scales.shape[3])
        self.factors[expert] = factors

    def _dequantized(self, expert: int, matrix: torch.Tensor) -> torch.Tensor:
        dtype = torch.float8_e5m2 if self.group == 32 else torch.float8_e4m3fn
        scales = self.scales[expert].transpose(0, 1).flatten(1).view(dtype).float()
        values = fp4.from_words(matrix).unflatten(1, (-1, self.group)) * scales[..., None]
        return values.flatten(1)[:, : self.depth] * self.factors[expert][:, None]


def _fp4_values(values: Any, scales: Any, group: int, scale_dtype: torch.dtype) -> torch.Tensor:
    values = values.flatten(2) if getattr(values, "ndim", 0) == 4 else values
    check_planes("values", values, (torch.uint8,), "[L, N, D/2]")
    experts, width, pairs = values.shape
    if 2 * pairs % group:
        raise ValueError(f"values has {2 * pairs} channels; pad them to a multiple of {group}")
    size = (experts, width, 2 * pairs // group)
    check_strided("scales", scales, size, (scale_dtype,), values, f"[L, N, D/{group}]")
    return values


def scaled(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """float32 rows, from FP8 with one scale for each row or for each 128 channels."""
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(BLOCK, -1)[..., : data.shape[-1]]
    return data.float() * scales
