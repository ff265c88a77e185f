"""Unix sockets between the ranks of one host. Their names are abstract, so no file stays behind."""

import os
import secrets
import socket
import struct

from .._errors import Error

PATIENCE_SECONDS = 30
_CREDENTIALS = struct.Struct("iII")


def _new_socket(kind: int = socket.SOCK_STREAM) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, kind)
    connection.settimeout(PATIENCE_SECONDS)
    return connection


def _is_same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)[1] == os.geteuid()


def _with_new_name(kind: int) -> socket.socket:
    named = _new_socket(kind)
    named.bind(f"\0ll_ep-{secrets.token_hex(16)}")
    return named


def new_listener(backlog: int) -> socket.socket:
    listener = _with_new_name(socket.SOCK_STREAM)
    listener.listen(backlog)
    return listener


def new_presence() -> socket.socket:
    """A socket that is there only for `is_held` to find. Nothing is ever read from it."""
    return _with_new_name(socket.SOCK_DGRAM)


def is_held(presence: bytes) -> bool:
    """Whether any process still has the socket of that name open."""
    with _new_socket(socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(presence)
        except ConnectionRefusedError:
            return False
    return True


def connect(name: bytes) -> socket.socket:
    connection = _new_socket()
    try:
        connection.connect(name)
        if not _is_same_user(connection):
            raise Error("a peer's socket belongs to another user; run all ranks as one user")
    except BaseException:
        connection.close()
        raise
    return connection


def accept(listener: socket.socket) -> socket.socket:
    """The next connection of this user's."""
    while not _is_same_user(connection := listener.accept()[0]):
        connection.close()
    connection.settimeout(PATIENCE_SECONDS)
    return connection
