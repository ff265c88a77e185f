"""The inputs of one dispatch."""

from typing import NamedTuple

import torch


class Tokens(NamedTuple):
    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    def take(self, index: torch.Tensor) -> "Tokens":
        return Tokens(*(tensor[index] for tensor in self))

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(*(tensor.to(device) for tensor in self))
