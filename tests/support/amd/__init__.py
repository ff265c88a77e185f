"""A pretended AMD GPU: stand-ins for HIP and rocSHMEM, and the real kernels emulated on the CPU."""

import contextlib
import ctypes
import importlib.util
import mmap
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ll_ep
from ll_ep._jit import amdgpu, cache
from ll_ep._jit.base import compile_with
from ll_ep._transports import gpus

HERE, CLANG = Path(__file__).parent, "clang++-22"
_TRITON = importlib.util.find_spec("triton")  # its wheel holds HIP's headers
HIP_FLAGS = _TRITON and [
    "-D__HIP_PLATFORM_AMD__",
    f"-I{Path(_TRITON.origin).parent}/backends/amd/include",
]
needs_tools = pytest.mark.skipif(
    not (shutil.which(CLANG) and shutil.which("ld.lld-22") and _TRITON),
    reason="clang-22, lld-22 or Triton is not installed",
)
_SOURCES = [path.read_text() for path in sorted([*HERE.rglob("*.h"), *HERE.rglob("*.cpp")])]


def _hip_library():
    def compile_():
        command = [CLANG, "-shared", "-fPIC", *HIP_FLAGS, HERE / "hip_library.cpp", "-o", "-"]
        return subprocess.run([*command, "-fuse-ld=lld"], stdout=subprocess.PIPE, check=True).stdout

    path = cache.fetch(_SOURCES, "", compile_)
    named = cache.fetch([], "", bytes, path.with_suffix(".d")).with_name("libamdhip64.so")
    with cache.locked(named):
        named.exists() or shutil.copy(path, named)
    library = ctypes.CDLL(str(named))
    library.logged_calls.restype = ctypes.c_char_p
    return library


def _emulation(program, wave):
    """What stands for a code object: a file with the path of a library for this processor."""
    config = program.config("hip").replace("platform/hip.h", "platform/emulated.h")

    def compile_():
        with tempfile.TemporaryDirectory() as folder:
            platform = (program.csrc / "platform/hip.h").read_text()
            Path(folder, "platform").mkdir()
            Path(folder, "platform/hip.h").write_text(
                platform.replace("WAVE = 64", f"WAVE = {wave}")
            )
            flags = "-std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -ffp-contract=off -mf16c"
            flags += f" -U_FORTIFY_SOURCE -DEMULATED_WAVE={wave} -Dalways_inline="
            return compile_with(
                [CLANG, *flags.split(), f"-I{folder}", f"-I{HERE}"], program, config
            )

    library = cache.fetch([config, str(wave), *program.sources(), *_SOURCES], ".so", compile_)
    return cache.fetch([str(library)], ".path", lambda: bytes(library) + b"\0")


def _as_tensor(address, nbytes, device, release):
    raw = (ctypes.c_char * nbytes).from_address(address)
    weakref.finalize(raw, release).atexit = False
    return torch.frombuffer(raw, dtype=torch.uint8)


def pretend(arch, wave=64):
    """From now on this process takes the CPU for an AMD GPU. Returns a reader of HIP's calls."""
    library = _hip_library()
    for name, module in list(sys.modules.items()):
        if name.startswith("ll_ep") and hasattr(module, "platform_of"):
            module.platform_of = lambda device: "hip"
    properties = SimpleNamespace(gcnArchName=f"{arch}:sramecc+:xnack-", multi_processor_count=5)
    torch.cuda.get_device_properties = lambda device: properties
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.synchronize = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    runtime = ll_ep._jit.hip.HipRuntime
    runtime.wave, runtime._index = wave, property(lambda self: 0, lambda self, index: None)
    amdgpu.build = lambda program, arch: _emulation(program, wave)
    gpus.as_tensor, gpus._visible_index = _as_tensor, lambda site: 0
    gpus.unreachable_peer = lambda *place, **doubt: None
    return lambda: library.logged_calls().decode().split()


class Rocshmem:
    """Stands in for rocshmem4py on a network: no peer is mapped. Its calls go to `log`."""

    HEAP = 2**24

    def __init__(self, folder):
        self.folder, self.log, self.pe, self.pes, self.used = folder, [], -1, -1, 0
        sys.modules["rocshmem4py"] = self
        torch.cuda.synchronize = lambda: self.log.append("synchronize")

    def rocshmem_my_pe(self):
        return self.pe

    def rocshmem_n_pes(self):
        return self.pes

    def rocshmem_get_uniqueid(self):
        self.log.append("get_uniqueid")
        return bytes(self.folder).rjust(128, b"\0")

    def rocshmem_init_attr(self, rank, ranks, unique):
        self.log.append("init_attr")
        assert len(unique) == 128 and self.pes == -1
        with Path(unique.lstrip(b"\0").decode(), "heaps").open("a+b") as file:
            file.truncate(ranks * self.HEAP)
            self.memory = mmap.mmap(file.fileno(), 0)
        self.pe, self.pes = rank, ranks
        self.distances = (ctypes.c_long * ranks)(*[(pe - rank) * self.HEAP for pe in range(ranks)])

    def rocshmem_align(self, alignment, nbytes):
        self.log.append("align")
        dist.barrier()
        start = -(-self.used // alignment) * alignment
        if start + nbytes > self.HEAP:
            raise RuntimeError("rocshmem_align failed")
        self.used = start + nbytes
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory, self.pe * self.HEAP + start))

    def rocshmem_free(self, address):
        self.log.append("free")
        dist.barrier()

    def rocshmem_ptr(self, address, pe):
        return 0

    def rocshmem_hipmodule_init(self, module, stream=0):
        self.log.append("hipmodule_init")
        context = ctypes.c_void_p.in_dll(ctypes.CDLL("", handle=module), "ROCSHMEM_CTX_DEFAULT")
        context.value = ctypes.addressof(self.distances)
        return 0
