"""One grouped GEMM, once its arguments are checked."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ._rows import Runs, SortedRows
from ._weights import Weights

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda y: y,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda y: F.relu(y).square(),
}


class Product(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None  # of x, with one column or one for each 128 channels
    weights: Weights
    rows: Runs | SortedRows
    fan_out: int  # rows of the result for each row of x
    gated: bool
    activation: str | None
    row_weights: torch.Tensor | None
    out: torch.Tensor
