"""AMD's GPUs on any number of hosts, through rocSHMEM and its bindings, rocshmem4py.

The library is never finalised, since that waits for every rank.
"""

import importlib
import os
import sys
from typing import Any

import torch

from .._devices import arch_of
from .._errors import Error
from .._jit import Runtime, amdgpu
from . import gpus, networks
from .base import Heap, Transport
from .symmetric import ALIGNMENT, SymmetricPool, already_runs

_POOL = SymmetricPool("rocSHMEM")
_GDA_DRIVERS = {"mlx5_core", "bnxt_en", "ionic"}  # of the NICs that its kernels drive themselves


def bindings() -> Any:
    try:
        return importlib.import_module("rocshmem4py")
    except ImportError as error:
        raise Error(
            f"rocshmem4py is missing ({error}); build it from python/rocshmem in ROCm's "
            "rocm-systems repository"
        ) from error


def _is_running() -> bool:
    return bindings().rocshmem_n_pes() > 0


def _has_mpi(ranks: int) -> bool:
    """Whether rocSHMEM can fall back on MPI: that runs already, or has started just these ranks."""
    return "mpi4py.MPI" in sys.modules or os.environ.get("OMPI_COMM_WORLD_SIZE") == str(ranks)


class Rocshmem(Transport):
    name = "rocshmem"
    puts = "rocshmem"

    def obstacle(self) -> str | None:
        try:
            bindings()
            amdgpu.rocshmem_bitcode(arch_of(self.device))
        except Error as error:
            return str(error)
        if _is_running() or not (gap := self.distant_peer()):
            return None
        # rocSHMEM ends the process if none of its back ends can run.
        network, has_mpi = networks.find(), _has_mpi(self.group.size)
        if os.environ.get("ROCSHMEM_BACKEND", "").lower() == "ro":
            return None if has_mpi else "ROCSHMEM_BACKEND=ro needs ranks that mpirun has started"
        if network.drivers & _GDA_DRIVERS or (network.has_nic and has_mpi):
            return None
        if not network.has_nic:
            return f"{gap}, and {network.problem}"
        return f"{gap}, and {network.describe()} needs MPI; start the ranks with mpirun"

    def _initialise(self) -> None:
        api, group = bindings(), self.group
        if self.distant_peer() is None:
            os.environ.setdefault("ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME", "lo")
        unique = group.share(lambda: api.rocshmem_get_uniqueid() if group.rank == 0 else None)[0]
        group.attempt(lambda: api.rocshmem_init_attr(group.rank, group.size, unique))

    def start(self) -> list[bool]:
        api = bindings()
        with torch.cuda.device(self.device):
            if not already_runs("rocSHMEM", self.group, _is_running):
                self._initialise()
        self._pes = _POOL.join(self.group, api.rocshmem_my_pe(), api.rocshmem_n_pes())
        return gpus.with_atomics(self.device, self.group.rank, self.sites, self.probe())

    def allocate(self, nbytes: int) -> Heap:
        api = bindings()

        def malloc() -> int:
            try:
                return api.rocshmem_align(ALIGNMENT, nbytes)
            except RuntimeError as error:
                raise Error(
                    f"rocSHMEM has no room for a heap of {nbytes / 1e6:.0f} MB; raise "
                    "ROCSHMEM_HEAP_SIZE, which counts bytes, or lower max_tokens"
                ) from error

        with torch.cuda.device(self.device):
            torch.cuda.synchronize()  # allocating runs kernels, which can race with other work
            address, release = _POOL.allocate(self.group, malloc, api.rocshmem_free)
            addresses = [api.rocshmem_ptr(address, pe) for pe in self._pes]
        addresses[self.group.rank] = address  # some back ends map nothing
        return Heap(gpus.as_tensor(address, nbytes, self.device, release), addresses, self._pes)

    def attach(self, runtime: Runtime) -> None:
        with torch.cuda.device(self.device):
            if status := bindings().rocshmem_hipmodule_init(runtime.module):
                raise Error(f"rocSHMEM could not initialise the kernels (status {status})")
            torch.cuda.synchronize()  # it only enqueues the copies of its state
