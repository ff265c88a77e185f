"""A layer by DeepGEMM's fused kernel, which dispatches, multiplies twice and combines."""

from types import SimpleNamespace
from typing import Any

import deep_gemm  # type: ignore[import-not-found]
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._abi.shape import Shape
from ...moe._gemms.epilogue import quantize
from ...moe._weights.forms import BLOCK
from .peers import Unsuitable

_ONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
_AT_ONCE = 8  # experts, as its transforms make large temporaries
_SCALED = tl.constexpr(BLOCK)


@triton.jit
def _stage(given: tl.tuple, staged: tl.tuple, strides: tl.tuple, K: tl.constexpr) -> None:
    """Quantizes 128 channels of a token. The first such program copies its choices too."""
    token, block = tl.program_id(0), tl.program_id(1)
    channels = (token * tl.num_programs(1) + block) * _SCALED + tl.arange(0, _SCALED)[None, :]
    data, scales = quantize(tl.load(given[0] + channels).to(tl.float32), tl.float8e4nv)
    tl.store(staged[0] + channels, data)
    tl.store(staged[3] + token * strides[0] + block * strides[1] + tl.arange(0, 1), scales)
    choices = tl.arange(0, triton.next_power_of_2(K))
    places, copies = token * K + choices, (choices < K) & (block == 0)
    for i in tl.static_range(1, 3):
        tl.store(staged[i] + places, tl.load(given[i] + places, copies), copies)


def _transformed(*matrices: tuple[Tensor, Tensor]) -> list[Any]:
    """Both matrices in its own order. It wants scales with adjacent outputs side by side."""
    if matrices[0][0].dtype == torch.uint8:
        matrices = tuple((w.view(torch.int8), s.view(torch.int32)) for w, s in matrices)
    pieces = []
    for first in range(0, len(matrices[0][0]), _AT_ONCE):
        some = [tuple(part[first : first + _AT_ONCE] for part in pair) for pair in matrices]
        pieces.append(deep_gemm.transform_weights_for_mega_moe(*some))
    return [
        (torch.cat([w for w, _ in parts]), torch.cat([s.mT for _, s in parts]).contiguous().mT)
        for parts in zip(*pieces, strict=True)
    ]


class DeepGemm:
    def __init__(self, shape: Shape, up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]):
        """`up` and `down` are values and scales, in block FP8 or MXFP4."""
        inner, kind = up[0].shape[1] // 2, "fp8xfp4" if up[0].dtype == torch.uint8 else "fp8xfp8"
        if shape.world_size > 1 or shape.dtype != torch.bfloat16 or not up[0].is_cuda:
            raise Unsuitable("DeepGEMM is timed only on one GPU rank, in bfloat16")
        if shape.hidden % 512 or inner % 512:
            raise Unsuitable("DeepGEMM is timed only at sizes that are multiples of 512")
        sizes = (shape.num_experts, shape.max_tokens, shape.top_k, shape.hidden, inner)
        self._buffer = deep_gemm.get_symm_buffer_for_mega_moe(_ONE_RANK, *sizes, mma_type=kind)
        self._matrices = _transformed(up, down)

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        buffer, out = self._buffer, torch.empty_like(x)
        staged = (buffer.x, buffer.topk_idx, buffer.topk_weights, buffer.x_sf)
        _stage[len(x), x.shape[1] // BLOCK](
            (x, topk_idx, topk_weights), staged, buffer.x_sf.stride(), topk_idx.shape[1]
        )
        deep_gemm.fp8_fp4_mega_moe(out, *self._matrices, buffer)
        return out
