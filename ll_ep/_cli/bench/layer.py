"""The layer suite: `MoE` and its parts, beside the same experts on torch.distributed."""

from collections.abc import Sequence
from typing import Any

import torch

from ... import moe
from ..._abi.shape import Shape
from ..._devices import fp8_of
from ..._errors import Error
from ..job import Job
from ..setting import setting_of
from ..workload import Tokens
from .baseline import AllToAll
from .timing import GraphClock, HostClock, Step, percentiles

_PARTS = ("dispatch", "gemms", "combine")


def _chained(*calls: Any) -> list[Step]:
    """Steps of which each takes the last one's result. The final step returns the chain's."""
    results: list[Any] = [()] * (len(calls) + 1)

    def step(i: int) -> Any:
        results[i + 1] = calls[i](*results[i])
        return results[i + 1]

    return [lambda i=i: step(i) for i in range(len(calls))]  # type: ignore[misc]


def _own_steps(layer: moe.MoE, tokens: Tokens) -> list[Step]:
    return _chained(
        lambda: [layer.buffer.dispatch(*tokens, quant=layer.quant, layout="packed")],
        lambda recv: [layer._expert_outputs(recv), recv],
        layer.buffer.combine,
    )


def _baseline_steps(exchange: AllToAll, experts: moe.Experts, count: int) -> list[Step]:
    hidden, dtype = exchange.shape.hidden, exchange.shape.dtype

    def outputs(rows: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
        if not exchange.quant:
            return [experts(rows.view(dtype), counts[:count])]
        data, scales = (part.contiguous() for part in rows.tensor_split([hidden], 1))
        return [
            experts((data.view(fp8_of(rows.device)), scales.view(torch.float32)), counts[:count])
        ]

    return _chained(exchange.dispatch, outputs, exchange.combine)


def _require_same(job: Job, out: torch.Tensor, steps: Sequence[Step], tokens: Tokens) -> None:
    routed = (tokens.topk_idx >= 0).all(1)  # the baseline cannot skip a choice
    theirs: Any = [step() for step in steps][-1]
    close = (out - theirs)[routed].float().norm() <= 0.01 * out.float().norm()
    if not all(job.group.all_gather(bool(close))):
        raise Error("the layer and its baseline differ, so nothing is reported")


@torch.no_grad()
def measure(job: Job, shape: Shape, batches: list[Tokens]) -> tuple[dict[str, Any], ...]:
    args, tokens = job.args, batches[job.group.rank].to(job.device)
    count, inner = len(shape.experts_of(job.group.rank)), args.intermediate
    sizes = ((count, 2 * inner, shape.hidden), (count, shape.hidden, inner))
    experts = moe.Experts(*(tokens.x.new_empty(s).normal_(std=s[2] ** -0.5) for s in sizes))
    exchange = AllToAll(job, shape, tokens, args.recipe.quant)
    theirs = _baseline_steps(exchange, experts, count)
    clock: Any = HostClock(args.iterations, args.repeats, job.group.barrier)
    eager = clock
    if job.device.type == "cuda":
        clock = GraphClock(args.iterations, args.repeats, job.group.barrier)
        eager = HostClock(1, args.repeats, job.group.barrier, torch.cuda.synchronize)

    with job.buffers(shape) as (buffer,):
        setting = setting_of(job, args.workload.shape, [buffer])
        layer = moe.MoE(buffer, experts, quant=args.recipe.quant)
        _require_same(job, layer(*tokens), theirs, tokens)
        samples = {"layer": clock.total([lambda: layer(*tokens)])}
        samples.update(zip(_PARTS, clock.each(_own_steps(layer, tokens)), strict=True))
        if clock is not eager:
            samples["eager"] = eager.total([lambda: layer(*tokens)])
        buffer.check()
    samples["baseline"] = eager.total([lambda: [step() for step in theirs]])
    samples.update(zip([f"baseline_{part}" for part in _PARTS], eager.each(theirs), strict=True))
    setting |= {"intermediate": inner, "baseline": exchange.name}
    return setting, {"us": {name: percentiles(job.group, times) for name, times in samples.items()}}
