"""Maps from the ids that a router chooses to replicas among a buffer's experts."""

import weakref
from typing import Any

import numpy as np
import torch

from .._devices import lasting_copy
from .._tensors import unwrapped, with_memory
from .graphs import Graphs

MAX_REPLICAS = 256


class ExpertMap:
    """A map as one buffer's kernels read it. `Buffer.new_expert_map` makes one."""

    @torch.inference_mode(False)  # it may be set in any mode
    def __init__(
        self, owner: str, table: torch.Tensor, device: torch.device, graphs: Graphs
    ) -> None:
        self._owner = owner
        self._table = lasting_copy(table, device)
        weakref.finalize(self, graphs.keep, self._table)

    def set(self, expert_map: torch.Tensor) -> None:
        """Replaces its contents in stream order, so later replays of a graph use the new ones."""
        self._table.copy_(self._table_for(expert_map))

    def _table_for(self, expert_map: torch.Tensor) -> torch.Tensor:
        num_experts, columns = self._table.shape
        return table_of(expert_map, num_experts, width=columns - 2)


def table_of(expert_map: Any, num_experts: int, width: int | None = None) -> torch.Tensor:
    """The kernels' form of a map, on the CPU: for each id, a count and then `width` replicas."""
    if not isinstance(expert_map, torch.Tensor) or expert_map.dtype not in (
        torch.int32,
        torch.int64,
    ):
        kind = getattr(expert_map, "dtype", type(expert_map).__name__)
        raise TypeError(f"expert_map is of type {kind}; pass an integer tensor [ids, replicas]")
    shape = list(expert_map.shape)
    if len(shape) != 2 or not (0 < shape[0] <= num_experts and 0 < shape[1] <= MAX_REPLICAS):
        raise ValueError(
            f"expert_map has shape {shape}; pass [ids, replicas] with 1 to {num_experts} ids and "
            f"1 to {MAX_REPLICAS} replicas"
        )
    replicas = with_memory("expert_map", unwrapped("expert_map", expert_map)).cpu().clamp(min=-1)
    used = replicas >= 0
    faulty = (replicas >= num_experts).any(1) | ~used[:, 0] | (used[:, 1:] & ~used[:, :-1]).any(1)
    if faulty.any():
        row = int(faulty.nonzero()[0])
        raise ValueError(
            f"expert_map[{row}] is {replicas[row].tolist()}; list at least one expert below "
            f"num_experts={num_experts}, and put any -1 last"
        )
    counts, width = used.sum(1, keepdim=True), width or shape[1]
    if counts.max() > width:
        row = int(counts.argmax())
        raise ValueError(
            f"expert_map[{row}] lists {int(counts[row])} replicas, but the buffer has room for "
            f"{width}; make it with an expert_map that is padded with -1 to as many columns"
        )
    replicas = torch.nn.functional.pad(replicas, (0, width - shape[1]), value=-1)
    table = torch.cat([counts, replicas], 1).int()
    return _with_meanings(torch.nn.functional.pad(table, (0, 0, 0, num_experts - len(table))))


def _with_meanings(table: torch.Tensor) -> torch.Tensor:
    """Adds a column that has a word for each expert: the union of the codes of its ids.

    A code is an id beside its complement. So none is part of another, and a rank can tell whether
    a peer takes one of its experts for a different id.
    """
    meanings = np.zeros(len(table), np.uint32)
    replicas = table[:, 1:].numpy()
    ids, columns = np.nonzero(np.arange(replicas.shape[1]) < table[:, :1].numpy())
    codes = ids.astype(np.uint32)
    np.bitwise_or.at(meanings, replicas[ids, columns], codes | ~codes << 16)
    return torch.cat([table, torch.from_numpy(meanings.view(np.int32))[:, None]], 1)


def identity_like(table: torch.Tensor) -> torch.Tensor:
    """A table of the same size in which each expert stands for itself."""
    identity = torch.ones_like(table[:, :-1])
    identity[:, 1] = torch.arange(len(table))
    return _with_meanings(identity)
