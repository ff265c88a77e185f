"""What the GPU transports need to know about the GPUs of this host."""

import weakref
from collections.abc import Callable

import torch

from .base import Site, gpu_id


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


def lacks_atomics(device: torch.device, site: Site) -> bool:
    """True over PCIe. A GPU that is mapped but not visible is on another host's NVLink."""
    from .._runtimes.cuda import checked, driver

    index = _visible_index(site)
    if index is None or index == device.index:
        return False
    native = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return not checked(driver.cuDeviceGetP2PAttribute(native, device.index, index))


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
