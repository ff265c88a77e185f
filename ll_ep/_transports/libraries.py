"""The files that this process has mapped."""

import ctypes
import os
import re
from pathlib import Path


def mapped_files() -> set[Path]:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return {Path(line[line.index("/") :]) for line in lines if "/" in line}


def loaded(pattern: str) -> list[Path]:
    """The shared libraries whose names begin with `pattern`, a regular expression."""
    named = (path for path in mapped_files() if re.match(rf"(?:{pattern}).*\.so", path.name))
    return sorted(filter(Path.exists, named))


def pin(pattern: str) -> None:
    """Keeps those libraries loaded until the process ends, whoever closes them."""
    for path in loaded(pattern):
        ctypes.CDLL(str(path), os.RTLD_NOLOAD | os.RTLD_NODELETE)
