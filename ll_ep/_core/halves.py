"""Launches the halves of calls in their order, on the right streams."""

from collections.abc import Callable
from typing import Any

from .._abi.constants import DISPATCH, KINDS, SLOTS
from .._errors import Error
from .._jit import Runtime
from .comm import Comm
from .order import Call
from .requests import Schedule
from .status import Reports


def _relay_once(call: Call[Any], stream: int) -> None:
    relay, call.relay = call.relay, None
    if relay is not None:
        relay(stream)


class Halves:
    """Its methods run in the turn of the kind of call that they concern; see `Access`."""

    def __init__(self, comm: Comm, runtime: Runtime) -> None:
        self._comm, self._runtime, self._order = comm, runtime, comm.order

    def admit(self, kind: int, schedule: Schedule) -> None:
        """The last checks before a send."""
        if self._order.runs[kind] and not schedule.in_run:
            self.finish_run(kind)
        self.receive_unclaimed(kind, SLOTS - 1 if schedule.deferred else 0)
        if schedule.raises and self._comm.status.alert.value:
            self._raise_reported(kind)
        self._order.admit_send(kind, schedule.deferred)

    def admit_run(self, kind: int, schedule: Schedule) -> None:
        self.finish_run(kind)
        self.receive_unclaimed(kind, 0)
        if schedule.raises:
            self._raise_reported(kind)
        self._order.admit_run(kind, schedule.deferred)

    def finish_run(self, kind: int) -> None:
        """Peers expect a run's calls one after another, wherever each of them waits for it."""
        self._comm.notice_zeroing()
        if run := self._order.runs[kind]:
            run.finish()

    def _raise_reported(self, kind: int) -> None:
        # An error that only this rank gets must not stop it from finishing what peers await.
        is_fresh_start = kind == DISPATCH and not any(self._order.outstanding)
        self._comm.status.raise_reported(Reports.ALL if is_fresh_start else Reports.SHARED)

    def start(
        self, call: Call[Any], send: Callable[[int], None], current: int, schedule: Schedule
    ) -> None:
        """Sends, and receives unless the call is deferred."""
        call.stream = stream = current if schedule.stream is None else schedule.stream
        call.capture, call.observer = self._runtime.capture(stream), schedule.observer
        if stream != current:  # only now, since PyTorch may fill the results as it allocates them
            self._comm.chains[call.kind].fork(self._runtime, current, stream)
        self._order.note_sent(call)
        self.launch(
            call.kind, send, stream, call.capture, schedule.deferred and not schedule.in_run
        )
        if not schedule.deferred:
            self._receive(call, stream, wanted=True)

    def run_whole(self, kind: int, both: Callable[[int], None], current: int, stream: int) -> None:
        """Launches a synchronous call that is one kernel."""
        if stream != current:
            self._comm.chains[kind].fork(self._runtime, current, stream)
        self._order.note_whole(kind)
        self.launch(kind, both, stream)

    def wait(self, call: Call[Any], on_its_stream: bool) -> None:
        self._comm.notice_zeroing()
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
        self._comm.notice_zeroing()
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
        self._receive(call, stream, wanted)

    def _receive(self, call: Call[Any], stream: int, wanted: bool) -> None:
        if self._comm.topology.relays:
            # The siblings' waits are enqueued later, and may be behind this one on its stream.
            for other in self._order.siblings_calls(call.kind):
                _relay_once(other, other.stream)
            _relay_once(call, stream)
        receive = self._order.note_received(call)

        def half(stream: int) -> None:
            if call.observer is None:
                return receive(stream, wanted)
            with call.observer(call.handle, stream):
                receive(stream, wanted)

        self.launch(call.kind, half, stream, call.capture)
