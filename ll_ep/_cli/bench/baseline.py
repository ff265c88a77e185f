"""What a round trip costs without this library."""

from typing import Any

import torch
import torch.distributed as dist

from ... import reference
from ..._abi.shape import Shape
from ...compat import fastmoe
from ..job import Job
from ..workload import Tokens


def _encode(x: torch.Tensor, quant: str | None) -> torch.Tensor:
    parts = reference.quantize(x, quant) if quant else (x,)
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)


def _weighted_sum(outputs: torch.Tensor, order: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """`outputs[i]` belongs to the choice `order[i]`."""
    rows = outputs[order.argsort()].view(*tokens.topk_idx.shape, outputs.shape[1])
    return (rows * tokens.topk_weights.unsqueeze(2)).sum(1).to(outputs.dtype)


class OneRank:
    """Sorting by expert and summing, with no exchange. A CUDA graph can hold it."""

    name = "PyTorch on one rank, no exchange"

    def __init__(self, shape: Shape, tokens: Tokens, quant: str | None) -> None:
        self.shape, self.tokens, self.quant = shape, tokens, quant
        self.outputs = tokens.x.repeat(shape.top_k, 1)

    def round_trip(self) -> tuple[torch.Tensor, torch.Tensor]:
        order = self.tokens.topk_idx.flatten().argsort(stable=True)
        rows = _encode(self.tokens.x, self.quant)[order // self.shape.top_k]
        return rows, _weighted_sum(self.outputs, order, self.tokens)


class AllToAll:
    """The usual exchange: counts, then rows sorted by expert, and the same way back. Collective."""

    def __init__(self, job: Job, shape: Shape, tokens: Tokens, quant: str | None) -> None:
        job.start_gloo()
        backend = "nccl" if job.has_own_gpu() else "gloo"
        self.name = f"torch.distributed all-to-all ({backend})"
        self.shape, self.tokens, self.quant = shape, tokens, quant
        self.place: dict[str, Any] = {
            "n_workers": shape.world_size,
            "group": dist.new_group(backend=backend),
        }
        # That exchange gives every rank as many experts, and has no notion of an unrouted choice.
        self.local = len(shape.experts_of(0))
        runs = map(shape.experts_of, range(shape.world_size))
        places = [rank * self.local + i for rank, run in enumerate(runs) for i in range(len(run))]
        self.ids = tokens.topk_idx.new_tensor(places)[tokens.topk_idx.flatten().clamp(min=0)]
        self.outputs: torch.Tensor | None = None

    def dispatch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's rows as bytes, and how many each expert has."""
        self.order = self.ids.argsort(stable=True)
        sent = self.ids.bincount(minlength=self.local * self.shape.world_size)
        arriving = fastmoe.expert_exchange(sent, self.local, **self.place)
        self.counts = (sent.cpu(), arriving.cpu())
        rows = _encode(self.tokens.x, self.quant)[self.order // self.shape.top_k]
        rows = fastmoe.global_scatter(rows, *self.counts, int(self.counts[1].sum()), **self.place)
        return rows, arriving.view(-1, self.local).sum(0, dtype=torch.int32)

    def combine(self, outputs: torch.Tensor) -> torch.Tensor:
        outputs = fastmoe.global_gather(outputs, *self.counts, len(self.ids), **self.place)
        return _weighted_sum(outputs, self.order, self.tokens)

    def round_trip(self) -> torch.Tensor:
        rows, _ = self.dispatch()
        if self.outputs is None:
            self.outputs = self.tokens.x.new_empty((len(rows), self.shape.hidden)).normal_()
        return self.combine(self.outputs)
