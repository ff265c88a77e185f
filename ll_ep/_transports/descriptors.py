"""Passes file descriptors between the ranks of one host.

Memory shared this way has no name: nobody else can open it, it outlives a rank that dies while
peers have it mapped, and it vanishes with the last of them.
"""

import os
import secrets
import socket
import struct
from collections.abc import Callable

from .._errors import Error
from .._groups import Group

_PATIENCE_SECONDS = 30
_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")


def exchange(group: Group, descriptor: int, use: Callable[[int, int], None]) -> None:
    """Collective: calls `use(rank, descriptor)` with the descriptor of each rank."""
    with _new_socket() as listener:
        # The abstract namespace leaves no file behind.
        name = f"\0ll_ep-{secrets.token_hex(16)}"

        def listen() -> str:
            listener.bind(name)
            listener.listen(group.size)
            return name

        def trade() -> None:
            use(group.rank, descriptor)
            # Alternating keeps few descriptors in flight, which the kernel limits.
            for shift in range(1, group.size):
                _send(names[(group.rank + shift) % group.size], group.rank, descriptor)
                _receive(listener, use)

        names = group.share(listen)
        group.attempt(trade)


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
        raise Error("a peer's memory did not arrive; if no rank has died, raise `ulimit -n`")
    try:
        use(_RANK.unpack(message)[0], descriptors[0])
    finally:
        os.close(descriptors[0])
