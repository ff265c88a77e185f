"""The HIP runtime: loads the kernels on an AMD GPU and launches them on torch's stream."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from .._devices import arch_of
from .._errors import Error
from . import amdgpu
from .base import Kernel, Program
from .gpu import GpuRuntime
from .hip_api import CONSTANTS, call, get

_CLOCK_KHZ = 100_000  # as csrc/platform/hip.h takes it to be


class HipRuntime(GpuRuntime):
    wave = 64

    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(device)
        # HIP may read the image for as long as the module is loaded.
        self._image = amdgpu.build(program, arch_of(device)).read_bytes()
        rate = get(
            "hipDeviceGetAttribute", CONSTANTS["hipDeviceAttributeWallClockRate"], self._index
        )
        if rate != _CLOCK_KHZ:
            raise Error(f"the wall clock of {device} has {rate} kHz; timeouts need {_CLOCK_KHZ}")
        with torch.cuda.device(self._index):
            self.module = get("hipModuleLoadData", self._image)
        self._events: list[int] = []

    def _call(self, name: str, *arguments: Any) -> None:
        """The calling thread may be on another GPU."""
        with torch.cuda.device(self._index):
            call(name, *arguments)

    def kernel(self, name: str, me: Any) -> Kernel:
        with torch.cuda.device(self._index):
            function = get("hipModuleGetFunction", self.module, name.encode())

        def launch(blocks: int, threads: int, stream: int, alone: bool, arguments: Any) -> None:
            pointers = (ctypes.c_void_p * 2)(ctypes.addressof(me), ctypes.addressof(arguments))
            sizes = (blocks, 1, 1, threads, 1, 1, 0)
            self._call("hipModuleLaunchKernel", function, *sizes, stream, pointers, None)

        return launch

    def capture(self, stream: int) -> int:
        status, number = ctypes.c_int(), ctypes.c_ulonglong()
        if stream != 0:
            self._call("hipStreamGetCaptureInfo", stream, status, number)
        return 1 + number.value if status.value else 0

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """Nothing here tells when a graph is gone, and a replay must not find its heap freed."""
        return lambda: True

    def new_event(self) -> int:
        with torch.cuda.device(self._index):
            self._events.append(get("hipEventCreateWithFlags", CONSTANTS["hipEventDisableTiming"]))
        return self._events[-1]

    def mark(self, event: Any, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def follow(self, event: Any, stream: int) -> None:
        self._call("hipStreamWaitEvent", stream, event, 0)

    def unload(self) -> None:
        for event in self._events:
            self._call("hipEventDestroy", event)
        self._call("hipModuleUnload", self.module)
