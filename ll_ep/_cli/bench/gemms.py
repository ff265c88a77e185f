"""The GEMM suite: the first rank's experts on what a dispatch brought them, in each format."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ... import moe, reference
from ..._abi.shape import Shape
from ..._calls import Received
from ..._errors import Error
from ...moe._weights.forms import BLOCK, IntegerWeights, scaled
from ..job import Job
from ..setting import setting_of
from ..workload import Tokens
from .timing import ColdClock, GraphClock, HostClock, Step, microseconds_per_byte, percentiles
from .weights import Size, block_fp8, mxfp4, unquantized

_E5M2 = torch.float8_e5m2


def _formats(size: Size, like: torch.Tensor) -> Iterator[tuple[str, moe.Weights]]:
    """Random weights. Integers come in groups of 128, with zero points."""
    (experts, width, depth), device = size, like.device
    yield str(like.dtype).removeprefix("torch."), moe.Weights(unquantized(size, like))
    (data, blocks), channels = block_fp8(size, like), torch.rand(size[:2], device=device) / depth
    yield "fp8", (by_block := moe.Weights(data, blocks))
    yield "fp8 weights only", by_block
    yield "fp8 by channel", moe.Weights(data, channels)
    yield "fp8 e5m2", moe.Weights(data.to(like.dtype).to(_E5M2), blocks)
    if depth % 32 == 0:
        pairs, exponents = mxfp4(size, like)
        yield "mxfp4", (repacked := moe.Weights.mxfp4(pairs, exponents))
        yield "mxfp4 weights only", repacked
        scales = exponents.repeat(1, 1, 2).to(like.dtype).to(torch.float8_e4m3fn)
        yield "nvfp4", moe.Weights.nvfp4(pairs, scales, channels / 100)
    if like.itemsize == 2 and depth % BLOCK == 0:
        codes = functools.partial(torch.randint, 256, dtype=torch.uint8, device=device)
        scales = channels[..., None].repeat(1, 1, depth // BLOCK).to(like.dtype)
        for bits in (8, 4):
            qweight = codes((experts, width, depth * bits // 8))
            zeros = codes((experts, width * bits // 8, depth // BLOCK))
            yield f"int{bits}", moe.Weights.wna16(qweight, scales, zeros, bits=bits)


def _stored_bytes(weights: moe.Weights) -> float:
    """Of one expert's values and scales. Zero points, which repacking widens, do not count."""
    scales = weights.scales[..., 0] if isinstance(weights, IntegerWeights) else weights.scales
    tensors = [tensor for tensor in (weights.values, scales) if tensor is not None]
    return sum(tensor.nbytes for tensor in tensors) / weights.shape[0]


def _input_for(name: str, rows: torch.Tensor, pair: Any) -> tuple[Any, Any]:
    if not name.startswith(("fp8", "mxfp4")) or name.endswith("only"):
        return rows, None
    data, scales = pair
    data = data.float().to(_E5M2) if name.endswith("e5m2") else data
    return data, scales[:, :1] if name.endswith("channel") else scales


def _require_right(name: str, got: Any, x: Any, weights: moe.Weights, recv: Received) -> None:
    """Of the busiest expert."""
    expert = int(recv.counts.argmax())
    own = recv.expert_ids == expert
    rows = x[0].float() if x[1] is None else scaled(*x)
    right = rows[own] @ weights._dequantized(expert, weights.values[expert]).T
    if got.shape[1] != right.shape[1]:
        right = torch.nn.functional.silu(right.chunk(2, 1)[0]) * right.chunk(2, 1)[1]
    if not (got[own] - right).norm() <= 0.01 * right.norm():
        raise Error(f"the results of {name} are wrong, so nothing is reported")


def _steps(recv: Received, inner: int) -> Iterator[tuple[str, Step, moe.Weights]]:
    rows = recv.dequantize().masked_fill_(recv.expert_ids[:, None] < 0, 0)  # type: ignore[index]
    middle = rows.new_empty((len(rows), inner)).normal_()
    experts, hidden = len(recv.counts), rows.shape[1]
    for kind, gemm, size, plain, pair in (
        ("gate_up", moe.gate_up_gemm, (experts, 2 * inner, hidden), rows, (recv.x, recv.scales)),
        ("down", moe.down_gemm, (experts, hidden, inner), middle, reference.quantize(middle)),
    ):
        for name, weights in _formats(size, rows):
            x = _input_for(name, plain, pair)
            step = functools.partial(gemm, x, weights, recv)
            _require_right(name, step(), x, weights, recv)
            yield f"{name}_{kind}", step, weights
            if name == "bfloat16" and rows.is_cuda:  # it leaves the activation out
                step = functools.partial(torch._grouped_mm, plain, weights.values.mT, recv.offsets)
                yield f"torch._grouped_mm_{kind}", step, weights


def measure(job: Job, shape: Shape, batches: list[Tokens]) -> tuple[dict[str, Any], ...]:
    args, device = job.args, job.device
    with job.buffers(shape) as buffers:
        setting = setting_of(job, args.workload.shape, buffers)
        options: Any = {"quant": "fp8", "layout": "packed", "async_op": True}
        sent = [b.dispatch(*batches[b.rank].to(device), **options) for b in buffers]
        recv = sent[0].wait()
    setting["intermediate"] = args.intermediate
    setting["copy_bytes_per_us"] = round(1 / microseconds_per_byte(device))
    kind = GraphClock if device.type == "cuda" else HostClock
    clock = ColdClock(kind(args.iterations, args.repeats, lambda: None), device)
    times, sizes = {}, {}
    for name, step, weights in _steps(recv, args.intermediate):
        times[name] = percentiles(job.group, clock.total([step]))
        sizes[name] = round(_stored_bytes(weights) * int(recv.counts.count_nonzero()))
    return setting, {"rows": float(recv.counts.float().mean()), "us": times, "weight_bytes": sizes}
