"""Finds the headers and the archive that the put path is built from."""

import ctypes
import re
from pathlib import Path
from typing import NamedTuple

from .._errors import Error

INSTALL = (
    "install ll_ep with its cuda extra, or cuda12 for CUDA 12: pip install '.[cuda]' in a checkout"
)

try:
    from cuda import pathfinder
except ImportError as error:
    raise Error(f"the GPU kernels need cuda-python ({error}); {INSTALL}") from error


def headers(library: str) -> Path:
    folder = pathfinder.find_nvidia_header_directory(library)
    if not folder:
        raise Error(f"the put path needs the headers of {library}; {INSTALL}")
    return Path(folder)


class Nvshmem(NamedTuple):
    include: Path
    archive: Path
    version: str


def load_nvshmem() -> Path:
    """Loads the host library, unless PyTorch or another library has loaded one."""
    try:
        return Path(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path).resolve()
    except RuntimeError as error:
        raise Error(f"NVSHMEM is missing ({error}); {INSTALL}") from error


def nvshmem() -> Nvshmem:
    """The files that belong to the loaded library, which refuses those of a later version."""
    library = load_nvshmem()
    archive, include = library.with_name("libnvshmem_device.a"), library.parent.parent / "include"
    if not archive.is_file():
        raise Error(f"{archive.name} is not beside the loaded {library}; {INSTALL}")
    if not (include / "nvshmem.h").is_file():  # Debian's packages keep them apart
        include = headers("nvshmem")
    version, declared = _version_of(library), _version_in(include)
    if version != declared:
        raise Error(
            f"the loaded {library} is NVSHMEM {version}, but the headers in {include} are "
            f"{declared}; install that version's headers, or put the other first in LD_LIBRARY_PATH"
        )
    return Nvshmem(include, archive, version)


def _version_of(library: Path) -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    ctypes.CDLL(str(library)).nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)


def _version_in(include: Path) -> str:
    text = "".join(file.read_text() for file in include.rglob("nvshmem_version.h"))
    parts = dict(re.findall(r"#define NVSHMEM_VENDOR_(\w+)_VERSION (\d+)", text))
    return ".".join(parts.get(part, "?") for part in ("MAJOR", "MINOR", "PATCH"))
