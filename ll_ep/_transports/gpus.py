"""What the GPU transports need to know about the GPUs of this host."""

import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from .._devices import platform_of
from .._jit import hip_api
from .base import Site, Transport, gpu_id

_NETWORKS = ("sys/class/infiniband/*", "dev/cxi*", "dev/nvidia-caps-imex-channels/*")


def _visible_index(site: Site) -> int | None:
    return next((i for i in range(torch.cuda.device_count()) if gpu_id(i) == site.gpu), None)


def unreachable_peer(device: torch.device, rank: int, sites: list[Site]) -> str | None:
    """Names a pair of GPUs that cannot map each other's memory, if this rank is in one."""
    for peer, site in enumerate(sites):
        index = _visible_index(site)
        if index is None:
            return f"rank {rank} cannot see the GPU of rank {peer}; check CUDA_VISIBLE_DEVICES"
        if index != device.index and not torch.cuda.can_device_access_peer(device.index, index):
            return f"the GPUs of rank {rank} and rank {peer} have no peer access to each other"
    return None


def _has_atomics(device: torch.device, site: Site) -> bool:
    """False over PCIe. A GPU that is mapped but not visible is on another host's NVLink."""
    index = _visible_index(site)
    if index is None or index == device.index:
        return True
    if platform_of(device) == "hip":
        native = hip_api.CONSTANTS["hipDevP2PAttrNativeAtomicSupported"]
        return bool(hip_api.get("hipDeviceGetP2PAttribute", native, device.index, index))
    from .._jit.cuda import checked, driver

    native = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return bool(checked(driver.cuDeviceGetP2PAttribute(native, device.index, index)))


def with_atomics(device: torch.device, sites: list[Site], mapped: list[bool]) -> list[bool]:
    """Those of the mapped ranks that this one's atomics reach."""
    return [known and _has_atomics(device, site) for known, site in zip(mapped, sites, strict=True)]


def has_network() -> bool:
    """Whether there is an RDMA device, or NVLink between hosts."""
    return any(any(Path("/").glob(pattern)) for pattern in _NETWORKS)


class Ipc(Transport):
    """The GPUs of one host, which map each other's heaps. Each vendor allocates in its own way."""

    name = "ipc"

    def obstacle(self) -> str | None:
        return self.distant_peer() or unreachable_peer(self.device, self.group.rank, self.sites)

    def start(self) -> list[bool]:
        everyone = [True] * self.group.size
        return self.group.attempt(lambda: with_atomics(self.device, self.sites, everyone))


class _Allocation:
    """A tensor made from this holds it for as long as its storage lives."""

    def __init__(self, address: int, nbytes: int) -> None:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface


def as_tensor(
    address: int, nbytes: int, device: torch.device, release: Callable[[], None]
) -> torch.Tensor:
    allocation = _Allocation(address, nbytes)
    weakref.finalize(allocation, release).atexit = False
    return torch.as_tensor(allocation, device=device)
