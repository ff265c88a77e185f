"""A stand-in for the CUDA driver's virtual memory API, on host memory.

It refuses what the driver's documentation forbids, and memory is usable only once access is set.
"""

import ctypes
import itertools
import mmap
import os
import weakref

import torch

from ll_ep._jit import cuda
from ll_ep._transports import gpus

PAGE = 2**21
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def bytes_at(address, count):
    return torch.frombuffer((ctypes.c_uint8 * count).from_address(address), dtype=torch.uint8)


def _as_tensor(address, nbytes, device, release):
    memory = bytes_at(address, nbytes)
    weakref.finalize(memory, release)
    return memory


class Driver:
    """Takes the real one's place in this process. Its types and constants are the real ones."""

    def __init__(self):
        self.real, self.contexts, self.numbers = cuda.driver, 0, itertools.count(1)
        self.handles, self.reserved, self.mapped = {}, {}, set()
        self.ok = self.real.CUresult.CUDA_SUCCESS
        cuda.driver, cuda.primary_context, gpus.as_tensor = self, lambda device: 1, _as_tensor

    def __getattr__(self, name):
        assert name.startswith("CU"), f"{name} is not modelled"
        return getattr(self.real, name)

    def held(self):
        return len(self.handles), len(self.reserved), len(self.mapped)

    def _new_handle(self, descriptor):
        assert self.contexts
        self.handles[handle := next(self.numbers)] = descriptor
        return self.ok, handle

    def cuCtxPushCurrent(self, context):
        self.contexts += 1
        return (self.ok,)

    def cuCtxPopCurrent(self):
        self.contexts -= 1

    def cuMemGetAllocationGranularity(self, properties, option):
        return self.ok, PAGE

    def cuMemCreate(self, size, properties, flags):
        assert size % PAGE == 0 and properties.requestedHandleTypes
        if size > 2**40:
            return self.real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        os.ftruncate(descriptor := _libc.memfd_create(b"ll_ep", 0), size)
        return self._new_handle(descriptor)

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        return self.ok, os.dup(self.handles[handle])

    def cuMemImportFromShareableHandle(self, descriptor, kind):
        return self._new_handle(os.dup(descriptor))

    def cuMemRelease(self, handle):
        os.close(self.handles.pop(handle))

    def cuMemAddressReserve(self, size, alignment, address, flags):
        address = _libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        self.reserved[address] = size
        return self.ok, address

    def cuMemMap(self, address, size, offset, handle, flags):
        descriptor = self.handles[handle]
        assert self.reserved[address] == size == os.fstat(descriptor).st_size
        _libc.mmap(address, size, 0, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
        self.mapped.add(address)
        return (self.ok,)

    def cuMemSetAccess(self, address, size, descriptions, count):
        assert address in self.mapped and len(descriptions) == count
        _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        return (self.ok,)

    def cuMemUnmap(self, address, size):
        self.mapped.remove(address)

    def cuMemAddressFree(self, address, size):
        assert address not in self.mapped and self.reserved.pop(address) == size
        _libc.munmap(address, size)
