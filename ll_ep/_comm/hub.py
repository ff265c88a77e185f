"""A group over the sockets of one host, for replacing ranks.

The caller's group will not do for that. If a member dies, its collective may succeed on some ranks
and fail on others, or with NCCL hang. Here one rank, the hub, collects all values and tells every
other the same outcome, and a closed socket shows a death at once.
"""

import contextlib
import socket
import time
from collections.abc import Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any

from .._errors import PeerFailed, name_ranks
from .._transports import sockets

_LOOK_SECONDS = 0.05  # between two looks at ranks that have yet to connect


class Hub:
    def __init__(self, rank: int, size: int, hub: int, patience: float) -> None:
        self._rank = rank
        self._size = size
        self._hub = hub
        self._patience = patience  # with a rank that is alive and silent
        self._links: dict[int, Connection] = {}
        self.dispensable: Collection[int] = ()  # ranks that the others go on without
        self.gone: list[int] = []

    def accept(self, listener: socket.socket, presences: Sequence[bytes]) -> None:
        """On the hub. A rank is there for as long as it holds the socket name in `presences`."""
        listener.settimeout(_LOOK_SECONDS)
        deadline = time.monotonic() + sockets.PATIENCE_SECONDS
        awaited = {*range(self._size)} - {self._rank}
        while awaited and time.monotonic() < deadline:
            try:
                link = _framed(sockets.accept(listener))
            except TimeoutError:
                awaited = {rank for rank in awaited if sockets.is_held(presences[rank])}
                continue
            if greeting := _receive(link, deadline):
                self._links[greeting[0]] = link
                awaited.discard(greeting[0])

    def connect(self, listener: bytes) -> None:
        """On every other rank."""
        with contextlib.suppress(OSError):  # the first collective reports it
            self._links[self._hub] = _framed(sockets.connect(listener))
            self._links[self._hub].send(self._rank)

    def all_gather(self, value: Any) -> list[Any]:
        """The hub's own value stands in for that of a dispensable rank that is gone."""
        values, self.gone = self._collect(value) if self._rank == self._hub else self._ask(value)
        if needed := [rank for rank in self.gone if rank not in self.dispensable]:
            raise left(needed)
        return values

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _collect(self, own: Any) -> tuple[list[Any], list[int]]:
        values, deadline = [own] * self._size, time.monotonic() + self._patience
        for rank, link in list(self._links.items()):
            if message := _receive(link, deadline):
                (values[rank],) = message
            else:
                self._links.pop(rank).close()
        gone = [rank for rank in range(self._size) if rank not in (*self._links, self._rank)]
        for link in self._links.values():
            with contextlib.suppress(OSError):  # the next collective reports it
                link.send((values, gone))
        return values, gone

    def _ask(self, own: Any) -> tuple[list[Any], list[int]]:
        if link := self._links.get(self._hub):
            with contextlib.suppress(OSError):
                link.send(own)
            # The hub may begin its own wait later than this rank does.
            if message := _receive(link, time.monotonic() + 2 * self._patience):
                return message[0]
        return [], [self._hub]


def left(ranks: Sequence[int]) -> PeerFailed:
    return PeerFailed(
        f"{name_ranks(ranks)} died or fell silent while ranks were being replaced",
        fix="call reset(group) again with a new group",
    )


def _framed(connection: socket.socket) -> Connection:
    connection.setblocking(True)
    return Connection(connection.detach())


def _receive(link: Connection, deadline: float) -> tuple[Any] | None:
    """The next value, or None if the other side is gone or too late."""
    with contextlib.suppress(EOFError, OSError):
        if link.poll(max(deadline - time.monotonic(), 0)):
            return (link.recv(),)
    return None
