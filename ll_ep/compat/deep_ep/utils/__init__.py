"""DeepEP's events, for trainers, and in submodules what its tests and benchmarks import."""

from .._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
