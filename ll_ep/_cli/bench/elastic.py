"""A round trip through the shim's `EPBuffer`, which is how the engines send a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import reference
from ..._abi.shape import Shape
from ..._testing.checks import Recipe
from ...compat.deep_ep import EPBuffer
from ..job import Job
from ..workload import Tokens
from .peers import Unsuitable, require_close


def buffers_for(job: Job, shape: Shape, cap: int) -> list[EPBuffer]:
    """Collective: those of the ranks that this process drives."""
    args, comm = job.args, {"device": job.device, "transport": job.args.transport}
    if job.communicator is None:
        sizes = (cap, shape.hidden, shape.top_k)
        return EPBuffer._local(shape.world_size, *sizes, timeout=args.timeout, **comm)
    buffer = EPBuffer(
        job.communicator,
        num_max_tokens_per_rank=cap,
        hidden=shape.hidden,
        num_topk=shape.top_k,
        allow_hybrid_mode=False,
        num_gpu_timeout_secs=args.timeout,
        **comm,
    )
    return [buffer]


class ElasticTrip:
    """The host does not wait, so that a graph can hold it. Its sums have no weights."""

    def __init__(
        self, buffers: Sequence[EPBuffer], shape: Shape, batches: Sequence[Tokens], recipe: Recipe
    ) -> None:
        self.buffers, self.shape, self.recipe = buffers, shape, recipe
        self.batches = [batch._replace(topk_idx=batch.topk_idx.long()) for batch in batches]
        self.x = [reference.quantize(b.x) if recipe.quant else b.x for b in batches]
        for buffer in buffers:
            buffer.allow_multiple_reduction = recipe.sums_locally
            buffer._side_stream = None  # on streams of their own, ranks would divide the GPU
        if len(buffers) > 1:
            self._require_one_round()
        self.y = [
            reference.dequantize(rows[0], rows[1], shape.dtype) if recipe.quant else rows
            for rows, *_ in self.dispatch()
        ]
        for (out, *_), batch in zip(self.combine(), batches, strict=True):
            require_close("The shim", out, batch.x * self._copies(batch.topk_idx))

    def _require_one_round(self) -> None:
        """Only such a call can be cut into a send and a receive, as ranks in one process need."""
        ids = self.batches[0].topk_idx
        exchange = self.buffers[0]._exchange_for(self.x[0], ids, self.shape.num_experts)
        if len(ids) > (most := exchange.shape.max_tokens):
            raise Unsuitable(
                f"--shim sends {len(ids)} tokens in several rounds; pass --method processes, or "
                f"at most --tokens {most}"
            )

    def _copies(self, ids: torch.Tensor) -> torch.Tensor:
        """How many rows each token has: one for each of its experts, or for each of their ranks."""
        if self.recipe.layout == "packed":
            return (ids >= 0).sum(1, keepdim=True)
        ranks = reference.ranks_of(ids, self.shape.num_experts, self.shape.world_size)
        every_rank = torch.arange(self.shape.world_size, device=ids.device)
        return (ranks[..., None] == every_rank).any(1).sum(1, keepdim=True)

    def _on_each(self, call: Callable[..., Any]) -> list[Any]:
        """Ranks in one process all send before any receives."""
        if len(self.buffers) == 1:
            return [call(0)]
        split = {"async_with_compute_stream": True, "defer_epilogue": True}
        events = [call(i, **split) for i in range(len(self.buffers))]
        return [event.wait() for event in events]

    def dispatch(self) -> list[Any]:
        self.received: list[Any] = []  # frees the last result first, as a model's layer would
        self.received = self._on_each(
            lambda i, **split: self.buffers[i].dispatch(
                self.x[i],
                *self.batches[i][1:],
                num_experts=self.shape.num_experts,
                expert_alignment=self.recipe.alignment,
                do_expand=self.recipe.layout == "packed",
                do_cpu_sync=False,
                **split,
            )
        )
        return self.received

    def combine(self) -> list[Any]:
        return self._on_each(
            lambda i, **split: self.buffers[i].combine(self.y[i], self.received[i][3], **split)
        )
