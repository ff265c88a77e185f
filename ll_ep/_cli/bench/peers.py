"""Other libraries' round trips, for those that are installed."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import reference
from ..._abi.shape import Shape
from ..._errors import Error
from ..shim import FOLDER
from ..workload import Tokens
from .trips import Streams, on_each


class Unsuitable(Error):
    """A library cannot take part in this run."""


def installed(module: str) -> bool:
    """The shim does not count as DeepEP."""
    spec = importlib.util.find_spec(module)
    return spec is not None and not Path(spec.origin or "").is_relative_to(FOLDER)


def require_close(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not (got.float() - expected.float()).norm() <= 0.05 * expected.float().norm():
        raise Unsuitable(f"{name} returned other tokens than it was given")


class FlashInfer:
    """Its one-sided all-to-all, with all ranks in this process.

    It moves rows that are quantized already, one for each token and rank, and sums outputs that lie
    in its workspace, without weights.
    """

    def __init__(
        self,
        shape: Shape,
        batches: Sequence[Tokens],
        quant: str | None,
        streams: Streams,
        most: int,
    ) -> None:
        """`most`: the largest number of tokens that this process will time."""
        if streams:
            self._leave_room(shape.world_size, len(batches[0].x), most)
        from flashinfer.comm import trtllm_moe_alltoall as api  # type: ignore[import-not-found]

        self.api, self.shape, self.streams, self.tokens = api, shape, (), len(batches[0].x)
        ranks, inputs = (
            range(shape.world_size),
            [batch.to(torch.device("cuda")) for batch in batches],
        )
        self.ids = [batch.topk_idx.int() for batch in inputs]
        self.payloads = [
            [*(reference.quantize(batch.x, quant) if quant else [batch.x]), ids, batch.topk_weights]
            for batch, ids in zip(inputs, self.ids, strict=True)
        ]
        token_bytes = sum(part[0].nbytes for part in self.payloads[0]) + 128 * len(self.payloads[0])
        size = api.moe_a2a_get_workspace_size_per_rank(
            shape.world_size, self.tokens, token_bytes, shape.row_bytes
        )
        self.workspace = torch.zeros((shape.world_size, size), dtype=torch.uint8, device="cuda")
        self.meta = [
            api.moe_a2a_initialize(self.workspace, r, len(ranks), self.tokens) for r in ranks
        ]
        self._check(inputs, quant)
        self.streams = streams  # type: ignore[assignment]

    @staticmethod
    def _leave_room(ranks: int, tokens: int, most: int) -> None:
        """Its combine waits with a block for each token, so all of them must fit at once."""

        def block_size(count: int) -> str | None:
            return None if ranks * count <= 256 else "64" if ranks * count <= 1024 else "32"

        if ranks * most > 2048:
            raise Unsuitable("its concurrent ranks would not fit on one GPU")
        if block_size(tokens) != block_size(most):
            raise Unsuitable(
                f"it keeps one block size for a process, and that for --tokens {most} would slow "
                f"it here; time --tokens {tokens} in a run of its own"
            )
        if size := block_size(most):
            os.environ["TLLM_MOE_A2A_COMBINE_BLOCK_SIZE"] = size

    def _check(self, inputs: Sequence[Tokens], quant: str | None) -> None:
        shape, results = self.shape, self.dispatch()
        self.offset = results[0][1]
        rows = self.workspace[:, self.offset :][
            :, : shape.world_size * self.tokens * shape.row_bytes
        ]
        self.y = [row.view(shape.dtype).view(shape.world_size, self.tokens, -1) for row in rows]
        for y, ((data, scales, *_), *_) in zip(self.y, results, strict=True):
            y.copy_(reference.dequantize(data, scales, y.dtype, quant) if quant else data)
        for out, batch in zip(self.combine(), inputs, strict=True):
            ranks = reference.ranks_of(batch.topk_idx, shape.num_experts, shape.world_size)
            copies = (ranks[..., None] == torch.arange(shape.world_size).cuda()).any(1).sum(1, True)
            require_close("FlashInfer", out, batch.x * copies)

    def _preset_flags(self, kind: int) -> None:
        """It sends and receives in one kernel, which on one stream would wait for later ranks."""
        if not self.streams and self.shape.world_size > 1:
            words, ranks = self.workspace.view(torch.int32), self.shape.world_size
            epoch, flags = (int(self.meta[0][field]) // 4 for field in (0, 4 + kind))
            torch.add(
                words[:, epoch, None].expand(-1, ranks), 1, out=words[:, flags : flags + ranks]
            )

    def _place(self, rank: int) -> tuple[Any, ...]:
        shape = self.shape
        return self.workspace, self.meta[rank], self.tokens, rank, shape.world_size, shape.top_k

    def dispatch(self) -> list[Any]:
        self._preset_flags(0)
        call, experts = self.api.moe_a2a_dispatch, self.shape.num_experts
        return on_each(
            len(self.ids),
            self.streams,
            lambda r: call(self.ids[r], self.payloads[r], *self._place(r), experts),
        )

    def combine(self) -> list[torch.Tensor]:
        self._preset_flags(1)
        call = self.api.moe_a2a_combine
        return on_each(
            len(self.ids),
            self.streams,
            lambda r: call(self.y[r], self.tokens, *self._place(r), self.offset, True),
        )


class DeepEP:
    """Its low-latency interface, for the ranks of this process: DeepEP itself, or the shim."""

    def __init__(
        self,
        buffers: Sequence[Any],
        shape: Shape,
        batches: Sequence[Tokens],
        quant: str | None,
        streams: Streams = (),
    ) -> None:
        if quant not in (None, "fp8"):
            raise Unsuitable("it is timed with --quant fp8 or none")
        self.buffers, self.shape, self.fp8 = buffers, shape, quant is not None
        self.batches = [batch._replace(topk_idx=batch.topk_idx.long()) for batch in batches]
        self.streams: Streams = ()
        self.y = [
            reference.dequantize(rows[0], rows[1], shape.dtype) if self.fp8 else rows
            for rows, *_ in self.dispatch()
        ]
        for (out, *_), (x, ids, weights) in zip(self.combine(), self.batches, strict=True):
            require_close("DeepEP", out, x * weights.where(ids >= 0, 0).sum(1, keepdim=True))
        self.streams = streams

    @staticmethod
    def heap_bytes(interface: Any, shape: Shape) -> int:
        sizes = (shape.max_tokens, shape.hidden, shape.world_size, shape.num_experts)
        return interface.get_low_latency_rdma_size_hint(*sizes)

    @classmethod
    def join(cls, interface: Any, group: Any, shape: Shape, **options: Any) -> Any:
        """Collective: this process's buffer."""
        return interface(
            group,
            num_rdma_bytes=cls.heap_bytes(interface, shape),
            low_latency_mode=True,
            num_qps_per_rank=len(shape.experts_of(0)),
            explicitly_destroy=True,
            **options,
        )

    def _on_each(self, call: Callable[..., Any]) -> list[Any]:
        """Ranks in one process all send before any receives."""
        count = len(self.buffers)
        results = on_each(count, self.streams, lambda i: call(i, return_recv_hook=count > 1))
        for *_, hook in results:
            if hook:
                hook()
        return results

    def dispatch(self) -> list[Any]:
        sizes = (self.shape.max_tokens, self.shape.num_experts)
        self.received: list[Any] = []  # frees the last result first, as a model's layer would
        self.received = self._on_each(
            lambda i, **hook: self.buffers[i].low_latency_dispatch(
                *self.batches[i][:2], *sizes, use_fp8=self.fp8, **hook
            )
        )
        return self.received

    def combine(self) -> list[Any]:
        return self._on_each(
            lambda i, **hook: self.buffers[i].low_latency_combine(
                self.y[i], *self.batches[i][1:], self.received[i][2], **hook
            )
        )
