"""Rearranges the bits and bytes of quantized matrices."""

import torch
import torch.nn.functional as F

from ..._abi.shape import round_up


def by_step(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """Bytes `[..., steps, N, width]` from `[..., N, D]`, padded with zeros."""
    data = matrix.view(torch.uint8)
    if missing := -matrix.shape[-1] % width:
        data = F.pad(data, (0, missing))
    return data.unflatten(-1, (-1, width)).transpose(-2, -3).contiguous().view(matrix.dtype)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last dimension. Of two that share a byte, the even one is in the low half."""
    if bits == 8:
        return codes
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def integer_words(codes: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """In the order that `IntegerWeights` describes."""
    fields, depth = 16 // bits, codes.shape[1]
    codes = F.pad(codes, (0, round_up(depth, fields * run) - depth))
    parts = codes.unflatten(1, (-1, fields, run)).transpose(0, 1).int().unbind(2)
    return sum(part << field * bits for field, part in enumerate(parts))  # type: ignore[return-value]
