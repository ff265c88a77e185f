"""The layer suite with mirrors: what a layer takes beyond its GEMMs, when its peers keep step."""

import functools
from typing import Any

import numpy as np
import torch

from ... import moe
from ..._abi.shape import Shape
from ..._errors import Error
from ..._testing.checks import differences
from ..job import Job
from ..setting import setting_of
from ..workload import Tokens
from . import mirror, weights
from .timing import GraphClock, HostClock, percentiles


def labelings(tokens: Tokens, experts: int, count: int) -> list[Tokens]:
    """The same tokens with the experts renumbered, so that few do not find theirs in the cache."""
    ids, shifts = tokens.topk_idx, (turn * experts // count for turn in range(count))
    return [tokens._replace(topk_idx=ids.where(ids < 0, (ids + s) % experts)) for s in shifts]


@torch.no_grad()
def measure(job: Job, shape: Shape, tokens: Tokens, turns: int) -> tuple[dict[str, Any], ...]:
    args, local = job.args, len(shape.experts_of(0))
    sizes = ((local, 2 * args.intermediate, shape.hidden), (local, shape.hidden, args.intermediate))
    stored = [moe.Weights(*weights.block_fp8(size, tokens.x)) for size in sizes]
    experts = moe.Experts(*stored, quant="fp8")
    inputs = labelings(tokens, shape.num_experts, turns)
    clock = (GraphClock if job.device.type == "cuda" else HostClock)(
        args.iterations, args.repeats, job.group.barrier
    )
    with mirror.buffers(job, shape) as (buffer,):
        layer = moe.MoE(buffer, experts, quant=args.recipe.quant)
        gemms = []
        for each in inputs:
            recv = buffer.dispatch(*each, quant=layer.quant, layout="packed")
            gemms.append(functools.partial(experts, (recv.x, recv.scales), recv))
            if differences(buffer.combine(gemms[-1](), recv), layer(*each, chunks=1)).any():
                raise Error("the layer and its parts differ, so nothing is reported")
        layers = [functools.partial(layer, *each, chunks=1) for each in inputs]
        # In turns, since a GPU's clock drifts by more than the difference that is wanted.
        whole, alone = np.array(clock.in_turns(layers, gemms)) / turns
        buffer.check()
        setting = setting_of(job, args.workload.shape, [buffer])
    samples = {"layer": whole, "gemms": alone, "exchange": whole - alone}
    setting |= {"intermediate": args.intermediate, "baseline": "its GEMMs alone"}
    return setting, {"us": {name: percentiles(job.group, times) for name, times in samples.items()}}
