"""Launches a call's kernels: in order with those of other calls, and on the right streams.

Whatever can be refused or can fail, allocating the result included, comes before the send. So an
error leaves no call half made. All but `start` and `wait` needs the lock of the call's kind.
"""

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .._abi.constants import COMBINE, DISPATCH, KINDS, SLOTS
from .._abi.structs import OptionalRound
from .._comm import Comm, Reports
from .._comm.order import Sent
from .._comm.reports import VoidDispatch
from .._errors import Error
from .kernels import Kernels, Launch
from .launches import CombineVariant, DispatchVariant, Launches
from .results import Pending

T = TypeVar("T")


class Schedule(NamedTuple):
    """When and where the halves of a call are launched."""

    deferred: bool = False  # only send
    copies_inputs: bool = False  # that the receive needs, so that the caller may overwrite them
    raises: bool = True  # what kernels have reported, before sending
    stream: int | None = None  # in place of the current one, after all that this holds
    is_round: bool = False  # of a batch, which waits for it at once
    follows_gemm: bool = False  # one of ll_ep.moe's, which let the next kernel start early


AT_ONCE = Schedule()
DEFERRED = Schedule(deferred=True, copies_inputs=True)
BORROWING = Schedule(deferred=True)  # the inputs stay as they are until the wait
ROUND = Schedule(deferred=True, raises=False, is_round=True)
_CERTAIN = OptionalRound()


class Call(Sent, Generic[T]):
    """A dispatch or a combine, of one round or of several."""

    kernels: Kernels
    result: T  # it exists from the send on, and is valid after the receive
    error: Exception | None = None  # why this rank has refused a batch, whose steps it still takes

    def start(self, schedule: Schedule = AT_ONCE) -> "Call[T]":
        """Sends, and receives unless the schedule defers that."""
        self.kernels.comm.access.run(self.kind, self.send, schedule)
        return self

    def wait(self, on_its_stream: bool = False) -> T:
        """Receives, unless that has happened, and makes the result valid on the current stream."""
        self.kernels.comm.access.run(self.kind, self._wait, on_its_stream)
        return self.outcome() if self.error else self.result

    def outcome(self) -> T:
        """The result of a call that has been received, or its error."""
        if self.error:
            with contextlib.suppress(ValueError):
                self.kernels.comm.status.unclaimed.remove(self.error)
            raise self.error
        return self.result

    def pending(self) -> Pending[T]:
        """While this lives, no later call takes this one for dropped."""
        pending = Pending(self.wait, self._wait_again)
        self.claim = weakref.ref(pending)
        return pending

    @abstractmethod
    def send(self, schedule: Schedule) -> None: ...

    @abstractmethod
    def finish(self, stream: int) -> None:
        """Launches what is left of a call that has not been received. It prefers this stream."""

    @abstractmethod
    def tensors(self) -> Sequence[torch.Tensor | None]:
        """All that its remaining launches use, and the result's."""

    def _wait_again(self) -> None:
        """Nothing can be ordered across the edge of a capture, and `close` has waited for all."""
        runtime = self.kernels.runtime
        if self.kernels.comm.access.open and runtime.capture(runtime.stream()) == self.capture:
            self.kernels.comm.access.run(self.kind, self._order_before, runtime.stream())

    def _order_before(self, stream: int) -> None:
        """Makes the result of a call that has been received valid on that stream."""
        if stream != self.stream:
            runtime = self.kernels.runtime
            self.kernels.comm.chains[self.kind].fork(runtime, self.stream, stream)
            runtime.keep(self.tensors(), stream)

    def _wait(self, on_its_stream: bool) -> None:
        comm, runtime = self.kernels.comm, self.kernels.runtime
        if comm.is_exposed:
            comm.notice_zeroing()
        if comm.status.alert.value:
            comm.status.require_uninterrupted()
        stream = self.stream if on_its_stream else runtime.stream()
        if not self.is_received:
            self.finish(stream)
        if stream != self.stream:
            self._order_before(stream)


