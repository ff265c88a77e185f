"""What a transport provides."""

import os
import socket
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from .._groups import Group
from .._jit import Runtime
from .ticks import Ticks


@dataclass(frozen=True)
class Site:
    """Where a rank runs."""

    hostname: str
    # Ranks can pass each other memory if they share a kernel, a network namespace and a user.
    neighbourhood: tuple[str, int, int]
    gpu: str | None

    @staticmethod
    def here(device: torch.device) -> "Site":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        neighbourhood = (boot, os.stat("/proc/self/ns/net").st_ino, os.geteuid())
        gpu = gpu_id(device.index) if device.type == "cuda" else None
        return Site(socket.gethostname(), neighbourhood, gpu)

    @property
    def host(self) -> str:
        """Unlike the name, this is the same in all containers of one machine."""
        return self.neighbourhood[0]


def distant_rank(sites: list[Site]) -> str | None:
    """Names a rank that cannot be passed memory, if there is one."""
    for rank, site in enumerate(sites):
        if site.neighbourhood != sites[0].neighbourhood:
            return (
                f"rank 0 ({sites[0].hostname}) and rank {rank} ({site.hostname}) differ "
                "in host, network namespace or user"
            )
    return None


def gpu_id(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


@dataclass
class Heap:
    """One rank's view of a symmetric allocation.

    It is released with the last tensor that views it. That waits for no peer, and is safe while
    peers still write.
    """

    memory: torch.Tensor  # its own bytes
    addresses: list[int]  # of each rank's bytes, or 0
    pes: list[int]  # each rank's number in the SHMEM library
    keep_alive: Any = None  # the peers' bytes, unless `memory` holds them


class Transport(ABC):
    name: ClassVar[str]
    puts = "copy"  # the file in csrc/transport, which `allocate` may still change
    finishes_puts_at_exit: ClassVar[bool] = False  # so that closing a buffer need not
    can_remap: ClassVar[bool] = False  # so a rank can be replaced; see `OneHost`

    def __init__(
        self, group: Group, device: torch.device, sites: list[Site], prefers_nics: bool = False
    ) -> None:
        self.group, self.device, self.sites = group, device, sites
        self.prefers_nics = prefers_nics  # to NVLink between hosts

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why this rank cannot use the transport, and what to do about it."""

    def trial(self) -> str | None:
        """Collective, once no rank has an obstacle: one that shows only by trying."""
        return None

    def start(self) -> list[bool]:
        """Collective. Returns whether this rank's stores and atomics reach each rank."""
        return [True] * self.group.size

    @abstractmethod
    def allocate(self, nbytes: int) -> Heap:
        """Collective. The heap's contents are undefined."""

    def probe(self) -> list[bool]:
        """Collective: which ranks have an address here, where only an allocation tells."""
        return [address != 0 for address in self.allocate(8).addresses]

    def needs_flush(self) -> bool:
        """Whether a kernel can see a signal from the network before the put that it follows."""
        return False

    def ticks(self) -> Ticks | None:
        """For a library that gives up on a peer by itself: those by which kernels forestall it."""
        return None

    def attach(self, runtime: Runtime) -> None:  # noqa: B027
        """Prepares loaded kernels that put through this transport."""

    def detach(self, runtime: Runtime) -> None:  # noqa: B027
        pass
