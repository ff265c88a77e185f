"""Every offset that the host and the kernels share.

Regions whose place is the same for any token cap are `fixed`, and become constants of config.h. The
kernels get the others with each launch, so that one program serves every cap.
"""

import ctypes
import dataclasses
from typing import Any, NamedTuple

import torch

from .._devices import E4M3
from . import structs
from .constants import (
    KINDS,
    LAYOUTS,
    LINE_BYTES,
    MAX_ALIGNMENT,
    MAX_BLOCKS,
    MAX_POLLING_RANKS,
    MAX_SMALL_LINES,
    SLOTS,
    STAGED_SHARES,
    Half,
    Listing,
    Peers,
    small_manifest_bytes,
)
from .formats import FORMATS, PLAIN, Format
from .regions import RegionTable
from .shape import LIMITS, Shape, ceil_div, round_up
from .structs import PlannedRow, Route, RowLayout, Term
from .topology import ALL_MAPPED, Topology

_size: Any = ctypes.sizeof
_LOAD_TABLES = 17  # of the most experts. One is for any tag, and the others have 256 tags of 256


def most_local_experts(world: int) -> int:
    return ceil_div(LIMITS["num_experts"], world)


def _lines(nbytes: int) -> int:
    return round_up(nbytes, LINE_BYTES)


def row_layout(format_: Format, shape: Shape) -> RowLayout:
    data, scales = format_.data_bytes(shape), format_.scale_bytes(shape.hidden)
    scales_at = format_.padded_bytes(shape)
    routes_at = round_up(scales_at + scales, 16)
    return RowLayout(
        format=format_.code,
        group=format_.group,
        data_bytes=data,
        scales_at=scales_at,
        scale_bytes=scales,
        scale_words=format_.scale_words(shape.hidden),
        stride=_lines(routes_at),
        routes_at=routes_at,
        token_stride=_lines(routes_at + _size(Route) * shape.top_k),
    )


def _protocol_state(world: int, topology: Topology) -> RegionTable:
    """The start of a heap. Zeros here make a fresh buffer."""
    table = RegionTable(alignment=LINE_BYTES, gap=LINE_BYTES)
    table.add("progress", LINE_BYTES, len(KINDS), len(Half))  # this rank's finished halves
    table.add("arrivals", 8, len(KINDS), world, SLOTS)
    table.add("signals", 8, len(KINDS), world, SLOTS)  # arrivals by put, until collected
    table.add("credits", 8, len(KINDS), world, 2)  # as given, and as last asked for
    table.add("lost", 8, world)  # peers that timed out or were masked
    table.add("heartbeats", 8, world)  # from peers that are waiting, and this rank's last one
    table.add("blames", 8, world)  # 1 + the rank that a peer gave up on
    table.add("evicted_by", 8, world)  # peers whose combine input must not be trusted
    table.add("handovers", 8, len(KINDS), MAX_BLOCKS)
    table.add("generation", 8)  # resets so far
    table.add("skips", 8)  # a digest of the epochs at which a call raised in place of its send
    table.add("halted", 8)  # this rank stops, so its losses are not its peers' fault
    table.add("deadline", 8, 2)  # see csrc/sync/failures.h
    table.add("held_slots", 8)  # see csrc/sync/held_slots.h
    table.add("blank_lines", 8, len(KINDS))  # see csrc/sync/small_calls.h
    table.add("cut_short", 8)  # see csrc/sync/late_rows.h
    table.add("waited_ns", 8, world)
    table.add("traffic", 8, 3)  # puts, their bytes, and messages of one word
    table.add("expert_tokens", 8, _LOAD_TABLES * most_local_experts(world))
    table.add("outbox", _size(structs.Message), len(KINDS), topology.has_put_peers * world)
    table.add("passes", LINE_BYTES, topology.has_put_peers * len(KINDS), 2)  # csrc/sync/passes.h
    table.add("landed", 8, int(topology.has_put_peers))  # see csrc/sync/landing.h
    table.add("relay_signals", 8, topology.relays * world, SLOTS)  # which the node's ranks read
    table.add("flushed_signals", 8, topology.relays * world, SLOTS)
    # For node sums: where the node's ranks have staged their outputs, and whether they join them.
    table.add("offers", 8, SLOTS, topology.relayed_sources(world), topology.node_ranks)
    table.add("verdicts", 8, topology.relays * SLOTS)
    # What the signals to each peer have added up to.
    table.add("sent_signals", 8, len(KINDS), topology.has_put_peers * world, SLOTS)
    table.add("probes", 8, topology.has_put_peers * world, 5)  # see csrc/sync/probes.h
    table.add("wire", 8, int(topology.peers == Peers.WIRED_MIRRORS))  # see csrc/testing/mirror.h
    table.fix()
    return table


