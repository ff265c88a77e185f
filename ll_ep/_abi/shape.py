"""The sizes of a buffer, their limits, and where experts live."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import BadArgument

LIMITS = {"world_size": 256, "num_experts": 4096, "hidden": 32768, "top_k": 32, "max_tokens": 4096}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} is not an integer; pass one from {least} to {most}")
    if not least <= value <= most:
        fix = f"pass a value from {least} to {most}"
        raise BadArgument.of(name, operator.index(value), "is out of range", fix)
    return operator.index(value)


def experts_of(rank: int, world_size: int, num_experts: int) -> range:
    run, long_runs = divmod(num_experts, world_size)
    first = rank * run + min(rank, long_runs)
    return range(first, first + run + (rank < long_runs))


@dataclass(frozen=True)
class Shape:
    world_size: int
    num_experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1, limit))
        if self.dtype not in DTYPES.values():
            raise TypeError(
                f"dtype={self.dtype!r} is not supported; "
                "pass torch.bfloat16, torch.float16 or torch.float32"
            )

    def experts_of(self, rank: int) -> range:
        return experts_of(rank, self.world_size, self.num_experts)

    @property
    def capacity(self) -> int:
        """The most rows that one expert can get."""
        return self.world_size * self.max_tokens

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize
