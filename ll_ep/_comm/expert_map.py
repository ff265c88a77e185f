"""Maps from the ids that a router chooses to replicas among a buffer's experts."""

from typing import Any

import torch

from .._abi.shape import experts_of
from .._errors import ConfigMismatch
from .._groups import Group
from .._tensors import unwrapped, with_memory

MAX_REPLICAS = 256


def table_of(expert_map: Any, num_experts: int, size: torch.Size | None = None) -> torch.Tensor:
    """The kernels' form of a map: for each id, a count and then the replicas. It is on the CPU."""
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
    if size is not None and expert_map.shape != size:
        raise ValueError(f"expert_map has shape {shape}; pad it with -1 to the first {list(size)}")
    replicas = with_memory("expert_map", unwrapped("expert_map", expert_map)).cpu().clamp(min=-1)
    used = replicas >= 0
    faulty = (replicas >= num_experts).any(1) | ~used[:, 0] | (used[:, 1:] & ~used[:, :-1]).any(1)
    if faulty.any():
        row = int(faulty.nonzero()[0])
        raise ValueError(
            f"expert_map[{row}] is {replicas[row].tolist()}; list at least one expert below "
            f"num_experts={num_experts}, and put any -1 last"
        )
    table = torch.cat([used.sum(1, keepdim=True), replicas], 1).int()
    return torch.nn.functional.pad(table, (0, 0, 0, num_experts - len(table)))


def require_one_placement(table: torch.Tensor, group: Group) -> None:
    """Collective. Ranks may use different replicas, but an expert's own rank says what it holds."""
    rows = enumerate(table.tolist())
    own = {(id_, expert) for id_, (count, *replicas) in rows for expert in replicas[:count]}
    everyones = group.all_gather(own)
    holders = [rank for rank in range(group.size) for _ in experts_of(rank, group.size, len(table))]
    for rank, pairs in enumerate(everyones):
        for id_, expert in sorted(pairs):
            if (id_, expert) not in everyones[holders[expert]]:
                raise ConfigMismatch(
                    f"expert_map on rank {rank} sends id {id_} to expert {expert}, but that on "
                    f"rank {holders[expert]}, which holds it, does not",
                    "expert_map",
                    fix="make the maps from one placement, such as a plan for all ranks' loads",
                )


def identity_like(table: torch.Tensor) -> torch.Tensor:
    """A table of the same size in which each expert stands for itself."""
    identity = torch.ones_like(table)
    identity[:, 1] = torch.arange(len(table), device=table.device)
    return identity
