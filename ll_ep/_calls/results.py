"""What a buffer's calls return."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from .. import reference
from .._abi.outputs import OutputSpec
from .._errors import Error

T = TypeVar("T")
_DEQUANTIZED_AT_ONCE = 2**23  # values, each of which takes several float32 temporaries


class Handle:
    """All that a combine needs to know of its dispatch. It stays with the dispatch's result."""

    # For a batch.
    bound = 0  # on the tokens of any rank
    rounds = 1
    plans: Tensor | None = None  # a row for each round, if `plan` is the summary of them all
    sources: Tensor | None = None  # int32 [3, rows]: each one's rank, token, and choices as bits
    host_summary: Tensor | None = None  # if the host has waited for it

    # For a result that uses room in the heap.
    in_place = False
    rows_slot: int | None = None  # if its rows are read in place
    input_slot: int | None = None  # if it has been given a combine input
    input: Tensor | None = None
    # The capture in which its receive waited for the readers of how many combines.
    readers_awaited = (0, 0)
    # A bit for each slot of rows and then of inputs: those that it holds, and of those the ones
    # that a kernel has marked. See csrc/sync/held_slots.h.
    held_slots = 0
    marked_slots = 0
    views: tuple[Tensor, ...] = ()  # of those slots, as the caller has them
    resets = 0  # when it took a slot
    is_spent = False  # it has been combined, which gave its slots back

    def __init__(
        self,
        owner: str,  # the key of the exchange that made it
        spec: OutputSpec,
        tokens: int,  # that this rank sent
        plan: Tensor,  # where each output goes, as the kernels wrote it; see HeapLayout
        stream: int | None = None,  # on which the plan was allocated
        is_scaled: bool = False,  # the plan holds a global scale
    ) -> None:
        self.owner = owner
        self.spec = spec
        self.tokens = tokens
        self.plan = plan
        self.stream = stream
        self.is_scaled = is_scaled

    def planned(self, name: str, *size: int) -> Tensor:
        """The first int32s of one of the plan's arrays."""
        start = self.spec.plan[name].offset
        words = self.plan[start : start + 4 * math.prod(size)].view(torch.int32)
        return words if len(size) == 1 else words.view(size)

    def notes(self) -> list[int]:
        """Waits for the dispatch, and returns each rank's note. That of a lost rank is 0."""
        return self.planned("notes", self.spec.shape.world_size).tolist()

    def tensors(self) -> list[Tensor | None]:
        return [self.plan, self.plans, self.sources]

    def without_slots(self) -> "Handle":
        """For a call that follows the routing, and leaves the room in the heap to the combine."""
        if self.spec.is_batch:
            return self
        return Handle(self.owner, self.spec, self.tokens, self.plan, self.stream)

    def __deepcopy__(self, memo: object) -> Self:
        """Two records of one dispatch could give its slots back twice."""
        return self


class Trace(NamedTuple):
    """What a dispatch's result keeps of autograd's graph."""

    # Its combine depends on this. So a rank's backward pass reaches the dispatch, which the peers
    # wait for, even if its experts have not used a row.
    link: Tensor
    weights: Tensor | None  # as given to the dispatch
    # If x needs a gradient: given dequantized rows and the link, rows whose backward pass raises.
    refusing: Callable[[Tensor, Tensor], Tensor] | None


