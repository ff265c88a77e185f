"""Notices when this process is not running.

A job that is stopped or frozen keeps its GPUs waiting, so their waits time out though no peer is at
fault. The host can only say so afterwards. On the CPU the wait is paused too, and needs no help.
"""

import functools
import threading
import time

_TICK_SECONDS = 0.25


class _Watch:
    def __init__(self) -> None:
        self._tick = time.monotonic()
        self._last_pause = (0.0, 0.0)  # its end and its length
        threading.Thread(target=self._run, name="ll_ep-pauses", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._last_pause, self._tick = self._latest(), time.monotonic()

    def _latest(self) -> tuple[float, float]:
        tick, now = self._tick, time.monotonic()
        return (now, now - tick) if now - tick > 4 * _TICK_SECONDS else self._last_pause

    def explanation(self, timeout: float) -> str:
        """A sentence on the last pause, if that was long enough to matter."""
        end, seconds = self._latest()
        if seconds < timeout / 2:
            return ""
        return (
            f". This process was paused for {seconds:.0f} s, until {time.monotonic() - end:.0f} s "
            "ago, while its GPU went on waiting"
        )


@functools.cache
def watch() -> _Watch:
    return _Watch()
