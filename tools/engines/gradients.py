"""A trainer's gradients through two layers, against those of one process."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import trials

from ll_ep._cli.workload import Tokens, random_tokens

_TOLERANCE = 2**-6  # of a gradient's norm: rows and their gradients travel as bfloat16

Layer = Callable[[Tokens, torch.Tensor], torch.Tensor]


def experts(gains: torch.Tensor, x: Any, ids: Any, weights: Any) -> torch.Tensor:
    """Each row's weighted sum over the experts whose gains are given."""
    answers = torch.tanh(x.to(gains.dtype)[:, None] * gains[ids.clamp(min=0)])
    return (answers * (weights * (ids >= 0))[..., None]).sum(1).to(x.dtype)


def _gradients(layer: Layer, batch: Tokens, gains: torch.Tensor) -> list[Any]:
    """Of two layers' squared outputs, for the tokens, the router's weights and the experts."""
    x, weights, gains = (t.clone().requires_grad_() for t in (batch.x, batch.topk_weights, gains))
    out = x
    for _ in range(trials.LAYERS):
        out = layer(Tokens(out, batch.topk_idx, weights), gains)
    return list(torch.autograd.grad(out.float().square().sum(), (x, weights, gains)))


def compare(name: str, layer: Layer) -> None:
    shape, rank, seeds = trials.shape(), dist.get_rank(), [np.random.SeedSequence().entropy]
    dist.broadcast_object_list(seeds)
    rng = np.random.default_rng(seeds[0])
    counts = rng.integers(trials.PREFILL // 2, trials.PREFILL, shape.world_size).tolist()
    whole = random_tokens(shape, sum(counts), rng, skewed=True)
    gains = torch.from_numpy(rng.standard_normal((shape.num_experts, shape.hidden), "float32"))
    exact = whole._replace(x=whole.x.float())
    right = _gradients(lambda batch, gains: experts(gains, *batch), exact, gains)

    tokens, own = torch.arange(sum(counts)).split(counts)[rank], list(shape.experts_of(rank))
    got = _gradients(layer, whole.take(tokens).to(trials.device()), gains[own].to(trials.device()))
    parts = zip(("x", "weights", "experts"), got, right, (tokens, tokens, own), strict=True)
    errors = {
        of: float((ours.cpu() - wanted[index]).norm() / wanted[index].norm())
        for of, ours, wanted, index in parts
    }
    if not max(errors.values()) <= _TOLERANCE or any(map(np.isnan, errors.values())):
        raise SystemExit(f"{name}: the gradients on rank {rank} are off by {errors}")
    trials.report(f"{name}: gradients within {max(errors.values()):.4f} of one process's")
