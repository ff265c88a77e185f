"""Transports allocate the heap and say how each peer is reached."""

import logging

import torch

from .._devices import platform_of
from .._errors import UnusableTransport, name_ranks
from .._groups import Group
from .base import Heap, Site, Transport
from .cuda_ipc import CudaIpc
from .hip_ipc import HipIpc
from .local import Local
from .nvshmem import Nvshmem
from .one_host import OneHost
from .openshmem import Openshmem
from .rocshmem import Rocshmem
from .shm import Shm

__all__ = ["TRANSPORTS", "Heap", "OneHost", "Site", "Transport", "choose"]

# For each platform, in the order in which "auto" tries them.
_KINDS: dict[str, list[type[Transport]]] = {
    "cpu": [Local, Shm, Openshmem],
    "cuda": [Local, CudaIpc, Nvshmem],
    "hip": [Local, HipIpc, Rocshmem],
}
TRANSPORTS = {platform: {kind.name: kind for kind in kinds} for platform, kinds in _KINDS.items()}


def choose(
    name: str, group: Group, device: torch.device, sites: list[Site], prefers_nics: bool = False
) -> Transport:
    """Collective: the first transport that `name` allows and that works on every rank."""
    suited = TRANSPORTS[platform_of(device)]
    reasons = []
    for kind in suited.values() if name == "auto" else [suited[name]]:
        transport = kind(group, device, sites, prefers_nics)
        obstacles = group.share(transport.obstacle)
        if not any(obstacles):
            obstacles = group.all_gather(transport.trial())
        first = next(filter(None, obstacles), None)
        if first is None:
            return transport
        ranks = [rank for rank, obstacle in enumerate(obstacles) if obstacle == first]
        where = "" if len(ranks) == group.size else f" (on {name_ranks(ranks)})"
        logging.getLogger("ll_ep").debug(
            "transport %s is unsuitable%s: %s", kind.name, where, first
        )
        reasons.append(f"\n  {kind.name}{where}: {first}")
    fix = "Buffer.local(world_size, ...) makes ranks in one" if name == "local" else ""
    reason = f"cannot connect these ranks:{''.join(reasons)}"
    raise UnusableTransport.of("transport", name, reason, fix)