class HeapBudget(NamedTuple):
    """The bytes that a heap has for each part of a call. Any shapes that fit can take turns."""

    manifest: int
    message_manifests: int  # all those that travel in one put
    tokens: int  # from one rank
    outputs: int  # for one rank's tokens
    pair_outputs: int  # from one rank to another
    top_k: int  # not bytes, but the most ranks that one token goes to

    def heap(self, world: int, topology: Topology, masking: bool) -> RegionTable:
        table = _protocol_state(world, topology)
        # What one put brings lies in one stretch: rows, and then their manifests.
        message = self.tokens + self.message_manifests
        is_direct = topology.has_put_peers and not topology.relays
        table.add("manifests", 0 if is_direct else self.manifest, SLOTS, world)
        writers = topology.node_ranks if topology.relays else world
        table.add("dispatch_inbox", message if is_direct else self.tokens, SLOTS, writers)
        # A masked rank may wake and write at any time, so then each writer has rows of its own.
        if masking:
            table.add("combine_inbox", self.pair_outputs, SLOTS, world)
        else:
            table.add("combine_inbox", self.outputs, SLOTS, 1)

        nodes, sources = topology.nodes(world), topology.relayed_sources(world)
        tokens = min(self.top_k, nodes) * self.tokens + nodes * self.message_manifests
        table.add("staged_tokens", topology.has_put_peers * tokens, SLOTS)
        outputs = min(world * self.pair_outputs, STAGED_SHARES * self.outputs)
        table.add("staged_outputs", topology.has_put_peers * outputs, SLOTS)
        table.add("staged_sums", sources * self.tokens, SLOTS)
        table.add("relay_inbox", message, SLOTS, sources)
        return table


def status_layout(world: int) -> RegionTable:
    """The words in host memory through which kernels report."""
    table = RegionTable(alignment=8)
    for word in ("alert", "timeout_ns", "is_hurried", "timeout_phase", "bad_token", "bad_id"):
        table.add(word, 8)
    for by_peer in ("timed_out", "halted", "masked", "mismatched", "withheld", "refused"):
        table.add(by_peer, 8, world)
    # For probes: the host's ticks, and the peers that have not answered.
    table.add("ticks_address", 8)
    table.add("tick_ns", 8)
    table.add("silent", 8, world)
    table.fix()
    return table


