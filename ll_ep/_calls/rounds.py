"""A call of several sends and receives, such as a batch in rounds."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._abi.constants import KINDS
from .._comm import reports
from .._comm.access import CLOSED
from .._errors import Error
from .call import ROUND, Call, Round, Schedule, admit
from .kernels import Kernels

T = TypeVar("T")
# Yields after each half. It returns the result, and any error that leaves the ranks in step.
Steps = Generator[None, None, tuple[T | None, Exception | None]]
_LOCKSTEP = threading.RLock()  # one thread at a time takes the steps of in-process ranks


def in_turn(calls: Iterable[Round[Any]]) -> Iterator[None]:
    """Each call is sent before the one ahead of it is received, which keeps the link busy."""
    earlier = None
    for call in calls:
        call.send(ROUND)
        yield
        if earlier:
            earlier.finish(earlier.stream)
            yield
        earlier = call
    if earlier:
        earlier.finish(earlier.stream)


def part_of(tensor: torch.Tensor | None, first: int, tokens: int) -> Any:
    return None if tensor is None else tensor[first : first + tokens]


def copy_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()


class Rounds(Call[T]):
    """Its first send is launched at once, and all else by `serve`, on the same stream.

    The ranks of one process cannot wait for each other. So whichever of them finishes first takes
    the steps of all, in turns. Each keeps its own error for its own caller.
    """

    result: Any = None  # until the last step, and if the ranks have given up together

    def __init__(self, kernels: Kernels, kind: int, steps: Steps[T]) -> None:
        self.kernels = kernels
        self.kind = kind
        self._steps = steps

    def send(self, schedule: Schedule) -> None:
        comm, runtime = self.kernels.comm, self.kernels.runtime
        admit(comm, self.kind, schedule, keep=0)  # its rounds take both slots
        self.stream = runtime.stream()
        self.capture = runtime.capture(self.stream)
        try:
            next(self._steps)
            comm.order.note_batch(self)
            if not schedule.deferred:
                self.serve()
        except BaseException as error:
            self._abandon(error)
            raise

    def claim_of_steps(self) -> Callable[[], object]:
        """Makes a step count as dropped once this call is."""
        whole = weakref.ref(self)
        return lambda: None if (call := whole()) and call.is_dropped else True

    def finish(self, stream: int) -> None:
        self.serve()
        if not self.is_received:
            raise reports.forgotten(KINDS[self.kind])

    def serve(self) -> None:
        comm, order = self.kernels.comm, self.kernels.comm.order
        with _LOCKSTEP if order.siblings else contextlib.nullcontext():
            if order.batches[self.kind] is not self:
                return
            order.require_sent(self.kind)
            comm.serve_peers(before=self.number)
            batches = [self, *filter(None, (other.batches[self.kind] for other in order.siblings))]
            try:
                while batches := [batch for batch in batches if not batch.is_received]:
                    for batch in batches:
                        batch.step()
            except BaseException as error:
                for batch in batches:
                    batch._abandon(error)
                raise

    def step(self) -> None:
        comm = self.kernels.comm
        if not comm.access.open:
            return self._end(Error(CLOSED))
        comm.access.require()
        comm.status.require_uninterrupted()
        try:
            with self.kernels.runtime.using(self.stream):
                next(self._steps)
        except StopIteration as end:
            self.result, error = end.value
            if error:
                comm.status.unclaimed.append(error)
            self._end(error)

    def tensors(self) -> Sequence[torch.Tensor | None]:
        result = self.result
        return [result] if result is None or torch.is_tensor(result) else result._tensors()

    def _abandon(self, cause: BaseException) -> None:
        """Peers go on to steps that this rank will not take."""
        comm = self.kernels.comm
        if comm.order.batches[self.kind] is self:
            comm.status.interrupt(KINDS[self.kind])
            error = reports.interruption(comm.rank, KINDS[self.kind])
            error.__cause__ = cause
            self._end(error)

    def _end(self, error: Exception | None) -> None:
        self.error, self.is_received = error, True
        self.kernels.comm.order.batches[self.kind] = None
