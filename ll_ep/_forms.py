"""The sizes and strides of a dispatch's result, for each layout and format."""

from dataclasses import dataclass

import torch

from ._formats import Format
from ._layout import LAYOUTS, Layout
from ._shape import ceil_div

_TILE = (32, 4, 4)  # rows modulo 32, then rows by 32, then 4 scales


@dataclass(frozen=True, slots=True)
class TensorForm:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self, device: torch.device) -> torch.Tensor:
        # A last row that is padded gets its padding too.
        if len(self.size) == 2 and self.strides[0] > self.size[1]:
            rows = torch.empty((self.size[0], self.strides[0]), dtype=self.dtype, device=device)
            return rows[:, : self.size[1]]
        return torch.empty_strided(self.size, self.strides, dtype=self.dtype, device=device)

    def view(self, memory: torch.Tensor, offset: int) -> torch.Tensor:
        """A tensor of this form that begins `offset` bytes into a heap."""
        start = (memory.storage_offset() + offset) // self.dtype.itemsize
        return memory.view(self.dtype).as_strided(self.size, self.strides, start)


def dense(size: tuple[int, ...], dtype: torch.dtype) -> TensorForm:
    return TensorForm(size, torch.empty(size, device="meta").stride(), dtype)


class ResultForm:
    """`rows` are the leading dimensions of the result: `[L, C]`, `[R]` or `[C]`."""

    def __init__(self, heap: Layout, experts: int, format_: Format, layout: str, alignment: int):
        shape, wire = heap.shape, heap.wires[format_]
        self.shape, self.experts, self.format = shape, experts, format_
        self.layout, self.layout_code, self.alignment = layout, LAYOUTS.index(layout), alignment
        self.by_rank = layout == "rank"
        count = heap.packed_rows(alignment) if layout == "packed" else shape.capacity
        self.rows = (experts, count) if layout == "expert" else (count,)
        self.answers = dense((*self.rows, shape.hidden), shape.dtype)

        dtype, width = format_.data_dtype(shape), format_.data_width(shape.hidden)
        self.x = dense((*self.rows, width), dtype)
        if self.by_rank:
            self.x = TensorForm((count, width), (wire.scales_at // dtype.itemsize, 1), dtype)
        self.scales = self._scales(ceil_div(wire.scale_bytes, 4)) if format_.name else None

    def _scales(self, words: int) -> TensorForm:
        dtype, (*planes, count) = self.format.scale_dtypes[0], self.rows
        if self.by_rank:
            size = (count, self.format.scale_width(self.shape.hidden))
            return TensorForm(size, (4 * words // dtype.itemsize, 1), dtype)
        if self.format.tiled:
            return dense((*planes, ceil_div(count, 128), words, *_TILE), dtype)
        return TensorForm((*self.rows, words), (*[count * words] * len(planes), 1, count), dtype)

    def scales_by_row(self, scales: torch.Tensor) -> torch.Tensor:
        """The scales as `[*rows, S]`, which is how the reference has them."""
        if self.by_rank or not self.format.tiled:
            return scales
        rows = scales.view(torch.uint8).transpose(-4, -2).flatten(-2).flatten(-4, -2)
        return rows[..., : self.rows[-1], : self.format.scale_width(self.shape.hidden)].view(
            scales.dtype
        )