class Round(Call[T]):
    """A call that is one send and one receive. A subclass says with which addresses."""

    tokens: int
    prepared: Any  # its `launches` takes the tokens, a budget and the variant
    variant: DispatchVariant | CombineVariant
    home: int | None  # the stream on which its tensors were allocated, if it is one
    has_epilogue = False
    # For a step of a batch.
    overlaps = False  # the next one is sent before this one is received
    optional = _CERTAIN

    @abstractmethod
    def _allocate(self, schedule: Schedule) -> None:
        """Makes the result, and chooses the variant."""

    @abstractmethod
    def _address_send(self, table: Any) -> None: ...

    @abstractmethod
    def _address_receive(self, table: Any) -> None: ...

    @abstractmethod
    def _let_go(self) -> None:
        """Of the inputs that the receive of a deferred call does not need."""

    def _address_relay(self, table: Any) -> None:
        pass

    def _epilogue(self) -> None:
        """Follows the receive, if `has_epilogue`."""

    def send(self, schedule: Schedule) -> None:
        kernels, kind = self.kernels, self.kind
        comm, runtime = kernels.comm, kernels.runtime
        order = comm.order
        admit(comm, kind, schedule, SLOTS - 1 if schedule.deferred else 0)
        self.home = current = runtime.stream()
        self.stream = stream = current if schedule.stream is None else schedule.stream
        self.capture = capture = stream and runtime.capture(stream)
        self._allocate(schedule)
        if stream != current:  # only now, since PyTorch may fill the results as it allocates them
            comm.chains[kind].fork(runtime, current, stream)
        if stream != self.home:
            runtime.keep(self.tensors(), stream)

        is_fused = self.variant.is_fused
        table = self._table(stream, not is_fused)
        self._address_send(table)
        if is_fused:  # so no interrupt can come between its halves
            if any(order.batches):
                comm.serve_peers()
            self._address_receive(table)
            order.sent[kind] += 1
            self.is_received = True
            launch(kernels, kind, table.receive, stream, capture)
            if self.has_epilogue:
                self._epilogue()
            return
        try:
            order.note_sent(self, needs_relay=bool(table.relay))
            is_left = schedule.deferred and not self.is_batch
            launch(kernels, kind, table.send, stream, capture, self.optional, is_left)
            if schedule.deferred:
                self._let_go()
            else:
                self._receive(stream)
        except BaseException:
            comm.status.interrupt(KINDS[kind])
            raise

    def finish(self, stream: int) -> None:
        comm, kind = self.kernels.comm, self.kind
        order = comm.order
        outstanding = order.outstanding[kind]
        if order.siblings or not outstanding or outstanding[0] is not self:
            receive_earliest(comm, kind, keep=order.sent_since(self))
            order.admit_receive(self)
        if self.kernels.runtime.capture(stream) != self.capture:
            raise Error(
                f"only one half of this {KINDS[kind]} is in a graph",
                fix="capture the call together with its wait() or hook (reset() forgets an "
                "outstanding call)",
            )
        try:
            self._receive(stream)
        except BaseException:
            comm.status.interrupt(KINDS[kind])
            raise

    def serve(self) -> None:
        for call in self.kernels.comm.order.outstanding[self.kind]:  # in the order sent
            if call.number <= self.number:
                call.relay(call.stream)

    def relay(self, stream: int) -> None:
        """Launches the step before the receive, unless there is none or that has happened."""
        if self.needs_relay:
            self.needs_relay = False
            table = self._table(stream, sending=False)
            self._address_relay(table)
            launch(self.kernels, self.kind, table.relay, stream, self.capture, self.optional)

    def _receive(self, stream: int) -> None:
        kernels, kind = self.kernels, self.kind
        comm = kernels.comm
        order, relays = comm.order, comm.topology.relays
        # A batch of this kind has served the peers before its own rounds.
        if (relays or any(order.batches)) and not order.batches[kind]:
            comm.serve_peers(before=self.number)
        if relays:
            # The siblings' waits are enqueued later, and may be behind this one on its stream.
            for other in order.siblings_calls(kind):
                other.relay(other.stream)
            self.relay(stream)
        order.note_received(self)
        self.stream, table = stream, self._table(stream, sending=False)
        self._address_receive(table)
        if stream != self.home:
            kernels.runtime.keep(self.tensors(), stream)
        launch(kernels, kind, table.receive, stream, self.capture, self.optional)
        if self.has_epilogue:
            self._epilogue()

    def _table(self, stream: int, sending: bool) -> Launches:
        kernels = self.kernels
        order = kernels.comm.order
        is_crowded = order.siblings and order.runs_beside_siblings(stream, self.capture, sending)
        budget = kernels.budget_beside_siblings if is_crowded else kernels.budget
        return self.prepared.launches(self.tokens, budget, self.variant)


