"""Passes file descriptors between the ranks of one host.

Memory shared this way has no name: nobody else can open it, it outlives a rank that dies while
peers have it mapped, and it vanishes with the last of them.
"""

import contextlib
import functools
import os
import socket
import struct
from collections.abc import Callable

from .._errors import Error
from .._groups import Group
from . import sockets

_MOST_IN_FLIGHT = 256  # over all ranks: the kernel counts them against `ulimit -n`
_RANK = struct.Struct("i")


def exchange(group: Group, descriptor: int, use: Callable[[int, int], None]) -> None:
    """Collective: calls `use(rank, descriptor)` with the descriptor of each other rank."""

    def send_to(shifts: range) -> None:
        for shift in shifts:
            with sockets.connect(names[(group.rank + shift) % group.size]) as connection:
                socket.send_fds(connection, [_RANK.pack(group.rank)], [descriptor])

    def receive_from(shifts: range) -> None:
        for _ in shifts:
            _receive(listener, use)

    with contextlib.ExitStack() as cleanup:
        listener = group.attempt(lambda: cleanup.enter_context(sockets.new_listener(group.size)))
        names = group.all_gather(listener.getsockname())
        batch = max(1, _MOST_IN_FLIGHT // group.size)
        for first in range(1, group.size, batch):
            # Ranks meet in between, so none waits for a descriptor that a peer failed to send.
            shifts = range(first, min(first + batch, group.size))
            group.attempt(functools.partial(send_to, shifts))
            group.attempt(functools.partial(receive_from, shifts))


def _receive(listener: socket.socket, use: Callable[[int, int], None]) -> None:
    with sockets.accept(listener) as connection:
        message, descriptors, _, _ = socket.recv_fds(connection, _RANK.size, 1)
    if not descriptors:
        raise Error("a peer's memory was dropped, with too many open files; raise `ulimit -n`")
    try:
        use(_RANK.unpack(message)[0], descriptors[0])
    finally:
        os.close(descriptors[0])
