"""The layer suite: `MoE` and its parts in three formats, beside DeepGEMM if it is installed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import moe
from ..._abi.shape import Shape
from ..._buffer import Buffer
from ..._devices import fp8_of, multiplies_fp8
from ..._errors import Error
from ..job import Job
from ..output import announce
from ..setting import setting_of
from ..workload import Tokens
from . import lock_step, report, weights
from .baseline import AllToAll
from .peers import Unsuitable, installed
from .timing import GraphClock, HostClock, Step, percentiles

_PARTS = ("dispatch", "gemms", "combine")
_LABELINGS = 4  # of the experts, which the calls take in turn
_FORMATS: dict[str, Any] = {
    "fp8": (weights.block_fp8, moe.Weights),
    "mxfp4": (weights.mxfp4, moe.Weights.mxfp4),
}
Layer = Callable[..., torch.Tensor]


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


def _baseline_steps(exchange: AllToAll, experts: torch.nn.Module, count: int) -> list[Step]:
    hidden, dtype = exchange.shape.hidden, exchange.shape.dtype

    def outputs(rows: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
        if not exchange.quant:
            return [experts(rows.view(dtype), counts[:count])]
        data, scales = (part.contiguous() for part in rows.tensor_split([hidden], 1))
        x = (data.view(fp8_of(rows.device)), scales.view(torch.float32))
        return [experts(x, counts[:count], data.new_empty(data.shape, dtype=dtype))]

    return _chained(exchange.dispatch, outputs, exchange.combine)


def _require_same(job: Job, out: torch.Tensor, steps: Sequence[Step], tokens: Tokens) -> None:
    routed = (tokens.topk_idx >= 0).all(1)  # the baseline cannot skip a choice
    theirs: Any = [step() for step in steps][-1]
    close = (out - theirs)[routed].float().norm() <= 0.01 * out.float().norm()
    if not all(job.group.all_gather(bool(close))):
        raise Error("the layer and its baseline differ, so nothing is reported")


def _quantized_layers(
    buffer: Buffer, shape: Shape, sizes: Sequence[weights.Size], tokens: Tokens
) -> Iterator[tuple[str, Layer]]:
    """With FP8 rows throughout, as DeepGEMM has them. There are none on a GPU without FP8."""
    if not multiplies_fp8(buffer.device):
        return
    for name, (draw, make) in _FORMATS.items():
        if name == "mxfp4" and any(size[2] % 32 for size in sizes):
            continue
        stored = [draw(size, tokens.x) for size in sizes]
        experts = moe.Experts(*(make(*pair) for pair in stored), quant="fp8")
        yield name, (layer := moe.MoE(buffer, experts, quant="fp8"))
        if not installed("deep_gemm"):
            continue
        from .deep_gemm import DeepGemm

        try:
            theirs = DeepGemm(shape, *stored)
        except Unsuitable as reason:
            announce(str(reason))
            continue
        out = layer(*tokens).float()
        if not (theirs(*tokens) - out).norm() <= 0.05 * out.norm():
            raise Error(f"the layer and DeepGEMM differ in {name}, so nothing is reported")
        yield f"{name}_deep_gemm", theirs


def _time_layer(clock: Any, layer: Layer, tokens: Tokens, experts: int) -> list[float]:
    inputs = lock_step.labelings(tokens, experts, _LABELINGS)
    steps = [functools.partial(layer, *each) for each in inputs]
    return [time / _LABELINGS for time in clock.total(steps)]


@torch.no_grad()
def measure(job: Job, shape: Shape, batches: list[Tokens]) -> tuple[dict[str, Any], ...]:
    args, tokens = job.args, batches[job.group.rank].to(job.device)
    if args.method in report.MIRROR_METHODS:
        return lock_step.measure(job, shape, tokens, _LABELINGS)
    count, inner = len(shape.experts_of(job.group.rank)), args.intermediate
    sizes = ((count, 2 * inner, shape.hidden), (count, shape.hidden, inner))
    experts = moe.Experts(*(weights.unquantized(size, tokens.x) for size in sizes))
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
        samples = {"layer": _time_layer(clock, layer, tokens, shape.num_experts)}
        samples.update(zip(_PARTS, clock.each(_own_steps(layer, tokens)), strict=True))
        if clock is not eager:
            samples["eager"] = eager.total([lambda: layer(*tokens)])
        in_fp8 = exchange if exchange.quant else AllToAll(job, shape, tokens, "fp8")
        for name, other in _quantized_layers(buffer, shape, sizes, tokens):
            if isinstance(other, moe.MoE):
                steps = _baseline_steps(in_fp8, other.experts, count)
                _require_same(job, other(*tokens), steps, tokens)
            samples[name] = _time_layer(clock, other, tokens, shape.num_experts)
        buffer.check()
    samples["baseline"] = eager.total([lambda: [step() for step in theirs]])
    samples.update(zip([f"baseline_{part}" for part in _PARTS], eager.each(theirs), strict=True))
    setting |= {"intermediate": inner, "baseline": exchange.name}
    return setting, {"us": {name: percentiles(job.group, times) for name, times in samples.items()}}
