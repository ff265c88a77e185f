"""Megatron-Core's autograd functions for both of DeepEP's interfaces, against one process."""

import functools
from typing import Any

import gradients
import torch
import torch.distributed as dist
import trials
from wheels import StandIn

from ll_ep._cli.workload import Tokens

PACKAGE, VERSIONS = "megatron_core", ["0.21.0"]
REAL = ["core.transformer.moe.fused_a2a"]
GIVEN: dict[str, Any] = {}


def _normal(a2a: Any, is_async: bool, batch: Tokens, gains: torch.Tensor) -> torch.Tensor:
    group, flags = dist.group.WORLD, (is_async, is_async)
    *rows, _, handle = a2a.fused_dispatch(*batch, trials.shape().num_experts, group, *flags)
    return a2a.fused_combine(gradients.experts(gains, *rows), group, handle, *flags)[0]


def _elastic(a2a: Any, buffer: Any, is_async: bool, batch: Tokens, gains: Any) -> torch.Tensor:
    sizes, flags = (trials.shape().num_experts, trials.PREFILL, 1, 0), (is_async, is_async)
    *rows, _, handle = a2a.deepepv2_dispatch(buffer, *batch, *sizes, *flags)
    return a2a.deepepv2_combine(buffer, gradients.experts(gains, *rows), handle, 0, *flags)[0]


def run() -> None:
    from megatron.core.transformer.moe import fused_a2a

    shape, group = trials.shape(), dist.group.WORLD
    StandIn.armed = True
    if trials.has_gpu():
        buffer = fused_a2a.get_elastic_buffer(group, trials.PREFILL, shape.hidden, shape.top_k)
    else:  # Megatron's own function first makes a tensor on a GPU
        sizes = {"hidden": shape.hidden, "num_topk": shape.top_k}
        buffer = fused_a2a.ElasticBuffer(group, num_max_tokens_per_rank=shape.max_tokens, **sizes)
    for is_async in (False, True):
        suffix = ", asynchronous" * is_async
        gradients.compare(f"normal mode{suffix}", functools.partial(_normal, fused_a2a, is_async))
        gradients.compare(f"V2{suffix}", functools.partial(_elastic, fused_a2a, buffer, is_async))
