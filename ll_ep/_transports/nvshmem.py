"""NVIDIA's GPUs on any number of hosts, through NVSHMEM.

The library is never finalised, since that waits for every rank.
"""

import collections
import contextlib
import functools
import mmap
import os
import platform
import re
from pathlib import Path
from typing import Any

from .._abi.shape import round_up
from .._errors import Error, HeapTooLarge
from .._jit import Runtime, cache
from . import gpus, libraries, networks, nvshmem_settings, ticks
from .base import Heap, Transport
from .symmetric import ALIGNMENT, SymmetricPool, already_runs
from .ticks import Ticks

_POOL = SymmetricPool("NVSHMEM")
_PLUG_IN = r"nvshmem_transport_(\w+)"


@functools.cache
def bindings() -> Any:
    from .._jit import nvidia_files

    try:
        import nvshmem.bindings
    except ImportError as error:
        raise Error(f"nvshmem4py is missing ({error}); {nvidia_files.INSTALL}") from error
    nvidia_files.load_nvshmem()
    return nvshmem.bindings


def remote_transports() -> list[str]:
    """Those that NVSHMEM has started, such as "ibrc". It unloads any that fail."""
    return re.findall(_PLUG_IN, " ".join(path.name for path in libraries.loaded(_PLUG_IN)))


def _is_running() -> bool:
    return bindings().init_status() >= bindings().Init_status.STATUS_IS_INITIALIZED


@functools.cache
def _hold_reference() -> None:
    """NVSHMEM counts initialisations, so now no other library's finalize frees our heaps."""
    attributes = bindings().InitAttr()
    bindings().hostlib_init_attr(0, attributes.ptr)


@functools.cache
def _ticks() -> Ticks:
    """One counter serves the process, as NVSHMEM's settings and its GPU are the process's too."""
    from .._jit import nvidia_files
    from .._jit.cuda import checked, driver

    counter = ticks.start(nvshmem_settings.retry_seconds(nvidia_files.nvshmem().version))
    flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
    checked(driver.cuMemHostRegister(counter.address, mmap.PAGESIZE, flags))
    on_gpu = checked(driver.cuMemHostGetDevicePointer(counter.address, 0))
    return Ticks(int(on_gpu), counter.period_ns)


def _unlink_if_mapped(path: Path) -> None:
    if path in libraries.mapped_files():
        path.unlink(missing_ok=True)


def _start_library(attributes: Any) -> None:
    api, status = bindings(), ""
    try:
        api.hostlib_init_attr(api.Flags.INIT_WITH_UNIQUEID, attributes.ptr)
    except api.NVSHMEMError as error:
        status = f" ({error})"
    # It can also report success after it has failed, and the next call would end the process.
    if status or not _is_running():
        raise Error(
            f"NVSHMEM could not start{status}. Its own messages say why, and NVSHMEM_DEBUG=INFO "
            'says more; on one host, transport="ipc" does without it'
        )


