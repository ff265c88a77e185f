"""CPU processes on one host, through anonymous shared memory."""

import contextlib
import ctypes
import mmap
import os

import torch

from . import descriptors
from .base import Heap, Transport
from .local import map_memory

_CLOSE_ON_EXEC = 1


def _anonymous_file() -> int:
    """Asks the C library: a Python that was built for an old one, as conda's is, lacks the call."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ll_ep", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Shm(Transport):
    name = "shm"

    def obstacle(self) -> str | None:
        return self.distant_peer()

    def allocate(self, nbytes: int) -> Heap:
        memories: dict[int, torch.Tensor] = {}

        def create() -> int:
            descriptor = _anonymous_file()
            cleanup.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
            return descriptor

        def map_(rank: int, descriptor: int) -> None:
            memories[rank] = map_memory(descriptor, nbytes, mmap.MAP_SHARED)

        with contextlib.ExitStack() as cleanup:
            descriptors.exchange(self.group, self.group.attempt(create), map_)
        addresses = [memories[rank].data_ptr() for rank in range(self.group.size)]
        return Heap(memories[self.group.rank], addresses, [0] * self.group.size, memories)
