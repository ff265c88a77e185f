"""Named arrays in a block of memory."""

import math
from dataclasses import dataclass

import torch

from .shape import round_up


@dataclass(frozen=True)
class Region:
    offset: int
    dims: tuple[int, ...]
    item_bytes: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.dims) * self.item_bytes

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.dims[i + 1 :]) * self.item_bytes for i in range(len(self.dims))]

    def offset_of(self, index: int) -> int:
        return self.offset + index * self.item_bytes

    def view(self, memory: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """This region of a byte tensor, as items of `dtype`. Wider items are padded."""
        items = memory[self.offset : self.end].view(dtype)
        return items[:: self.item_bytes // dtype.itemsize].view(self.dims)


class RegionTable(dict[str, Region]):
    """Named regions, one after another, each at least `gap` bytes from its neighbours."""

    def __init__(self, alignment: int, gap: int = 0) -> None:
        self._alignment, self._gap = alignment, gap
        self.nbytes = gap
        self.fixed: dict[str, Region] = {}
        self.fixed_bytes = 0

    def add(self, name: str, item_bytes: int, *dims: int) -> None:
        self[name] = Region(self.nbytes, dims, item_bytes)
        self.nbytes = round_up(self[name].end, self._alignment) + self._gap

    def fix(self) -> None:
        """Declares that the regions so far have the same place for every token cap."""
        self.fixed, self.fixed_bytes = dict(self), self.nbytes
