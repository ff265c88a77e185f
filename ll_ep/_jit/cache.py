"""The one cache of compiled kernels: content-addressed, private, and safe for racing ranks."""

import contextlib
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from .._errors import Error

_log = logging.getLogger("ll_ep")
_DIGEST_BYTES = 32
_LOCK_SECONDS = 60


def default_directory() -> Path:
    if chosen := os.environ.get("LL_EP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ll_ep"


def fetch(
    inputs: Sequence[str], suffix: str, build: Callable[[], bytes], directory: Path | None = None
) -> Path:
    """The file that `build` makes from `inputs`, built now unless a sound copy is there."""
    directory = (directory or default_directory()).absolute()
    path = directory / (hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32] + suffix)
    try:
        prepare(directory)
        if not _is_sound(path):
            with locked(path):  # saves the other ranks the work; without it they are only slower
                if not _is_sound(path):
                    start = time.monotonic()
                    _publish(path, build())
                    _log.info("compiled %s in %.1f s", path, time.monotonic() - start)
    except OSError as error:
        raise Error(
            f"cannot use the kernel cache {directory}: {error}; "
            "set LL_EP_CACHE to a folder that you can write to"
        ) from error
    _log.debug("using %s", path)
    return path


def prepare(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_trusted(directory):
        raise Error(
            f"other users can write to the kernel cache {directory}, whose files are run as code; "
            "set LL_EP_CACHE to a folder of your own, or `chmod go-w` this one"
        )


def _is_trusted(path: Path) -> bool:
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _is_sound(path: Path) -> bool:
    """An entry ends in the digest of the rest, which loaders of ELF files ignore."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    digest = hashlib.sha256(content[:-_DIGEST_BYTES]).digest()
    return digest == content[-_DIGEST_BYTES:] and _is_trusted(path)


def locked(path: Path) -> contextlib.ExitStack:
    """Waits for this user's other processes to finish with `path`, but not for ever."""
    held = contextlib.ExitStack()
    prepare(path.parent)
    with contextlib.suppress(filelock.Timeout, NotImplementedError, PermissionError):
        held.enter_context(filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS, mode=0o600))
    return held


def _publish(path: Path, binary: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(binary + hashlib.sha256(binary).digest())
        draft.chmod(0o644)  # the folder decides who may read
        draft.replace(path)
