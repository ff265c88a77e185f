"""What a forked child may do with a buffer. It depends on what becomes of the heap."""

import fcntl
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

from .._errors import Error


class ForkPolicy:
    """The default is for a private heap: the child gets a copy, and may use it freely."""

    def __init__(self) -> None:
        self.is_owner = True
        self._refusal: str | None = None

    def before_fork(self, busy: bool) -> None:
        pass

    def enter_child(self, busy: bool) -> None:
        if busy:
            self._refuse("it was in the middle of a call")

    def claim(self) -> None:
        """Makes this process the owner, or says why it cannot be."""
        raise Error(
            f"this process was forked from the one that made the buffer, and {self._refusal}; "
            "make a buffer in this process"
        )

    def _refuse(self, reason: str) -> None:
        self.is_owner, self._refusal = False, reason


class ParentOnly(ForkPolicy):
    """A GPU's context and a SHMEM library's connections do not survive a fork."""

    def enter_child(self, busy: bool) -> None:
        self._refuse("neither a GPU nor a SHMEM library works across a fork")


class OneAtATime(ForkPolicy):
    """All relatives share the heap. The first to call owns it until it forks, closes or exits.

    The owner holds a POSIX lock, which a child does not inherit and which ends with its process.
    """

    def __init__(self, is_in_step: Callable[[], bool]) -> None:
        super().__init__()
        self._is_in_step = is_in_step
        self._file: IO[bytes] | None = None

    def before_fork(self, busy: bool) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            fcntl.lockf(self._file, fcntl.LOCK_EX)
        if not busy:
            self.is_owner = False
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def enter_child(self, busy: bool) -> None:
        self.is_owner = False
        super().enter_child(busy)

    def claim(self) -> None:
        if self._refusal or self._file is None:
            return super().claim()
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise Error(
                "a process on the other side of a fork is using this buffer; use it in one at a "
                "time, or make a buffer in each"
            ) from None
        if not self._is_in_step():
            raise Error(
                "a process on the other side of a fork has begun or ended a call of this buffer; "
                "make a new one"
            )
        self.is_owner = True
