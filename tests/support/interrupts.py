"""Raises an exception wherever a signal's handler could."""

import contextlib
import sys


class Alarm(Exception):
    """As a handler of the caller's own would raise."""


@contextlib.contextmanager
def interrupting(moment, kind=KeyboardInterrupt, catches=True):
    """Python looks for signals as a function begins and after a call. Yields a list, which is not
    empty afterwards if the block had that many such moments."""
    fired, left = [], moment

    def count(frame, event, _):
        nonlocal left
        is_ours = "ll_ep" in frame.f_globals.get("__name__", "")
        if is_ours and event in ("call", "c_return") and (left := left - 1) < 0:
            fired.append(True)
            raise kind

    sys.setprofile(count)
    try:
        yield fired
    except kind:
        if not catches:
            raise
    finally:
        sys.setprofile(None)
