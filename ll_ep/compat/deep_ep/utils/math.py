"""What a benchmark checks its results with."""

import torch

from .... import reference


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """The squared distance over the squared norms. Adding 1 keeps those from being zero."""
    pair = torch.stack([x, y]).double() + 1
    return float(pair.diff(dim=0).square().sum() / pair.square().sum())


def per_token_cast_back(x_fp8: torch.Tensor, x_scales: torch.Tensor) -> torch.Tensor:
    if not x_fp8.numel():
        return x_fp8.bfloat16()
    quant = "fp8_ue8m0" if x_scales.dtype == torch.int32 else "fp8"
    return reference.dequantize(x_fp8, x_scales.reshape(len(x_fp8), -1), torch.bfloat16, quant)


def hash_tensor(t: torch.Tensor) -> int:
    """The sum of its 32-bit words, whatever their order."""
    return int(t.view(torch.int32).sum())
