"""Transports whose ranks map each other's heaps one by one. So they can map a newcomer's later."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import torch

from .base import Heap, Transport, distant_rank


@dataclass(eq=False)
class Mapping:
    """One rank's heap in this process. It lasts for as long as this object or its `memory`."""

    address: int
    memory: torch.Tensor | None = None  # which a peer's need not have
    handle: Any = None  # by which this rank shares its own

    def undone_by(self, release: Callable[[], None]) -> Self:
        weakref.finalize(self, release).atexit = False
        return self


class OneHost(Transport):
    can_remap = True

    def obstacle(self) -> str | None:
        return distant_rank(self.sites)

    def allocate(self, nbytes: int) -> Heap:
        return self._heap(nbytes, {})

    def remap(self, heap: Heap, newcomers: Collection[int]) -> Heap:
        """Collective with the newcomers' `allocate`: the same heap, with theirs among its peers."""
        kept = {rank: each for rank, each in heap.keep_alive.items() if rank not in newcomers}
        return self._heap(heap.memory.nbytes, kept)

    def _heap(self, nbytes: int, mappings: dict[int, Mapping]) -> Heap:
        rank, ranks = self.group.rank, range(self.group.size)

        def own() -> None:
            if rank not in mappings:
                mappings[rank] = self._create(nbytes)

        try:
            self.group.attempt(own)
            self._map_others(nbytes, mappings)
        except BaseException:
            mappings.clear()  # or the exception would hold them
            raise
        addresses = [mappings[peer].address for peer in ranks]
        return Heap(mappings[rank].memory, addresses, [0] * len(ranks), mappings)  # type: ignore[arg-type]

    @abstractmethod
    def _create(self, nbytes: int) -> Mapping: ...

    @abstractmethod
    def _map_others(self, nbytes: int, mappings: dict[int, Mapping]) -> None:
        """Collective: adds the ranks that `mappings` lacks."""
