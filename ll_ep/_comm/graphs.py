"""Keeps what a captured graph uses until the graph is gone, since a replay runs no Python."""

import contextlib
from collections.abc import Callable

from .._jit import Runtime

_LINGERING: list[tuple["Graphs", Callable[[], None]]] = []


class Graphs:
    """The graphs that hold one comm's kernels."""

    def __init__(self) -> None:
        self._alive: dict[int, Callable[[], bool]] = {}
        self._kept: list[object] = []

    def note(self, runtime: Runtime, stream: int, capture: int) -> None:
        if capture not in self._alive:
            self._forget_dead()
            self._alive[capture] = runtime.watch_graph(stream)

    def keep(self, dropped: object) -> None:
        """Holds what its owner has let go of, and a graph may still point to."""
        if self._alive:
            self._kept.append(dropped)

    def _forget_dead(self) -> None:
        self._alive = {capture: test for capture, test in list(self._alive.items()) if test()}
        if not self._alive:
            self._kept.clear()

    def when_gone(self, release: Callable[[], None]) -> None:
        """Calls `release` now, or else from a later `release_unused`."""
        _LINGERING.append((self, release))
        release_unused()


def release_unused() -> None:
    """Frees the closed comms whose graphs have been destroyed."""
    waiting = []
    with contextlib.suppress(IndexError):  # taking each out first keeps it from other threads
        while True:
            waiting.append(_LINGERING.pop())
    for graphs, release in waiting:
        graphs._forget_dead()
        if graphs._alive:
            _LINGERING.append((graphs, release))
        else:
            release()
