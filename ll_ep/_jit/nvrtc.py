"""Compiles the kernels for an NVIDIA GPU. It needs no GPU, no driver and no nvcc."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Error
from . import cache, dump
from .base import Program

INSTALL = "install ll_ep with its cuda extra: pip install '.[cuda]' in a checkout"

try:
    from cuda import pathfinder
    from cuda.bindings import nvjitlink, nvrtc
except ImportError as error:
    raise Error(f"the GPU kernels need cuda-python ({error}); {INSTALL}") from error

_OPTIONS = ["-std=c++17", "-default-device", "--no-cache", "--ptxas-options=-v"]


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status:
        raise Error(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> str:
    try:
        return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    except RuntimeError as error:
        raise Error(f"the GPU kernels need NVRTC ({error}); {INSTALL}") from error


def headers(library: str) -> Path:
    folder = pathfinder.find_nvidia_header_directory(library)
    if not folder:
        raise Error(f"the put path needs the headers of {library}; {INSTALL}")
    return Path(folder)


def nvshmem_archive() -> Path:
    include = headers("nvshmem")
    # Wheels and tarballs keep it beside the headers; Debian's packages name a CUDA version.
    folders = [
        include.parent / "lib",
        include.parent / "lib64",
        *Path("/usr/lib").glob("*/nvshmem/13"),
    ]
    for folder in folders:
        if (folder / "libnvshmem_device.a").is_file():
            return folder / "libnvshmem_device.a"
    raise Error(f"libnvshmem_device.a was not found beside {include}; {INSTALL}")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: bytes  # with each kernel's registers and spills


def _output(unit: Any, kind: str) -> bytes:
    output = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(unit)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(unit, output))
    return output


def _compile(program: Program, config: str, options: list[str]) -> Compiled:
    source = (program.csrc / "kernels.cpp").read_bytes()
    unit = _checked(
        nvrtc.nvrtcCreateProgram(source, b"kernels.cpp", 1, [config.encode()], [b"config.h"])
    )
    try:
        encoded = [option.encode() for option in [*options, f"-I{program.csrc}"]]
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(encoded), encoded)
        log = _output(unit, "ProgramLog").replace(b"\0", b"")
        if status:
            raise Error(f"NVRTC {version()} failed with {' '.join(options)}:\n{log.decode()}")
        return Compiled(_output(unit, "CUBIN"), _output(unit, "PTX")[:-1], log)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _link_nvshmem(cubin: bytes, arch: str) -> bytes:
    linker = nvjitlink.create(1, [f"-arch={arch}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.CUBIN, cubin, len(cubin), "kernels")
        nvjitlink.add_file(linker, nvjitlink.InputType.LIBRARY, str(nvshmem_archive()))
        nvjitlink.complete(linker)
        linked = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, linked)
        return bytes(linked)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise Error(f"linking NVSHMEM for {arch} failed: {error}\n{log.decode()}") from error
    finally:
        nvjitlink.destroy(linker)


def build(program: Program, arch: str, directory: Path | None = None) -> Path:
    if not (match := re.fullmatch(r"sm_(\d+)", arch)) or int(match[1]) < 80:
        raise ValueError(f"arch={arch!r} is not supported; name sm_80 or a later one, as in sm_90")
    linked = program.library == "nvshmem"
    config = program.config("cuda")
    options = [*_OPTIONS, f"-arch={arch}"]
    inputs = [version(), *options, config, *program.sources()]
    if linked:
        inputs += [file.read_text() for file in sorted(headers("nvshmem").rglob("*version*.h"))]

    @functools.cache
    def compiled() -> Compiled:
        libraries = ("nvshmem", "cudart", "cccl")
        extra = ["-rdc=true", *(f"-I{headers(name)}" for name in libraries)] if linked else []
        return _compile(program, config, [*options, *extra])

    def cubin() -> bytes:
        return _link_nvshmem(compiled().cubin, arch) if linked else compiled().cubin

    dump.write(
        arch, config, lambda: {"kernels.ptx": compiled().ptx, "registers.txt": compiled().log}
    )
    return cache.fetch(inputs, f".{arch}.cubin", cubin, directory)
