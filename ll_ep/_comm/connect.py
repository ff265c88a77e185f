"""Set-up: from a buffer's arguments to a heap that every peer can reach."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _groups, _jit, _transports
from .._abi.constants import MAX_HEAP_BYTES
from .._abi.regions import RegionTable
from .._abi.topology import Topology
from .._devices import platform_of
from .._errors import ConfigMismatch, HeapTooLarge, name_ranks
from .._groups import Group
from .._transports import Site, local
from .comm import Comm
from .graphs import release_unused
from .programs import Programs
from .settings import CommSettings
from .topology import choose_route, mapped_pairs

_log = logging.getLogger("ll_ep")


def _require_agreement(fields_by_rank: list[dict[str, Any]]) -> None:
    for field in fields_by_rank[0]:
        ranks_by_value: dict[str, list[int]] = {}
        for rank, fields in enumerate(fields_by_rank):
            ranks_by_value.setdefault(repr(fields.get(field)), []).append(rank)
        if len(ranks_by_value) > 1:
            views = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
            problem = f"{field} is {' but '.join(views)}"
            raise ConfigMismatch(problem, field, fix="it must be the same on every rank")


def _gpu_sharers(site: Site, sites: list[Site]) -> int:
    """Among how many ranks to divide the processors that this one sees."""
    ranks = sum(other.gpu == site.gpu for other in sites) if site.gpu else 1
    percent = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") or 100)
    return max(1, math.ceil(ranks * percent / 100))


def _regions(settings: CommSettings, topology: Topology) -> RegionTable:
    release_unused()
    regions = settings.heap(topology)
    if regions.nbytes >= MAX_HEAP_BYTES:
        raise HeapTooLarge.of(regions.nbytes, settings.device, f"the limit is {MAX_HEAP_BYTES} B")
    return regions


def _announced(comm: Comm) -> Comm:
    put_peers = [peer for peer, is_mapped in enumerate(comm.mapped) if not is_mapped]
    _log.info(
        "rank %d of %d has a heap of %.1f MB on %s, transport %s, and puts to %s%s",
        *(comm.rank, comm.world_size, comm.regions.nbytes / 1e6, comm.device, comm.transport),
        name_ranks(put_peers) if put_peers else "no rank",
        f"; {comm.route_choice.describe()}" * bool(put_peers),
    )
    return comm


@torch.inference_mode(False)  # the heap serves callers in any mode
def connect(group: Group, settings: CommSettings) -> Comm:
    """Collective."""
    device, rank = settings.device, group.rank
    _require_agreement(group.all_gather(settings.shared_fields()))
    sites = group.share(lambda: Site.here(device))
    if platform_of(device) == "cuda":
        group.attempt(_jit.require_cuda)
    transport = _transports.choose(settings.transport, group, device, sites, settings.prefers_nics)
    reaches = group.all_gather(transport.start())
    mapped = mapped_pairs(settings, reaches)
    needs_flush = not all(map(all, reaches)) and any(group.share(transport.needs_flush))
    route = choose_route(settings, mapped, needs_flush)
    regions = _regions(settings, route.topology)
    parts = (regions, transport.allocate(regions.nbytes), mapped[rank], route)
    programs, sharers = Programs(transport, 1), _gpu_sharers(sites[rank], sites)
    comm = group.attempt(lambda: Comm(settings, programs, rank, *parts, sharers, needs_flush))
    return _announced(comm)


def _on_the_device(rank: int, regions: RegionTable, device: torch.device) -> torch.Tensor:
    return local.allocate(regions.nbytes, device)


@torch.inference_mode(False)
def connect_in_process(
    settings: CommSettings,
    memory_of: Callable[[int, RegionTable, torch.device], torch.Tensor] = _on_the_device,
    shares_kernels: bool = True,  # or else each rank loads a copy, as it would in its own process
) -> list[Comm]:
    if settings.transport not in ("auto", "local"):
        raise ValueError(
            f"transport={settings.transport!r} connects processes; leave it out of Buffer.local"
        )
    ranks, device = range(settings.world_size), settings.device
    mapped = mapped_pairs(settings)
    route = choose_route(settings, mapped)
    regions = _regions(settings, route.topology)
    transport = local.Local(_groups.wrap(None), device, [])
    shared, comms = Programs(transport, len(ranks)), []
    for rank, heap in enumerate(local.heaps([memory_of(r, regions, device) for r in ranks])):
        programs = shared if shares_kernels else Programs(transport, 1)
        comms.append(Comm(settings, programs, rank, regions, heap, mapped[rank], route))
    for comm in comms:
        comm.order.siblings = [other.order for other in comms if other is not comm]
    return list(map(_announced, comms))
