"""Compiles the kernels for an NVIDIA GPU. It needs no GPU, no driver and no nvcc."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Error
from . import cache, dump, nvidia_files
from .base import CSRC, Program, sources_in
from .nvidia_files import INSTALL

try:
    from cuda.bindings import nvjitlink, nvrtc
except ImportError as error:
    raise Error(f"the GPU kernels need cuda-python ({error}); {INSTALL}") from error

_OPTIONS = ["-std=c++17", "-default-device", "--ptxas-options=-v"]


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


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: bytes  # with each kernel's registers and spills


def _output(unit: Any, kind: str) -> bytes:
    output = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(unit)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(unit, output))
    return output


def _compile(file: Path, config: str, options: list[str]) -> Compiled:
    return _compile_file(file.parent, file.name, {"config.h": config}, options)


def _compile_file(csrc: Path, source: str, headers: dict[str, str], options: list[str]) -> Compiled:
    """`headers` are the texts of those that no folder has."""
    names, texts = ([part.encode() for part in parts] for parts in (headers, headers.values()))
    text = (csrc / source).read_bytes()
    unit = _checked(nvrtc.nvrtcCreateProgram(text, source.encode(), len(names), texts, names))
    # From 12.9 on NVRTC has a cache of its own, and a hit there leaves the log empty.
    options = options + ["--no-cache"] * (tuple(map(int, version().split("."))) >= (12, 9))
    try:
        encoded = [option.encode() for option in [*options, f"-I{csrc}"]]
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(encoded), encoded)
        log = _output(unit, "ProgramLog").replace(b"\0", b"")
        if status:
            raise Error(f"NVRTC {version()} failed with {' '.join(options)}:\n{log.decode()}")
        return Compiled(_output(unit, "CUBIN"), _output(unit, "PTX")[:-1], log)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _link_nvshmem(cubin: bytes, archive: Path, arch: str) -> bytes:
    linker = nvjitlink.create(1, [f"-arch={arch}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.CUBIN, cubin, len(cubin), "kernels")
        nvjitlink.add_file(linker, nvjitlink.InputType.LIBRARY, str(archive))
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


def build_branch(arch: str) -> bytes:
    """It takes a fraction of a second, so it needs no place in the cache."""
    return _compile(CSRC / "branch.cpp", "", [f"-arch={arch}"]).cubin


def _target(arch: str, links_nvshmem: bool) -> str:
    if not (match := re.fullmatch(r"sm_(\d+)", arch)) or int(match[1]) < 80:
        raise ValueError(f"arch={arch!r} is not supported; name sm_80 or a later one, as in sm_90")
    # NVSHMEM's archive lacks variants such as sm_103. Code for sm_100 runs on those too.
    return f"{arch[:-1]}0" if links_nvshmem and int(match[1]) >= 100 else arch


def _options_for(nvshmem: nvidia_files.Nvshmem) -> list[str]:
    folders = [nvshmem.include, *map(nvidia_files.headers, ("cudart", "cccl"))]
    return ["-rdc=true", *(f"-I{folder}" for folder in folders)]


def build(program: Program, arch: str, directory: Path | None = None) -> Path:
    target = _target(arch, program.library == "nvshmem")
    nvshmem = nvidia_files.nvshmem() if program.library == "nvshmem" else None
    file, config = program.csrc / "kernels.cpp", program.config("cuda")
    options = [*_OPTIONS, f"-arch={target}"]
    inputs = [version(), *options, config, *program.sources(), nvshmem.version if nvshmem else ""]

    @functools.cache
    def compiled() -> Compiled:
        return _compile(file, config, options + (_options_for(nvshmem) if nvshmem else []))

    def cubin() -> bytes:
        own = compiled().cubin
        return _link_nvshmem(own, nvshmem.archive, target) if nvshmem else own

    dump.write(
        arch, config, lambda: {"kernels.ptx": compiled().ptx, "registers.txt": compiled().log}
    )
    return cache.fetch(inputs, f".{arch}.cubin", cubin, directory)


def build_ibgda_setup(arch: str, directory: Path | None = None, csrc: Path = CSRC) -> Path:
    """The program that connects a heap for csrc/transport/ibgda.h. It serves every shape."""
    target, nvshmem = _target(arch, True), nvidia_files.nvshmem()
    options = [*_OPTIONS, f"-arch={target}"]
    if not (state := next(nvshmem.include.rglob("nvshmem_common_ibgda.h"), None)):
        raise Error(f"{nvshmem.include} has no nvshmem_common_ibgda.h")
    headers = {
        "config.h": (
            '#include "platform/base.h"\n#define LL_EP_PLATFORM "platform/cuda.h"\n'
            f"#define LL_EP_IBGDA_HEADER <{state.relative_to(nvshmem.include)}>\n"
        ),
        # All that NVSHMEM's header takes from two that NVRTC cannot compile.
        "infiniband/mlx5dv.h": "struct mlx5_wqe_av { unsigned long long words[6]; };",
        "linux/types.h": "typedef unsigned __be32;",
    }

    def cubin() -> bytes:
        source = "transport/ibgda_setup.cpp"
        own = _compile_file(csrc, source, headers, options + _options_for(nvshmem))
        return _link_nvshmem(own.cubin, nvshmem.archive, target)

    inputs = [version(), *options, *headers.values(), *sources_in(csrc), nvshmem.version]
    return cache.fetch(inputs, f".{arch}.ibgda", cubin, directory)
