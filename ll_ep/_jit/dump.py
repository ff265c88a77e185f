"""LL_EP_DUMP names a folder for what each program is compiled from, and to."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from .._errors import Error

_log = logging.getLogger("ll_ep")


def write(arch: str, config: str, listings: Callable[[], dict[str, bytes]]) -> None:
    """`listings` gives files by name. It may compile, even if the program is in the cache."""
    if not (root := os.environ.get("LL_EP_DUMP")):
        return
    folder = Path(root).expanduser() / f"{arch}-{hashlib.sha256(config.encode()).hexdigest()[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.h").write_text(config)  # first, so that it is there if compiling fails
        for name, content in listings().items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise Error(f"LL_EP_DUMP={root} is unusable: {error}; name a writable folder") from error
    _log.info("dumped a program to %s", folder)
