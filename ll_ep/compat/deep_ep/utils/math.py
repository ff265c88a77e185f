"""What DeepEP's tests make their inputs and check their results with."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from .... import reference
from ...._abi import shape


def ceil_div(x: int, y: int) -> int:
    return shape.ceil_div(x, y)


def align(x: int, y: int) -> int:
    return shape.round_up(x, y)


def safe_div(a: float, b: float) -> float:
    """Nothing divided by nothing is 0."""
    return a / b if a or b else 0


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """The squared distance over the squared norms. Adding 1 keeps those from being zero."""
    pair = torch.stack([x, y]).double() + 1
    return float(pair.diff(dim=0).square().sum() / pair.square().sum())


def per_token_cast_to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return reference.quantize(x, "fp8")


def per_token_cast_back(x_fp8: torch.Tensor, x_scales: torch.Tensor) -> torch.Tensor:
    if not x_fp8.numel():
        return x_fp8.bfloat16()
    quant = "fp8_ue8m0" if x_scales.dtype == torch.int32 else "fp8"
    return reference.dequantize(x_fp8, x_scales.reshape(len(x_fp8), -1), torch.bfloat16, quant)


def inplace_unique(x: torch.Tensor, num_slots: int) -> None:
    """Leaves each row's distinct values, largest first, and then -1."""
    ordered = x.clamp(min=-1).sort(1, descending=True).values
    ordered[:, 1:].masked_fill_(ordered.diff(dim=1) == 0, -1)
    x.copy_(ordered.sort(1, descending=True).values)


def create_grouped_scores(
    scores: torch.Tensor, group_idx: torch.Tensor, num_groups: int
) -> torch.Tensor:
    """Zeroes each token's scores outside the groups of experts that it names."""
    experts = torch.arange(scores.shape[1], device=scores.device)
    groups = experts // (len(experts) // num_groups)
    return scores * (groups == group_idx[..., None]).any(1)


def _leaves(nested: Any) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, tuple | list):
        for part in nested:
            yield from _leaves(part)


def count_bytes(*tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in _leaves(tensors))


def hash_tensors(*tensors: Any) -> int:
    return functools.reduce(operator.xor, map(hash_tensor, _leaves(tensors)), 0)


def hash_tensor(t: torch.Tensor) -> int:
    """The sum of its 32-bit words, whatever their order."""
    return int(t.view(torch.int32).sum())
