"""Passes file descriptors between the ranks of one host.

Memory shared this way has no name: nobody else can open it, it outlives a rank that dies while
peers have it mapped, and it vanishes with the last of them.
"""

import contextlib
import functools
import os
import secrets
import socket
import struct
from collections.abc import Callable

from .._errors import Error
from .._groups import Group

_PATIENCE_SECONDS = 30
_MOST_IN_FLIGHT = 256  # over all ranks: the kernel counts them against `ulimit -n`
_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")


def exchange(group: Group, descriptor: int, use: Callable[[int, int], None]) -> None:
    """Collective: calls `use(rank, descriptor)` with the descriptor of each rank."""
    # The abstract namespace leaves no file behind.
    name = f"\0ll_ep-{secrets.token_hex(16)}"

    def listen() -> socket.socket:
        use(group.rank, descriptor)
        listener = cleanup.enter_context(_new_socket())
        listener.bind(name)
        listener.listen(group.size)
        return listener

    def send_to(shifts: range) -> None:
        for shift in shifts:
            _send(names[(group.rank + shift) % group.size], group.rank, descriptor)

    def receive_from(shifts: range) -> None:
        for _ in shifts:
            _receive(listener, use)

    with contextlib.ExitStack() as cleanup:
        listener, names = group.attempt(listen), group.all_gather(name)
        batch = max(1, _MOST_IN_FLIGHT // group.size)
        for first in range(1, group.size, batch):
            # Ranks meet in between, so none waits for a descriptor that a peer failed to send.
            shifts = range(first, min(first + batch, group.size))
            group.attempt(functools.partial(send_to, shifts))
            group.attempt(functools.partial(receive_from, shifts))


def _new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.settimeout(_PATIENCE_SECONDS)
    return connection


def _is_same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)[1] == os.geteuid()


def _send(name: str, rank: int, descriptor: int) -> None:
    with _new_socket() as connection:
        connection.connect(name)
        if not _is_same_user(connection):
            raise Error("a peer's socket belongs to another user; run all ranks as one user")
        socket.send_fds(connection, [_RANK.pack(rank)], [descriptor])


def _receive(listener: socket.socket, use: Callable[[int, int], None]) -> None:
    while not _is_same_user(connection := listener.accept()[0]):
        connection.close()
    with connection:
        connection.settimeout(_PATIENCE_SECONDS)
        message, descriptors, _, _ = socket.recv_fds(connection, _RANK.size, 1)
    if not descriptors:
        raise Error("a peer's memory was dropped, with too many open files; raise `ulimit -n`")
    try:
        use(_RANK.unpack(message)[0], descriptors[0])
    finally:
        os.close(descriptors[0])
