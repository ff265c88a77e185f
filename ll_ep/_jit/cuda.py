"""The CUDA runtime: loads the kernels through the driver and launches them on torch's stream."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._devices import arch_of
from .._errors import Error
from . import nvrtc
from .base import Kernel, Program
from .gpu import GpuRuntime

from cuda.bindings import driver  # isort: skip (nvrtc explains a missing package)

_LAUNCH_CONFIG = "7I4xQQI4x"  # CUlaunchConfig
_SEMAPHORE_BYTES = 64  # at least a sem_t
_NO_CONTEXT = int(driver.CUresult.CUDA_ERROR_INVALID_CONTEXT)


@functools.cache
def _libcuda() -> ctypes.CDLL:
    """For the calls that every dispatch makes: cuda-python's wrappers take microseconds each."""
    return ctypes.CDLL("libcuda.so.1")


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if outcome[0]:
        raise Error(f"the CUDA driver reported {outcome[0].name}")
    return outcome[1] if len(outcome) > 1 else None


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


class _Threshold(ctypes.Structure):
    _fields_ = (("count", ctypes.c_void_p), ("least", ctypes.c_uint32))


@functools.cache
def _choose_branch(device: torch.device) -> int:
    """The kernel of csrc/branch.cpp, in the current context."""
    module = checked(driver.cuModuleLoadData(nvrtc.build_branch(arch_of(device))))
    return int(checked(driver.cuModuleGetFunction(module, b"choose_branch")))


class CudaRuntime(GpuRuntime):
    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(device)
        cubin = nvrtc.build(program, arch_of(device)).read_bytes()
        self._context = primary_context(device)
        with current(self._context):
            self._module = checked(driver.cuModuleLoadData(cubin))
        self._events: list[ctypes.c_void_p] = []
        self.module = int(self._module)
        self._has_early_start = torch.cuda.get_device_capability(device) >= (9, 0)
        self._attribute = driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        self._attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._attribute.value.programmaticStreamSerializationAllowed = 1

    def kernel(self, name: str, me: Any) -> Kernel:
        with current(self._context):
            function = int(checked(driver.cuModuleGetFunction(self._module, name.encode())))
        return self._launcher(function, me)

    def _launcher(self, function: int, me: Any) -> Kernel:
        # One buffer holds the launch's configuration, and then the addresses of the two parameters.
        fields = struct.Struct(f"{_LAUNCH_CONFIG}QQ")
        packed = ctypes.create_string_buffer(fields.size)
        address_of, pack = ctypes.addressof, functools.partial(fields.pack_into, packed, 0)
        config = address_of(packed)
        parameters = config + struct.calcsize(_LAUNCH_CONFIG)
        pointers = (*map(ctypes.c_void_p, (config, function, parameters)), None)
        attribute, has_early_start = self._attribute.getPtr(), self._has_early_start
        launch_packed = functools.partial(_libcuda().cuLaunchKernelEx, *pointers)
        current_device, index = torch._C._cuda_getDevice, self._index

        def launch(blocks: int, threads: int, stream: int, alone: bool, arguments: Any) -> None:
            # A kernel that starts early holds room that a rank sharing the GPU may be waiting for.
            attributes = alone and has_early_start
            first, second = address_of(me), address_of(arguments)
            pack(blocks, 1, 1, threads, 1, 1, 0, stream, attribute, attributes, first, second)
            # `_call` would do all this, in half a microsecond more.
            if status := launch_packed() if current_device() == index else _NO_CONTEXT:
                self._try_again(status, launch_packed)

        return launch

    def _call(self, function: Any, *arguments: Any) -> None:
        """The calling thread may be on another GPU, or not have used any."""
        is_here = torch._C._cuda_getDevice() == self._index
        if status := function(*arguments) if is_here else _NO_CONTEXT:
            self._try_again(status, function, *arguments)

    def _try_again(self, status: int, function: Any, *arguments: Any) -> None:
        if status == _NO_CONTEXT:
            with current(self._context):
                status = function(*arguments)
        if status:
            checked((driver.CUresult(status),))

    def capture(self, stream: int) -> int:
        if stream == 0 or not checked(driver.cuStreamIsCapturing(stream)):
            return 0
        return 1 + int(driver.cuStreamGetCaptureInfo(stream)[2] or 0)

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """The graph and its executables hold an object whose destructor posts a semaphore. That has
        to be a C function: the driver's thread must never wait for the interpreter."""
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(semaphore, 0, 0)
        graph = ctypes.c_void_p(int(driver.cuStreamGetCaptureInfo(stream)[3]))
        token, cuda = ctypes.c_void_p(), _libcuda()
        no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        self._call(
            cuda.cuUserObjectCreate, ctypes.byref(token), semaphore, libc.sem_post, 1, no_sync
        )
        self._call(cuda.cuGraphRetainUserObject, graph, token, 1, move)

        def is_alive() -> bool:
            if semaphore and libc.sem_trywait(semaphore) == 0:
                libc.free(semaphore)
                semaphore.value = None
            return bool(semaphore)

        return is_alive

    @contextlib.contextmanager
    def branch(self, stream: int, count: int, least: int) -> Iterator[int]:
        """It is a conditional node, whose body is captured on a stream of its own."""
        graph = driver.cuStreamGetCaptureInfo(stream)[3]
        with current(self._context):
            condition = checked(driver.cuGraphConditionalHandleCreate(graph, self._context, 0, 0))
            choose = self._launcher(_choose_branch(self.device), ctypes.c_uint64(int(condition)))
            choose(1, 1, stream, True, _Threshold(count, least))
            body = self._add_conditional_node(stream, condition)
            side = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(driver.cuStreamBeginCaptureToGraph(side, body, None, None, 0, relaxed))
        try:
            yield int(side)
        finally:
            with current(self._context):
                ended = driver.cuStreamEndCapture(side)
                driver.cuStreamDestroy(side)
        checked(ended)

    def _add_conditional_node(self, stream: int, condition: Any) -> Any:
        """Puts it after the kernel that `stream` has just captured, and returns its body. These
        calls of cuda-python changed their arguments with CUDA 13, and the driver's did not."""
        graph, (kernel,) = driver.cuStreamGetCaptureInfo(stream)[3:5]
        node = driver.CUgraphNodeParams()
        node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
        node.conditional.handle = condition
        node.conditional.ctx = self._context
        node.conditional.size = 1
        pointer, one, cuda = ctypes.c_void_p, ctypes.c_size_t(1), _libcuda()
        added, after = ctypes.byref(pointer()), ctypes.byref(pointer(int(kernel)))
        self._call(
            cuda.cuGraphAddNode, added, pointer(int(graph)), after, one, pointer(node.getPtr())
        )
        flags = driver.CUstreamUpdateCaptureDependencies_flags
        replace = int(flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        self._call(cuda.cuStreamUpdateCaptureDependencies, pointer(stream), added, one, replace)
        return node.conditional.phGraph_out[0]

    def new_event(self) -> ctypes.c_void_p:
        with current(self._context):
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._events.append(ctypes.c_void_p(int(event)))
        return self._events[-1]

    def mark(self, event: Any, stream: int) -> None:
        self._call(_libcuda().cuEventRecord, event, ctypes.c_void_p(stream))

    def follow(self, event: Any, stream: int) -> None:
        self._call(_libcuda().cuStreamWaitEvent, ctypes.c_void_p(stream), event, 0)

    def unload(self) -> None:
        for event in self._events:
            self._call(_libcuda().cuEventDestroy_v2, event)
        self._call(_libcuda().cuModuleUnload, ctypes.c_void_p(self.module))
