"""AMD's GPUs on any number of hosts, through rocSHMEM and its bindings, rocshmem4py.

The library is never finalised, since that waits for every rank.
"""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from .._devices import arch_of
from .._errors import Error
from .._jit import Runtime, amdgpu
from . import gpus, networks
from .base import Heap, Transport, distant_rank
from .symmetric import ALIGNMENT, SymmetricPool, already_runs

_POOL = SymmetricPool("rocSHMEM")
# The drivers of the NICs that its back end GDA drives from the GPU, each with its build option.
# RO, the other one that reaches other hosts, leaves that to MPI on the CPU.
_GDA_OPTIONS = {"mlx5_core": "GDA_MLX5", "bnxt_en": "GDA_BNXT", "ionic": "GDA_IONIC"}
_BACK_ENDS = ("USE_GDA", "USE_RO", "USE_IPC")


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


def _build_options(lib: Path) -> set[str]:
    """Those that were on. The bindings do not tell, but a header that is installed with them."""
    header = lib.absolute().parent / "include/rocshmem/rocshmem_config.h"
    if not header.is_file():
        raise Error(
            f"{header} is missing, which tells whether rocSHMEM can reach other hosts; set "
            "ROCSHMEM_LIB_DIR to the lib folder of a whole installation"
        )
    return set(re.findall(r"^#define (\w+)", header.read_text("utf-8"), re.M))


def _back_ends_tried(options: set[str]) -> list[str]:
    """Only a build with all of them has a choice. Any other runs the first that it has."""
    built = [back_end for back_end in _BACK_ENDS if back_end in options]
    if len(built) < len(_BACK_ENDS):
        return built[:1]
    asked = "USE_" + os.environ.get("ROCSHMEM_BACKEND", "").upper()
    return [asked] if asked in built else built


def _obstacle_between_hosts(options: set[str], network: networks.Network, ranks: int) -> str | None:
    """rocSHMEM ends the process if none of the back ends that it tries can run."""
    if not network.has_nic:
        return network.problem
    tried = _back_ends_tried(options)
    providers = {_GDA_OPTIONS[driver] for driver in network.drivers & _GDA_OPTIONS.keys()}
    if ("USE_GDA" in tried and providers & options) or ("USE_RO" in tried and _has_mpi(ranks)):
        return None
    if len(tried) == 1 and options.issuperset(_BACK_ENDS):
        setting = f"ROCSHMEM_BACKEND={os.environ['ROCSHMEM_BACKEND']}"
        if "USE_RO" in tried:
            return f"{setting} needs ranks that mpirun has started"
        return f"{setting} cannot use {network.describe()}; unset it"
    if "USE_RO" in tried and not providers:
        return f"{network.describe()} needs MPI; start the ranks with mpirun"
    wanted = [*_BACK_ENDS, *sorted(providers)] if providers else ["USE_RO"]
    flags = [f"-D{option}=ON" for option in wanted] + ["-DUSE_GDA=OFF"] * (not providers)
    return (
        f"this rocSHMEM was not built for {network.describe()}; rebuild it with "
        f"`cmake {' '.join(flags)}`, and then rocshmem4py"
    )


class Rocshmem(Transport):
    name = "rocshmem"
    puts = "rocshmem"

    def obstacle(self) -> str | None:
        try:
            bindings()
            bitcode = amdgpu.rocshmem_bitcode(arch_of(self.device))
            if _is_running() or not (gap := distant_rank(self.sites)):
                return None
            options = _build_options(bitcode.parent)
        except Error as error:
            return str(error)
        problem = _obstacle_between_hosts(options, networks.find(), self.group.size)
        return problem and f"{gap}, and {problem}"

    def _initialise(self) -> None:
        api, group = bindings(), self.group
        if distant_rank(self.sites) is None:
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
