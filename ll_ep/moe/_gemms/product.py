"""One grouped GEMM, once its arguments are checked."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._weights.forms import Weights
from .rows import Runs, SortedRows

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda y: y,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda y: F.relu(y).square(),
}

GPT_OSS = "swiglu_oai"  # for gates and ups that take turns, and are clamped


def gated(y: torch.Tensor, activation: str | None) -> torch.Tensor:
    if activation == GPT_OSS:
        gate, up = y[:, 0::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
        return activated(gate, lambda g: g * torch.sigmoid(1.702 * g)) * (up + 1)
    gate, up = y.chunk(2, 1)
    return activated(gate, ACTIVATIONS[activation]) * up


def activated(y: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    # In float32, a CPU's vector loop and its scalar tail differ in the last bit.
    return function(y if y.is_cuda else y.double()).float()


class GemmOptions(NamedTuple):
    activation: str | None = None
    gated: bool = False
    is_first: bool = True  # of an expert's two. With sorted rows it reads a row for each token
    quantizes: bool = False  # the result, into a pair, except for a gradient or without FP8


class Product(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None  # of x, with one column or one for each 128 channels
    weights: Weights
    rows: Runs | SortedRows
    fan_out: int  # rows of the result for each row of x
    gated: bool
    activation: str | None
    row_weights: torch.Tensor | None
    dtype: torch.dtype  # of all that is not quantized
    out: torch.Tensor
    quantized: tuple[torch.Tensor, torch.Tensor] | None  # gets `out` again, as FP8 and its scales
    homes: torch.Tensor | None  # in place of `out`: for each row the addresses of its copies, or 0
