"""The sizes and strides of a dispatch's result, for each layout and format."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .bits import SIGNATURE
from .constants import LAYOUTS
from .formats import Format
from .layout import HeapLayout
from .shape import ceil_div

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

    def allocate(self, device: torch.device) -> torch.Tensor:
        return self.allocator(device)()

    def allocator(self, device: torch.device) -> Callable[[], torch.Tensor]:
        """Allocating from a model tensor skips a microsecond of argument parsing."""
        model = torch.empty(0, dtype=self.dtype, device=device)
        size, strides = self.size, self.strides
        if len(size) == 2 and strides[0] > size[1]:  # the last row gets its padding too
            return lambda: model.new_empty((size[0], strides[0]))[:, : size[1]]
        return functools.partial(model.new_empty_strided, size, strides)

    def view(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        """A tensor like this that begins `offset` bytes into a heap."""
        start = (memory.storage_offset() + offset) // self.dtype.itemsize
        return memory.view(self.dtype).as_strided(self.size, self.strides, start)


def dense(size: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    strides = [math.prod([max(n, 1) for n in size[i + 1 :]]) for i in range(len(size))]
    return TensorSpec(size, tuple(strides), dtype)


def plan_allocator(heap: HeapLayout, device: torch.device) -> Callable[[], torch.Tensor]:
    return dense((heap.plan.nbytes,), torch.uint8).allocator(device)


class OutputSpec:
    """`rows` are the leading dimensions of the result: `[L, C]`, `[R]` or `[C]`."""

    def __init__(
        self,
        heap: HeapLayout,
        device: torch.device,
        experts: int,
        format_: Format,
        layout: str,
        alignment: int,
        count: int | None = None,  # of rows, if not enough for any routing of max_tokens
    ) -> None:
        shape = heap.shape
        self.shape, self.experts, self.format = shape, experts, format_
        self.layout, self.alignment, self.by_rank = layout, alignment, layout == "rank"
        self.plan, self.row, self._device = heap.plan, heap.row_layouts[format_], device
        if count is None:
            count = heap.packed_rows(alignment) if layout == "packed" else shape.capacity
        self.rows = (experts, count) if layout == "expert" else (count,)
        self.y = dense((*self.rows, shape.hidden), shape.dtype)

        dtype = format_.data_dtypes_with(heap.fp8)[0] if format_.name else shape.dtype
        width = format_.data_width(shape.hidden)
        self.x = dense((*self.rows, width), dtype)
        if self.by_rank:
            self.x = TensorSpec(
                (count, width), (format_.padded_bytes(shape) // dtype.itemsize, 1), dtype
            )
        self.scales = (
            self._scales(ceil_div(format_.scale_bytes(shape.hidden), 4)) if format_.name else None
        )
        ids = weights = None
        if self.by_rank:
            ids, weights = (dense((count, shape.top_k), t) for t in (torch.int32, torch.float32))
        elif layout == "packed":
            ids = dense((count,), torch.int32)
        self.parts: tuple[TensorSpec | None, ...] = (self.x, self.scales, ids, weights)

        self.layout_code = LAYOUTS.index(layout)
        self.signature = format_.code << SIGNATURE["FORMAT"].shift
        self.signature |= self.by_rank << SIGNATURE["BY_RANK"].shift

    @functools.cached_property
    def allocators(self) -> list[Callable[[], Any]]:
        """One for each part. Those that are absent give None."""
        return [part.allocator(self._device) if part else type(None) for part in self.parts]

    def _scales(self, words: int) -> TensorSpec:
        dtype, (*planes, count) = self.format.scale_dtypes[0], self.rows
        if self.by_rank:
            size = (count, self.format.scale_width(self.shape.hidden))
            return TensorSpec(size, (4 * words // dtype.itemsize, 1), dtype)
        if self.format.tiled:
            return dense((*planes, ceil_div(count, 128), words, *_TILE), dtype)
        return TensorSpec((*self.rows, words), (*[count * words] * len(planes), 1, count), dtype)

    def scales_by_row(self, scales: torch.Tensor) -> torch.Tensor:
        """The scales as `[*rows, S]`, which is how the reference has them."""
        if self.by_rank or not self.format.tiled:
            return scales
        rows = scales.view(torch.uint8).transpose(-4, -2).flatten(-2).flatten(-4, -2)
        return rows[..., : self.rows[-1], : self.format.scale_width(self.shape.hidden)].view(
            scales.dtype
        )
