"""Set-up: from a buffer's arguments to an endpoint that every peer can reach."""

import contextlib
import math
import os
from typing import Any

import torch

from . import _runtimes, _transports
from ._endpoint import Endpoint
from ._errors import ConfigMismatch, name_ranks
from ._groups import Group
from ._runtimes import Program
from ._settings import Settings
from ._transports import Site, local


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


@torch.inference_mode(False)  # the heap serves callers in any mode
def connect(group: Group, settings: Settings) -> Endpoint:
    """Collective. It returns once every rank has compiled, so nobody's wait covers a compiler."""
    device, rank, ranks = settings.device, group.rank, range(group.size)
    _require_agreement(group.all_gather(settings.shared_fields()))
    sites = group.share(lambda: Site.here(device))
    if device.type == "cuda":
        group.attempt(_runtimes.require_cuda)
    transport = _transports.choose(settings.transport, group, device, sites)
    reaches = group.all_gather(transport.start())
    mapped = [
        [reaches[a][b] and reaches[b][a] and settings.allows_mapping(a, b) for b in ranks]
        for a in ranks
    ]
    layout = settings.layout(staging=not all(map(all, mapped)))

    with contextlib.ExitStack() as resources:

        def load() -> _runtimes.Runtime:
            runtime = _runtimes.load(Program(layout, transport.puts), device)
            resources.callback(runtime.unload)
            if layout.staged:
                transport.attach(runtime)
                resources.callback(transport.detach, runtime)
            return runtime

        runtime = group.attempt(load)
        heap = transport.allocate(layout.heap.nbytes)
        parts = (transport.name, layout, rank, heap, mapped[rank], runtime, settings)
        endpoint = group.attempt(lambda: Endpoint(*parts))
        endpoint.sharers = _gpu_sharers(sites[rank], sites)
        endpoint.resources.push(resources.pop_all())
    return endpoint


@torch.inference_mode(False)
def connect_in_process(settings: Settings) -> list[Endpoint]:
    if settings.transport not in ("auto", "local"):
        raise ValueError(
            f"transport={settings.transport!r} connects processes; leave it out of Buffer.local"
        )
    ranks = range(settings.shape.world_size)
    layout = settings.layout(staging=bool(settings.unmapped))
    runtime = _runtimes.load(Program(layout), settings.device)
    endpoints, still_open = [], set(ranks)

    def close(rank: int) -> None:
        still_open.remove(rank)
        if not still_open:
            runtime.unload()

    for rank, heap in enumerate(local.heaps(len(ranks), layout.heap.nbytes, settings.device)):
        mapped = [settings.allows_mapping(rank, peer) for peer in ranks]
        endpoints.append(Endpoint("local", layout, rank, heap, mapped, runtime, settings))
        endpoints[-1].resources.callback(close, rank)
    schedules = [endpoint.schedule for endpoint in endpoints]
    for schedule in schedules:
        schedule.siblings = [other for other in schedules if other is not schedule]
    return endpoints
