"""Other libraries' round trips, for those that are installed."""

import importlib.util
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
