"""The sizes and strides of a dispatch's result, for each layout and format."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._devices import E4M3, E4M3_FNUZ, Allocator, allocator_on
from .formats import Format
from .layout import HeapLayout
from .shape import ceil_div, round_up

# What rows with scales of the caller's own may consist of.
DATA_DTYPES = (E4M3, E4M3_FNUZ, torch.float8_e5m2, torch.int8, torch.uint8)
SCALE_DTYPES = (torch.float32, torch.int32)
_TILE = (32, 4, 4)  # rows modulo 32, then rows by 32, then 4 scales


@dataclass(frozen=True, slots=True, eq=False)
class TensorSpec:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """With the padding of its rows."""
        extents = (size * stride for size, stride in zip(self.size, self.strides, strict=True))
        return max(extents) * self.dtype.itemsize

    def allocator(self, allocate: Allocator) -> Callable[[], torch.Tensor]:
        size, strides, dtype = self.size, self.strides, self.dtype
        if len(size) == 2 and strides[0] > size[1]:  # the last row gets its padding too
            return lambda: allocate((size[0], strides[0]), strides, dtype)[:, : size[1]]
        return functools.partial(allocate, size, strides, dtype)

    def allocate(self, device: torch.device) -> torch.Tensor:
        """The slower way, which a compiler can trace."""
        model = torch.empty(0, dtype=self.dtype, device=device)
        return self.allocator(lambda size, strides, _: model.new_empty_strided(size, strides))()

    def view(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        """A tensor like this that begins `offset` bytes into a heap."""
        start = (memory.storage_offset() + offset) // self.dtype.itemsize
        return memory.view(self.dtype).as_strided(self.size, self.strides, start)


def dense(size: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    strides = [math.prod([max(n, 1) for n in size[i + 1 :]]) for i in range(len(size))]
    return TensorSpec(size, tuple(strides), dtype)


class GivenScales(NamedTuple):
    """32-bit scales that no format defines. They travel in the room of a format's own."""

    data_dtype: torch.dtype
    dtype: torch.dtype
    words: int  # in a row
    in_columns: bool  # in the result
    per_token: bool  # one factor for the whole row. Otherwise they mean nothing here

    def code(self) -> int:
        """A positive number for all that sender and receiver have to agree on."""
        code = self.words * len(DATA_DTYPES) + DATA_DTYPES.index(self.data_dtype)
        code = code * len(SCALE_DTYPES) + SCALE_DTYPES.index(self.dtype)
        return code * 2 + self.per_token


class Form(NamedTuple):
    """All about a result but its number of rows."""

    format: Format
    layout: str  # a batch's "dense" is "rank" without the gaps
    alignment: int = 1  # of a dense result, only what its offsets count with
    scales: GivenScales | None = None
    id_dtype: torch.dtype = torch.int32

    @property
    def by_rank(self) -> bool:
        """Whether a row stands for a token, and not for one of its experts."""
        return self.layout in ("rank", "dense")

    def batch_rows(self, heap: HeapLayout, bound: int) -> int:
        """Room for any routing of at most so many tokens on each rank."""
        tokens = heap.shape.world_size * bound
        if self.layout == "dense":
            return tokens
        padding = heap.local_experts * (self.alignment - 1)
        return round_up(tokens * heap.rows_per_token + padding, self.alignment)


class OutputSpec:
    """A result's tensors. Without `batch_rows` it has room for any routing of one round.

    Attributes:
        rows: The leading dimensions: `[L, C]`, `[R]` or `[C]`.
        labels: The size of its ids and its weights.
        parts: The data, the scales, the ids, the weights, and a batch's sources, or None for each.
        y: What a combine takes.
    """

    def __init__(
        self,
        heap: HeapLayout,
        device: torch.device,
        experts: int,
        form: Form,
        batch_rows: int | None = None,
    ) -> None:
        self.shape = shape = heap.shape
        self.plan = heap.plan
        self.device = device
        self.experts = experts
        self.form = form
        self.layout = form.layout
        self.by_rank = form.by_rank
        self.is_batch = batch_rows is not None

        if batch_rows is not None:
            count = batch_rows
        else:
            count = heap.packed_rows(form.alignment) if form.layout == "packed" else shape.capacity
        self.rows = (experts, count) if form.layout == "expert" else (count,)
        self.labels = (count, shape.top_k) if self.by_rank else self.rows
        self.y = dense((*self.rows, shape.hidden), shape.dtype)
        self.x = self._data(heap)
        self._in_columns = form.scales.in_columns if form.scales else not self.by_rank
        words = form.scales.words if form.scales else form.format.scale_words(shape.hidden)
        # From a row's word of scales to the next row's, and to its own next, if there is one plane
        # and they are not tiled. Columns start on 16 bytes.
        self.scale_steps = (1, max(round_up(count, 4), 1)) if self._in_columns else (words, 1)
        self.scales = self._scales(words) if form.format.name else None

        ids = dense(self.labels, form.id_dtype) if form.layout != "expert" else None
        # The plan of an ordinary result holds its rows' weights and sources.
        weights = dense(self.labels, torch.float32) if self.by_rank or self.is_batch else None
        sources = dense((3, count), torch.int32) if self.is_batch else None
        self.parts = (self.x, self.scales, ids, weights, sources)

    @functools.cached_property
    def allocators(self) -> list[Callable[[], Any]]:
        """One for each part. Those that are absent give None."""
        allocate = allocator_on(self.device)
        return [part.allocator(allocate) if part else type(None) for part in self.parts]

    def _data(self, heap: HeapLayout) -> TensorSpec:
        format_, shape = self.form.format, self.shape
        dtype = format_.data_dtypes_with(heap.fp8)[0] if format_.name else shape.dtype
        if self.form.scales:
            dtype = self.form.scales.data_dtype
        size = (*self.rows, format_.data_width(shape.hidden))
        if self.layout == "rank":  # senders may store these rows in place
            return TensorSpec(size, (format_.padded_bytes(shape) // dtype.itemsize, 1), dtype)
        return dense(size, dtype)

    def _scales(self, words: int) -> TensorSpec:
        format_, given = self.form.format, self.form.scales
        dtype = given.dtype if given else format_.scale_dtypes[0]
        *planes, count = self.rows
        if not self._in_columns:
            width = words if given else format_.scale_width(self.shape.hidden)
            return TensorSpec((count, width), (4 * words // dtype.itemsize, 1), dtype)
        if format_.tiled:
            return dense((*planes, ceil_div(count, 128), words, *_TILE), dtype)
        strides = (count * words, 1, count) if planes else self.scale_steps
        return TensorSpec((*self.rows, words), strides, dtype)

    def scales_by_row(self, scales: torch.Tensor) -> torch.Tensor:
        """The scales as `[*rows, S]`, which is how the reference has them."""
        format_ = self.form.format
        if self.by_rank or not format_.tiled:
            return scales
        rows = scales.view(torch.uint8).transpose(-4, -2).flatten(-2).flatten(-4, -2)
        width = format_.scale_width(self.shape.hidden)
        return rows[..., : self.rows[-1], :width].view(scales.dtype)
