"""The CUDA runtime: loads the kernels through the driver and launches them on torch's stream."""

import contextlib
import ctypes
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._errors import Error
from .._layout import KINDS
from . import nvrtc
from .base import Kernel, Program, Runtime

from cuda.bindings import driver  # isort: skip (nvrtc explains a missing package)


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if outcome[0]:
        raise Error(f"the CUDA driver reported {outcome[0].name}")
    return outcome[1] if len(outcome) > 1 else None


def arch_of(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def primary_context(device: torch.device) -> Any:
    torch.cuda.init()
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))


@contextlib.contextmanager
def current(context: Any) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class CudaRuntime(Runtime):
    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(device)
        cubin = nvrtc.build(program, arch_of(device)).read_bytes()
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._context = primary_context(device)
        with current(self._context):
            self._module = checked(driver.cuModuleLoadData(cubin))
            untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._events = [checked(driver.cuEventCreate(untimed)) for _ in KINDS]
        self.module = int(self._module)

    def _launch_config(self, early_start: bool) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if early_start and torch.cuda.get_device_capability(self.device) >= (9, 0):
            attribute = driver.CUlaunchAttribute()
            ids = driver.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def kernel(self, name: str, parameters: struct.Struct) -> Kernel:
        with current(self._context):
            function = checked(driver.cuModuleGetFunction(self._module, name.encode()))
        # A kernel that starts early holds room that a rank sharing the GPU may be waiting for.
        configs = [self._launch_config(early_start) for early_start in (False, True)]
        packed = ctypes.create_string_buffer(parameters.size)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(packed))

        def launch(blocks: int, threads: int, stream: int, alone: bool, *values: int) -> None:
            parameters.pack_into(packed, 0, *values)
            config = configs[alone]
            config.gridDimX, config.blockDimX, config.hStream = blocks, threads, stream
            self._call(driver.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)

        return launch

    def _call(self, function: Any, *arguments: Any) -> None:
        """The calling thread may be on another GPU, or not have used any."""
        if int(driver.cuCtxGetCurrent()[1]) == int(self._context):
            checked(function(*arguments))
        else:
            with current(self._context):
                checked(function(*arguments))

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def capture(self, stream: int) -> int:
        if stream == 0 or not checked(driver.cuStreamIsCapturing(stream)):
            return 0
        return 1 + int(driver.cuStreamGetCaptureInfo(stream)[2] or 0)

    def mark(self, event: int, stream: int) -> None:
        self._call(driver.cuEventRecord, self._events[event], stream)

    def follow(self, event: int, stream: int) -> None:
        self._call(driver.cuStreamWaitEvent, stream, self._events[event], 0)

    def keep(self, tensors: Sequence[torch.Tensor | None]) -> None:
        stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(stream)

    def synchronize(self) -> None:
        # Ctrl-C cannot interrupt the driver, so most of a long wait is spent here.
        stream, start = torch.cuda.current_stream(self.device), time.monotonic()
        while not stream.query():
            time.sleep(0 if time.monotonic() - start < 0.01 else 0.001)
        torch.cuda.synchronize(self.device)

    def unload(self) -> None:
        for event in self._events:
            self._call(driver.cuEventDestroy, event)
        self._call(driver.cuModuleUnload, self._module)
