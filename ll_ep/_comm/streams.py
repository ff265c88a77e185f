"""Keeps launches in the order in which they were made, whichever streams they are on."""

from typing import Any

from .._jit import Runtime

_MARKED_LAUNCHES = 64  # after a change of stream, for which another one is expected


class StreamChain:
    """A launch on a new stream waits for the one before it.

    An event that is recorded right after a launch lets it wait for just that. But an event costs
    host time, so that is done only when a change of stream is likely. Otherwise the new stream
    waits for all that the old one holds.
    """

    def __init__(self) -> None:
        self.stream: Any = None  # of the latest launch
        self.capture = 0  # that it is part of
        self.branch = 0  # if any, it takes the launches in place of that stream
        self.is_marked = False  # the event was recorded after it
        self.marks_left = 0
        self._event: Any = None
        self._fork_event: Any = None

    def fork(self, runtime: Runtime, current: int, stream: int) -> None:
        """Makes `stream` wait for all that `current` holds."""
        self._fork_event = self._fork_event or runtime.new_event()
        runtime.mark(self._fork_event, current)
        runtime.follow(self._fork_event, stream)

    def move_to(self, runtime: Runtime, stream: int, capture: int) -> None:
        """Before a launch on another stream, or in another capture."""
        # Nothing can be ordered across the edge of a capture. The caller orders its replays.
        if self.stream is not None and capture == self.capture:
            if not self.is_marked:
                self.mark(runtime)
            runtime.follow(self._event, stream)
            self.marks_left = _MARKED_LAUNCHES
        self.stream, self.capture = stream, capture

    def mark(self, runtime: Runtime) -> None:
        if self._event is None:
            self._event = runtime.new_event()
        runtime.mark(self._event, self.stream)
        self.is_marked = True
        self.marks_left = max(self.marks_left - 1, 0)
