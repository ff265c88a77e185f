"""NVIDIA's GPUs on any number of hosts, through NVSHMEM.

The library is never finalised, since that waits for every rank.
"""

import collections
import contextlib
import functools
import logging
import mmap
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from .._abi.shape import round_up
from .._errors import Error, HeapTooLarge
from .._jit import Runtime, cache
from . import gpus, ibgda, libraries, networks, nvshmem_settings, ticks
from .base import Heap, Transport, distant_rank
from .nvshmem_settings import IbgdaVote
from .symmetric import ALIGNMENT, SymmetricPool, already_runs
from .ticks import Ticks

_POOL = SymmetricPool("NVSHMEM")
_PLUG_IN = r"nvshmem_transport_(\w+)"
_log = logging.getLogger("ll_ep")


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
    posting = ""  # who posts the puts that take a network, and why. `allocate` finds out
    _has_network = False  # some pair of ranks needs one
    _ibgda: ClassVar[IbgdaVote | None] = None  # the decision, if ll_ep has started NVSHMEM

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
        return gap and f"{distant_rank(self.sites) or gap}, and {problem}"

    def _in_context(self) -> Any:
        from .._jit.cuda import current, primary_context

        return current(primary_context(self.device))

    def _initialise(self) -> None:
        api, group = bindings(), self.group

        def own_defaults() -> dict[str, str]:
            one_host = distant_rank(self.sites) is None
            return nvshmem_settings.defaults(networks.find(), one_host, self.prefers_nics)

        # Each rank takes everyone's, since ranks that differ in a setting hang as they start.
        for defaults in group.share(own_defaults):
            for name, value in defaults.items():
                os.environ.setdefault(name, value)
        Nvshmem._ibgda = nvshmem_settings.decide_on_ibgda(
            group.share(nvshmem_settings.vote_on_ibgda)
        )
        if Nvshmem._ibgda.is_for:
            os.environ.setdefault(nvshmem_settings.IBGDA, "1")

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
        has_address = [address != 0 for address in self._allocate(8).addresses]
        self._has_network = not all(self.group.all_gather(all(has_address)))
        return gpus.with_atomics(self.device, self.group.rank, self.sites, has_address)

    def allocate(self, nbytes: int) -> Heap:
        if not self._has_network:
            return self._allocate(nbytes)
        if not all(self.group.all_gather("ibgda" in remote_transports())):
            self._announce_proxy()
            return self._allocate(nbytes)
        obstacle = self._first_of(self._obstacle_to_own_posting)
        heap, obstacle = (self._allocate(nbytes), obstacle) if obstacle else self._connect(nbytes)
        self.puts = "nvshmem" if obstacle else "ibgda"
        why = self._ibgda.reason if self._ibgda else "another library has started NVSHMEM with it"
        poster = f"NVSHMEM's slower calls ({obstacle})" if obstacle else "ll_ep's kernels"
        self._announce(logging.INFO, f"puts use IBGDA ({why}), and are posted by {poster}")
        return heap

    def _announce_proxy(self) -> None:
        """That is worth a warning where the NICs could do better, unless the user has asked."""
        why, is_asked_for = "another library has started NVSHMEM without it", False
        if decision := self._ibgda:
            why = "it has failed to start" if decision.is_for else decision.reason
            is_asked_for = decision.is_users and not decision.is_for
        has_mlx5 = "mlx5_core" in networks.find().drivers
        level = logging.WARNING if has_mlx5 and not is_asked_for else logging.INFO
        self._announce(level, f"puts use NVSHMEM's proxy thread and not IBGDA ({why})")

    def _announce(self, level: int, posting: str) -> None:
        self.posting = posting
        if self.group.rank == 0:
            _log.log(level, "%s", posting)

    def _first_of(self, find_obstacle: Callable[[], str | None]) -> str | None:
        """Collective: that of the first rank which has one."""
        return next(filter(None, self.group.share(find_obstacle)), None)

    def _obstacle_to_own_posting(self) -> str | None:
        from .._jit import nvidia_files

        if not ibgda.is_known(version := nvidia_files.nvshmem().version):
            return f"ll_ep does not know the queues of NVSHMEM {version}"
        return "this host needs NVSHMEM's flush" if self.needs_flush() else None

    def _connect(self, nbytes: int) -> tuple[Heap, str | None]:
        """Collective: a heap with links below it, and why those cannot be used, if so."""
        with self._in_context():
            setup = self.group.attempt(lambda: ibgda.Setup(self.device, bindings()))
            try:
                heap = self._allocate(nbytes, below=setup.link_bytes * self.group.size)
                address = heap.memory.data_ptr()
                return heap, self._first_of(lambda: setup.connect(address, nbytes, self._pes))
            finally:
                setup.unload()

    def _allocate(self, heap_bytes: int, below: int = 0) -> Heap:
        """Collective: a heap, with so many more bytes below it."""
        from .._jit.cuda import checked, driver

        api, below = bindings(), round_up(below, ALIGNMENT)
        nbytes = below + heap_bytes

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
            address += below
            addresses = [api.ptr(address, pe) for pe in self._pes]
        return Heap(gpus.as_tensor(address, heap_bytes, self.device, release), addresses, self._pes)

    def needs_flush(self) -> bool:
        """NVSHMEM's flush does nothing for a GPU that keeps a NIC's writes in order. No GPU can
        if the rows and the signal take different ways to it, as they may on these hosts."""
        has_two_ways = platform.machine() != "x86_64" or networks.has_data_direct()
        return has_two_ways or not gpus.orders_rdma_writes(self.device)

    def ticks(self) -> Ticks:
        with self._in_context():
            return _ticks()

    def attach(self, runtime: Runtime) -> None:
        if self.puts != "nvshmem":
            return  # nothing of it is linked in
        with self._in_context():
            if status := bindings().cumodule_init(runtime.module):
                raise Error(f"NVSHMEM could not initialise the kernels (status {status})")

    def detach(self, runtime: Runtime) -> None:
        if self.puts != "nvshmem":
            return
        with self._in_context():
            bindings().cumodule_finalize(runtime.module)
