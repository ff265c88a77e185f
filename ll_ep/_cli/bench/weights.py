"""Random weights as checkpoints store them, whose products are about as large as their inputs."""

import functools

import torch
from torch import Tensor

from ..._abi.shape import ceil_div
from ..._devices import fp8_of
from ...moe._weights.forms import BLOCK

Size = tuple[int, int, int]  # experts, outputs and inputs


def unquantized(size: Size, like: Tensor) -> Tensor:
    return like.new_empty(size).normal_(std=size[2] ** -0.5)


def block_fp8(size: Size, like: Tensor) -> tuple[Tensor, Tensor]:
    blocks = (size[0], ceil_div(size[1], BLOCK), ceil_div(size[2], BLOCK))
    scales = (0.5 + torch.rand(blocks, device=like.device)) / (30 * size[2] ** 0.5)
    return like.new_empty(size).normal_(std=30).to(fp8_of(like.device)), scales


def mxfp4(size: Size, like: Tensor) -> tuple[Tensor, Tensor]:
    (experts, width, depth), usual = size, 126 - size[2].bit_length() // 2
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=like.device)
    exponents = draw(usual - 1, usual + 2, (experts, width, depth // 32))
    return draw(256, (experts, width, depth // 2)), exponents
