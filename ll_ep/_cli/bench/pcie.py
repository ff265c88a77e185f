"""A real link on one GPU: the other ranks' rows lie in host memory, so rank 0's cross PCIe."""

import contextlib

import torch

from ..._abi.regions import RegionTable
from ..._abi.shape import round_up
from ..._transports import gpus, local
from .timing import GraphClock

_PAGE_BYTES = 2**21
_COPIED_BYTES = 2**28


def memory_of(rank: int, regions: RegionTable, device: torch.device) -> torch.Tensor:
    """A rank's heap. Its counters stay on the GPU, since PCIe lacks the atomics."""
    from ..._jit.cuda import checked, current, driver, primary_context

    if rank == 0:
        return local.allocate(regions.nbytes, device)
    near = round_up(regions.fixed_bytes, _PAGE_BYTES)
    far = round_up(regions.nbytes - regions.fixed_bytes, _PAGE_BYTES)
    places, access = driver.CUmemLocationType, driver.CUmemAccessDesc()
    access.location.type, access.location.id = places.CU_MEM_LOCATION_TYPE_DEVICE, device.index
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    def back(address: int, size: int, place: int, index: int) -> None:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = place, index
        handle = checked(driver.cuMemCreate(size, properties, 0))
        mappings.callback(driver.cuMemRelease, handle)
        checked(driver.cuMemMap(address, size, 0, handle, 0))
        mappings.callback(driver.cuMemUnmap, address, size)
        checked(driver.cuMemSetAccess(address, size, [access], 1))

    with current(primary_context(device)), contextlib.ExitStack() as mappings:
        start = int(checked(driver.cuMemAddressReserve(near + far, _PAGE_BYTES, 0, 0)))
        mappings.callback(driver.cuMemAddressFree, start, near + far)
        back(start, near, places.CU_MEM_LOCATION_TYPE_DEVICE, device.index)
        back(start + near, far, places.CU_MEM_LOCATION_TYPE_HOST_NUMA, 0)
        unmap = mappings.pop_all().close
    return gpus.as_tensor(start + near - regions.fixed_bytes, regions.nbytes, device, unmap)


def copy_bytes_per_us(device: torch.device) -> float:
    """The rate of a long cudaMemcpy to the host."""
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=device)
    target = torch.empty(_COPIED_BYTES, dtype=torch.uint8, pin_memory=True)
    times = GraphClock(1, 3, lambda: None).total([lambda: target.copy_(source, non_blocking=True)])
    return _COPIED_BYTES / min(times)
