"""NVIDIA's GPUs on any number of hosts, through NVSHMEM.

The library is never finalised, since that waits for every rank.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from .._errors import Error
from .._jit import Runtime, cache
from . import gpus
from .base import Heap, Transport
from .symmetric import ALIGNMENT, SymmetricPool, already_runs

_POOL = SymmetricPool("NVSHMEM")


@functools.cache
def bindings() -> Any:
    from .._jit import nvrtc

    try:
        import nvshmem.bindings

        nvrtc.pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
    except (ImportError, RuntimeError) as error:
        raise Error(f"nvshmem4py or NVSHMEM is missing ({error}); {nvrtc.INSTALL}") from error
    return nvshmem.bindings


def has_network() -> bool:
    """Whether this host has a network that NVSHMEM can use, or the user vouches for one."""
    if chosen := os.environ.get("NVSHMEM_REMOTE_TRANSPORT"):
        return chosen.lower() != "none"
    return gpus.has_network()


def _is_running() -> bool:
    return bindings().init_status() >= bindings().Init_status.STATUS_IS_INITIALIZED


@functools.cache
def _hold_reference() -> None:
    """NVSHMEM counts initialisations, so now no other library's finalize frees our heaps."""
    attributes = bindings().InitAttr()
    bindings().hostlib_init_attr(0, attributes.ptr)


def _unlink_if_mapped(path: Path) -> None:
    if any(line.endswith(f" {path}") for line in Path("/proc/self/maps").read_text().splitlines()):
        path.unlink(missing_ok=True)


class Nvshmem(Transport):
    name = "nvshmem"
    puts = "nvshmem"

    def obstacle(self) -> str | None:
        try:
            bindings()
        except Error as error:
            return str(error)
        if _is_running() or has_network() or self.group.size == 1:
            return None
        # NVSHMEM ends the process if it finds no way to a peer.
        gap = gpus.unreachable_peer(self.device, self.group.rank, self.sites)
        if os.environ.get("NVSHMEM_DISABLE_P2P", "0").lower() not in ("0", "false", "no", "n"):
            gap = "NVSHMEM_DISABLE_P2P is set (unmapped=True forces puts without it)"
        return gap and f"{self.distant_peer() or gap}, and this host has no RDMA device"

    def _in_context(self) -> Any:
        from .._jit.cuda import current, primary_context

        return current(primary_context(self.device))

    def _initialise(self) -> None:
        api, group = bindings(), self.group
        if self.distant_peer() is None:
            os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
        # That thread would keep a core busy only to serve calls that we never make.
        os.environ.setdefault("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1")

        def unique_id() -> Any:
            unique = api.uniqueid()
            if group.rank == 0:
                api.get_uniqueid(unique.ptr)
            return unique

        unique, attributes = group.share(unique_id)[0], api.InitAttr()
        api.set_attr_uniqueid_args(group.rank, group.size, unique.ptr, attributes.ptr)
        with group.attempt(self._claim_slab):
            group.attempt(
                lambda: api.hostlib_init_attr(api.Flags.INIT_WITH_UNIQUEID, attributes.ptr)
            )

    def _claim_slab(self) -> contextlib.ExitStack:
        """For ranks that share a GPU without MPS, NVSHMEM makes a file in shared memory, whose name
        is the same in every job. So jobs take turns to start, and each unlinks its own."""
        claim, rank = contextlib.ExitStack(), self.group.rank
        sharers = [peer for peer, site in enumerate(self.sites) if site.gpu == self.sites[rank].gpu]
        if len(sharers) > 1 and sharers[0] == rank:
            slab = Path(f"/dev/shm/mps_shm_{rank}")
            claim.enter_context(cache.turn(cache.default_directory() / slab.name))
            claim.callback(_unlink_if_mapped, slab)
        return claim

    def start(self) -> list[bool]:
        with self._in_context():
            if not already_runs("NVSHMEM", self.group, _is_running):
                self._initialise()
            _hold_reference()
            self._pes = _POOL.join(self.group, bindings().my_pe(), bindings().n_pes())
        return gpus.with_atomics(self.device, self.sites, self.probe())

    def allocate(self, nbytes: int) -> Heap:
        from .._jit.cuda import checked, driver

        api = bindings()

        def require(enough: object) -> None:
            if not enough:
                raise Error(
                    f"NVSHMEM cannot allocate a heap of {nbytes / 1e6:.0f} MB on {self.device}; "
                    "free some memory, raise NVSHMEM_SYMMETRIC_SIZE or lower max_tokens"
                )

        def malloc() -> int:
            # NVSHMEM ends the process if the GPU runs out.
            require(min(self.group.all_gather(checked(driver.cuMemGetInfo()))) > nbytes)
            require(address := api.align(ALIGNMENT, nbytes))
            return address

        with self._in_context():
            address, release = _POOL.allocate(self.group, malloc, api.free)
            addresses = [api.ptr(address, pe) for pe in self._pes]
        return Heap(gpus.as_tensor(address, nbytes, self.device, release), addresses, self._pes)

    def attach(self, runtime: Runtime) -> None:
        with self._in_context():
            if status := bindings().cumodule_init(runtime.module):
                raise Error(f"NVSHMEM could not initialise the kernels (status {status})")

    def detach(self, runtime: Runtime) -> None:
        with self._in_context():
            bindings().cumodule_finalize(runtime.module)
