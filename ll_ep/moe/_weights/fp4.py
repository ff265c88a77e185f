"""The order in which 4-bit floats are kept, so that a tensor core's thread loads just its own.

A step is 128 channels of one output, in 16 words of 32 bits. Channel `32 g + 16 h + 4 t + b` is in
word `4 t + g`: its magnitude in nibble `4 h + b`, where it can index a table of bytes, and its sign
in bit `8 b + 7 - 4 h`, from where one shift at most takes it to the top of that byte.
"""

import torch
from torch import Tensor

from .packing import by_step

STEP = 128  # channels
SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of E2M1
# With a scale from 2^-13 to 2^13, each of those is a normal number of E5M2.
_REACH = 13
_PLACES = [(4 * (4 * h + b), 8 * b + 7 - 4 * h) for h in range(2) for b in range(4)]


def to_words(codes: Tensor) -> Tensor:
    """`[steps, N, 16]` from E2M1 codes `[N, D]`."""
    parts = by_step(codes, STEP).unflatten(2, (4, 2, 4, 4)).permute(3, 5, 0, 1, 4, 2).flatten(0, 1)
    words = codes.new_zeros(parts.shape[1:], dtype=torch.int32)
    for part, (size_at, sign_at) in zip(parts, _PLACES, strict=True):
        words |= (part & 7).int() << size_at | (part >> 3).int() << sign_at
    return words.flatten(2)


def from_words(words: Tensor) -> Tensor:
    """The float32 values `[N, 128 * steps]`."""
    table = torch.tensor([*SIZES, *(-size for size in SIZES)], device=words.device).float()
    codes = [words >> size_at & 7 | (words >> sign_at & 1) << 3 for size_at, sign_at in _PLACES]
    values = table[torch.stack(codes)].unflatten(0, (2, 4)).unflatten(4, (4, 4))
    return values.permute(3, 2, 5, 0, 4, 1).flatten(1)


def split_exponents(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """MXFP4's scales as E5M2 bytes, times a factor for each output. The codes come first.

    A group that is over 2^26 times smaller than its output's largest becomes zeros.
    """
    groups = codes.unflatten(1, (-1, 32))
    exponents = exponents.int().where((groups & 7).any(2).bool(), 0)
    largest = exponents.amax(1, keepdim=True).clamp(min=2 * _REACH)
    relative = exponents - largest + _REACH
    codes = groups.where(relative[..., None] >= -_REACH, 0).flatten(1)
    scales = torch.exp2(relative.clamp(min=-_REACH).float()).to(torch.float8_e5m2)
    factors = torch.exp2((largest[:, 0] - 127 - _REACH).double()).float()
    return codes, scales.view(torch.uint8), factors.where(largest[:, 0] < 255, torch.nan)
