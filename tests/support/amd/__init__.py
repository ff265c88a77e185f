"""A pretended AMD GPU: a stand-in for HIP, which runs the real code objects in an interpreter."""

import contextlib
import ctypes
import functools
import importlib.util
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ll_ep
from ll_ep._jit import cache
from ll_ep._transports import gpus

HERE, CLANG = Path(__file__).parent, "clang++-22"
_TRITON = importlib.util.find_spec("triton")  # its wheel holds HIP's headers
HIP_FLAGS = _TRITON and [
    "-D__HIP_PLATFORM_AMD__",
    f"-I{Path(_TRITON.origin).parent}/backends/amd/include",
]
_TOOLS = (CLANG, "ld.lld-22", "llvm-objdump-22", "llvm-readelf-22")
needs_tools = pytest.mark.skipif(
    not (all(map(shutil.which, _TOOLS)) and _TRITON),
    reason="clang-22, lld-22, llvm-22 or Triton is not installed",
)


def compiled(source, *flags):
    """The path of what clang makes of a file in this folder."""
    sources = [path.read_text() for path in sorted([*HERE.rglob("*.h"), *HERE.rglob("*.cpp")])]
    command = [CLANG, *flags, HERE / source, "-o", "-"]
    return cache.fetch([source, *flags, *sources], "", lambda: subprocess.check_output(command))


@functools.cache
def hip():
    """Loads the stand-in, under the name by which ll_ep looks for HIP among the loaded files."""
    flags = "-std=c++20 -O2 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fuse-ld=lld"
    path = compiled("hip_library.cpp", *flags.split(), *HIP_FLAGS)
    named = path.with_suffix(".d") / "libamdhip64.so"
    with cache.locked(named):
        named.exists() or shutil.copy(path, named)
    library = ctypes.CDLL(str(named))
    library.logged_calls.restype = library.logged_kernels.restype = ctypes.c_char_p
    return library


def calls():
    """The names of HIP's functions that this process has called, in order."""
    return hip().logged_calls().decode().split()


def kernels_run():
    return {name.removeprefix("ll_ep_") for name in hip().logged_kernels().decode().split()}


def trust_barriers_of(kernel):
    hip().trust_barriers_of(f"ll_ep_{kernel}".encode())


def _as_tensor(address, nbytes, device, release):
    raw = (ctypes.c_char * nbytes).from_address(address)
    weakref.finalize(raw, release).atexit = False
    return torch.frombuffer(raw, dtype=torch.uint8)


def pretend(arch):
    """From now on this process takes the CPU for an AMD GPU."""
    hip()
    for name, module in list(sys.modules.items()):
        if name.startswith("ll_ep") and hasattr(module, "platform_of"):
            module.platform_of = lambda device: "hip"
    properties = SimpleNamespace(gcnArchName=f"{arch}:sramecc+:xnack-", multi_processor_count=5)
    torch.cuda.get_device_properties = lambda device: properties
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.synchronize = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    ll_ep._jit.hip.HipRuntime._index = property(lambda self: 0, lambda self, index: None)
    gpus.as_tensor, gpus._visible_index = _as_tensor, lambda site: 0
    gpus.unreachable_peer = lambda *place, **doubt: None
