"""What a round trip sends to other ranks, counted from the routing."""

from collections.abc import Sequence

import torch

from .._layout import Layout
from .._shape import Shape
from .workload import Tokens


def wire_bytes(shape: Shape, batches: Sequence[Tokens], quant: str | None) -> dict[str, int]:
    """The mean over ranks of rows, scales and manifests, without flags or the link's headers."""
    token_bytes = shape.hidden + 4 * shape.fp8_groups if quant else shape.row_bytes
    entries = Layout(shape).manifest["entries"]
    dispatch = combine = 0
    for rank, batch in enumerate(batches):
        chosen = torch.zeros(len(batch.x), shape.num_experts + 1, dtype=torch.bool)
        chosen.scatter_(1, batch.topk_idx.long().clamp(min=-1) + 1, True)
        for peer in set(range(shape.world_size)) - {rank}:
            experts = shape.experts_of(peer)
            theirs = chosen[:, experts.start + 1 : experts.stop + 1]
            rows = int(theirs.sum())
            dispatch += int(theirs.any(1).sum()) * token_bytes
            dispatch += entries.offset + rows * entries.item_bytes
            combine += rows * shape.row_bytes
    return {"dispatch": dispatch // len(batches), "combine": combine // len(batches)}
