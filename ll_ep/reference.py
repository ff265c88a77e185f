"""What dispatch and combine compute, bit for bit, in plain PyTorch and without communication."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ._abi.constants import BLOCK_CHANNELS
from ._abi.formats import format_named
from ._abi.shape import ceil_div
from ._abi.tree import block_bits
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


def _to_blocks(rows: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounds each 8 channels to whole steps of one power of two. The step is the least with which
    they all fit in `bits - 1` bits with their sign. 32 bits leave them as they are."""
    if bits == 32:
        return rows
    blocks = _in_groups(rows, BLOCK_CHANNELS)
    most = blocks.abs().amax(-1, keepdim=True).clamp(min=2**-100).nan_to_num(torch.inf, torch.inf)
    exponent = (most.view(torch.int32) + 2 ** (25 - bits)) >> 23  # of the largest, once rounded
    step = _from_exponent(exponent - (bits - 3))
    step = step.where(step < 2.0**105, torch.nan)  # the kernels need 2**23 steps to be finite
    return ((blocks / step).round() * step + 0.0).flatten(-2)[..., : rows.shape[-1]]


def _keys_of(topk_idx: torch.Tensor, num_experts: int) -> torch.Tensor:
    """The way from the tree's root to each choice, with the first turn in the highest bit.

    The experts are halved for as long as their number is even. From there on the bits of an
    expert's place in its run decide, and last those of the choice's own number.
    """
    run = num_experts // (num_experts & -num_experts)
    experts = topk_idx.long().clamp(min=0)
    leaves = experts // run << run.bit_length() | experts % run
    return _with_choice(leaves)


def _with_choice(leaves: torch.Tensor) -> torch.Tensor:
    top_k = leaves.shape[1]
    return leaves.long() << top_k.bit_length() | torch.arange(top_k, device=leaves.device)


def _tree_sum(terms: torch.Tensor, keys: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounds each term, and then merges the two whose ways part last, until one is left.

    Rounding twice changes nothing, so a term of zeros leaves its sibling as it is.
    """
    sums, (count, top_k) = _to_blocks(terms + 0.0, bits), keys.shape
    tokens, never = torch.arange(count, device=keys.device), 2**62
    gaps = keys[:, :, None] ^ keys[:, None]
    gaps = gaps.where(torch.ones_like(gaps, dtype=torch.bool).triu(1), never)
    for _ in range(top_k - 1):
        closest = gaps.flatten(1).argmin(1)
        kept, gone = closest // top_k, closest % top_k
        sums[tokens, kept] = _to_blocks(sums[tokens, kept] + sums[tokens, gone], bits)
        gaps[tokens, gone] = gaps[tokens, :, gone] = never
    return sums[:, 0]


def _sums_by_rank(
    answers: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    ranks: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of each choice's rank, and ids in which only the first choice there stays routed."""
    together = ranks[:, :, None] == ranks[:, None, :]
    sums = [
        combine(answers, topk_idx.where(mates, -1), topk_weights) for mates in together.unbind(1)
    ]
    return torch.stack(sums, 1), topk_idx.where(together.tril(-1).sum(2) == 0, -1)


def combine(
    answers: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None = None,
    *,
    reduce: str = "exact",
    num_experts: int | None = None,
    ranks: torch.Tensor | None = None,
    quant: str | None = None,
    fp8: torch.dtype | None = None,
) -> torch.Tensor:
    """The weighted sum of `answers[t, k]`: what expert `topk_idx[t, k]` made of token `t`.

    `reduce` and `quant` are combine's. "local" and "node" sum by a tree that `num_experts` fixes.
    With `ranks`, the rank of each choice, it sums as `layout="rank"` does: each rank's first.
    """
    if reduce not in ("exact", "local", "node"):
        raise ValueError(f'reduce={reduce!r} is not supported; pass "exact", "local" or "node"')
    if quant == "block12" and reduce == "exact":
        raise ValueError('quant="block12" rounds a tree; pass reduce="local" or "node" too')
    keys = None
    if ranks is not None:
        answers, topk_idx = _sums_by_rank(answers, topk_idx, topk_weights, ranks)
        topk_weights = None
        if reduce == "node" or quant == "block12":
            keys = _with_choice(ranks.clamp(min=0))
    elif reduce != "exact":
        if num_experts is None:
            raise ValueError(f"reduce={reduce!r} was given without num_experts; pass the buffer's")
        keys = _keys_of(topk_idx, num_experts)

    def term(k: int) -> torch.Tensor:
        rows = answers[:, k]
        if quant and quant != "block12":
            rows = dequantize(*quantize(rows, quant, fp8=fp8), torch.float32, quant)
        rows = rows.float() if topk_weights is None else topk_weights[:, k, None] * rows.float()
        return rows.where(topk_idx[:, k, None] >= 0, 0)

    terms = map(term, range(answers.shape[1]))
    if keys is None:
        zeros = answers.new_zeros((answers.shape[0], answers.shape[2]), dtype=torch.float32)
        return sum(terms, zeros).to(answers.dtype)
    bits = block_bits(answers.dtype, quant)
    return _tree_sum(torch.stack(list(terms), 1), keys, bits).to(answers.dtype)


def round_trip(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    expert: Callable[[int, torch.Tensor], torch.Tensor],
    *,
    quant: str | None = None,
    global_scale: torch.Tensor | None = None,
    reduce: str = "exact",
    num_experts: int | None = None,
    ranks: torch.Tensor | None = None,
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
        answers,
        topk_idx,
        topk_weights,
        reduce=reduce,
        num_experts=num_experts,
        ranks=ranks,
        quant=combine_quant,
        fp8=fp8,
    )