class Received:
    """The rows that a dispatch brought to this rank. docs/layouts.md has every shape.

    Attributes:
        x: The rows: `[L, C, H]` by expert, `[R, H]` packed, or `[C, H]` by rank.
        scales: Theirs if they are quantized, or None.
    """

    x: Tensor
    scales: Tensor | None
    _trace: Trace | None = None  # if the dispatch has a gradient

    def __init__(self, handle: Handle, parts: Sequence[Any]) -> None:
        """`parts` are as the handle's spec lists them."""
        self._handle = handle
        self.x, self.scales, self._ids, self._weights, _ = parts

    def _tensors(self) -> list[Tensor | None]:
        return [self.x, self.scales, self._ids, self._weights, *self._handle.tensors()]

    @property
    def counts(self) -> Tensor:
        """int32 `[L]`: how many rows each expert has."""
        return self._handle.planned("counts", self._handle.spec.experts)

    @property
    def offsets(self) -> Tensor | None:
        """If packed, int32 `[L]`: where each expert's rows and their padding end."""
        spec = self._handle.spec
        return self._handle.planned("offsets", spec.experts) if spec.layout == "packed" else None

    @property
    def expert_ids(self) -> Tensor | None:
        """If packed, int32 `[R]`: each row's local expert, or -1 for padding."""
        return None if self._handle.spec.by_rank else self._ids

    @property
    def topk_idx(self) -> Tensor | None:
        """By rank, int32 `[C, K]`: each row's local experts, and -1 for other choices."""
        return self._ids if self._handle.spec.by_rank else None

    @property
    def topk_weights(self) -> Tensor | None:
        """By rank, float32 `[C, K]`: their weights, and 0 for other choices."""
        return self._weights if self._handle.spec.by_rank else None

    @property
    def row_weights(self) -> Tensor | None:
        """Unless by rank, float32, one for each row: its weight as given to `dispatch`."""
        handle = self._handle
        if handle.spec.by_rank:
            return None
        if self._weights is not None:
            return self._weights
        return handle.planned("row_weights", *handle.spec.rows).view(torch.float32)

    @property
    def src_rank(self) -> Tensor:
        """int32, one for each row: the rank that it came from."""
        return self._source(0, "src_rank", torch.floor_divide)

    @property
    def src_token(self) -> Tensor:
        """int32, one for each row: its index in that rank's `x`."""
        return self._source(1, "src_token", torch.remainder)

    def _source(self, line: int, name: str, from_row: Callable[[Tensor, int], Tensor]) -> Tensor:
        handle, spec = self._handle, self._handle.spec
        if handle.sources is not None:
            return handle.sources[line]
        if not spec.by_rank:
            return handle.planned(name, *spec.rows)
        rows = torch.arange(len(self.x), dtype=torch.int32, device=self.x.device)
        return from_row(rows, spec.shape.max_tokens)

    def dequantize(self) -> Tensor:
        """The rows in the buffer's dtype: `x` times `scales`, or `x` itself if there are none."""
        if self.scales is None:
            return self.x
        if (given := self._handle.spec.form.scales) and not given.per_token:
            raise Error('rows with quant="opaque" cannot be dequantized here', "apply their scales")
        rows = self._dequantized(self.x.detach(), self.scales.detach())
        trace = self._trace
        return trace.refusing(rows, trace.link) if trace and trace.refusing else rows

    def _dequantized(self, data: Tensor, scales: Tensor) -> Tensor:
        spec = self._handle.spec
        scales, hidden = spec.scales_by_row(scales), spec.shape.hidden
        if torch.compiler.is_compiling():  # which fuses the temporaries away
            return self._values(data, scales)[..., :hidden].to(spec.shape.dtype).contiguous()
        used = spec.rows[-1]
        if not (self.x.is_cuda or spec.by_rank):  # the counts cost nothing to read
            used = max((self.counts if self.offsets is None else self.offsets).tolist(), default=0)
        step = max(_DEQUANTIZED_AT_ONCE // max(math.prod(spec.rows[:-1]) * hidden, 1), 1)
        rows = data.new_empty(spec.y.size, dtype=spec.shape.dtype)
        for first in range(0, used, step):
            part = (..., slice(first, min(first + step, used)), slice(None))
            rows[part] = self._values(data[part], scales[part])[..., :hidden]
        return rows

    def _values(self, data: Tensor, scales: Tensor) -> Tensor:
        handle, form = self._handle, self._handle.spec.form
        if form.scales:
            return data.float() * scales
        overall = handle.planned("global_scale").view(torch.float32) if handle.is_scaled else None
        dtype = handle.spec.shape.dtype
        return reference.dequantize(data, scales, dtype, form.format.name or "", overall)


class Pending(Generic[T]):
    """A call that has been sent with `async_op=True`."""

    def __init__(self, receive: Callable[[], T], again: Callable[[], object] | None = None) -> None:
        self._receive: Callable[[], T] | None = receive
        self._again = again

    def wait(self) -> T:
        """Enqueues the receive on the current stream. Further calls return the same result, and
        make it valid on their stream too."""
        if (receive := self._receive) is not None:
            self._result, self._receive = receive(), None
        elif self._again is not None:
            self._again()
        return self._result

    def __copy__(self) -> Self:
        """A copy would be one more claim on the same call."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
