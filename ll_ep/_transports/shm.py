"""CPU processes on one host, through anonymous shared memory."""

import contextlib
import ctypes
import mmap
import os

from . import descriptors
from .local import map_memory
from .one_host import Mapping, OneHost

_CLOSE_ON_EXEC = 1


def _anonymous_file() -> int:
    """Asks the C library: a Python that was built for an old one, as conda's is, lacks the call."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ll_ep", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Shm(OneHost):
    name = "shm"

    def _create(self, nbytes: int) -> Mapping:
        with contextlib.ExitStack() as held:
            descriptor = _anonymous_file()
            held.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
            memory = map_memory(descriptor, nbytes, mmap.MAP_SHARED)
            return Mapping(memory.data_ptr(), memory, descriptor).undone_by(held.pop_all().close)

    def _map_others(self, nbytes: int, mappings: dict[int, Mapping]) -> None:
        def map_(rank: int, descriptor: int) -> None:
            if rank not in mappings:
                memory = map_memory(descriptor, nbytes, mmap.MAP_SHARED)
                mappings[rank] = Mapping(memory.data_ptr(), memory)

        descriptors.exchange(self.group, mappings[self.group.rank].handle, map_)
