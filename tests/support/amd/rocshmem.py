"""Stands in for rocSHMEM on a network: its bitcode, its bindings, and a NIC. No peer is mapped."""

import ctypes
import mmap
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from . import compiled, hip

HEAP_BYTES = 2**24
OPERATIONS = (None, "put", "set", "add", "get", "fence", "quiet")  # as in rocshmem_device.cpp
QUEUE_LENGTH = 4096


def install_bitcode(folder, arch):
    """Unoptimised and with all symbols visible, as rocSHMEM builds its own."""
    flags = "-x hip --cuda-device-only -nogpuinc -nogpulib -O3 -Xclang -disable-llvm-passes"
    flags += f" -fvisibility=default --offload-arch={arch} -emit-llvm -c"
    cached = compiled("rocshmem_device.cpp", *flags.split()).read_bytes()
    (folder / f"librocshmem_device_{arch}.bc").write_bytes(cached[:-32])  # the cache's digest


class Request(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("operation", "pe", "target", "operand", "bytes")
    )


class Queue(ctypes.Structure):
    _fields_ = (
        ("posted", ctypes.c_uint64),
        ("completed", ctypes.c_uint64),
        ("requests", Request * QUEUE_LENGTH),
    )


class Nic(threading.Thread):
    """Serves the kernels' requests while it `is_on`, and logs them as (operation, PE).

    It promises no more than the specification: a put lands only at the next fence or quiet.
    """

    def __init__(self, pe):
        super().__init__(daemon=True)
        self.pe, self.queue, self.log, self.is_on = pe, Queue(), [], True
        self._puts = []
        self.start()

    def run(self):
        while True:
            request = self.queue.requests[self.queue.completed % QUEUE_LENGTH]
            if not (request.operation and self.is_on):
                time.sleep(0.002)
                continue
            self.log.append((OPERATIONS[request.operation], request.pe))
            self._serve(OPERATIONS[request.operation], request)
            request.operation = 0
            self.queue.completed += 1

    def drain(self):
        self.is_on = True
        while self.queue.completed < self.queue.posted:
            time.sleep(0.002)

    def _serve(self, operation, request):
        distance = (request.pe - self.pe) * HEAP_BYTES
        if operation == "put":
            self._puts.append(
                (request.pe, request.target + distance, request.operand, request.bytes)
            )
        elif operation == "get":
            ctypes.memmove(request.target, request.operand + distance, request.bytes)
        elif operation == "set":
            ctypes.c_uint64.from_address(request.target + distance).value = request.operand
        elif operation == "add":  # only this PE changes the word
            ctypes.c_uint64.from_address(request.target + distance).value += request.operand
        else:
            for put in [put for put in self._puts if operation == "quiet" or put[0] == request.pe]:
                ctypes.memmove(*put[1:])
                self._puts.remove(put)


class Rocshmem:
    """rocshmem4py. Its calls go to `log`. All heaps lie in one file, which each process maps."""

    def __init__(self, folder):
        self.folder, self.log, self.pe, self.pes, self.used = folder, [], -1, -1, 0
        sys.modules["rocshmem4py"], os.environ["ROCSHMEM_LIB_DIR"] = self, str(folder)
        torch.cuda.synchronize = lambda: self.log.append("synchronize")

    def rocshmem_my_pe(self):
        return self.pe

    def rocshmem_n_pes(self):
        return self.pes

    def rocshmem_get_uniqueid(self):
        self.log.append("get_uniqueid")
        return bytes(self.folder).rjust(128, b"\0")

    def rocshmem_init_attr(self, rank, ranks, unique):
        self.log.append("init_attr")
        assert len(unique) == 128 and self.pes == -1
        with Path(unique.lstrip(b"\0").decode(), "heaps").open("a+b") as file:
            file.truncate(ranks * HEAP_BYTES)
            self.memory = mmap.mmap(file.fileno(), 0)
        self.pe, self.pes, self.nic = rank, ranks, Nic(rank)

    def rocshmem_align(self, alignment, nbytes):
        self.log.append("align")
        dist.barrier()
        start = -(-self.used // alignment) * alignment
        if start + nbytes > HEAP_BYTES:
            raise RuntimeError("rocshmem_align failed")
        self.used = start + nbytes
        return ctypes.addressof(
            ctypes.c_char.from_buffer(self.memory, self.pe * HEAP_BYTES + start)
        )

    def rocshmem_free(self, address):
        self.log.append("free")
        dist.barrier()

    def rocshmem_ptr(self, address, pe):
        return 0

    def rocshmem_hipmodule_init(self, module, stream=0):
        """It fails unless the module exports all the variables that the real one fills in."""
        self.log.append("hipmodule_init")
        state = {
            b"ROCSHMEM_CTX_DEFAULT": ctypes.addressof(self.nic.queue),
            b"ROCSHMEM_TEAM_WORLD": 1,
            b"ROCSHMEM_TEAM_SHARED": 1,
            b"_ZN8rocshmem8constmemE": 0,
        }
        for name, value in state.items():
            variable = ctypes.POINTER(ctypes.c_uint64)()
            if hip().hipModuleGetGlobal(
                ctypes.byref(variable), None, ctypes.c_void_p(module), name
            ):
                return 1
            variable[0] = value
        return 0
