"""What a buffer's calls return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from . import reference
from ._layout import Layout

T = TypeVar("T")


@dataclass(slots=True)
class Origin:
    """What `combine` needs to know about a dispatch."""

    owner: object
    layout: Layout
    plan: torch.Tensor
    tokens: int
    stream: int


class Received:
    """The rows that `dispatch` brought to this rank's L experts, in room for C rows each.

    Rows of expert `l` below `counts[l]` are valid, sorted by source rank, then token.

    Attributes:
        x: `[L, C, H]`, of the buffer's dtype or `float8_e4m3fn`.
        scales: float32 `[L, C, ceil(H / 128)]` with stride 1 along C, or None without `quant`.
    """

    def __init__(self, x: torch.Tensor, scales: torch.Tensor | None, origin: Origin) -> None:
        self.x, self.scales, self._origin = x, scales, origin

    def _planned(self, name: str, *size: int) -> torch.Tensor:
        words = self._origin.layout.plan[name].view(self._origin.plan, torch.int32)
        return words[: torch.Size(size).numel()].view(size)

    @property
    def counts(self) -> torch.Tensor:
        """int32 `[L]`: the valid rows of each expert."""
        return self._planned("counts", self.x.shape[0])

    @property
    def src_rank(self) -> torch.Tensor:
        """int32 `[L, C]`: the rank that each row came from."""
        return self._planned("src_rank", *self.x.shape[:2])

    @property
    def src_token(self) -> torch.Tensor:
        """int32 `[L, C]`: each row's index in that rank's `x`."""
        return self._planned("src_token", *self.x.shape[:2])

    def dequantize(self) -> torch.Tensor:
        """`[L, C, H]` in the buffer's dtype: `x` times `scales`, or `x` itself without `quant`."""
        if self.scales is None:
            return self.x
        dtype = self._origin.layout.shape.dtype
        if self.x.is_cuda:  # reading the counts would synchronise
            return reference.dequantize(self.x, self.scales, dtype)
        rows = torch.empty_like(self.x, dtype=dtype)
        used = max(self.counts.tolist(), default=0)
        rows[:, :used] = reference.dequantize(self.x[:, :used], self.scales[:, :used], dtype)
        return rows


class Pending(Generic[T]):
    """A call that has been sent with `async_op=True`."""

    def __init__(self, receive: Callable[[], T]) -> None:
        self._receive: Callable[[], T] | None = receive

    def wait(self) -> T:
        """Enqueues the receive on the current stream. Further calls return the same result."""
        if self._receive is not None:
            self._result, self._receive = self._receive(), None
        return self._result


@dataclass(frozen=True)
class Stats:
    """Totals since the buffer was made or reset."""

    expert_tokens: dict[int, int]
    """Rows received by each of this rank's experts, by global id."""
    wait_seconds: list[float]
    """Time that this rank's kernels spent waiting for each rank."""
