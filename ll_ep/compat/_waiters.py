"""The threads of one rank that wait for a turn. One at a time speaks for them all."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_PAUSE_SECONDS = 0.001
_START_SECONDS = 1.0  # within which threads that are started together have all come


@dataclass(eq=False)
class Waiter:
    model: int  # as a bit
    request: Any  # None if it is finishing
    is_granted: bool = False
    turn: Any = None  # that meets the request


class Waiters:
    """It also judges whether a model that no thread waits for is about to get one.

    Ranks that run each model in a thread of its own need not serve each other's models. If they
    did, equal steps would no longer end together. So such a rank has some patience before it
    does. Once that has run out, its threads are taken to run one after another.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Waiter] = []
        self._speaker: Waiter | None = None
        self._first_thread: int | None = threading.get_ident()  # None once another has come
        self._patience, self._stuck_since = 0.0, 0.0

    @property
    def expects_threads(self) -> bool:
        return self._patience > 0

    def present(self) -> list[Waiter]:
        with self._changed:
            return [waiter for waiter in self._waiting if not waiter.is_granted]

    @contextlib.contextmanager
    def waiting(
        self, waiter: Waiter, timeout: float, take_turn: Callable[[], Sequence[Waiter] | None]
    ) -> Iterator[None]:
        """Until it is granted. No other turn begins during the block of a waiter with a request.

        `take_turn` returns the waiters that it has granted, or None if nothing could be done.
        """
        try:
            self._enter(waiter, timeout)
            while self._speaks(waiter):
                self._hand_over(take_turn(), timeout if waiter.request is None else 0)
            yield
        finally:
            with self._changed:
                self._waiting = [other for other in self._waiting if other is not waiter]
                if self._speaker is waiter:
                    self._speaker = None
                self._changed.notify_all()

    def _enter(self, waiter: Waiter, timeout: float) -> None:
        with self._changed:
            if self._first_thread not in (None, threading.get_ident()):
                self._first_thread, self._patience = None, min(_START_SECONDS, timeout / 2)
            if self._waiting:
                self._patience = timeout / 2
            self._waiting.append(waiter)
            self._stuck_since = time.monotonic()

    def _speaks(self, waiter: Waiter) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: waiter.is_granted or self._speaker is None)
            if not waiter.is_granted:
                self._speaker = waiter
            return not waiter.is_granted

    def _hand_over(self, granted: Sequence[Waiter] | None, timeout: float) -> None:
        """A speaker that is finishing gives its `timeout`. It waits longer, as it may close."""
        if granted is None:
            time.sleep(_PAUSE_SECONDS)
        with self._changed:
            if granted is not None:
                self._stuck_since = time.monotonic()
            elif time.monotonic() - self._stuck_since > max(self._patience, timeout / 2):
                self._patience = 0
            self._speaker = None
            for waiter in granted or ():
                waiter.is_granted = True
                if waiter.request and waiter in self._waiting:
                    self._speaker = waiter
            self._changed.notify_all()
