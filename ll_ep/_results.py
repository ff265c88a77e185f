"""What a buffer's calls return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from . import reference
from ._abi.batch_outputs import BatchSpec
from ._core.handle import BatchHandle, Handle
from ._errors import Error

T = TypeVar("T")
_DEQUANTIZED_AT_ONCE = 2**23  # values, each of which takes several float32 temporaries


class Trace(NamedTuple):
    """What a dispatch's result keeps of autograd's graph."""

    # Its combine depends on this. So a rank's backward pass reaches the dispatch, which the peers
    # wait for, even if its experts have not used a row.
    link: torch.Tensor
    weights: torch.Tensor | None  # as given to the dispatch
    # If x needs a gradient: given dequantized rows and the link, rows whose backward pass raises.
    refusing: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None


class Received:
    """The rows that `dispatch` brought to this rank. docs/layouts.md has every shape.

    Attributes:
        x: The rows: `[L, C, H]` by expert, `[R, H]` packed, or `[C, H]` by rank.
        scales: Theirs if they are quantized, or None.
        expert_ids: If packed, int32 `[R]`: each row's local expert, or -1 for padding.
        topk_idx: By rank, int32 `[C, K]`: each row's local experts, and -1 for other choices.
        topk_weights: By rank, float32 `[C, K]`: their weights, and 0 for other choices.
    """

    _trace: Trace | None = None  # if the dispatch has a gradient
    _weights: torch.Tensor | None = None  # of each row, if they are not read from the plan

    def __init__(self, handle: Handle, tensors: Sequence[torch.Tensor | None]) -> None:
        self._handle, self._spec = handle, handle.spec
        x, self.scales, ids, self.topk_weights = tensors
        self.x: torch.Tensor = x  # type: ignore[assignment]
        self.topk_idx = ids if handle.spec.by_rank else None
        self.expert_ids = None if handle.spec.by_rank else ids

    def _attach(self, x: torch.Tensor, scales: torch.Tensor | None, weights: torch.Tensor) -> None:
        """Takes tensors with the same values that are in autograd's graph."""
        self.x, self.scales, self._weights = x, scales, weights
        if self._spec.by_rank:
            self.topk_weights = weights

    def _planned(self, name: str, *size: int) -> torch.Tensor:
        start = self._spec.plan[name].offset
        words = self._handle.plan[start : start + 4 * math.prod(size)].view(torch.int32)
        return words if len(size) == 1 else words.view(size)

    def _planned_address(self, name: str) -> int:
        return self._handle.plan.data_ptr() + self._spec.plan[name].offset

    def _row_numbers(self) -> torch.Tensor:
        return torch.arange(len(self.x), dtype=torch.int32, device=self.x.device)

    @property
    def counts(self) -> torch.Tensor:
        """int32 `[L]`: how many rows each expert has."""
        return self._planned("counts", self._spec.experts)

    @property
    def offsets(self) -> torch.Tensor | None:
        """If packed, int32 `[L]`: where each expert's rows and their padding end."""
        return (
            self._planned("offsets", self._spec.experts) if self._spec.layout == "packed" else None
        )

    @property
    def src_rank(self) -> torch.Tensor:
        """int32, one for each row: the rank that it came from."""
        if self._spec.by_rank:
            return self._row_numbers() // self._spec.shape.max_tokens
        return self._planned("src_rank", *self._spec.rows)

    @property
    def src_token(self) -> torch.Tensor:
        """int32, one for each row: its index in that rank's `x`."""
        if self._spec.by_rank:
            return self._row_numbers() % self._spec.shape.max_tokens
        return self._planned("src_token", *self._spec.rows)

    @property
    def row_weights(self) -> torch.Tensor | None:
        """Unless by rank, float32, one for each row: its weight as given to `dispatch`."""
        if self._spec.by_rank:
            return None
        if self._weights is not None:
            return self._weights
        return self._planned("row_weights", *self._spec.rows).view(torch.float32)

    def _notes(self) -> list[int]:
        """Waits for the dispatch, and returns each rank's note. That of a lost rank is 0."""
        return self._planned("notes", self._spec.shape.world_size).tolist()

    def dequantize(self) -> torch.Tensor:
        """The rows in the buffer's dtype: `x` times `scales`, or `x` itself if there are none."""
        if self.scales is None:
            return self.x
        rows = self._dequantized(self.x.detach(), self.scales.detach())
        trace = self._trace
        return trace.refusing(rows, trace.link) if trace and trace.refusing else rows

    def _dequantized(self, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        spec, used = self._spec, self._spec.rows[-1]
        # On the CPU the counts cost nothing to read.
        if not (self.x.is_cuda or spec.by_rank or torch.compiler.is_compiling()):
            used = max((self.counts if self.offsets is None else self.offsets).tolist(), default=0)
        scales, hidden = spec.scales_by_row(scales), spec.shape.hidden
        step = max(used, 1)
        if not torch.compiler.is_compiling():  # which fuses the temporaries away
            step = max(_DEQUANTIZED_AT_ONCE // max(math.prod(spec.rows[:-1]) * hidden, 1), 1)
        rows = data.new_empty(spec.y.size, dtype=spec.shape.dtype)
        for first in range(0, used, step):
            part = (..., slice(first, min(first + step, used)), slice(None))
            rows[part] = self._values(data[part], scales[part])[..., :hidden]
        return rows

    def _values(self, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        dtype, quant = self._spec.shape.dtype, self._spec.format.name or ""
        overall = self._planned("global_scale").view(torch.float32) if self._handle.scaled else None
        return reference.dequantize(data, scales, dtype, quant, overall)


class BatchReceived(Received):
    """The rows of a batch. What it says of each row lies in tensors of its own, not in a plan."""

    _handle: BatchHandle
    _spec: BatchSpec

    def __init__(self, handle: Handle, tensors: Sequence[Any]) -> None:
        x, scales, ids, self._weights, self._sources = self._tensors = tensors
        super().__init__(handle, (x, scales, ids, self._weights if handle.spec.by_rank else None))

    @property
    def src_rank(self) -> torch.Tensor:
        return self._sources[0]

    @property
    def src_token(self) -> torch.Tensor:
        return self._sources[1]

    def dequantize(self) -> torch.Tensor:
        if (given := self._spec.form.scales) and not given.per_token:
            raise Error('rows with quant="opaque" cannot be dequantized here; apply their scales')
        return super().dequantize()

    def _values(self, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return data.float() * scales if self._spec.form.scales else super()._values(data, scales)


class Pending(Generic[T]):
    """A call that has been sent with `async_op=True`."""

    def __init__(self, receive: Callable[[], T]) -> None:
        self._receive: Callable[[], T] | None = receive

    def wait(self) -> T:
        """Enqueues the receive on the current stream. Further calls return the same result."""
        if (receive := self._receive) is not None:
            self._result, self._receive = receive(), None
        return self._result

    def __copy__(self) -> Self:
        """A copy would be one more claim on the same call."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Stats:
    """Totals since the buffer was made or reset."""

    expert_tokens: dict[int, int]
    """Rows received by each of this rank's experts, by global id."""
    wait_seconds: list[float]
    """Time that this rank's kernels spent waiting for each rank."""


@dataclass(frozen=True)
class Traffic:
    """What a rank has sent to peers that are not mapped, since the buffer was made or reset."""

    messages: int
    """A put with its signal counts as two."""
    bytes: int
    """Without the network's own headers."""
