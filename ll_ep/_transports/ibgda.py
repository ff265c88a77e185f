"""Lets the kernels post to IBGDA's queues themselves, through csrc/transport/ibgda.h."""

import ctypes
import secrets
from typing import Any

import torch

from .._devices import arch_of
from .._errors import Error

# The releases whose source has been compared with csrc/transport/mlx5.h. Set-up compares the
# entries anyway, but it cannot see how a release locks a queue or rings its doorbell.
KNOWN_RELEASES = [(3, minor) for minor in range(4, 10)]
PATIENCE_SECONDS = 40  # for all trial puts together. It outlasts a NIC's retries


def is_known(version: str) -> bool:
    return tuple(version.split(".")[:2]) in [tuple(map(str, known)) for known in KNOWN_RELEASES]


class Setup:
    """The loaded csrc/transport/ibgda_setup.cpp. The GPU's context must be the current one."""

    def __init__(self, device: torch.device, nvshmem: Any) -> None:
        from .._jit import nvrtc
        from .._jit.cuda import checked, driver

        self._device, self._nvshmem = device, nvshmem
        cubin = nvrtc.build_ibgda_setup(arch_of(device)).read_bytes()
        self._module = checked(driver.cuModuleLoadData(cubin))
        self.link_bytes = int.from_bytes(self._read("link_bytes"), "little")  # for each PE

    def unload(self) -> None:
        from .._jit.cuda import driver

        driver.cuModuleUnload(self._module)

    def connect(self, address: int, nbytes: int, pes: list[int]) -> str | None:
        """Fills in and proves the links below a heap, or says why they cannot be used."""
        from .._jit.cuda import checked, driver

        if status := self._nvshmem.cumodule_init(int(self._module)):
            raise Error(f"NVSHMEM could not initialise a kernel (status {status})")
        try:
            kernel = checked(driver.cuModuleGetFunction(self._module, b"set_up_links"))
            values = (address, nbytes, secrets.randbits(63), int(PATIENCE_SECONDS * 1e9))
            arguments = (values, (ctypes.c_uint64,) * len(values))
            stream = torch.cuda.current_stream(self._device).cuda_stream
            checked(driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, arguments, 0))
            checked(driver.cuStreamSynchronize(stream))
        finally:
            self._nvshmem.cumodule_finalize(int(self._module))
        if (pe := int.from_bytes(self._read("unreachable_pe"), "little", signed=True)) >= 0:
            raise Error(
                f"a trial put over IBGDA did not reach rank {pes.index(pe)}; check the network "
                "with NVSHMEM_DEBUG=INFO, or set NVSHMEM_IB_ENABLE_IBGDA=0 to use the proxy thread"
            )
        return self._read("obstacle").rstrip(b"\0").decode() or None

    def _read(self, variable: str) -> bytes:
        from .._jit.cuda import checked, driver

        found = driver.cuModuleGetGlobal(self._module, variable.encode())
        address, value = checked(found), ctypes.create_string_buffer(found[2])
        checked(driver.cuMemcpyDtoH(ctypes.addressof(value), address, len(value)))
        return value.raw
