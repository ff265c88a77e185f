"""Set-up: from a buffer's arguments to an endpoint that every peer can reach."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from . import _runtimes, _transports
from ._endpoint import Endpoint
from ._errors import ConfigMismatch, name_ranks
from ._groups import Group
from ._layout import Layout
from ._runtimes import Program
from ._shape import Shape, whole_number
from ._transports import TRANSPORTS, Site, local
from ._version import __version__

_MAX_TIMEOUT = 1e9


@dataclass(frozen=True)
class Settings:
    """A buffer's arguments, checked."""

    shape: Shape
    device: torch.device
    transport: str
    timeout: float
    on_timeout: str
    unmapped: frozenset[int]

    def shared_fields(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return {
            "version": __version__,
            **asdict(self.shape),
            "device": self.device.type,
            "transport": self.transport,
            "on_timeout": self.on_timeout,
            "unmapped": sorted(self.unmapped),
        }

    def allows_mapping(self, rank: int, peer: int) -> bool:
        return rank == peer or not {rank, peer} & self.unmapped


def check_settings(
    shape: Shape, device: Any, transport: str, timeout: float, on_timeout: str, unmapped: Any
) -> Settings:
    device = check_device(device)
    names = ["auto", *(name for name, kind in TRANSPORTS.items() if device.type in kind.devices)]
    if transport not in names:
        raise ValueError(f"transport={transport!r} does not exist on {device}; pass one of {names}")
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout={timeout!r} is not a number; pass seconds, such as 60.0")
    if not 0 < float(timeout) <= _MAX_TIMEOUT:
        raise ValueError(f"timeout={timeout} is out of range; pass seconds above 0, at most 1e9")
    is_masking(on_timeout)
    if isinstance(unmapped, bool):
        unmapped = range(shape.world_size if unmapped else 0)
    if isinstance(unmapped, str) or not isinstance(unmapped, Iterable):
        raise TypeError(f"unmapped={unmapped!r} is not supported; pass True, False or some ranks")
    ranks = frozenset(whole_number("unmapped", rank, 0, shape.world_size - 1) for rank in unmapped)
    return Settings(shape, device, transport, float(timeout), on_timeout, ranks)


def is_masking(on_timeout: str) -> bool:
    if on_timeout not in ("raise", "mask"):
        raise ValueError(f'on_timeout={on_timeout!r} is not supported; pass "raise" or "mask"')
    return on_timeout == "mask"


def check_device(device: Any) -> torch.device:
    try:
        default = "cuda" if device is None and torch.cuda.is_available() else "cpu"
        chosen = torch.device(default if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device={device!r} is not a device; pass "cpu" or "cuda:N"') from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if chosen.type != "cuda" or (chosen.index or 0) >= count:
        raise ValueError(
            f'device={device!r} is not available, as PyTorch sees {count} GPUs; pass "cpu" or '
            "one of them (`ll-ep doctor` says more)"
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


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
    layout = Layout(settings.shape, not all(map(all, mapped)), is_masking(settings.on_timeout))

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
        resources.callback(heap.release)
        endpoint = group.attempt(
            lambda: Endpoint(
                transport.name, layout, rank, heap, mapped[rank], runtime, settings.timeout
            )
        )
        endpoint.sharers = _gpu_sharers(sites[rank], sites)
        endpoint.resources.push(resources.pop_all())
    return endpoint


def connect_in_process(settings: Settings) -> list[Endpoint]:
    if settings.transport not in ("auto", "local"):
        raise ValueError(
            f"transport={settings.transport!r} connects processes; leave it out of Buffer.local"
        )
    ranks = range(settings.shape.world_size)
    staged = bool(settings.unmapped) and len(ranks) > 1
    layout = Layout(settings.shape, staged, is_masking(settings.on_timeout))
    endpoints = []
    for rank, heap in enumerate(local.heaps(len(ranks), layout.heap.nbytes, settings.device)):
        runtime = _runtimes.load(Program(layout), settings.device)
        mapped = [settings.allows_mapping(rank, peer) for peer in ranks]
        endpoints.append(Endpoint("local", layout, rank, heap, mapped, runtime, settings.timeout))
        endpoints[-1].resources.callback(runtime.unload)
        endpoints[-1].resources.callback(heap.release)
    schedules = [endpoint.schedule for endpoint in endpoints]
    for schedule in schedules:
        schedule.siblings = [other for other in schedules if other is not schedule]
    return endpoints
