"""What dispatch and combine compute, bit for bit, in plain PyTorch and without communication."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ._abi.formats import format_named
from ._abi.shape import ceil_div
from ._devices import E4M3, E4M3_FNUZ, fp8_of

__all__ = [
    "Rows",
    "combine",
    "dequantize",
    "dispatch",
    "map_experts",
    "nodes_of",
    "quantize",
    "ranks_of",
    "round_trip",
]


class Rows(NamedTuple):
    """The rows that one expert receives, and where each one came from."""

    x: torch.Tensor
    src_rank: torch.Tensor
    src_token: torch.Tensor


def _in_groups(x: torch.Tensor, size: int) -> torch.Tensor:
    groups = ceil_div(x.shape[-1], size)
    return torch.nn.functional.pad(x, (0, groups * size - x.shape[-1])).unflatten(
        -1, (groups, size)
    )


def _to_e4m3(x: torch.Tensor, dtype: torch.dtype = E4M3) -> torch.Tensor:
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def _from_exponent(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent.int() << 23).view(torch.float32)


def _bytes_of(words: torch.Tensor) -> torch.Tensor:
    return torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(-2)


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Two in a byte."""
    size = values.abs()
    # The midpoints between 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even code.
    passed = [size > tie for tie in (0.25, 1.25, 2.5, 5)] + [
        size >= tie for tie in (0.75, 1.75, 3.5)
    ]
    codes = torch.stack(passed).sum(0) + 8 * (values.signbit() & ~values.isnan())
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _quantize_nvfp4(
    groups: torch.Tensor, amax: torch.Tensor, global_scale: torch.Tensor | float
) -> tuple[torch.Tensor, torch.Tensor]:
    overall = torch.ones_like(amax) * global_scale
    scales = _to_e4m3(overall * amax / torch.full_like(amax, 6))
    values = groups * torch.where(scales.float() == 0, 0, overall / scales.float())
    return _to_e2m1(values), scales


