"""A counter that advances only while this process runs, by which kernels time their probes.

The C library's timer advances it. A Python thread would stand still whenever another holds the
interpreter, as one may that is stuck behind a waiting kernel.
"""

import ctypes
import mmap
import os
import time
from typing import NamedTuple

from .._errors import Error

TICKS_PER_RETRY_TIME = 30  # as csrc/sync/probes.h takes it to be
_SIGEV_THREAD = 2


class Ticks(NamedTuple):
    address: int  # of a 64-bit counter
    period_ns: int


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_void_p * 5),
    )


def start(retry_seconds: float) -> Ticks:
    """The counter has a page of its own, and runs until the process ends."""
    libc, librt = ctypes.CDLL(None), ctypes.CDLL("librt.so.1", use_errno=True)
    libc.valloc.restype = ctypes.c_void_p
    page = ctypes.c_void_p(libc.valloc(mmap.PAGESIZE))
    # A semaphore begins with its count, and posting it is a C function of one pointer.
    libc.sem_init(page, 0, 0)
    post = ctypes.cast(libc.sem_post, ctypes.c_void_p)
    event, timer = _SignalEvent(page, 0, _SIGEV_THREAD, post), ctypes.c_void_p()
    period_ns = int(retry_seconds / TICKS_PER_RETRY_TIME * 1e9)
    period = divmod(period_ns, 10**9)
    schedule = (ctypes.c_long * 4)(*period, *period)
    if librt.timer_create(
        time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)
    ) or librt.timer_settime(timer, 0, schedule, None):
        raise Error(f"cannot start a timer: {os.strerror(ctypes.get_errno())}")
    return Ticks(page.value or 0, period_ns)
