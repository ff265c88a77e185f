"""Random placements of experts in slots."""

import torch


def random_map(rng, experts, slots, width=2):
    """Some experts get replicas, on any rank, and some slots may stay unused."""
    free = rng.permutation(slots).tolist()
    rows = [[free.pop()] for _ in range(experts)]
    for row in rows:
        while free and len(row) < width and rng.random() < 0.6:
            row.append(free.pop())
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows])


def held(expert_map, buffer):
    """The expert in each of a rank's slots, with expert 0 for an unused one."""
    return [int((expert_map == slot).any(1).int().argmax()) for slot in buffer.local_experts]
