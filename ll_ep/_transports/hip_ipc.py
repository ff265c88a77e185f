"""AMD's GPUs of one host, without rocSHMEM."""

import contextlib
import functools

import torch

from .._abi.shape import round_up
from .._errors import Error, HeapTooLarge
from .._jit.hip_api import CONSTANTS, IpcHandle, call, get
from . import gpus
from .one_host import Mapping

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

    def _create(self, nbytes: int) -> Mapping:
        with torch.cuda.device(self.device), contextlib.ExitStack() as held:
            address = self._malloc(nbytes)
            held.callback(call, "hipFree", address)
            handle = bytes(get("hipIpcGetMemHandle", address))
            memory = gpus.as_tensor(address, nbytes, self.device, held.pop_all().close)
        return Mapping(address, memory, handle)

    def _map_others(self, nbytes: int, mappings: dict[int, Mapping]) -> None:
        def open_all() -> None:
            flags = CONSTANTS["hipIpcMemLazyEnablePeerAccess"]
            for rank, handle in enumerate(map(IpcHandle.from_buffer_copy, handles)):
                if rank not in mappings:
                    address = get("hipIpcOpenMemHandle", handle, flags)
                    close = functools.partial(call, "hipIpcCloseMemHandle", address)
                    mappings[rank] = Mapping(address).undone_by(close)

        handles = self.group.all_gather(mappings[self.group.rank].handle)
        with torch.cuda.device(self.device):
            self.group.attempt(open_all)
