"""Every offset that the host and the kernels share. The kernels get them as constants."""

import math
from dataclasses import dataclass

import torch

from ._shape import DTYPES, Shape, ceil_div

KINDS = ("dispatch", "combine")
DISPATCH, COMBINE = range(2)
SLOTS = 2
CALL = 4096  # what one kernel adds to a counter, two or more from each block
MAX_BLOCKS = CALL // 2
_LINE = 128


def _round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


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

    def view(self, memory: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """This region of a byte tensor, as items of `dtype`."""
        return memory[self.offset : self.end].view(dtype).view(self.dims)


class Block(dict[str, Region]):
    """Named regions, one after another, each at least `gap` bytes from its neighbours."""

    def __init__(self, alignment: int, gap: int = 0) -> None:
        self._alignment, self._gap = alignment, gap
        self.nbytes = gap

    def add(self, name: str, item_bytes: int, *dims: int) -> None:
        self[name] = Region(self.nbytes, dims, item_bytes)
        self.nbytes = _round_up(self[name].end, self._alignment) + self._gap


class Layout:
    """`staged`: some peer is reached by puts. `masking`: ranks may be masked."""

    def __init__(self, shape: Shape, staged: bool = False, masking: bool = False) -> None:
        self.shape, self.staged, self.masking = shape, staged, masking
        self.local_experts = len(shape.experts_of(0))
        # The most rows that one rank's tokens can give the experts of one other.
        self.pair_rows = shape.max_tokens * min(shape.top_k, self.local_experts)
        self.row_stride = _round_up(shape.row_bytes, _LINE)
        self.fp8_scales_at = _round_up(shape.hidden, 16)
        self.fp8_stride = _round_up(self.fp8_scales_at + 4 * shape.fp8_groups, _LINE)
        self.manifest = self._manifest()
        self.heap = self._heap()
        self.plan = self._plan()
        self.status = self._status()

    @property
    def control_bytes(self) -> int:
        """The start of the heap that holds all state. Zeros there make a fresh buffer."""
        return self.heap["manifests"].offset

    def _manifest(self) -> Block:
        block = Block(alignment=16)
        block.add("first_place", 4)
        block.add("starts", 4, self.local_experts + 1)
        block.add("entries", 4, self.pair_rows)
        return block

    def _heap(self) -> Block:
        world, tokens = self.shape.world_size, self.shape.max_tokens
        token_bytes = tokens * max(self.row_stride, self.fp8_stride)
        return_rows = world * self.pair_rows if self.masking else tokens * self.shape.top_k
        block = Block(alignment=_LINE, gap=_LINE)
        block.add("progress", _LINE, len(KINDS), 2)
        for counters in ("arrived", "signals", "consumed"):
            block.add(counters, 8, len(KINDS), world, SLOTS)
        for flags in ("lost", "heartbeats", "blames", "waited_ns"):
            block.add(flags, 8, world)
        block.add("expert_tokens", 8, self.local_experts)
        block.add("manifests", self.manifest.nbytes, SLOTS, world)
        block.add("inbox", token_bytes, SLOTS, world)
        block.add("returns", self.row_stride, SLOTS, return_rows)
        staged = int(self.staged)
        block.add("staged_tags", 4, staged * world)
        block.add("staged_manifests", self.manifest.nbytes, staged * world)
        block.add("staged_tokens", token_bytes, staged)
        block.add("staged_returns", self.row_stride, staged * world * self.pair_rows)
        return block

    def _plan(self) -> Block:
        """What a dispatch leaves with its result, so that the heap is free for the next call."""
        shape = self.shape
        block = Block(alignment=_LINE)
        block.add("counts", 4, self.local_experts)
        block.add("src_rank", 4, self.local_experts * shape.capacity)
        block.add("src_token", 4, self.local_experts * shape.capacity)
        block.add("addresses", 4, shape.max_tokens * shape.top_k)
        block.add("weights", 4, shape.max_tokens * shape.top_k)
        block.add("serial", 4)
        block.add("spoilt", 4)
        block.add("source_starts", 4, shape.world_size + 1)
        block.add("rows", 8, shape.world_size * self.pair_rows)
        return block

    def _status(self) -> Block:
        block = Block(alignment=8)
        for word in ("alert", "timeout_ns", "timeout_phase", "bad_token", "bad_id"):
            block.add(word, 8)
        block.add("timed_out", 8, self.shape.world_size)
        block.add("mismatched", 8, self.shape.world_size)
        return block

    def declarations(self) -> list[str]:
        """The layout as lines of C++."""
        shape = self.shape
        numbers = {
            "WORLD": shape.world_size,
            "EXPERTS": shape.num_experts,
            "LOCAL_EXPERTS": self.local_experts,
            "HIDDEN": shape.hidden,
            "TOP_K": shape.top_k,
            "MAX_TOKENS": shape.max_tokens,
            "CAPACITY": shape.capacity,
            "PAIR_ROWS": self.pair_rows,
            "ELEMENT_BYTES": shape.dtype.itemsize,
            "ROW_BYTES": shape.row_bytes,
            "ROW_STRIDE": self.row_stride,
            "FP8_GROUPS": shape.fp8_groups,
            "FP8_SCALES_AT": self.fp8_scales_at,
            "FP8_STRIDE": self.fp8_stride,
            "CALL": CALL,
            "STAGED": int(self.staged),
            "MASKING": int(self.masking),
        }
        dtype = next(name for name, dtype in DTYPES.items() if dtype == shape.dtype)
        lines = [f"constexpr Dtype DTYPE = {dtype.upper()};"]
        lines += [f"constexpr int {name} = {value};" for name, value in numbers.items()]
        for space in ("heap", "manifest", "plan", "status"):
            for name, region in getattr(self, space).items():
                fields = ", ".join(map(str, [region.offset, *region.strides]))
                lines += [f"namespace {space} {{ constexpr Region {name.upper()}{{{fields}}}; }}"]
        return lines
