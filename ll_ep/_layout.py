"""Every offset that the host and the kernels share. The kernels get them as constants."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ._formats import FORMATS, PLAIN, Format
from ._shape import DTYPES, Shape, ceil_div

KINDS = ("dispatch", "combine")
DISPATCH, COMBINE = range(2)
LAYOUTS = ("expert", "packed", "rank")
MAX_ALIGNMENT = 256  # of a packed expert, in rows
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

    def offset_of(self, index: int) -> int:
        return self.offset + index * self.item_bytes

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


class Wire(NamedTuple):
    """A row of one format as it travels: its data, then its scales."""

    group: int
    data_bytes: int
    scales_at: int
    scale_bytes: int
    stride: int
    routes_at: int  # on the way out, its routes follow
    token_stride: int

    @staticmethod
    def of(format_: Format, shape: Shape) -> "Wire":
        data, scales = format_.data_bytes(shape), format_.scale_bytes(shape.hidden)
        scales_at = _round_up(data, 16)
        end = _round_up(scales_at + scales, 16)
        strides = [_round_up(size, _LINE) for size in (end, end + 8 * shape.top_k)]
        return Wire(format_.group, data, scales_at, scales, strides[0], end, strides[1])


class Layout:
    def __init__(
        self,
        shape: Shape,
        staged: bool = False,  # some peer is reached by puts
        masking: bool = False,
        in_place: frozenset[str] = frozenset(),  # the layouts with room in the heap
        replicas: int = 0,  # the width of the expert map
    ) -> None:
        self.shape, self.staged, self.masking = shape, staged, masking
        self.in_place, self.replicas = in_place, replicas
        self.local_experts = len(shape.experts_of(0))
        # The most rows that one rank's tokens can give the experts of one other.
        self.pair_rows = shape.max_tokens * min(shape.top_k, self.local_experts)
        self.wires = {format_: Wire.of(format_, shape) for format_ in FORMATS.values()}
        self.row_stride = self.wires[PLAIN].stride
        self.manifest = self._manifest()
        self.heap = self._heap()
        self.plan = self._plan()
        self.status = self._status()

    def packed_rows(self, alignment: int) -> int:
        """Room for any routing. Columns of scales must start on 16 bytes, hence the 4."""
        rows = self.shape.world_size * self.pair_rows + self.local_experts * (alignment - 1)
        return _round_up(rows, max(alignment, 4))

    def _most_rows(self, layout: str) -> int:
        if layout == "packed":
            return self.packed_rows(MAX_ALIGNMENT)
        return self.shape.capacity * (self.local_experts if layout == "expert" else 1)

    def rows_in_place(self, format_: Format, slot: int) -> tuple[int, int]:
        """The offsets of the data and the scales of a result by rank."""
        data = self.heap[f"rank_data_{self.wires[format_].scales_at}"]
        return data.offset_of(slot), self.heap[f"rank_scales_{format_.code}"].offset_of(slot)

    @property
    def control_bytes(self) -> int:
        """The start of the heap that holds all state. Zeros there make a fresh buffer."""
        return self.heap["manifests"].offset

    def _manifest(self) -> Block:
        block = Block(alignment=16)
        block.add("first_place", 4)
        block.add("signature", 4)
        block.add("starts", 4, self.local_experts + 1)
        block.add("bound", 8, ceil_div(self.shape.max_tokens, 32))
        block.add("entries", 4, self.pair_rows)
        return block

    def _heap(self) -> Block:
        world, tokens = self.shape.world_size, self.shape.max_tokens
        token_bytes = tokens * max(wire.token_stride for wire in self.wires.values())
        return_rows = world * self.pair_rows if self.masking else tokens * self.shape.top_k
        block = Block(alignment=_LINE, gap=_LINE)
        block.add("progress", _LINE, len(KINDS), 2)
        for counters in ("arrived", "signals", "consumed"):
            block.add(counters, 8, len(KINDS), world, SLOTS)
        for flags in ("lost", "heartbeats", "blames", "evicted_by", "waited_ns"):
            block.add(flags, 8, world)
        block.add("puts", 8, 2)  # messages and bytes
        block.add("expert_tokens", 8, self.local_experts)
        block.add("manifests", self.manifest.nbytes, SLOTS, world)
        block.add("inbox", token_bytes, SLOTS, world)
        block.add("returns", self.row_stride, SLOTS, return_rows)

        others = world - 1 if self.staged else 0
        block.add("staged_tags", 4, self.staged * world)
        block.add("staged_bound", 8, self.staged * world, ceil_div(tokens, 32))
        block.add("staged_manifests", self.manifest.nbytes, others)
        block.add("staged_tokens", token_bytes, others)
        block.add("staged_returns", self.row_stride, others, self.pair_rows)

        block.add("input_rows", 4, SLOTS, return_rows if self.in_place else 0)
        input_rows = max(map(self._most_rows, self.in_place), default=0)
        block.add("inputs", _round_up(input_rows * self.shape.row_bytes, _LINE), SLOTS)
        if "rank" in self.in_place:
            self._add_rows_in_place(block)
        return block

    def _add_rows_in_place(self, block: Block) -> None:
        """Rows of different widths lie apart, so a late write never lands on another rank's."""
        widths = {f"rank_data_{wire.scales_at}": wire.scales_at for wire in self.wires.values()}
        for format_, wire in self.wires.items():
            widths[f"rank_scales_{format_.code}"] = _round_up(wire.scale_bytes, 4)
        for name, width in widths.items():
            block.add(name, _round_up(self.shape.capacity * width, _LINE), SLOTS)

    def _plan(self) -> Block:
        """What a dispatch leaves with its result, so that the heap is free for the next call."""
        shape, listings = self.shape, 2
        block = Block(alignment=_LINE)
        for per_expert in ("counts", "offsets"):
            block.add(per_expert, 4, self.local_experts)
        for per_row in ("src_rank", "src_token"):
            block.add(per_row, 4, max(map(self._most_rows, LAYOUTS)))
        block.add("addresses", 4, listings, shape.max_tokens * shape.top_k)
        block.add("weights", 4, shape.max_tokens * shape.top_k)
        for word in ("serial", "spoilt", "global_scale"):
            block.add(word, 4)
        block.add("starts", 4, listings, shape.world_size + 1)
        block.add("first_places", 4, shape.world_size)
        block.add("rows", 8, shape.world_size * self.pair_rows)
        block.add("tokens", 8, shape.capacity)
        block.add("terms", 8, shape.capacity, shape.top_k)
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
            "CALL": CALL,
            "STAGED": int(self.staged),
            "MASKING": int(self.masking),
            "IN_PLACE": int(bool(self.in_place)),
            "REPLICAS": self.replicas,
        }
        dtype = next(name for name, dtype in DTYPES.items() if dtype == shape.dtype)
        lines = [f"constexpr Dtype DTYPE = {dtype.upper()};"]
        lines += [f"constexpr int {name} = {value};" for name, value in numbers.items()]
        wires = ", ".join(f"{{{', '.join(map(str, wire))}}}" for wire in self.wires.values())
        lines += [f"constexpr Wire wire(Format f) {{ Wire all[] = {{{wires}}}; return all[f]; }}"]
        for space in ("heap", "manifest", "plan", "status"):
            for name, region in getattr(self, space).items():
                fields = ", ".join(map(str, [region.offset, *region.strides]))
                lines += [f"namespace {space} {{ constexpr Region {name.upper()}{{{fields}}}; }}"]
        return lines