class HeapLayout:
    """The heap, a manifest, a plan and the status, for one shape."""

    def __init__(
        self,
        shape: Shape,
        topology: Topology = ALL_MAPPED,
        masking: bool = False,
        in_place: frozenset[str] = frozenset(),  # the layouts with room in the heap
        replicas: int = 0,  # the width of the expert map
        budget: HeapBudget | None = None,  # of a heap that several shapes share
        fp8: torch.dtype = E4M3,  # the device's own
        # For DeepEP's low-latency mode, whose combine is given the ids again and may drop choices.
        is_deep_ep: bool = False,
        quantizes: bool = True,  # its program has the formats, and not only plain rows
    ) -> None:
        self.shape, self.topology, self.masking = shape, topology, masking
        self.in_place, self.replicas, self.fp8 = in_place, replicas, fp8
        self.shares_heap, self.is_deep_ep = budget is not None, is_deep_ep
        self.quantizes = quantizes
        # Puts and masks need a call's send to end before its receive begins.
        self.has_whole_calls = not (topology.has_put_peers or masking)
        # With puts the network sets the pace. With masks all blocks must agree on a peer's rows.
        self.polls = self.has_whole_calls and shape.world_size <= MAX_POLLING_RANKS
        self.has_small_calls = self.polls and shape.hidden % 8 == 0  # rows must be whole words
        self.local_experts = len(shape.experts_of(0))
        # The most rows that one token can give the experts of one rank, and that all of them can.
        self.rows_per_token = min(shape.top_k, self.local_experts)
        self.pair_rows = shape.max_tokens * self.rows_per_token
        self.row_layouts = {format_: row_layout(format_, shape) for format_ in FORMATS.values()}
        self.manifest = self._manifest()
        stride = self.row_layouts[PLAIN].stride
        self.needs = HeapBudget(
            manifest=_lines(self.manifest.nbytes),
            message_manifests=_lines(self._message_manifests()),
            tokens=shape.max_tokens * max(row.token_stride for row in self.row_layouts.values()),
            outputs=shape.max_tokens * shape.top_k * stride,
            pair_outputs=self.pair_rows * stride,
            top_k=shape.top_k,
        )
        self.budget = budget or self.needs
        self.heap = self.budget.heap(shape.world_size, topology, masking)
        self._add_combine_inputs(self.heap)
        if "rank" in in_place:
            self._add_rows_in_place(self.heap)
        self.plan = self._plan()
        # A batch keeps what it says of each row with its result, and not in its rounds' plans.
        self.round_plan_bytes = self.plan["src_rank"].offset
        self.status = status_layout(shape.world_size)

    def for_weights(self) -> "HeapLayout":
        """Rows of a float32 for each choice. They take one line, so they fit wherever others do,
        and their plans are the same."""
        shape = dataclasses.replace(self.shape, hidden=self.shape.top_k, dtype=torch.float32)
        return HeapLayout(shape, self.topology, self.masking, budget=self.budget, quantizes=False)

    def fits_budget(self) -> bool:
        parts = ["manifest", "message_manifests", "tokens", "outputs"]
        if self.masking or self.topology.has_put_peers:  # only these have room for each pair
            parts.append("pair_outputs")
        return all(getattr(self.needs, part) <= getattr(self.budget, part) for part in parts)

    def thirds(self) -> tuple[int, int]:
        """The bytes that a small dispatch and a small combine may cover of a slot."""
        dispatch, combine = (
            LINE_BYTES * min(slot // LINE_BYTES // 3, MAX_SMALL_LINES)
            for slot in (self.budget.tokens, self.budget.outputs)
        )
        return dispatch, combine

    def most_small_tokens(self) -> int:
        """With which both calls are small, for any routing and format. It may be negative."""
        shape, (dispatch, combine) = self.shape, self.thirds()
        if not self.has_small_calls:
            return -1
        room = small_manifest_bytes(shape.world_size)
        for_entries = room - self.manifest["entries"].offset
        return min(
            for_entries // (4 * self.rows_per_token),
            (dispatch - room) // max(row.token_stride for row in self.row_layouts.values()),
            combine // (shape.top_k * self.row_layouts[PLAIN].stride),
        )

    def small_lines(self, format_: Format, tokens: int) -> int:
        """That a small dispatch covers of a peer's inbox."""
        rows = tokens * self.row_layouts[format_].token_stride
        return (small_manifest_bytes(self.shape.world_size) + rows) // LINE_BYTES

    def rounds(self, tokens: int) -> int:
        """That a batch takes. Even one of no tokens has a plan to write."""
        return max(ceil_div(tokens, self.shape.max_tokens), 1)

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
        table, relays = RegionTable(alignment=16), self.topology.relays
        table.add("header", _size(structs.ManifestHeader))
        table.add("small_header", self.polls * _size(structs.SmallHeader))
        table.add("node_header", relays * _size(structs.NodeHeader))
        table.add("starts", 4, self.local_experts + 1)  # of each expert's entries
        table.add("rounds", 4)  # in a batch's totals: those that the sender's tokens take
        table.add("meanings", 4, self.local_experts if self.replicas else 0)
        # Of the tokens for the peer, and on the relay route of those for its node.
        words = ceil_div(self.shape.max_tokens, 32)
        table.add("bitmaps", _size(structs.TokenBitmap), words, 1 + relays)
        table.fix()
        table.add("entries", 4, self.pair_rows)
        return table

    def _message_manifests(self) -> int:
        """A message to a relay has the heads of its node's manifests, and then all entries."""
        if not self.topology.relays:
            return self.manifest.nbytes
        heads = self.topology.node_ranks * self.manifest["entries"].offset
        return heads + 4 * self.shape.max_tokens * self.shape.top_k

    def _add_combine_inputs(self, table: RegionTable) -> None:
        shape = self.shape
        writers = shape.world_size if self.masking else 1
        outputs = self.pair_rows if self.masking else shape.max_tokens * shape.top_k
        table.add("input_rows", _lines(4 * outputs) if self.in_place else 0, SLOTS, writers)
        rows = max(map(self._most_rows, self.in_place), default=0)
        table.add("inputs", _lines(rows * shape.row_bytes), SLOTS)

    def _add_rows_in_place(self, table: RegionTable) -> None:
        """Rows of different widths lie apart, so a late write never lands on another rank's."""
        widths = {f"rank_data_{row.scales_at}": row.scales_at for row in self.row_layouts.values()}
        for format_, row in self.row_layouts.items():
            widths[f"rank_scales_{format_.code}"] = 4 * row.scale_words
        for name, width in widths.items():
            table.add(name, _lines(self.shape.capacity * width), SLOTS)

    def _plan(self) -> RegionTable:
        """All that a combine needs to know of its dispatch. It is kept with the result, which
        leaves the heap free for the next call."""
        shape, world = self.shape, self.shape.world_size
        relays, sources = self.topology.relays, self.topology.relayed_sources(world)
        table = RegionTable(alignment=LINE_BYTES)
        table.add("serial", 4)  # names the dispatch, and is the same on all ranks
        table.add("poisoned", 4)  # the ranks disagreed on an argument
        table.add("small_tokens", 4)  # the most on any rank, if all their dispatches were small
        table.add("global_scale", 4)
        table.add("counts", 4, self.local_experts)  # each expert's rows
        table.add("offsets", 4, self.local_experts)  # where they end, if packed
        table.add("ranges", 8, self.local_experts, world)  # where each source's begin, and how many
        table.add("starts", 4, len(Listing), world + 1)  # of each source, if listed by source
        table.add("first_places", 4, 1 + relays, world)  # for each source's outputs, by listing
        table.add("notes", 4, world)
        table.add("sent_tags", 4, world)  # what this rank sent to each peer
        table.add("homes", _size(structs.StoredHome), world)
        table.add("relayed", _size(structs.RelayedSource), sources)
        table.add("sum_starts", 4, sources + relays)  # of each relayed source in `node_terms`
        # For a batch: the most rounds that any rank's tokens take, where each packed expert's rows
        # end without their padding, and where the next round's rows from each source go. That has a
        # line for each expert, and one for tokens.
        table.add("needed_rounds", 4)
        table.add("ends", 4, self.local_experts)
        table.add("next_rows", 4, self.local_experts + 1, world + 1)
        table.fix()

        # For each choice of this rank's own tokens: its expert, and where its output will arrive.
        table.add("choices", _size(Route), shape.max_tokens * shape.top_k)
        table.add("addresses", _size(structs.Addresses), shape.max_tokens * shape.top_k)
        table.add("node_addresses", 4, relays * shape.max_tokens * shape.top_k)
        table.add("own_rows", 4, shape.max_tokens * shape.top_k)  # in y, if the expert is here
        # For each received entry or token: the row of y to return, and where to. They are in the
        # order of sending; see csrc/routing/turns.h.
        table.add("rows", _size(PlannedRow), world * self.pair_rows)
        table.add("tokens", _size(PlannedRow), shape.capacity)
        table.add("terms", _size(Term), shape.capacity, shape.top_k)  # of each token's local sum
        # For each token that this rank has relayed: the rows of its node sum.
        table.add("node_terms", _size(structs.NodeTerm), sources * shape.max_tokens, shape.top_k)
        # For each row of the result, as `Received` shows them.
        for per_row in ("src_rank", "src_token", "row_weights"):
            table.add(per_row, 4, max(map(self._most_rows, LAYOUTS)))
        return table
