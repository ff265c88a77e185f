"""The first step of a set-up: who is there, and whether they fit together.

Usually all ranks are new. In a `reset(group)`, *survivors* bring the comms that they have, and
*newcomers* take the places of the dead.
"""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import ConfigMismatch, Error, UnusableTransport, name_ranks
from .._groups import Group
from .._transports import Site, Transport, sockets
from .._transports.base import distant_rank
from .hub import Hub
from .settings import CommSettings

_LEAST_PATIENCE = 300.0  # seconds, in which a newcomer may have to compile


@dataclass
class Roster:
    """Which processes are a comm's ranks. Each holds a socket's name for as long as it may write
    to its peers' heaps, which is the one sign of life that all ranks of a host can read."""

    own: socket.socket
    names: list[bytes]


class Past(NamedTuple):
    """What a survivor knows."""

    names: list[bytes]
    transport: str
    can_remap: bool
    listener: bytes  # at which it would be the hub


class Member(NamedTuple):
    fields: dict[str, Any]
    site: Site
    name: bytes
    past: Past | None


class Meeting(NamedTuple):
    group: Group  # for the rest of the set-up
    roster: Roster
    sites: list[Site]
    transport: str  # that may be chosen
    newcomers: list[int]
    hub: Hub | None  # if they replace ranks


@contextlib.contextmanager
def meet(
    group: Group, settings: CommSettings, brought: tuple[Roster, Transport] | None = None
) -> Iterator[Meeting]:
    """Collective. Every refusal is made by all ranks."""
    own: list[socket.socket] = [brought[0].own] if brought else []
    listeners: list[socket.socket] = []

    def introduce() -> Member:
        past = None
        if brought:
            listeners.append(closing.enter_context(sockets.new_listener(group.size)))
            roster, transport = brought
            past = Past(
                roster.names, transport.name, transport.can_remap, listeners[0].getsockname()
            )
        else:
            own.append(on_failure.enter_context(sockets.new_presence()))
        site = Site.here(settings.device)
        return Member(settings.shared_fields(), site, own[0].getsockname(), past)

    with contextlib.ExitStack() as closing, contextlib.ExitStack() as on_failure:
        members = group.share(introduce)
        _require_all_introduced(members)
        _require_agreement([member.fields for member in members])
        sites, names = [member.site for member in members], [member.name for member in members]
        newcomers = [rank for rank, member in enumerate(members) if not member.past]
        transport, hub = settings.transport, None
        if survivors := {rank: each.past for rank, each in enumerate(members) if each.past}:
            first, past = min(survivors.items())
            _require_same_past(survivors)
            transport = past.transport
        if survivors and newcomers:
            _require_one_host(past, sites)
            hub = Hub(group.rank, group.size, first, max(settings.timeout, _LEAST_PATIENCE))
            closing.callback(hub.close)
            if group.rank == first:
                hub.accept(listeners[0], names)
            else:
                hub.connect(past.listener)
            group = Group(group.rank, group.size, hub.all_gather)
            _require_gone(group, {rank: past.names[rank] for rank in newcomers})
        yield Meeting(group, Roster(own[0], names), sites, transport, newcomers, hub)
        on_failure.pop_all()


def _require_all_introduced(members: list[Any]) -> None:
    if others := [rank for rank, member in enumerate(members) if not isinstance(member, Member)]:
        raise Error(
            f"{name_ranks(others)} made another collective call on the group, such as shard()",
            fix="call Buffer(group, ...) or reset(group) on all ranks at the same point",
        )


def _require_agreement(fields_by_rank: list[dict[str, Any]]) -> None:
    for field in fields_by_rank[0]:
        ranks_by_value: dict[str, list[int]] = {}
        for rank, fields in enumerate(fields_by_rank):
            ranks_by_value.setdefault(repr(fields.get(field)), []).append(rank)
        if len(ranks_by_value) > 1:
            views = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
            problem = f"{field} is {' but '.join(views)}"
            raise ConfigMismatch(problem, field, fix="it must be the same on every rank")


def _require_same_past(survivors: dict[int, Past]) -> None:
    first, past = min(survivors.items())
    if others := [rank for rank, theirs in survivors.items() if theirs.names != past.names]:
        raise Error(
            f"rank {first} and {name_ranks(others)} called reset(group) on buffers that were not "
            "made together",
            fix="reset buffers in the same order on all ranks",
        )


def _require_one_host(past: Past, sites: list[Site]) -> None:
    if not past.can_remap:
        fix = 'go on with on_timeout="mask", or restart the job. On one host, "ipc" and "shm" can'
        raise UnusableTransport.of("transport", past.transport, "cannot replace a rank", fix)
    if distance := distant_rank(sites):
        reason = f"cannot connect the newcomers, as {distance}"
        raise UnusableTransport.of(
            "transport", past.transport, reason, "start them beside the others"
        )


def _require_gone(group: Group, replaced: dict[int, bytes]) -> None:
    """A process that had only stalled could wake, and write where its successor does."""
    seen = group.share(lambda: [rank for rank, name in replaced.items() if sockets.is_held(name)])
    if alive := sorted({rank for ranks in seen for rank in ranks}):
        raise Error(
            f"the process that was {name_ranks(alive)} still has its buffer, and could write to "
            "the others' heaps",
            fix="end it and any that it has forked, or readmit it with reset()",
        )