def launch(
    kernels: Kernels,
    kind: int,
    launches: list[Launch],
    stream: int,
    capture: int,
    optional: OptionalRound = _CERTAIN,
    is_left: bool = False,  # for a wait, which may come on another stream
) -> None:
    runtime, chain = kernels.runtime, kernels.comm.chains[kind]
    if capture:
        kernels.comm.graphs.note(runtime, stream, capture)
    if stream != chain.stream or capture != chain.capture:
        chain.move_to(runtime, stream, capture)
    chain.is_marked = False
    if optional is not kernels.optional[kind]:
        kernels.ranks[kind].optional = kernels.optional[kind] = optional
    for kernel, blocks, threads, starts_early, arguments in launches:
        kernel(blocks, threads, chain.branch or stream, starts_early, arguments)
    if is_left or chain.marks_left:
        chain.mark(runtime)


def admit(comm: Comm, kind: int, schedule: Schedule, keep: int) -> None:
    """The last checks before a send, after which at most `keep` earlier calls are outstanding."""
    order, status = comm.order, comm.status
    if comm.is_exposed:
        comm.notice_zeroing()
    if status.alert.value:
        status.require_uninterrupted()
    if (order.batches[kind] or order.outstanding[kind]) and not schedule.is_round:
        make_room(comm, kind, keep)
    if status.alert.value and schedule.raises:
        _raise_reported(comm, kind)
    if order.outstanding[kind] or order.siblings:
        order.admit_send(kind, schedule.deferred, keep)


def make_room(comm: Comm, kind: int, keep: int) -> None:
    """Ends any batch, since peers expect its rounds one after another wherever they wait for it."""
    outstanding = comm.order.outstanding[kind]
    if batch := comm.order.batches[kind]:
        batch.serve()
    receive_earliest(comm, kind, 0 if outstanding and outstanding[-1].is_batch else keep)


def receive_earliest(comm: Comm, kind: int, keep: int) -> None:
    """Receives calls until `keep` remain, or until one that is no batch has a `Pending`.

    Results exist from the send on, so that is harmless. It keeps a call that was dropped, for
    instance by an exception, from blocking all later ones.
    """
    outstanding: Sequence[Any] = comm.order.outstanding[kind]
    while len(outstanding) > keep and ((call := outstanding[0]).is_batch or not call.is_claimed):
        call.finish(call.stream)


def _raise_reported(comm: Comm, kind: int) -> None:
    # An error that only this rank gets must not stop it from finishing what peers await.
    is_fresh_start = kind == DISPATCH and not any(comm.order.outstanding)
    try:
        comm.status.raise_reported(comm.status.for_calls if is_fresh_start else Reports.SHARED)
    except Error as error:
        # The rank that has refused a batch makes no combine for it either.
        is_skipped_by_all = kind == COMBINE and isinstance(error, VoidDispatch)
        if not (is_skipped_by_all or comm.status.has_failed):
            comm.note_skipped_call()
        raise
