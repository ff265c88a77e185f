"""Keeps launches in the order in which they were made, whichever streams they are on."""

from typing import Any

from .._jit import Runtime

_CALM_LAUNCHES = 64  # on one stream, after which no change of stream is expected


class StreamChain:
    """A launch on a new stream waits for the one before it.

    An event that is recorded right after a launch lets it wait for just that. But an event costs
    host time, so that is done only when a change of stream is likely. Otherwise the new stream
    waits for all that the old one holds.
    """

    def __init__(self) -> None:
        self._stream: int | None = None
        self._capture = 0
        self._event: Any = None
        self._fork_event: Any = None
        self._marked = False
        self._marks_left = 0
        self.settled_on: int | None = None  # a stream on which an eager launch needs no note

    def fork(self, runtime: Runtime, current: int, stream: int) -> None:
        """Makes `stream` wait for all that `current` holds."""
        self._fork_event = self._fork_event or runtime.new_event()
        runtime.mark(self._fork_event, current)
        runtime.follow(self._fork_event, stream)

    def before_launch(self, runtime: Runtime, stream: int, capture: int) -> None:
        earlier = self._stream
        # Nothing can be ordered across the edge of a capture. The caller orders its replays.
        if earlier != stream and earlier is not None and capture == self._capture:
            if not self._marked:
                self._mark(runtime, earlier)
            runtime.follow(self._event, stream)
            self._marks_left = _CALM_LAUNCHES
        self._stream, self._capture, self._marked = stream, capture, False
        self.settled_on = None

    def after_launch(self, runtime: Runtime, stream: int, deferred: bool) -> None:
        if deferred or self._marks_left:
            self._marks_left = max(self._marks_left - 1, 0)
            self._mark(runtime, stream)
        self.settled_on = None if self._marked or self._capture else stream

    def _mark(self, runtime: Runtime, stream: int) -> None:
        self._event = self._event or runtime.new_event()
        runtime.mark(self._event, stream)
        self._marked = True
