"""What dispatch and combine compute, bit for bit, in plain PyTorch and without communication."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ._shape import FP8_GROUP, ceil_div

__all__ = ["Rows", "combine", "dequantize", "dispatch", "quantize", "round_trip"]


class Rows(NamedTuple):
    """The rows that one expert receives, and where each one came from."""

    x: torch.Tensor
    src_rank: torch.Tensor
    src_token: torch.Tensor


def _in_groups(x: torch.Tensor) -> torch.Tensor:
    groups = ceil_div(x.shape[-1], FP8_GROUP)
    padded = torch.nn.functional.pad(x.float(), (0, groups * FP8_GROUP - x.shape[-1]))
    return padded.unflatten(-1, (groups, FP8_GROUP))


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 data `[..., H]` and float32 scales `[..., ceil(H / 128)]`."""
    groups = _in_groups(x)
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    # A scalar numerator would make PyTorch multiply by a reciprocal, which rounds twice.
    gain = torch.full_like(amax, 448) / amax
    data = (groups * gain).clamp(-448, 448).flatten(-2)[..., : x.shape[-1]]
    return data.to(torch.float8_e4m3fn), (amax * torch.full_like(amax, 1 / 448)).squeeze(-1)


def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Data times scales in float32, rounded to `dtype`."""
    values = (_in_groups(data) * scales.unsqueeze(-1)).flatten(-2)
    return values[..., : data.shape[-1]].to(dtype).contiguous()


def dispatch(x: Sequence[torch.Tensor], topk_idx: Sequence[torch.Tensor], expert: int) -> Rows:
    """What `expert` receives, given every rank's tokens and ids."""
    tokens = [(ids == expert).any(1).nonzero().flatten() for ids in topk_idx]
    return Rows(
        torch.cat([rows[chosen] for rows, chosen in zip(x, tokens, strict=True)]),
        torch.cat([torch.full_like(chosen, rank) for rank, chosen in enumerate(tokens)]).int(),
        torch.cat(tokens).int(),
    )


def combine(
    answers: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor | None = None
) -> torch.Tensor:
    """The weighted sum of `answers[t, k]`: what expert `topk_idx[t, k]` made of token `t`."""
    total = answers.new_zeros((answers.shape[0], answers.shape[2]), dtype=torch.float32)
    for k in range(answers.shape[1]):
        term = answers[:, k].float()
        if topk_weights is not None:
            term = topk_weights[:, k, None] * term
        total = torch.where(topk_idx[:, k, None] >= 0, total + term, total)
    return total.to(answers.dtype)


def round_trip(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    expert: Callable[[int, torch.Tensor], torch.Tensor],
    *,
    quant: str | None = None,
) -> torch.Tensor:
    """Dispatch, `expert(id, rows)` on the dequantized rows, and combine, for any tokens."""
    if quant not in (None, "fp8"):
        raise ValueError(f'quant={quant!r} is not supported; pass None or "fp8"')
    rows = dequantize(*quantize(x), x.dtype) if quant else x
    answers = x.new_zeros((*topk_idx.shape, x.shape[1]))
    for chosen in topk_idx[topk_idx >= 0].unique().tolist():
        token, k = (topk_idx == chosen).nonzero(as_tuple=True)
        answers[token, k] = expert(chosen, rows[token])
    return combine(answers, topk_idx, topk_weights)
