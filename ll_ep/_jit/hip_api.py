"""The calls that are made to HIP's library. A test compares them with its headers."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

from .._errors import Error


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


CONSTANTS = {
    "hipDeviceAttributeWallClockRate": 10017,
    "hipDeviceMallocFinegrained": 1,
    "hipDeviceMallocUncached": 3,
    "hipEventDisableTiming": 2,
    "hipIpcMemLazyEnablePeerAccess": 1,
}
# Each returns a status. Those whose first argument is a POINTER give their result there.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "hipModuleLoadData": (POINTER(c_void_p), c_char_p),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipEventCreateWithFlags": (POINTER(c_void_p), c_uint),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventDestroy": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipStreamGetCaptureInfo": (c_void_p, POINTER(c_int), POINTER(c_ulonglong)),
    "hipExtMallocWithFlags": (POINTER(c_void_p), c_size_t, c_uint),
    "hipFree": (c_void_p,),
    "hipIpcGetMemHandle": (POINTER(IpcHandle), c_void_p),
    "hipIpcOpenMemHandle": (POINTER(c_void_p), IpcHandle, c_uint),
    "hipIpcCloseMemHandle": (c_void_p,),
    "hipGetLastError": (),
}


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded. Another one would know nothing of its streams."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    paths = (line.split(maxsplit=5)[-1] for line in mappings if "/libamdhip64.so" in line)
    if (path := next(paths, None)) is None:
        raise Error("this process has not loaded libamdhip64; install PyTorch for ROCm")
    library = ctypes.CDLL(path)
    for name, arguments in SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    library.hipGetErrorName.restype = c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        _library().hipGetLastError()  # or PyTorch would take the failure for its own
        raise Error(f"{name} reported {_library().hipGetErrorName(status).decode()}")


def get(name: str, *arguments: Any) -> Any:
    """The result of a call that has one."""
    result = SIGNATURES[name][0]._type_()
    call(name, result, *arguments)
    return getattr(result, "value", result)
