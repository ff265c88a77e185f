"""When, and on which stream, the halves of a call are launched."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._abi.layout import KINDS, SLOTS
from ..._core.comm import Comm
from ..._core.kernels import Kernels
from ..._errors import Error
from ._events import EventHandle, EventOverlap

Half = Callable[[int], None]  # launches on the given stream
Hook = Callable[[], None]


class Timeline:
    """Keeps all launches in one order, as DeepEP's own stream does."""

    def __init__(self, comm: Comm, nbytes: int) -> None:
        self._comm, self._last_stream = comm, -1
        self._receives: list[deque[Hook]] = [deque() for _ in KINDS]
        with torch.inference_mode(False):
            # Unlike a view, this counts only the caller's writes as versions of its own.
            raw = comm.memory.new_empty(0)
            raw.set_(comm.memory.untyped_storage(), comm.memory.storage_offset(), (nbytes,), (1,))
        comm.views["raw"], self._raw_version = raw, raw._version

    @functools.cached_property
    def side_stream(self) -> torch.cuda.Stream | None:
        device = self._comm.device
        return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def raw_memory(self) -> torch.Tensor:
        return self._comm.views["raw"]

    def _notice_zeroing(self) -> None:
        """Zeros in the heap are the kernels' initial state. The host's has to follow."""
        self._comm.require_open()
        if (version := self.raw_memory()._version) != self._raw_version:
            self._raw_version = version
            self._comm.order.restart()
            self._comm.status.clear()
            for receives in self._receives:
                receives.clear()

    def _order(self, end: Kernels, earlier: int, later: int) -> None:
        end.runtime.mark(end.events[0], earlier)
        end.runtime.follow(end.events[0], later)

    def _enter(self, end: Kernels, stream: int) -> None:
        last, capture = self._last_stream, end.runtime.capture
        if last not in (stream, -1) and capture(last) == capture(stream):
            self._order(end, last, stream)
        self._last_stream = stream

    def _receive_until(self, kind: int, outstanding: int) -> None:
        """Results exist from the send on, so a receive may run before its hook is called."""
        receives = self._receives[kind]
        while len(receives) > outstanding:
            receives[0]()
            receives.popleft()

    def receive_all(self) -> None:
        self._notice_zeroing()
        for kind in range(len(KINDS)):
            self._receive_until(kind, 0)

    def run(
        self,
        end: Kernels,
        kind: int,
        halves: tuple[Half, Half],
        tensors: Sequence[torch.Tensor | None],
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[EventOverlap, Hook | None]:
        """`tensors` are all that the halves touch."""
        if async_finish and return_recv_hook:
            raise ValueError("async_finish and return_recv_hook are both True; pass one of them")
        self._notice_zeroing()
        end.status.raise_reported()
        self._receive_until(kind, SLOTS - 1 if return_recv_hook else 0)
        end.order.admit_send(kind, return_recv_hook)
        (send, receive), stream = halves, end.runtime.stream()
        if async_finish and (side := self.side_stream) is not None:
            self._order(end, stream, side.cuda_stream)
            with torch.cuda.stream(side):
                end.runtime.keep(tensors)
                self._enter(end, side.cuda_stream)
                for half in halves:
                    half(side.cuda_stream)
                return EventOverlap(EventHandle(), tensors), None
        self._enter(end, stream)
        send(stream)
        if return_recv_hook:
            return EventOverlap(), self._defer(end, kind, stream, receive)
        receive(stream)
        return EventOverlap(EventHandle() if async_finish else None), None

    def _defer(self, end: Kernels, kind: int, stream: int, receive: Half) -> Hook:
        ticket, capture = end.order.latest(kind), end.runtime.capture(stream)
        receives = self._receives[kind]

        def finish() -> None:
            end.order.admit_receive(kind, ticket)
            if end.runtime.capture(stream) != capture:
                raise Error(
                    f"only one half of this {KINDS[kind]} is in a graph; capture the call and its "
                    "hook together"
                )
            self._enter(end, stream)
            receive(stream)

        def hook() -> None:
            self._notice_zeroing()
            if finish in receives:
                self._receive_until(kind, len(receives) - 1 - receives.index(finish))

        receives.append(finish)
        return hook


def on_stream(device: torch.device, stream: int) -> contextlib.AbstractContextManager[Any]:
    """Makes a launch's stream the one for PyTorch's own operations."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    if stream == 0:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))
