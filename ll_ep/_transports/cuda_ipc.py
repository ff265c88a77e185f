"""NVIDIA's GPUs of one host, without NVSHMEM.

Heaps come from the driver's virtual memory API. Unlike cudaIpc handles, its allocations last as
long as any process maps them, so a survivor does not fault on a dead peer's heap.
"""

import contextlib
import os
from typing import Any

import torch

from .._abi.shape import round_up
from .._errors import HeapTooLarge
from . import descriptors, gpus
from .one_host import Mapping


class CudaIpc(gpus.Ipc):
    def _create(self, nbytes: int) -> Mapping:
        from .._jit.cuda import current, primary_context

        with current(primary_context(self.device)), contextlib.ExitStack() as held:
            allocations = _Allocations(self.device, nbytes)
            handle = allocations.create(held)
            address = allocations.map(handle, held)
            release = held.pop_all().close
        return Mapping(address, gpus.as_tensor(address, nbytes, self.device, release), handle)

    def _map_others(self, nbytes: int, mappings: dict[int, Mapping]) -> None:
        from .._jit.cuda import checked, current, driver, primary_context

        def export() -> int:
            own = mappings[self.group.rank].handle
            descriptor = int(checked(driver.cuMemExportToShareableHandle(own, allocations.kind, 0)))
            exported.callback(os.close, descriptor)
            return descriptor

        def map_(rank: int, descriptor: int) -> None:
            if rank in mappings:
                return
            # A mapping keeps the memory alive, so the handle need not stay.
            with contextlib.ExitStack() as opened, contextlib.ExitStack() as held:
                address = allocations.map(allocations.open(descriptor, opened), held)
                mappings[rank] = Mapping(address).undone_by(held.pop_all().close)

        with current(primary_context(self.device)), contextlib.ExitStack() as exported:
            allocations = _Allocations(self.device, nbytes)
            descriptors.exchange(self.group, self.group.attempt(export), map_)


class _Allocations:
    """The driver's calls for heaps of one size. Each leaves in `held` what undoes it."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        from .._jit.cuda import checked, driver

        self._device, self._driver, self._checked = device, driver, checked
        self.kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = self.kind
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        finest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = checked(driver.cuMemGetAllocationGranularity(self._properties, finest))
        self._size = round_up(nbytes, self._page)

    def create(self, held: contextlib.ExitStack) -> Any:
        status, handle = self._driver.cuMemCreate(self._size, self._properties, 0)
        if status:
            raise HeapTooLarge.of(self._size, self._device, status.name)
        held.callback(self._driver.cuMemRelease, handle)
        return handle

    def open(self, descriptor: int, held: contextlib.ExitStack) -> Any:
        handle = self._checked(self._driver.cuMemImportFromShareableHandle(descriptor, self.kind))
        held.callback(self._driver.cuMemRelease, handle)
        return handle

    def map(self, handle: Any, held: contextlib.ExitStack) -> int:
        driver, checked, size = self._driver, self._checked, self._size
        address = checked(driver.cuMemAddressReserve(size, self._page, 0, 0))
        held.callback(driver.cuMemAddressFree, address, size)
        checked(driver.cuMemMap(address, size, 0, handle, 0))
        held.callback(driver.cuMemUnmap, address, size)
        checked(driver.cuMemSetAccess(address, size, [self._access], 1))
        return int(address)
