"""Set-up: from a buffer's arguments to a heap that every peer can reach."""

import logging
import math
import os
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from .. import _groups, _jit, _transports
from .._abi.constants import MAX_HEAP_BYTES, Peers
from .._abi.regions import RegionTable
from .._abi.topology import Topology
from .._devices import platform_of
from .._errors import Error, HeapTooLarge, name_ranks
from .._groups import Group
from .._transports import Heap, OneHost, Site, Transport, local
from .comm import HURRIED_SECONDS, Comm
from .graphs import release_unused
from .hub import Hub, left
from .meeting import Meeting, Roster, meet
from .programs import Programs
from .settings import CommSettings
from .topology import RouteChoice, choose_route, mapped_pairs

_log = logging.getLogger("ll_ep")


def _gpu_sharers(rank: int, sites: list[Site]) -> int:
    """Among how many ranks to divide the processors that this one sees."""
    gpu = sites[rank].gpu
    ranks = sum(other.gpu == gpu for other in sites) if gpu else 1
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


class _Links(NamedTuple):
    """How this rank reaches the others."""

    transport: Transport
    mapped: list[bool]
    route: RouteChoice
    sharers: int
    needs_flush: bool


def _links(meeting: Meeting, settings: CommSettings) -> _Links:
    """Collective."""
    group, sites, device = meeting.group, meeting.sites, settings.device
    if platform_of(device) == "cuda":
        group.attempt(_jit.require_cuda)
    transport = _transports.choose(meeting.transport, group, device, sites, settings.prefers_nics)
    reaches = group.all_gather(transport.start())
    mapped = mapped_pairs(settings, reaches)
    needs_flush = not all(map(all, reaches)) and any(group.share(transport.needs_flush))
    route, sharers = choose_route(settings, mapped, needs_flush), _gpu_sharers(group.rank, sites)
    return _Links(transport, mapped[group.rank], route, sharers, needs_flush)


@torch.inference_mode(False)  # the heap serves callers in any mode
def connect(group: Group, settings: CommSettings, adopt: Callable[[Comm, Group], None]) -> None:
    """Collective, also with the survivors' `reconnect`.

    `adopt` takes the comm over. Among survivors it makes one `attempt` on the group that it is
    given, which serves the set-up only.
    """
    with meet(group, settings) as meeting:
        ranks, links = meeting.group, _links(meeting, settings)
        regions = _regions(settings, links.route.topology)
        heap, programs = links.transport.allocate(regions.nbytes), Programs(links.transport, 1)
        parts = (regions, heap, links.mapped, links.route, links.sharers, links.needs_flush)
        comm = ranks.attempt(lambda: Comm(settings, programs, ranks.rank, *parts))
        comm.roster = meeting.roster
        try:
            adopt(_announced(comm), ranks)
            if meeting.hub:
                _start_together(comm, meeting, heap)
        except BaseException:
            comm.close(HURRIED_SECONDS)
            raise


@torch.inference_mode(False)
def reconnect(comm: Comm, group: Group, settings: CommSettings) -> None:
    """Collective: a reset in which newcomers take the places of ranks that are gone.

    Nothing changes until they have mapped all heaps and compiled.
    """
    with meet(group, settings, (cast(Roster, comm.roster), comm.programs.transport)) as meeting:
        if not meeting.hub:
            comm.programs.transport.group = group
            return comm.reset(group)
        ranks, links = meeting.group, _links(meeting, settings)
        heap = cast(OneHost, links.transport).remap(comm.heap, meeting.newcomers)
        ranks.attempt(lambda: _require_same_links(comm, links))  # while they make their comms
        ranks.attempt(lambda: None)  # and adopt them
        comm.roster, comm.programs.transport = meeting.roster, links.transport
        _start_together(comm, meeting, heap)
        _log.info("rank %d has admitted a new %s", comm.rank, name_ranks(meeting.newcomers))


def _require_same_links(comm: Comm, links: _Links) -> None:
    """The survivors' kernels and graphs depend on them."""
    if links.mapped != list(comm.mapped) or links.sharers > comm.sharers:
        raise Error(
            f"a newcomer's GPU is linked to that of rank {comm.rank} in another way than its "
            "predecessor's was, or shares it",
            fix="start it on the same GPU",
        )


def _start_together(comm: Comm, meeting: Meeting, heap: Heap) -> None:
    """The survivors end this reset even if a newcomer dies in it, so that they stay in step."""
    hub = cast(Hub, meeting.hub)
    hub.dispensable = meeting.newcomers
    comm.reset(meeting.group, heap)
    if not hub.gone:
        return
    if not comm.masking:
        comm.status.interrupt("reset")
    elif comm.rank not in meeting.newcomers:  # whose constructors all raise
        for rank in meeting.newcomers:
            comm.set_masked(rank, True)
    raise left(hub.gone)


def _on_the_device(rank: int, regions: RegionTable, device: torch.device) -> torch.Tensor:
    return local.allocate(regions.nbytes, device)


@torch.inference_mode(False)
def connect_in_process(
    settings: CommSettings,
    memory_of: Callable[[int, RegionTable, torch.device], torch.Tensor] = _on_the_device,
    shares_kernels: bool = True,  # or else each rank loads a copy, as it would in its own process
    peers: Peers = Peers.REAL_PEERS,  # with mirrors there is only rank 0, whose heap is theirs too
) -> list[Comm]:
    if settings.transport not in ("auto", "local"):
        raise ValueError(
            f"transport={settings.transport!r} connects processes; leave it out of Buffer.local"
        )
    ranks, device = range(1 if peers else settings.world_size), settings.device
    mapped = mapped_pairs(settings)
    route = RouteChoice(Topology(peers=peers)) if peers else choose_route(settings, mapped)
    regions = _regions(settings, route.topology)
    transport = local.Local(_groups.wrap(None), device, [])
    shared, comms = Programs(transport, len(ranks)), []
    memories = [memory_of(rank, regions, device) for rank in ranks]
    heaps = local.heaps(memories * settings.world_size if peers else memories)
    for rank in ranks:
        programs = shared if shares_kernels else Programs(transport, 1)
        comms.append(Comm(settings, programs, rank, regions, heaps[rank], mapped[rank], route))
    for comm in comms:
        comm.order.siblings = [other.order for other in comms if other is not comm]
    return list(map(_announced, comms))
