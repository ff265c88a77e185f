"""Set-up: from a buffer's arguments to a heap that every peer can reach."""

import logging
import math
import os
from typing import Any

import torch

from .. import _groups, _jit, _transports
from .._abi.constants import MAX_HEAP_BYTES
from .._abi.regions import RegionTable
from .._devices import platform_of
from .._errors import ConfigMismatch, heap_does_not_fit, name_ranks
from .._groups import Group
from .._settings import CommSettings
from .._transports import Site, local
from .comm import Comm
from .graphs import release_unused
from .programs import Programs

_log = logging.getLogger("ll_ep")


def _require_agreement(fields_by_rank: list[dict[str, Any]]) -> None:
    for field in fields_by_rank[0]:
        ranks_by_value: dict[str, list[int]] = {}
        for rank, fields in enumerate(fields_by_rank):
            ranks_by_value.setdefault(repr(fields.get(field)), []).append(rank)
        if len(ranks_by_value) > 1:
            views = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
            raise ConfigMismatch(
                f"{field} is {' but '.join(views)}; it must be the same on every rank", field
            )


def _gpu_sharers(site: Site, sites: list[Site]) -> int:
    """Among how many ranks to divide the processors that this one sees."""
    ranks = sum(other.gpu == site.gpu for other in sites) if site.gpu else 1
    percent = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") or 100)
    return max(1, math.ceil(ranks * percent / 100))


def _regions(settings: CommSettings, has_put_peers: bool) -> RegionTable:
    release_unused()
    regions = settings.heap(has_put_peers)
    if regions.nbytes >= MAX_HEAP_BYTES:
        raise heap_does_not_fit(regions.nbytes, settings.device, f"the limit is {MAX_HEAP_BYTES} B")
    return regions


def _announced(comm: Comm) -> Comm:
    put_peers = [peer for peer, is_mapped in enumerate(comm.mapped) if not is_mapped]
    _log.info(
        "rank %d of %d has a heap of %.1f MB on %s, transport %s, and puts to %s",
        *(comm.rank, comm.world_size, comm.regions.nbytes / 1e6, comm.device, comm.transport),
        name_ranks(put_peers) if put_peers else "no rank",
    )
    return comm


@torch.inference_mode(False)  # the heap serves callers in any mode
def connect(group: Group, settings: CommSettings) -> Comm:
    """Collective."""
    device, rank, ranks = settings.device, group.rank, range(group.size)
    _require_agreement(group.all_gather(settings.shared_fields()))
    sites = group.share(lambda: Site.here(device))
    if platform_of(device) == "cuda":
        group.attempt(_jit.require_cuda)
    transport = _transports.choose(settings.transport, group, device, sites, settings.prefers_nics)
    reaches = group.all_gather(transport.start())
    mapped = [
        [reaches[a][b] and reaches[b][a] and settings.allows_mapping(a, b) for b in ranks]
        for a in ranks
    ]
    has_put_peers = not all(map(all, mapped))
    regions = _regions(settings, has_put_peers)
    parts = (regions, transport.allocate(regions.nbytes), mapped[rank], has_put_peers)
    programs, sharers = Programs(transport, 1), _gpu_sharers(sites[rank], sites)
    return _announced(group.attempt(lambda: Comm(settings, programs, rank, *parts, sharers)))


@torch.inference_mode(False)
def connect_in_process(settings: CommSettings) -> list[Comm]:
    if settings.transport not in ("auto", "local"):
        raise ValueError(
            f"transport={settings.transport!r} connects processes; leave it out of Buffer.local"
        )
    ranks, device = range(settings.world_size), settings.device
    has_put_peers = bool(settings.unmapped) and len(ranks) > 1
    regions = _regions(settings, has_put_peers)
    programs = Programs(local.Local(_groups.wrap(None), device, []), len(ranks))
    comms = []
    for rank, heap in enumerate(local.heaps(len(ranks), regions.nbytes, device)):
        mapped = [settings.allows_mapping(rank, peer) for peer in ranks]
        comms.append(Comm(settings, programs, rank, regions, heap, mapped, has_put_peers))
    for comm in comms:
        comm.order.siblings = [other.order for other in comms if other is not comm]
    return list(map(_announced, comms))
