"""DeepEP's events, for trainers, and in submodules what its low-latency benchmark imports."""

from .._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
