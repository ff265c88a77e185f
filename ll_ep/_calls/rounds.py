"""A call of several sends and receives, such as a batch in rounds."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._abi.constants import KINDS
from .._abi.layout import HeapLayout
from .._abi.structs import OptionalRound
from .._comm import reports
from .._comm.access import CLOSED
from .._errors import Error
from .call import ROUND, Call, Round, Schedule, admit
from .kernels import Kernels
from .results import Handle

T = TypeVar("T")
# Yields after each half: None, or the first optional round if only such remain. It returns the
# result, and any error that leaves the ranks in step.
Steps = Generator[OptionalRound | None, None, tuple[T | None, Exception | None]]
_LOCKSTEP = threading.RLock()  # one thread at a time takes the steps of in-process ranks


def in_turn(calls: Iterable[Round[Any]]) -> Iterator[None]:
    """Each call is sent before the one ahead of it is received, which keeps the link busy."""
    earlier = None
    for call, following in itertools.pairwise(itertools.chain(calls, [None])):
        assert call
        call.overlaps = following is not None
        call.send(ROUND)
        yield
        if earlier:
            earlier.finish(earlier.stream)
            yield
        earlier = call
    if earlier:
        earlier.finish(earlier.stream)


def certain_rounds(handle: Handle, heap: HeapLayout) -> int:
    """How many of a batch's rounds the host knows to be needed."""
    takes_all = handle.host_summary is not None or heap.masking
    return handle.rounds if takes_all else min(heap.rounds(handle.tokens), handle.rounds)


def all_rounds(
    handle: Handle,
    heap: HeapLayout,
    call_for: Callable[[int], Round[Any]],  # a round's number
    before: Iterable[Round[Any]] = (),
) -> Iterator[OptionalRound | None]:
    """The rounds that are certain, and then those that the device may skip."""
    certain = certain_rounds(handle, heap)
    yield from in_turn(itertools.chain(before, map(call_for, range(certain))))
    if certain == handle.rounds:
        return
    needed = handle.plan.data_ptr() + heap.plan["needed_rounds"].offset

    def optional_call(number: int) -> Round[Any]:
        call = call_for(number)
        call.optional = OptionalRound(needed, number)
        return call

    yield OptionalRound(needed, certain)
    yield from in_turn(map(optional_call, range(certain, handle.rounds)))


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
    _rest: OptionalRound | None = None  # the next round, if it is the first optional one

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
                with contextlib.ExitStack() as branch:
                    while batches := [batch for batch in batches if not batch.is_received]:
                        if self.capture and self._rest:
                            self._branch_off(self._rest, batches, branch)
                        for batch in batches:
                            batch.step()
            except BaseException as error:
                for batch in batches:
                    batch._abandon(error)
                raise

    def _branch_off(
        self, rest: OptionalRound, batches: list["Rounds[Any]"], branch: contextlib.ExitStack
    ) -> None:
        """Even a kernel that returns at once takes a microsecond, so a graph jumps over them all.

        In-process ranks take their steps in turns, so they can only do that in one branch.
        """
        places = {(each.stream, each._rest and each._rest.round) for each in batches}
        if len(places) > 1:
            return
        runtime, least = self.kernels.runtime, rest.round + 1
        stream = branch.enter_context(runtime.branch(self.stream, rest.needed_rounds, least))
        for batch in batches:
            chain = batch.kernels.comm.chains[self.kind]
            branch.callback(setattr, chain, "branch", 0)
            chain.branch = stream

    def step(self) -> None:
        comm = self.kernels.comm
        if not comm.access.open:
            return self._end(Error(CLOSED))
        comm.access.require()
        comm.status.require_uninterrupted()
        try:
            with self.kernels.runtime.using(self.stream):
                self._rest = next(self._steps)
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
