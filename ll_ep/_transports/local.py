"""Ranks in one process."""

import mmap

import torch

from .._devices import outside_pools
from .._errors import HeapTooLarge
from .base import Heap, Transport


def map_memory(descriptor: int, nbytes: int, flags: int) -> torch.Tensor:
    """Host memory that is aligned, and backed only where it is touched."""
    try:
        return torch.frombuffer(mmap.mmap(descriptor, nbytes, flags), dtype=torch.uint8)
    except OSError as error:
        raise HeapTooLarge.of(nbytes, "cpu", error) from error


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":  # private, so that a forked child gets a copy
        return map_memory(-1, nbytes, mmap.MAP_PRIVATE)
    try:
        return outside_pools(device, lambda: torch.empty(nbytes, dtype=torch.uint8, device=device))
    except torch.OutOfMemoryError as error:
        raise HeapTooLarge.of(nbytes, device, "out of memory") from error


def heaps(memories: list[torch.Tensor]) -> list[Heap]:
    addresses = [memory.data_ptr() for memory in memories]
    # Each rank holds all heaps until it is closed, since it writes to all of them.
    return [Heap(memory, addresses, [0] * len(memories), memories) for memory in memories]


class Local(Transport):
    name = "local"

    def obstacle(self) -> str | None:
        if self.group.size > 1:
            return "it serves one process"
        return None

    def allocate(self, nbytes: int) -> Heap:
        return heaps([allocate(nbytes, self.device)])[0]
