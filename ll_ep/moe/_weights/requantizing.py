"""New values for quantized weights, rounded to nearest in the format that those have."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import reference
from .forms import BLOCK, Fp4Weights, IntegerWeights, SteppedWeights, Weights, in_steps
from .fp4 import SIZES
from .packing import pack

_TINY = torch.finfo(torch.float32).tiny  # keeps zeros from being divided by zero


def _fp8(matrix: Tensor, like: Weights) -> Weights:
    (width, depth), dtype = matrix.shape, like.values.dtype
    if like.scales is not None and like.scales.ndim == 2:
        scales = (matrix.abs().amax(1) / torch.finfo(dtype).max).clamp(min=_TINY)
        spread = scales[:, None]
    else:
        largest = F.max_pool2d(matrix.abs()[None], BLOCK, ceil_mode=True)[0]
        scales = (largest / torch.finfo(dtype).max).clamp(min=_TINY)
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:width, :depth]
    weights = Weights((matrix / spread).to(dtype)[None], scales[None])
    return in_steps(weights) if isinstance(like, SteppedWeights) else weights


def _mxfp4(matrix: Tensor) -> Weights:
    groups = matrix.unflatten(1, (-1, 32))
    needed = (groups.abs().amax(2).double() / SIZES[-1]).log2().ceil()
    exponents = needed.nan_to_num(128).clamp(-127, 128)  # the last stands for NaN
    pairs = reference._to_e2m1(groups * torch.exp2(-exponents).float()[..., None])
    return Weights.mxfp4(pairs[None], (exponents + 127).to(torch.uint8)[None])


def _nvfp4(matrix: Tensor) -> Weights:
    factors = (matrix.abs().amax(1) / (SIZES[-1] * 448)).clamp(min=_TINY)
    pairs, scales = reference.quantize(matrix / factors[:, None], "nvfp4")
    return Weights.nvfp4(pairs[None], scales.view(torch.float8_e4m3fn)[None], factors[None])


def _integers(matrix: Tensor, like: IntegerWeights) -> Weights:
    groups, top, dtype = matrix.unflatten(1, (-1, like.group)), 2**like.bits - 1, like.scales.dtype
    least, most = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    scales = ((most - least) / top).clamp(min=max(smallest, _TINY)).to(dtype)
    zeros = (-least / scales).round().clamp(0, top)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top).flatten(1)
    codes, zeros = (pack(each.to(torch.uint8), like.bits) for each in (codes, zeros.T))
    return Weights.wna16(codes[None], scales[None], zeros.T[None], bits=like.bits)


def _one_expert(matrix: Tensor, like: Weights) -> Weights:
    if isinstance(like, IntegerWeights):
        return _integers(matrix, like)
    if isinstance(like, Fp4Weights):
        return _mxfp4(matrix) if like.group == 32 else _nvfp4(matrix)
    return _fp8(matrix, like)


@torch.no_grad()
def requantized(matrices: Tensor, like: Weights) -> dict[str, Tensor]:
    """Its tensors but the bias. Only one expert at a time is held in float32."""
    names = {"values", "scales", "factors"} & vars(like).keys()
    stacks = {name: torch.empty_like(getattr(like, name)) for name in names}
    for expert, matrix in enumerate(matrices):
        new = _one_expert(matrix.to(like.values.device, torch.float32), like)
        for name, stack in stacks.items():
            stack[expert] = getattr(new, name)[0]
    return stacks
