"""Transports allocate the heap and say how each peer is reached."""

import torch

from .._errors import Error, name_ranks
from .._groups import Group
from .base import Heap, Site, Transport
from .ipc import Ipc
from .local import Local
from .nvshmem import Nvshmem
from .openshmem import Openshmem
from .shm import Shm

__all__ = ["TRANSPORTS", "Heap", "Site", "Transport", "choose"]

# In the order in which "auto" tries them.
TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind for kind in (Local, Shm, Openshmem, Ipc, Nvshmem)
}


def choose(name: str, group: Group, device: torch.device, sites: list[Site]) -> Transport:
    """Collective: the first transport that `name` allows and that works on every rank."""
    suited = [kind for kind in TRANSPORTS.values() if device.type in kind.devices]
    reasons = []
    for kind in suited if name == "auto" else [TRANSPORTS[name]]:
        transport = kind(group, device, sites)
        obstacles = group.share(transport.obstacle)
        first = next(filter(None, obstacles), None)
        if first is None:
            return transport
        ranks = [rank for rank, obstacle in enumerate(obstacles) if obstacle == first]
        where = "" if len(ranks) == group.size else f" (on {name_ranks(ranks)})"
        reasons.append(f"\n  {kind.name}{where}: {first}")
    raise Error(f"transport={name!r} cannot connect these ranks:{''.join(reasons)}")
