"""The bookkeeping that SHMEM libraries call for.

Their state is process-wide, and allocating or freeing involves every process that they span. Since
closing a buffer must not wait for anyone, its heap is freed when the next one is allocated.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from .._errors import Error, UnusableTransport
from .._groups import Group

ALIGNMENT = 512


def already_runs(library: str, group: Group, is_running: Callable[[], bool]) -> bool:
    """Collective: whether the library runs on all ranks. It must not on only some."""
    running = group.share(is_running)
    if any(running) and not all(running):
        reason = (
            f"cannot start, as {library} already runs on rank {running.index(True)} but not on "
            f"rank {running.index(False)}"
        )
        fix = "pass the group that started it, or another transport"
        raise UnusableTransport.of("transport", library.lower(), reason, fix)
    return all(running)


@dataclass
class SymmetricPool:
    """One library's heaps in this process."""

    library: str
    job: str | None = None  # tells apart two jobs of the same size
    allocations: int = 0
    released: dict[int, int] = field(default_factory=dict)  # addresses, by allocation

    def join(self, group: Group, pe: int, pes: int) -> list[int]:
        """Collective: each rank's PE, once it is sure that the group holds all of them."""
        members = group.all_gather((pe, pes, self.job, secrets.token_hex(8)))
        numbers = [member[0] for member in members]
        whole = sorted(numbers) == list(range(group.size))
        if not whole or {member[1:3] for member in members} != {(group.size, self.job)}:
            raise Error(
                f"{self.library} already runs in this process for other ranks than this group's "
                f"{group.size}; pass a group of exactly its {pes} processes, or another transport"
            )
        self.job = self.job or members[0][3]
        return numbers

    def allocate(
        self, group: Group, malloc: Callable[[], int], free: Callable[[int], None]
    ) -> tuple[int, Callable[[], None]]:
        """Collective: an address, and the function that releases it."""
        for number in sorted(set.intersection(*group.all_gather(set(self.released)))):
            free(self.released.pop(number))
        self.allocations += 1
        number, address = self.allocations, group.attempt(malloc)
        return address, lambda: self.released.update({number: address})
