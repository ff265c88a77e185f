"""The bytes that a round trip moves, counted from the routing."""

from collections.abc import Sequence

import torch

from ... import reference
from ..._abi.constants import LINE_BYTES, Merging
from ..._abi.formats import FORMATS
from ..._abi.layout import HeapLayout
from ..._abi.shape import Shape, round_up
from ..._abi.topology import ALL_MAPPED, DIRECT, Topology, relayed
from ..._abi.tree import block_bytes, merging_of
from ..._testing.checks import Recipe


class Volume:
    def __init__(self, shape: Shape, routing: Sequence[torch.Tensor], recipe: Recipe) -> None:
        self.shape, self.recipe, self.layout = shape, recipe, HeapLayout(shape)
        self.routing = routing
        self.count = sum(map(len, routing)) / shape.world_size
        # By source and destination: the tokens that travel, and the rows that they make there.
        self.tokens, self.entries = torch.zeros(2, shape.world_size, shape.world_size).double()
        runs = [len(shape.experts_of(rank)) for rank in range(shape.world_size)]
        for rank, ids in enumerate(routing):
            chosen = torch.zeros(len(ids), shape.num_experts + 1, dtype=torch.bool)
            chosen.scatter_(1, ids.long().clamp(min=-1) + 1, True)
            rows = torch.stack([run.sum(1) for run in chosen[:, 1:].split(runs, 1)], 1)
            self.tokens[rank], self.entries[rank] = (rows > 0).sum(0), rows.sum(0)
        merging = self.merging(ALL_MAPPED)
        self.outputs = self.tokens if recipe.by_rank or merging > Merging.AT_HOME else self.entries
        self.pulled = recipe.combine_input and not recipe.combine_quant and not merging

    def merging(self, topology: Topology) -> Merging:
        recipe = self.recipe
        return merging_of(self.shape, topology, recipe.by_rank, recipe.reduce, recipe.combine_quant)

    def row_bytes(self, quant: str | None) -> int:
        if quant == "block12":  # only sums travel in it
            sends_sums = self.merging(ALL_MAPPED) > Merging.AT_HOME
            return block_bytes(self.shape, quant) if sends_sums else self.shape.row_bytes
        wire = self.layout.row_layouts[FORMATS[quant]]
        return wire.data_bytes + wire.scale_bytes

    def sent_bytes(self) -> dict[str, torch.Tensor]:
        """Each rank's to all others: rows, scales and manifests, without flags or headers."""
        entries = self.layout.manifest["entries"]
        dispatch = self.tokens * (self.row_bytes(self.recipe.quant) + 8 * self.shape.top_k)
        dispatch += entries.offset + entries.item_bytes * self.entries
        combine = self.outputs.T * self.row_bytes(self.recipe.combine_quant)
        tables = {"dispatch": dispatch, "combine": combine}
        return {kind: table.sum(1) - table.diagonal() for kind, table in tables.items()}

    def wire_bytes(self) -> dict[str, int]:
        return {kind: int(sent.mean()) for kind, sent in self.sent_bytes().items()}

    def puts(self, node_ranks: int, relays: bool) -> dict[str, torch.Tensor]:
        """For each kind of call, the bytes that each rank puts to each. -1 stands for no message.

        It takes a token's choices to be distinct.
        """
        topology, world = relayed(node_ranks) if relays else DIRECT, self.shape.world_size
        layout, nodes = HeapLayout(self.shape, topology), topology.nodes(world)
        sent = layout.row_layouts[FORMATS[self.recipe.quant]]
        returned = round_up(self.row_bytes(self.recipe.combine_quant), LINE_BYTES)
        by_node = self.merging(topology) == Merging.AT_RELAYS
        dispatch, combine = torch.full((2, world, world), -1.0, dtype=torch.float64)
        for source, ids in enumerate(self.routing):
            chosen = reference.ranks_of(ids, self.shape.num_experts, world) // topology.node_ranks
            tokens = (chosen[..., None] == torch.arange(nodes)).any(1).sum(0).tolist()
            entries, outputs = self.entries[source].tolist(), self.outputs[source]
            for node, first in enumerate(range(0, world, topology.node_ranks)):
                if first // node_ranks == source // node_ranks:
                    continue
                end = min(first + topology.node_ranks, world)
                relay = first + source % topology.node_ranks % (end - first)
                heads = (end - first) * layout.manifest["entries"].offset
                manifests = heads + round_up(4 * int(sum(entries[first:end])), 16)
                dispatch[source, relay] = tokens[node] * sent.token_stride + manifests
                if by_node:
                    combine[relay, source] = tokens[node] * returned
                else:
                    combine[first:end, source] = outputs[first:end] * returned
        return {"dispatch": dispatch, "combine": combine}

    def memory_bytes(self) -> int:
        """The least that a rank's kernels read and write, on average."""
        recipe, plain = self.recipe, self.shape.row_bytes
        sent, returned = self.row_bytes(recipe.quant), self.row_bytes(recipe.combine_quant)
        tokens, entries, outputs = (
            float(table.sum()) / self.shape.world_size
            for table in (self.tokens, self.entries, self.outputs)
        )
        rows = tokens if recipe.layout in ("rank", "dense") else entries
        moved = self.count * (sent if recipe.prequantized else plain) + tokens * sent
        if not (recipe.layout == "rank" and recipe.combine_input):
            moved += (tokens + rows) * sent
        moved += rows * plain + (0 if self.pulled else 2 * outputs * returned) + self.count * plain
        return int(moved)
