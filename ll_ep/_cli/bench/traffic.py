"""The bytes that a round trip moves, counted from the routing. All are means over the ranks."""

from collections.abc import Sequence

import torch

from ..._abi.formats import FORMATS
from ..._abi.layout import HeapLayout
from ..._abi.shape import Shape
from ..._testing.checks import Recipe


class Traffic:
    def __init__(self, shape: Shape, routing: Sequence[torch.Tensor], recipe: Recipe) -> None:
        self.shape, self.recipe, self.layout = shape, recipe, HeapLayout(shape)
        self.count = sum(map(len, routing)) / shape.world_size
        # By source and destination: the tokens that travel, and the rows that they make there.
        self.tokens, self.entries = torch.zeros(2, shape.world_size, shape.world_size).double()
        runs = [len(shape.experts_of(rank)) for rank in range(shape.world_size)]
        for rank, ids in enumerate(routing):
            chosen = torch.zeros(len(ids), shape.num_experts + 1, dtype=torch.bool)
            chosen.scatter_(1, ids.long().clamp(min=-1) + 1, True)
            rows = torch.stack([run.sum(1) for run in chosen[:, 1:].split(runs, 1)], 1)
            self.tokens[rank], self.entries[rank] = (rows > 0).sum(0), rows.sum(0)
        self.outputs = self.tokens if recipe.sums_locally else self.entries
        self.pulled = recipe.combine_input and not recipe.combine_quant
        self.pulled &= recipe.layout == "rank" or recipe.reduce == "exact"

    def _row_bytes(self, quant: str | None) -> int:
        wire = self.layout.row_layouts[FORMATS[quant]]
        return wire.data_bytes + wire.scale_bytes

    def wire_bytes(self) -> dict[str, int]:
        """To other ranks: rows, scales and manifests, without flags or the link's headers."""
        entries = self.layout.manifest["entries"]
        dispatch = self.tokens * (self._row_bytes(self.recipe.quant) + 8 * self.shape.top_k)
        dispatch += entries.offset + entries.item_bytes * self.entries
        combine = self.outputs * self._row_bytes(self.recipe.combine_quant)
        return {
            kind: int((table.sum() - table.trace()) / self.shape.world_size)
            for kind, table in (("dispatch", dispatch), ("combine", combine))
        }

    def memory_bytes(self) -> int:
        """The least that the kernels read and write."""
        recipe, plain = self.recipe, self.shape.row_bytes
        sent, returned = self._row_bytes(recipe.quant), self._row_bytes(recipe.combine_quant)
        tokens, entries, outputs = (
            float(table.sum()) / self.shape.world_size
            for table in (self.tokens, self.entries, self.outputs)
        )
        rows = tokens if recipe.layout == "rank" else entries
        moved = self.count * (sent if recipe.prequantized else plain) + tokens * sent
        if not (recipe.layout == "rank" and recipe.combine_input):
            moved += (tokens + rows) * sent
        moved += rows * plain + (0 if self.pulled else 2 * outputs * returned) + self.count * plain
        return int(moved)
