"""Launches the halves of calls in their order, on the right streams."""

from collections.abc import Callable
from typing import Any

from .._abi.constants import COMBINE, DISPATCH, KINDS, SLOTS
from .._errors import Error
from .._jit import Runtime
from .comm import Comm
from .order import Call
from .reports import VoidDispatch
from .requests import Schedule
from .status import Reports


class Halves:
    """Its methods run in the turn of the kind of call that they concern; see `Access`."""

    def __init__(self, comm: Comm, runtime: Runtime) -> None:
        self._comm, self._runtime, self._order = comm, runtime, comm.order

    def admit(self, kind: int, schedule: Schedule) -> None:
        """The last checks before a send."""
        self._comm.notice_zeroing()
        self._comm.status.require_uninterrupted()
        if self._order.runs[kind] and not schedule.in_run:
            self.finish_run(kind)
        self.receive_unclaimed(kind, SLOTS - 1 if schedule.deferred else 0)
        if schedule.raises and self._comm.status.alert.value:
            self._raise_reported(kind)
        self._order.admit_send(kind, schedule.deferred)

    def admit_run(self, kind: int, schedule: Schedule) -> None:
        self._comm.notice_zeroing()
        self._comm.status.require_uninterrupted()
        self.finish_run(kind)
        self.receive_unclaimed(kind, 0)
        if schedule.raises:
            self._raise_reported(kind)
        self._order.admit_run(kind, schedule.deferred)

    def finish_run(self, kind: int) -> None:
        """Peers expect a run's calls one after another, wherever each of them waits for it."""
        if run := self._order.runs[kind]:
            run.finish()

    def _raise_reported(self, kind: int) -> None:
        # An error that only this rank gets must not stop it from finishing what peers await.
        status = self._comm.status
        is_fresh_start = kind == DISPATCH and not any(self._order.outstanding)
        try:
            status.raise_reported(status.for_calls if is_fresh_start else Reports.SHARED)
        except Error as error:
            # The rank that has refused a batch makes no combine for it either.
            is_skipped_by_all = kind == COMBINE and isinstance(error, VoidDispatch)
            if not (is_skipped_by_all or status.has_failed):
                self._comm.note_skipped_call()
            raise

    def start(
        self, call: Call[Any], send: Callable[[int], None], current: int, schedule: Schedule
    ) -> None:
        """Sends, and receives unless the call is deferred."""
        call.stream = stream = current if schedule.stream is None else schedule.stream
        call.capture, call.observer = self._runtime.capture(stream), schedule.observer
        if stream != current:  # only now, since PyTorch may fill the results as it allocates them
            self._comm.chains[call.kind].fork(self._runtime, current, stream)
        try:
            self._order.note_sent(call)
            is_left = schedule.deferred and not schedule.in_run
            self.launch(call.kind, send, stream, call.capture, is_left)
            if not schedule.deferred:
                self._receive(call, stream, wanted=True)
        except BaseException:
            self._comm.status.interrupt(KINDS[call.kind])
            raise

    def run_whole(self, kind: int, both: Callable[[int], None], current: int, stream: int) -> None:
        """Launches a synchronous call that is one kernel."""
        if stream != current:
            self._comm.chains[kind].fork(self._runtime, current, stream)
        if any(self._order.runs):
            self._comm.serve_peers()
        self._order.note_whole(kind)
        self.launch(kind, both, stream)

    def wait(self, call: Call[Any], on_its_stream: bool) -> None:
        self._comm.notice_zeroing()
        self._comm.status.require_uninterrupted()
        if call.receive is None:
            return
        self._order.require_current(call)
        self.receive_unclaimed(call.kind, self._order.sent_since(call))
        stream = call.stream if on_its_stream else self._runtime.stream()
        self._receive_later(call, stream, wanted=True)

    def receive_unclaimed(self, kind: int, keep: int) -> None:
        """Receives the earliest calls until `keep` remain, or until one has a `Pending`.

        Results exist from the send on, so that is harmless. It keeps a call that was dropped, for
        instance by an exception, from blocking all later ones.
        """
        outstanding = self._order.outstanding[kind]
        while len(outstanding) > keep and not (call := outstanding[0]).is_claimed:
            self._receive_later(call, call.stream, wanted=call.claim is None)

    def launch(
        self,
        kind: int,
        half: Callable[[int], None],
        stream: int,
        capture: int | None = None,
        deferred: bool = False,
    ) -> None:
        runtime, chain = self._runtime, self._comm.chains[kind]
        capture = runtime.capture(stream) if capture is None else capture
        if capture:
            self._comm.graphs.note(runtime, stream, capture)
        chain.before_launch(runtime, stream, capture)
        half(stream)
        chain.after_launch(runtime, stream, deferred)

    def _receive_later(self, call: Call[Any], stream: int, wanted: bool) -> None:
        self._order.admit_receive(call)
        if self._runtime.capture(stream) != call.capture:
            raise Error(
                f"only one half of this {KINDS[call.kind]} is in a graph; capture the call "
                "together with its wait() or hook (reset() forgets an outstanding call)"
            )
        try:
            self._receive(call, stream, wanted)
        except BaseException:
            self._comm.status.interrupt(KINDS[call.kind])
            raise

    def _receive(self, call: Call[Any], stream: int, wanted: bool) -> None:
        relays, runs = self._comm.topology.relays, self._order.runs
        if (relays or any(runs)) and not runs[call.kind]:  # a run has done so before its steps
            self._comm.serve_peers(before=call.number)
        if relays:
            # The siblings' waits are enqueued later, and may be behind this one on its stream.
            for other in self._order.siblings_calls(call.kind):
                other.relay_once(other.stream)
            call.relay_once(stream)
        receive = self._order.note_received(call)

        def half(stream: int) -> None:
            if call.observer is None:
                return receive(stream, wanted)
            with call.observer(call.handle, stream):
                receive(stream, wanted)

        self.launch(call.kind, half, stream, call.capture)
