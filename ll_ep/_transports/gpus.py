"""What the GPU transports need to know about the GPUs of this host."""

import weakref
from collections.abc import Callable

import torch

from .._devices import platform_of
from .._errors import Error
from . import kfd
from .base import Site, gpu_id
from .one_host import OneHost


def _visible_index(site: Site) -> int | None:
    return next((i for i in range(torch.cuda.device_count()) if gpu_id(i) == site.gpu), None)


def _hidden_link(own: Site, other: Site, ability: str) -> bool | None:
    """Whether a GPU allows "WRITE" or "ATOMICS" to one that CUDA_VISIBLE_DEVICES hides. None if
    even NVML cannot see that one, as in a container that was given a single GPU."""
    try:
        import pynvml
    except ImportError:  # `ipc` also works without the cuda extra
        return None
    try:
        pynvml.nvmlInit()
        pair = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{site.gpu}") for site in (own, other)]
        index = getattr(pynvml, f"NVML_P2P_CAPS_INDEX_{ability}")
        return pynvml.nvmlDeviceGetP2PStatus(*pair, index) == pynvml.NVML_P2P_STATUS_OK
    except pynvml.NVMLError:
        return None


def _has_peer_access(device: torch.device, own: Site, other: Site) -> bool | None:
    """None if there is no telling."""
    if (index := _visible_index(other)) is not None:
        return index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    can_ask = platform_of(device) == "cuda" and own.host == other.host
    return _hidden_link(own, other, "WRITE") if can_ask else None


def unreachable_peer(
    device: torch.device, rank: int, sites: list[Site], if_in_doubt: bool = True
) -> str | None:
    """Names a pair of GPUs that cannot map each other's memory, if this rank is in one."""
    for peer, site in enumerate(sites):
        access = _has_peer_access(device, sites[rank], site)
        if access is None and if_in_doubt:
            return f"rank {rank} cannot see the GPU of rank {peer}; check CUDA_VISIBLE_DEVICES"
        if access is False:
            return f"the GPUs of rank {rank} and rank {peer} have no peer access to each other"
    return None


def _has_atomics(device: torch.device, own: Site, other: Site) -> bool:
    """For a GPU that is mapped. False over PCIe, and in doubt, since puts are always right."""
    if own.gpu == other.gpu or own.host != other.host:  # only NVLink maps another host's GPU
        return True
    if platform_of(device) == "hip":
        return kfd.has_atomics(own.gpu, other.gpu)
    if (index := _visible_index(other)) is None:
        return bool(_hidden_link(own, other, "ATOMICS"))
    from .._jit.cuda import checked, driver

    native = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return bool(checked(driver.cuDeviceGetP2PAttribute(native, device.index, index)))


def with_atomics(
    device: torch.device, rank: int, sites: list[Site], mapped: list[bool]
) -> list[bool]:
    """Those of the mapped ranks that this one's atomics reach."""
    peers = zip(mapped, sites, strict=True)
    return [known and _has_atomics(device, sites[rank], site) for known, site in peers]


def orders_rdma_writes(device: torch.device) -> bool:
    """Whether the kernels of an NVIDIA GPU see a NIC's writes in the order in which they came."""
    from .._jit.cuda import checked, driver

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING
    for_owner = driver.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    return checked(driver.cuDeviceGetAttribute(attribute, device.index)) >= for_owner


class Ipc(OneHost):
    """The GPUs of one host, which map each other's heaps. Each vendor allocates in its own way."""

    name = "ipc"

    def obstacle(self) -> str | None:
        place = (self.device, self.group.rank, self.sites)
        return super().obstacle() or unreachable_peer(*place, if_in_doubt=False)

    def trial(self) -> str | None:
        """Ray and Slurm show each rank one GPU. Only trying tells if the others can be mapped."""
        if not any(self.group.all_gather(None in map(_visible_index, self.sites))):
            return None
        try:
            self.probe()
        except Error as error:
            return f"some GPUs are hidden and cannot be mapped ({error}); make all of them visible"
        return None

    def start(self) -> list[bool]:
        place, everyone = (self.device, self.group.rank, self.sites), [True] * self.group.size
        return self.group.attempt(lambda: with_atomics(*place, everyone))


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
