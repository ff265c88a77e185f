"""Every offset that the host and the kernels share. The kernels get them as constants."""

import zlib
from typing import NamedTuple

import torch

from .._devices import E4M3
from .formats import FORMATS, PLAIN, Format
from .regions import RegionTable
from .shape import DTYPES, LIMITS, Shape, ceil_div, round_up

KINDS = ("dispatch", "combine")
DISPATCH, COMBINE = range(2)
LAYOUTS = ("expert", "packed", "rank")
MAX_ALIGNMENT = 256  # of a packed expert, in rows
SLOTS = 2
EPOCH_TICKS = 4096  # what one kernel adds to a counter, two or more from each block
MAX_BLOCKS = EPOCH_TICKS // 2
_LINE = 128


class RowLayout(NamedTuple):
    """A row of one format as it travels: its data, then its scales."""

    group: int
    data_bytes: int
    scales_at: int
    scale_bytes: int
    stride: int
    routes_at: int  # on the way out, its routes follow
    token_stride: int

    @staticmethod
    def of(format_: Format, shape: Shape) -> "RowLayout":
        data, scales = format_.data_bytes(shape), format_.scale_bytes(shape.hidden)
        scales_at = round_up(data, 16)
        end = round_up(scales_at + scales, 16)
        strides = [round_up(size, _LINE) for size in (end, end + 8 * shape.top_k)]
        return RowLayout(format_.group, data, scales_at, scales, strides[0], end, strides[1])


