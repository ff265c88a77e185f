"""AMD's GPUs of one host, without rocSHMEM."""

import contextlib

import torch

from .._abi.shape import round_up
from .._errors import Error, HeapTooLarge
from .._jit.hip_api import CONSTANTS, IpcHandle, call, get
from . import gpus
from .base import Heap

_PAGE = 2**21  # smaller allocations share a page, and a handle covers all of it


class HipIpc(gpus.Ipc):
    def _malloc(self, nbytes: int) -> int:
        """Only these two kinds of memory show another GPU's stores to a running kernel."""
        for kind in ("hipDeviceMallocUncached", "hipDeviceMallocFinegrained"):
            try:
                return get("hipExtMallocWithFlags", round_up(nbytes, _PAGE), CONSTANTS[kind])
            except Error as error:
                failure = error
        raise HeapTooLarge.of(nbytes, self.device, failure)

    def allocate(self, nbytes: int) -> Heap:
        group, addresses = self.group, [0] * self.group.size

        def create() -> bytes:
            addresses[group.rank] = self._malloc(nbytes)
            held.callback(call, "hipFree", addresses[group.rank])
            return bytes(get("hipIpcGetMemHandle", addresses[group.rank]))

        def open_all(handles: list[bytes]) -> None:
            flags = CONSTANTS["hipIpcMemLazyEnablePeerAccess"]
            for rank, handle in enumerate(map(IpcHandle.from_buffer_copy, handles)):
                if rank != group.rank:
                    addresses[rank] = get("hipIpcOpenMemHandle", handle, flags)
                    held.callback(call, "hipIpcCloseMemHandle", addresses[rank])

        with torch.cuda.device(self.device), contextlib.ExitStack() as held:
            handles = group.share(create)
            group.attempt(lambda: open_all(handles))
            release = held.pop_all().close
        memory = gpus.as_tensor(addresses[group.rank], nbytes, self.device, release)
        return Heap(memory, addresses, [0] * group.size)