def quantize(
    x: torch.Tensor,
    quant: str = "fp8",
    global_scale: torch.Tensor | None = None,
    *,
    fp8: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scales of each row of `x`: the pair that `dispatch` also accepts.

    `fp8` is float8_e4m3fnuz for a gfx942, and float8_e4m3fn otherwise. None asks `x`'s device.
    """
    if fp8 not in (None, E4M3, E4M3_FNUZ):
        raise ValueError(f"fp8={fp8!r} is not supported; pass {E4M3} or {E4M3_FNUZ}")
    format_, hidden = format_named(quant or ""), x.shape[-1]
    groups = _in_groups(x.float(), format_.group)
    amax = groups.abs().amax(-1, keepdim=True)
    if quant == "nvfp4":
        data, scales = _quantize_nvfp4(groups, amax, 1.0 if global_scale is None else global_scale)
    else:
        dtype = format_.data_dtypes_with(fp8 or fp8_of(x.device))[0]
        amax, most = amax.clamp(min=1e-4), torch.finfo(dtype).max
        scales = amax * torch.full_like(amax, 1 / most)
        # A scalar numerator would make PyTorch multiply by a reciprocal, which rounds twice.
        gain = torch.full_like(amax, most) / amax
        if quant != "fp8":
            exponent = (scales.nan_to_num(torch.inf, torch.inf).view(torch.int32) + 2**23 - 1) >> 23
            gain = _from_exponent((254 - exponent).clamp(min=0))
            scales = _from_exponent(exponent) if quant == "fp8_pow2" else exponent.to(torch.uint8)
        data = _to_e4m3(groups * gain, dtype)
    scales = scales.squeeze(-1)
    if quant == "fp8_ue8m0":
        scales = _in_groups(scales, 4).flatten(-2)
    data = data.flatten(-2)[..., : format_.data_width(hidden)]
    return data.contiguous(), scales.contiguous().view(format_.scale_dtypes[0])


def dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    quant: str = "fp8",
    global_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Data times scales in float32, rounded to `dtype`. NVFP4 gives an even number of channels."""
    format_ = format_named(quant or "")
    if quant == "nvfp4":
        packed = data.view(torch.uint8)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        size = (codes & 7).float()
        size = torch.where(size <= 4, size / 2, torch.where(size == 7, 6, size - 2))
        values, factors = (
            torch.where(codes >= 8, -size, size),
            scales.view(E4M3).float(),
        )
        factors = factors if global_scale is None else factors / global_scale.expand_as(factors)
    elif scales.dtype == torch.float32:
        values, factors = data.float(), scales
    else:
        # Packed words lie in columns, so their bytes cannot simply be viewed.
        exponents = scales.view(torch.uint8) if quant == "mxfp8" else _bytes_of(scales)
        values, factors = data.float(), _from_exponent(exponents)
    groups = _in_groups(values, format_.group)
    products = groups * factors[..., : groups.shape[-2], None]
    return products.flatten(-2)[..., : values.shape[-1]].to(dtype).contiguous()


def ranks_of(topk_idx: torch.Tensor, num_experts: int, world_size: int) -> torch.Tensor:
    """The rank that holds each expert, or -1."""
    run, long_runs = divmod(num_experts, world_size)
    ranks = torch.maximum(topk_idx // (run + 1), (topk_idx - long_runs) // max(run, 1))
    return torch.where(topk_idx >= 0, ranks, -1)


def nodes_of(ranks: torch.Tensor, rank: int, ranks_per_node: int) -> torch.Tensor:
    """The node of each of `ranks`, or -1 for no rank and for the node that `rank` itself is on."""
    nodes = ranks // ranks_per_node
    return nodes.where(nodes != rank // ranks_per_node, -1)


def map_experts(topk_idx: torch.Tensor, expert_map: torch.Tensor, rank: int) -> torch.Tensor:
    """The replica that each choice goes to when `rank` dispatches with an expert map."""
    replicas = expert_map[topk_idx.long().clamp(min=0)]
    turns = torch.arange(len(topk_idx), device=topk_idx.device)[:, None] + rank
    chosen = replicas.gather(2, (turns % (replicas >= 0).sum(2))[..., None]).squeeze(2)
    return torch.where(topk_idx >= 0, chosen, topk_idx)


def dispatch(x: Sequence[torch.Tensor], topk_idx: Sequence[torch.Tensor], expert: int) -> Rows:
    """What `expert` receives, given every rank's tokens and ids."""
    tokens = [(ids == expert).any(1).nonzero().flatten() for ids in topk_idx]
    return Rows(
        torch.cat([rows[chosen] for rows, chosen in zip(x, tokens, strict=True)]),
        torch.cat([torch.full_like(chosen, rank) for rank, chosen in enumerate(tokens)]).int(),
        torch.cat(tokens).int(),
    )


def _firsts(topk_idx: torch.Tensor, together: torch.Tensor) -> torch.Tensor:
    """Of choices that share a sum, only the first stays routed."""
    return topk_idx.where(together.tril(-1).sum(2) == 0, -1)


def _sum_by_node(
    sums: torch.Tensor,
    topk_idx: torch.Tensor,
    ranks: torch.Tensor,
    nodes: torch.Tensor,
    quant: str | None,
    fp8: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces the sums of another node's ranks with their total, in the order of the ranks."""
    together = (nodes[:, :, None] == nodes[:, None, :]) & (nodes[:, :, None] >= 0)
    order = ranks.argsort(1)
    in_order = sums.take_along_dim(order[..., None], 1)
    totals = [
        combine(in_order, topk_idx.where(members, -1).gather(1, order), quant=quant, fp8=fp8)
        for members in together.unbind(1)
    ]
    return torch.stack(totals, 1).where(nodes[..., None] >= 0, sums), _firsts(topk_idx, together)


def combine(
    answers: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None = None,
    *,
    ranks: torch.Tensor | None = None,
    nodes: torch.Tensor | None = None,
    quant: str | None = None,
    fp8: torch.dtype | None = None,
) -> torch.Tensor:
    """The weighted sum of `answers[t, k]`: what expert `topk_idx[t, k]` made of token `t`.

    With `ranks`, the rank of each choice, it sums as `reduce="local"` does, and with `nodes` from
    `nodes_of` too as `reduce="node"` does. `quant` is combine's.
    """
    choices = range(answers.shape[1])
    if nodes is not None and ranks is None:
        raise ValueError("nodes were given without ranks; pass both, or only ranks")
    if ranks is not None:
        together = ranks[:, :, None] == ranks[:, None, :]
        by_rank = [
            combine(answers, topk_idx.where(together[:, k], -1), topk_weights) for k in choices
        ]
        sums, counted = torch.stack(by_rank, 1), _firsts(topk_idx, together)
        if nodes is not None:
            sums, counted = _sum_by_node(sums, counted, ranks, nodes, quant, fp8)
        return combine(sums, counted, quant=quant, fp8=fp8)
    total = answers.new_zeros((answers.shape[0], answers.shape[2]), dtype=torch.float32)
    for k in choices:
        term = answers[:, k]
        if quant:
            term = dequantize(*quantize(term, quant, fp8=fp8), torch.float32, quant)
        term = term.float()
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
    global_scale: torch.Tensor | None = None,
    ranks: torch.Tensor | None = None,
    nodes: torch.Tensor | None = None,
    combine_quant: str | None = None,
    fp8: torch.dtype | None = None,
) -> torch.Tensor:
    """Dispatch, `expert(id, rows)` on the dequantized rows, and combine, for any tokens."""
    rows = x
    if quant is not None:
        pair = quantize(x, quant, global_scale, fp8=fp8)
        rows = dequantize(*pair, x.dtype, quant, global_scale)[:, : x.shape[1]]
    answers = x.new_zeros((*topk_idx.shape, x.shape[1]))
    for chosen in topk_idx[topk_idx >= 0].unique().tolist():
        token, k = (topk_idx == chosen).nonzero(as_tuple=True)
        answers[token, k] = expert(chosen, rows[token])
    return combine(
        answers, topk_idx, topk_weights, ranks=ranks, nodes=nodes, quant=combine_quant, fp8=fp8
    )