class HeapBudget(NamedTuple):
    """The bytes that a heap has for each part of a call. Any shapes that fit can take turns."""

    manifest: int
    tokens: int  # from one rank
    answers: int  # to one rank's tokens
    pair_outputs: int  # from one rank to another

    def heap(self, world: int, has_put_peers: bool, masking: bool) -> RegionTable:
        block = RegionTable(alignment=_LINE, gap=_LINE)
        block.add("progress", _LINE, len(KINDS), 2)
        for counters in ("arrived", "signals", "credits"):
            block.add(counters, 8, len(KINDS), world, SLOTS)
        for flags in ("lost", "heartbeats", "blames", "evicted_by", "waited_ns"):
            block.add(flags, 8, world)
        block.add("puts", 8, 2)  # messages and bytes
        block.add("expert_tokens", 8, ceil_div(LIMITS["num_experts"], world))
        # All state lies before the manifests. Zeros there make a fresh buffer.
        block.add("manifests", self.manifest, SLOTS, world)
        block.add("dispatch_inbox", self.tokens, SLOTS, world)
        # A masked rank may wake and write at any time, so then each writer has rows of its own.
        if masking:
            block.add("combine_inbox", self.pair_outputs, SLOTS, world)
        else:
            block.add("combine_inbox", self.answers, SLOTS, 1)

        others = world - 1 if has_put_peers else 0
        block.add("staged_tags", 4, has_put_peers * world)
        block.add("staged_bound", 8, has_put_peers * world, LIMITS["max_tokens"] // 32)
        block.add("staged_manifests", self.manifest, others)
        block.add("staged_tokens", self.tokens, others)
        block.add("staged_outputs", self.pair_outputs, others)
        return block


def status_block(world: int) -> RegionTable:
    block = RegionTable(alignment=8)
    for word in ("alert", "timeout_ns", "timeout_phase", "bad_token", "bad_id"):
        block.add(word, 8)
    block.add("timed_out", 8, world)
    block.add("mismatched", 8, world)
    return block


class HeapLayout:
    def __init__(
        self,
        shape: Shape,
        has_put_peers: bool = False,  # some peer is reached by puts
        masking: bool = False,
        in_place: frozenset[str] = frozenset(),  # the layouts with room in the heap
        replicas: int = 0,  # the width of the expert map
        budget: HeapBudget
        | None = None,  # of a heap that several shapes share, for DeepEP's interface
        fp8: torch.dtype = E4M3,  # the device's own
    ) -> None:
        self.shape, self.has_put_peers, self.masking = shape, has_put_peers, masking
        self.in_place, self.replicas, self.fp8 = in_place, replicas, fp8
        self.local_experts = len(shape.experts_of(0))
        # The most rows that one rank's tokens can give the experts of one other.
        self.pair_rows = shape.max_tokens * min(shape.top_k, self.local_experts)
        self.row_layouts = {format_: RowLayout.of(format_, shape) for format_ in FORMATS.values()}
        self.manifest = self._manifest()
        row = self.row_layouts[PLAIN].stride
        self.needs = HeapBudget(
            self.manifest.nbytes,
            shape.max_tokens * max(wire.token_stride for wire in self.row_layouts.values()),
            shape.max_tokens * shape.top_k * row,
            self.pair_rows * row,
        )
        self.deep_ep = budget is not None
        self.heap = (budget or self.needs).heap(shape.world_size, has_put_peers, masking)
        self._add_inputs(self.heap)
        self.plan = self._plan()
        self.status = status_block(shape.world_size)

    def packed_rows(self, alignment: int) -> int:
        """Room for any routing. Columns of scales must start on 16 bytes, hence the 4."""
        rows = self.shape.world_size * self.pair_rows + self.local_experts * (alignment - 1)
        return round_up(rows, max(alignment, 4))

    def _most_rows(self, layout: str) -> int:
        if layout == "packed":
            return self.packed_rows(MAX_ALIGNMENT)
        return self.shape.capacity * (self.local_experts if layout == "expert" else 1)

    def rows_in_place(self, format_: Format, slot: int) -> tuple[int, int]:
        """The offsets of the data and the scales of a result by rank."""
        data = self.heap[f"rank_data_{self.row_layouts[format_].scales_at}"]
        return data.offset_of(slot), self.heap[f"rank_scales_{format_.code}"].offset_of(slot)

    def _manifest(self) -> RegionTable:
        block = RegionTable(alignment=16)
        block.add("first_place", 4)
        block.add("signature", 4, 2)  # of the call, and of the shape
        block.add("note", 4)
        block.add("starts", 4, self.local_experts + 1)
        block.add("bound", 8, ceil_div(self.shape.max_tokens, 32))
        block.add("entries", 4, self.pair_rows)
        return block

    def _add_inputs(self, block: RegionTable) -> None:
        shape = self.shape
        writers, answers = (
            (shape.world_size, self.pair_rows)
            if self.masking
            else (1, shape.max_tokens * shape.top_k)
        )
        block.add("input_rows", 4, SLOTS, writers, answers if self.in_place else 0)
        input_rows = max(map(self._most_rows, self.in_place), default=0)
        block.add("inputs", round_up(input_rows * self.shape.row_bytes, _LINE), SLOTS)
        if "rank" in self.in_place:
            self._add_rows_in_place(block)

    def _add_rows_in_place(self, block: RegionTable) -> None:
        """Rows of different widths lie apart, so a late write never lands on another rank's."""
        widths = {
            f"rank_data_{wire.scales_at}": wire.scales_at for wire in self.row_layouts.values()
        }
        for format_, wire in self.row_layouts.items():
            widths[f"rank_scales_{format_.code}"] = round_up(wire.scale_bytes, 4)
        for name, width in widths.items():
            block.add(name, round_up(self.shape.capacity * width, _LINE), SLOTS)

    def _plan(self) -> RegionTable:
        """What a dispatch leaves with its result, so that the heap is free for the next call."""
        shape, listings = self.shape, 2
        block = RegionTable(alignment=_LINE)
        for per_expert in ("counts", "offsets"):
            block.add(per_expert, 4, self.local_experts)
        for per_row in ("src_rank", "src_token", "row_weights"):
            block.add(per_row, 4, max(map(self._most_rows, LAYOUTS)))
        block.add("addresses", 4, listings, shape.max_tokens * shape.top_k)
        block.add("weights", 4, shape.max_tokens * shape.top_k)
        for word in ("serial", "poisoned", "global_scale"):
            block.add(word, 4)
        block.add("starts", 4, listings, shape.world_size + 1)
        for per_source in ("first_places", "notes"):
            block.add(per_source, 4, shape.world_size)
        block.add("rows", 8, shape.world_size * self.pair_rows)
        block.add("tokens", 8, shape.capacity)
        block.add("terms", 8, shape.capacity, shape.top_k)
        block.add("ranges", 8, self.deep_ep * self.local_experts, shape.world_size)
        block.add("experts", 4, self.deep_ep * shape.max_tokens * shape.top_k)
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
            "EPOCH_TICKS": EPOCH_TICKS,
            "HAS_PUT_PEERS": int(self.has_put_peers),
            "MASKING": int(self.masking),
            "IN_PLACE": int(bool(self.in_place)),
            "REPLICAS": self.replicas,
            "FNUZ": int(self.fp8 != E4M3),
            "DEEP_EP": int(self.deep_ep),
            "SHAPE_DIGEST": zlib.crc32(repr(shape).encode()) >> 1,
        }
        dtype = next(name for name, dtype in DTYPES.items() if dtype == shape.dtype)
        lines = [f"constexpr Dtype DTYPE = {dtype.upper()};"]
        lines += [f"constexpr int {name} = {value};" for name, value in numbers.items()]
        row_layouts = ", ".join(
            f"{{{', '.join(map(str, wire))}}}" for wire in self.row_layouts.values()
        )
        lines += [
            "constexpr RowLayout row_layout(Format f) {",
            f"RowLayout all[] = {{{row_layouts}}}; return all[f]; }}",
        ]
        for space in ("heap", "manifest", "plan", "status"):
            for name, region in getattr(self, space).items():
                fields = ", ".join(map(str, [region.offset, *region.strides]))
                lines += [f"namespace {space} {{ constexpr Region {name.upper()}{{{fields}}}; }}"]
        return lines
