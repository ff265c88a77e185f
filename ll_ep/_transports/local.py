"""Ranks in one process."""

import mmap

import torch

from .base import Heap, Transport


def heaps(count: int, nbytes: int, device: torch.device) -> list[Heap]:
    def allocate() -> torch.Tensor:
        if device.type == "cpu":  # aligned, and backed only where it is touched
            return torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    memories = [allocate() for _ in range(count)]
    addresses = [memory.data_ptr() for memory in memories]
    # Each rank holds all heaps until it is closed, since it writes to all of them.
    return [Heap(memory, addresses, [0] * count, memories) for memory in memories]


class Local(Transport):
    name = "local"

    def obstacle(self) -> str | None:
        if self.group.size > 1:
            return "it serves one process; Buffer.local(world_size, ...) makes ranks in one"
        return None

    def allocate(self, nbytes: int) -> Heap:
        return heaps(1, nbytes, self.device)[0]
