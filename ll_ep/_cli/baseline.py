"""What a round trip costs without this library."""

import torch
import torch.distributed as dist

from .. import reference
from .._shape import Shape
from .workload import Tokens


def _encode(x: torch.Tensor, quant: str | None) -> torch.Tensor:
    parts = reference.quantize(x, quant) if quant else (x,)
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)


def _weighted_sum(answers: torch.Tensor, order: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    """`answers[i]` belongs to the choice `order[i]`."""
    rows = answers[order.argsort()].view(*tokens.topk_idx.shape, answers.shape[1])
    return (rows * tokens.topk_weights.unsqueeze(2)).sum(1).to(answers.dtype)


class OneRank:
    """Sorting by expert and summing, with no exchange. A CUDA graph can hold it."""

    name = "PyTorch on one rank, no exchange"

    def __init__(self, shape: Shape, tokens: Tokens, quant: str | None) -> None:
        self.shape, self.tokens, self.quant = shape, tokens, quant
        self.answers = tokens.x.repeat(shape.top_k, 1)

    def round_trip(self) -> tuple[torch.Tensor, torch.Tensor]:
        order = self.tokens.topk_idx.flatten().argsort(stable=True)
        rows = _encode(self.tokens.x, self.quant)[order // self.shape.top_k]
        return rows, _weighted_sum(self.answers, order, self.tokens)


class AllToAll:
    """The usual exchange: counts, then rows sorted by expert, and the same way back."""

    def __init__(self, shape: Shape, tokens: Tokens, quant: str | None, backend: str) -> None:
        self.name = f"torch.distributed all-to-all ({backend})"
        self.shape, self.tokens, self.quant = shape, tokens, quant
        self.group = dist.new_group(backend=backend)
        self.wire = tokens.x.device if backend == "nccl" else torch.device("cpu")
        self.runs = [len(shape.experts_of(rank)) for rank in range(shape.world_size)]
        # Unrouted choices travel to expert 0, as all-to-all layers have no notion of them.
        self.ids = tokens.topk_idx.flatten().clamp(min=0)
        self.answers = torch.empty(0)

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]), device=self.wire)
        dist.all_to_all_single(result, rows.to(self.wire), received, sent, self.group)
        return result.to(rows.device)

    def round_trip(self) -> tuple[torch.Tensor, torch.Tensor]:
        shape, x, local = self.shape, self.tokens.x, self.runs[dist.get_rank()]
        order = self.ids.argsort(stable=True)
        counts = self.ids.bincount(minlength=shape.num_experts)
        arriving = self._exchange(counts, self.runs, [local] * shape.world_size)
        sent = [int(run.sum()) for run in counts.cpu().split(self.runs)]
        received = arriving.view(shape.world_size, local).sum(1).tolist()
        rows = self._exchange(_encode(x, self.quant)[order // shape.top_k], sent, received)
        experts = torch.arange(local, device=x.device).repeat(shape.world_size)
        by_expert = experts.repeat_interleave(arriving).argsort(stable=True)
        if len(self.answers) != len(rows) or self.answers.ndim != 2:  # the first call only
            self.answers = torch.randn(len(rows), shape.hidden, dtype=x.dtype, device=x.device)
        answers = self._exchange(self.answers[by_expert.argsort()], received, sent)
        return rows[by_expert], _weighted_sum(answers, order, self.tokens)
