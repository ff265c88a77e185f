"""NVIDIA's GPUs of one host, without NVSHMEM.

Heaps come from the driver's virtual memory API. Unlike cudaIpc handles, its allocations last as
long as any process maps them, so a survivor does not fault on a dead peer's heap.
"""

import contextlib
import os
from typing import Any

from .._abi.shape import ceil_div
from .._errors import HeapTooLarge
from . import descriptors, gpus
from .base import Heap


class CudaIpc(gpus.Ipc):
    def allocate(self, nbytes: int) -> Heap:
        from .._jit.cuda import checked, current, driver, primary_context

        shareable = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = shareable
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = self.device.index
        finest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = checked(driver.cuMemGetAllocationGranularity(properties, finest))
        size = ceil_div(nbytes, page) * page
        addresses = [0] * self.group.size

        def hold(handle: Any) -> Any:
            temporaries.callback(driver.cuMemRelease, handle)  # a mapping keeps it alive
            return handle

        def create() -> int:
            status, handle = driver.cuMemCreate(size, properties, 0)
            if status:
                raise HeapTooLarge.of(size, self.device, status.name)
            descriptor = int(
                checked(driver.cuMemExportToShareableHandle(hold(handle), shareable, 0))
            )
            temporaries.callback(os.close, descriptor)
            return descriptor

        def map_(rank: int, descriptor: int) -> None:
            handle = hold(checked(driver.cuMemImportFromShareableHandle(descriptor, shareable)))
            address = checked(driver.cuMemAddressReserve(size, page, 0, 0))
            mappings.callback(driver.cuMemAddressFree, address, size)
            checked(driver.cuMemMap(address, size, 0, handle, 0))
            mappings.callback(driver.cuMemUnmap, address, size)
            checked(driver.cuMemSetAccess(address, size, [access], 1))
            addresses[rank] = int(address)

        with (
            current(primary_context(self.device)),
            contextlib.ExitStack() as temporaries,
            contextlib.ExitStack() as mappings,
        ):
            descriptors.exchange(self.group, self.group.attempt(create), map_)
            unmap = mappings.pop_all().close
        memory = gpus.as_tensor(addresses[self.group.rank], nbytes, self.device, unmap)
        return Heap(memory, addresses, [0] * self.group.size)
