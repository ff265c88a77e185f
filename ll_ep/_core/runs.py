"""A run is a call that takes several sends and receives, such as a batch in rounds."""

import contextlib
import threading
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._abi.constants import KINDS
from .._errors import Error
from .._jit import Runtime
from . import reports
from .access import CLOSED
from .order import CallOrder, Sent

if TYPE_CHECKING:
    from .comm import Comm

T = TypeVar("T")
# Yields after each half. It returns the result, or an error that leaves the ranks in step.
Steps = Generator[None, None, T | Exception]
_LOCKSTEP = threading.RLock()  # one thread at a time takes the steps of in-process ranks


class Run(Sent, Generic[T]):
    """Its first send is launched at once, and all else by `finish`, on the same stream.

    The ranks of one process cannot wait for each other. So whichever of them finishes first takes
    the steps of all, in turns. Each keeps its own error for its own caller.
    """

    def __init__(self, comm: "Comm", runtime: Runtime, kind: int, steps: Steps[T]) -> None:
        self._comm, self._runtime, self.kind = comm, runtime, kind
        self._steps, self.stream = steps, runtime.stream()
        self.capture = runtime.capture(self.stream)
        self._outcome: list[Any] = []  # the result or the error, once there is one

    def begin(self) -> None:
        next(self._steps)
        self._comm.order.note_run(self)

    def serve(self, order: CallOrder) -> None:
        self.finish()

    def finish(self) -> None:
        """Runs in the turn of its kind of call."""
        order = self._comm.order
        with _LOCKSTEP if order.siblings else contextlib.nullcontext():
            if order.runs[self.kind] is not self:
                return
            order.require_sent(self.kind)
            self._comm.serve_peers(before=self.number)
            runs = [self, *filter(None, (other.runs[self.kind] for other in order.siblings))]
            try:
                while runs := [run for run in runs if not run._outcome]:
                    for run in runs:
                        run._step()
            except BaseException as error:
                for run in runs:
                    run.abandon(error)
                raise

    def result(self) -> T:
        self.finish()
        if not self._outcome:
            raise Error(f"this {KINDS[self.kind]} was sent before reset(); send it again")
        if isinstance(outcome := self._outcome[0], Exception):
            with contextlib.suppress(ValueError):
                self._comm.status.unclaimed.remove(outcome)
            raise outcome
        return outcome

    def abandon(self, cause: BaseException) -> None:
        """Peers go on to steps that this rank will not take."""
        if self._comm.order.runs[self.kind] is self:
            self._comm.status.interrupt(KINDS[self.kind])
            error = reports.interruption(self._comm.rank, KINDS[self.kind])
            error.__cause__ = cause
            self._end(error)

    def _step(self) -> None:
        if not self._comm.access.open:
            return self._end(Error(CLOSED))
        self._comm.access.require()
        try:
            with self._runtime.using(self.stream):
                next(self._steps)
        except StopIteration as end:
            if isinstance(end.value, Exception):
                self._comm.status.unclaimed.append(end.value)
            self._end(end.value)

    def _end(self, outcome: Any) -> None:
        self._outcome.append(outcome)
        self._comm.order.runs[self.kind] = None
