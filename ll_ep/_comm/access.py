"""Who may use a heap now: one thread for each kind of call, of one process, until it is closed."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from .._abi.constants import KINDS
from .._errors import Error
from .forks import ForkPolicy

A = TypeVar("A")
T = TypeVar("T")
CLOSED = "this buffer is closed; make a new one"


class Access:
    def __init__(self, forks: ForkPolicy, has_one_lock: bool) -> None:
        self.open, self._forks, self._has_one_lock = True, forks, has_one_lock
        self._make_locks()
        self._when_idle: list[Callable[[], None]] = []
        _LIVING.add(self)

    @property
    def busy(self) -> bool:
        return any(self._busy)

    def require(self) -> None:
        if not self.open:
            raise Error(CLOSED)
        if not self._forks.is_owner:
            self._forks.claim()

    def run(self, kind: int, step: Callable[[A], T], argument: A) -> T:
        """Runs a step with the lock of its kind. The heap and the kernels stay meanwhile."""
        with self._locks[kind]:
            if self._busy[kind]:
                raise Error(
                    f"this thread is in the middle of a {KINDS[kind]} on the same buffer",
                    fix="a signal handler may only close() it",
                )
            try:
                # `close` does these two the other way round, so one of them sees the other.
                self._busy[kind] = True
                if not (self.open and self._forks.is_owner):
                    self.require()
                result = step(argument)
            finally:
                self._busy[kind] = False
                if not self.open:
                    self._release_if_idle()
        if not self.open:
            raise Error(f"this buffer was closed during a {KINDS[kind]}; make a new one")
        return result

    def run_if_free(self, kind: int, step: Callable[[A], None], argument: A) -> None:
        """For a thread that may hold the other kind's lock, and so must not wait for this one."""
        if self._locks[kind].acquire(blocking=False):
            try:
                if not self._busy[kind]:
                    self.run(kind, step, argument)
            finally:
                self._locks[kind].release()

    def close(self, release: Callable[[], None]) -> None:
        """Refuses further steps, and calls `release` now or when the last running one ends."""
        self.open = False
        self._when_idle.append(release)
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        release = None
        with contextlib.suppress(IndexError):  # another thread has been quicker
            release = None if self.busy else self._when_idle.pop()
        if release:
            release()

    def _after_fork(self) -> None:
        """Threads that held locks do not exist in the child."""
        self._forks.enter_child(self.busy)
        self._make_locks()

    def _make_locks(self) -> None:
        common = threading.RLock()
        self._locks = [common if self._has_one_lock else threading.RLock() for _ in KINDS]
        self._busy = [False for _ in KINDS]


class ProfiledAccess(Access):
    """Gives each step a range in a profiler's timeline."""

    def run(self, kind: int, step: Callable[[A], T], argument: A) -> T:
        with torch.cuda.nvtx.range(f"ll_ep.{KINDS[kind]}.{step.__name__.lstrip('_')}"):
            return super().run(kind, step, argument)


_LIVING: "weakref.WeakSet[Access]" = weakref.WeakSet()


def _before_fork() -> None:
    for access in list(_LIVING):
        if access.open:
            access._forks.before_fork(access.busy)


def _after_fork() -> None:
    for access in list(_LIVING):
        access._after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