class Nvshmem(Transport):
    name = "nvshmem"
    puts = "nvshmem"

    def obstacle(self) -> str | None:
        try:
            bindings()
        except Error as error:
            return str(error)
        if _is_running() or self.group.size == 1:
            return None
        return self._uneven_hosts() or self._gap()

    def _uneven_hosts(self) -> str | None:
        ranks = collections.Counter(site.hostname for site in self.sites)
        by_size = ranks.most_common()
        (full, most), (short, fewest) = by_size[0], by_size[-1]
        if most == fewest:
            return None
        return (
            f"it needs equally many ranks on each host, but {full} has {most} and {short} has "
            f"{fewest}"
        )

    def _gap(self) -> str | None:
        """NVSHMEM ends the process if it finds no way to a peer."""
        if not (problem := nvshmem_settings.network_problem(networks.find())):
            return None
        gap = gpus.unreachable_peer(self.device, self.group.rank, self.sites)
        if nvshmem_settings.is_on("NVSHMEM_DISABLE_P2P"):
            gap = "NVSHMEM_DISABLE_P2P is set (unmapped=True forces puts without it)"
        return gap and f"{self.distant_peer() or gap}, and {problem}"

    def _in_context(self) -> Any:
        from .._jit.cuda import current, primary_context

        return current(primary_context(self.device))

    def _initialise(self) -> None:
        api, group = bindings(), self.group

        def own_defaults() -> dict[str, str]:
            one_host = self.distant_peer() is None
            return nvshmem_settings.defaults(networks.find(), one_host, self.prefers_nics)

        # Each rank takes everyone's, since ranks that differ in a setting hang as they start.
        for defaults in group.share(own_defaults):
            for name, value in defaults.items():
                os.environ.setdefault(name, value)

        def unique_id() -> Any:
            unique = api.uniqueid()
            if group.rank == 0:
                api.get_uniqueid(unique.ptr)
            return unique

        unique, attributes = group.share(unique_id)[0], api.InitAttr()
        api.set_attr_uniqueid_args(group.rank, group.size, unique.ptr, attributes.ptr)
        with group.attempt(self._claim_slab):
            group.attempt(lambda: _start_library(attributes))

    def _claim_slab(self) -> contextlib.ExitStack:
        """For ranks that share a GPU without MPS, NVSHMEM makes a file in shared memory, whose name
        is the same in every job. So jobs take turns to start, and each unlinks its own."""
        claim, rank = contextlib.ExitStack(), self.group.rank
        sharers = [peer for peer, site in enumerate(self.sites) if site.gpu == self.sites[rank].gpu]
        if len(sharers) > 1 and sharers[0] == rank:
            slab = Path(f"/dev/shm/mps_shm_{rank}")
            claim.enter_context(cache.locked(cache.default_directory() / slab.name))
            claim.callback(_unlink_if_mapped, slab)
        return claim

    def start(self) -> list[bool]:
        with self._in_context():
            if not already_runs("NVSHMEM", self.group, _is_running):
                self._initialise()
            _hold_reference()
            # From 3.7 on it unloads these at exit, while its proxy thread may be polling in them.
            libraries.pin(f"{_PLUG_IN}|libibverbs|libmlx5|libfabric|libgdrapi")
            self._pes = _POOL.join(self.group, bindings().my_pe(), bindings().n_pes())
        return gpus.with_atomics(self.device, self.group.rank, self.sites, self.probe())

    def allocate(self, nbytes: int) -> Heap:
        from .._jit.cuda import checked, driver

        api = bindings()

        def malloc() -> int:
            step = nvshmem_settings.growth_step()
            growth = step and round_up(nbytes, step)
            # NVSHMEM ends the process if the GPU runs out.
            if (free := min(self.group.all_gather(checked(driver.cuMemGetInfo())))) < growth:
                raise HeapTooLarge.of(
                    nbytes,
                    self.device,
                    f"a rank has {free / 1e6:.0f} MB free, and NVSHMEM takes multiples of "
                    f"NVSHMEM_CUMEM_GRANULARITY, {step / 1e6:.0f} MB",
                )
            if not (address := api.align(ALIGNMENT, nbytes)):
                raise HeapTooLarge.of(nbytes, self.device, "NVSHMEM_SYMMETRIC_SIZE is too small")
            return address

        with self._in_context():
            address, release = _POOL.allocate(self.group, malloc, api.free)
            addresses = [api.ptr(address, pe) for pe in self._pes]
        return Heap(gpus.as_tensor(address, nbytes, self.device, release), addresses, self._pes)

    def needs_flush(self) -> bool:
        """NVSHMEM's flush does nothing for a GPU that keeps a NIC's writes in order. No GPU can
        if the rows and the signal take different ways to it, as they may on these hosts."""
        has_two_ways = platform.machine() != "x86_64" or networks.has_data_direct()
        return has_two_ways or not gpus.orders_rdma_writes(self.device)

    def ticks(self) -> Ticks:
        with self._in_context():
            return _ticks()

    def attach(self, runtime: Runtime) -> None:
        with self._in_context():
            if status := bindings().cumodule_init(runtime.module):
                raise Error(f"NVSHMEM could not initialise the kernels (status {status})")

    def detach(self, runtime: Runtime) -> None:
        with self._in_context():
            bindings().cumodule_finalize(runtime.module)
