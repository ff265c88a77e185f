"""Two MoE layers whose every bit is known, and the ways in which an engine runs them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist

from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._cli.workload import Tokens, random_tokens
from ll_ep._testing.checks import differences, distinct

LAYERS = 2
Forward = Callable[[Sequence[Tokens]], Sequence[torch.Tensor]]  # an output for each batch


def has_gpu() -> bool:
    """Unlike is_available(), counting leaves the driver unstarted, as forking needs."""
    return torch.cuda.device_count() > 0


PREFILL = 1500 if has_gpu() else 40  # the most tokens of a rank


def device() -> torch.device:
    return torch.device("cuda" if has_gpu() else "cpu")


def synchronize() -> None:
    if has_gpu():
        torch.cuda.synchronize()


def report(line: str) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"  {line}", flush=True)


def shape() -> Shape:
    ranks = dist.get_world_size()
    if not has_gpu():
        return Shape(ranks, num_experts=2 * ranks, hidden=256, top_k=2, max_tokens=8)
    return Shape(ranks, num_experts=8 * ranks, hidden=2048, top_k=6, max_tokens=128)


def experts(data: torch.Tensor, scales: torch.Tensor | None, quant: str | None) -> torch.Tensor:
    """This rank's answers to the `[L, C, H]` rows that an engine hands to its GEMMs."""
    rows = reference.dequantize(data, scales, torch.bfloat16, quant) if quant else data
    first = shape().experts_of(dist.get_rank()).start
    return distinct(first + torch.arange(len(rows), device=rows.device)[:, None, None], rows)


def sums(rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each row's weighted sum over those of its choices that this rank has, given by global id."""
    own = shape().experts_of(dist.get_rank())
    ids = ids.where((ids >= own.start) & (ids < own.stop), -1)
    return reference.combine(distinct(ids[..., None], rows[:, None]), ids, weights)


def local_sums(rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The same, by local id."""
    first = shape().experts_of(dist.get_rank()).start
    return sums(rows, (ids + first).where(ids >= 0, -1), weights)


def _require_exact(
    name: str, out: torch.Tensor, batch: Tokens, quant: str | None, by_rank: bool = False
) -> None:
    x, ranks = batch.x, reference.ranks_of(batch.topk_idx, shape().num_experts, shape().world_size)
    for _ in range(LAYERS):
        x = reference.round_trip(
            x, *batch[1:], distinct, quant=quant, ranks=ranks if by_rank else None
        )
    if out.shape != x.shape or differences(out.cpu(), x).any():
        raise SystemExit(f"{name}: rank {dist.get_rank()} differs from the reference")


def run(name: str, forward: Forward, batches: int, quant: str | None) -> None:
    """Eagerly and from a graph, with fresh tokens each time and a different count on each rank."""
    rng = np.random.default_rng()
    counts = rng.integers(1, shape().max_tokens + 1, batches)

    def fresh() -> list[Tokens]:
        drawn = [random_tokens(shape(), count, rng, skewed=True) for count in counts]
        for batch in drawn:
            batch.topk_idx[-1] = -1  # engines pad their batches so
        return drawn

    if not has_gpu():
        for drawn in (fresh() for _ in range(3)):
            with torch.inference_mode():
                for out, batch in zip(forward(drawn), drawn, strict=True):
                    _require_exact(name, out, batch, quant)
        return report(f"{name}, {quant or 'bf16'}: exact")

    statics, graph = [batch.to("cuda") for batch in fresh()], torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.inference_mode():
        torch.cuda.synchronize()
        forward(statics)
        with torch.cuda.graph(graph, stream=stream):
            captured = forward(statics)
        for mode in ("eager", "graph") * 3:
            drawn = fresh()
            for static, tensor in zip(sum(statics, ()), sum(drawn, ()), strict=True):
                static.copy_(tensor)
            if mode == "graph":
                graph.replay()
            outputs = captured if mode == "graph" else forward(statics)
            for out, batch in zip(outputs, drawn, strict=True):
                _require_exact(f"{name}, {mode}", out, batch, quant)
    report(f"{name}, {quant or 'bf16'}: exact, eagerly and in a graph")


def some_tokens() -> Tokens:
    return random_tokens(shape(), shape().max_tokens, np.random.default_rng(), True).to(device())


def run_eagerly(
    name: str, forward: Callable[[Tokens], torch.Tensor], quant: str | None, by_rank: bool = True
) -> None:
    """For calls that wait on the host. In turn the last rank has the most tokens, and none.

    The weights are powers of two, so it makes no difference on which side they are applied.
    """
    rng, is_last = np.random.default_rng(), dist.get_rank() == dist.get_world_size() - 1
    for count in (PREFILL, 0):
        batch = random_tokens(shape(), count if is_last else rng.integers(1, PREFILL), rng, True)
        batch = batch._replace(topk_weights=batch.topk_weights.log2().round().exp2())
        with torch.inference_mode():
            _require_exact(name, forward(batch.to(device())), batch, quant, by_rank)
    report(f"{name}, {quant or 'bf16'}: exact")
