"""lmdeploy's dispatchers for both modes, which take turns on one buffer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import trials
from wheels import StandIn

from ll_ep._testing.tokens import Tokens

PACKAGE, VERSIONS = "lmdeploy", ["0.18.0"]
REAL = ["pytorch.envs", "pytorch.backends.*token_dispatcher"]
GIVEN: dict[str, Any] = {}


def _prefill(dispatcher: Any, batch: Tokens) -> torch.Tensor:
    x, ids, weights = batch
    for _ in range(trials.LAYERS):
        *rows, _, handle, _ = dispatcher.dispatch_normal(x, ids, weights, dispatcher.num_experts)
        x, _ = dispatcher.combine_normal(trials.local_sums(*rows), handle)
    return x


def _decode(dispatcher: Any, batches: Sequence[Tokens]) -> list[torch.Tensor]:
    ((x, ids, weights),) = batches
    for _ in range(trials.LAYERS):
        rows, *_ = dispatcher.dispatch(x, ids, weights, dispatcher.num_experts)
        rows = [getattr(part, "value", part) for part in rows]
        x = dispatcher.combine(trials.experts(*rows, "fp8"), ids, weights)
    return [x]


def run() -> None:
    from lmdeploy.pytorch.backends.cuda import token_dispatcher as theirs

    shape, group = trials.shape(), dist.group.WORLD
    sizes = {"num_experts": shape.num_experts, "num_local_experts": len(shape.experts_of(0))}
    sizes |= {"hidden_size": shape.hidden, "params_dtype": shape.dtype}
    sizes |= {"num_max_dispatch_tokens_per_rank": shape.max_tokens}
    StandIn.armed = True
    normal = theirs.DeepEPTokenDispatcher(group, **sizes)
    low_latency = theirs.DeepEPTokenDispatcherLowLatency(group, **sizes)
    theirs.DeepEPBuffer.set_deepep_mode(theirs.DeepEPMode.NORMAL)
    trials.run_eagerly("normal mode", functools.partial(_prefill, normal), None)
    theirs.DeepEPBuffer.set_deepep_mode(theirs.DeepEPMode.LOW_LATENCY)
    trials.run("low latency", functools.partial(_decode, low_latency), 1, "fp8")
