"""The host's record of a rank's calls. It refuses those that could only end in a timeout."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._abi.constants import COMBINE, KINDS, SLOTS
from .._errors import Error, name_ranks
from .handle import Handle

T = TypeVar("T")
Receive = Callable[[int, bool], None]  # given a stream, and whether anybody wants the result


class Sent(ABC):
    """A call or a batch whose first send has been launched."""

    kind: int
    number = 0  # among all of its rank's, of either kind
    thread = 0  # that sent it
    stream = 0  # of the send
    capture = 0  # that the send is part of
    claim: Callable[[], object] | None = None  # a weak reference to its Pending

    @property
    def is_claimed(self) -> bool:
        return self.claim is not None and self.claim() is not None

    @property
    def is_dropped(self) -> bool:
        return self.claim is not None and self.claim() is None

    @abstractmethod
    def serve(self, order: "CallOrder") -> None:
        """Takes the further steps that peers wait for."""


@dataclass(eq=False)
class Call(Sent, Generic[T]):
    """A call that has been sent. Its result exists, and is valid once it has been received."""

    kind: int
    handle: Handle
    result: T
    receive: Receive | None  # None once it has been launched
    observer: Callable[[Handle, int], AbstractContextManager[None]] | None = None
    relay: Callable[[int], None] | None = None  # launches the step before the receive, on a stream

    def serve(self, order: "CallOrder") -> None:
        for call in order.outstanding[self.kind]:  # relays count their calls
            if call.number <= self.number:
                call.relay_once(call.stream)

    def relay_once(self, stream: int) -> None:
        relay, self.relay = self.relay, None
        if relay is not None:
            relay(stream)


class Slots:
    """Places in the heap that a caller holds until it has combined.

    A graph freezes their addresses, so the choice depends only on which are held, which is the
    same on a rank that replays as on one that runs eagerly.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose, self._free = purpose, set(range(SLOTS))
        self.released_after = [0] * SLOTS  # so many combines

    def first_free(self) -> int:
        if not self._free:
            raise Error(
                f"{SLOTS} {self._purpose} are in use, which is all there are; "
                "combine an earlier result and wait for that first"
            )
        return min(self._free)

    def take(self) -> int:
        slot = self.first_free()
        self._free.remove(slot)
        return slot

    def release(self, slot: int | None, combines: int) -> None:
        if slot is not None:
            self._free.add(slot)
            self.released_after[slot] = combines


class CallOrder:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.siblings: list[CallOrder] = []  # the other ranks of this process
        self.resets, self._numbers = -1, itertools.count()
        self.restart()

    def restart(self) -> None:
        self.resets += 1
        self.sent, self.received = [0 for _ in KINDS], [0 for _ in KINDS]
        self.outstanding: list[deque[Call[Any]]] = [deque() for _ in KINDS]
        self.runs: list[Any] = [None for _ in KINDS]  # the unfinished Run of each kind
        self.rows, self.inputs = Slots("results in place"), Slots("combine inputs")
        self.masked: set[int] = set()
        self.stream: int | None = None  # of the latest launch
        self.captured = False

    def admit_send(self, kind: int, async_op: bool) -> None:
        outstanding = len(self.outstanding[kind])
        if not (outstanding or self.siblings):
            return
        name, sent = KINDS[kind], self.sent[kind]
        if outstanding >= (SLOTS if async_op else 1):
            raise Error(
                f"{name} with async_op={async_op} is refused with {outstanding} outstanding, as "
                f"at most {SLOTS} may be and they end in order; call wait() on the earliest first"
            )
        if not self.siblings:
            return
        if late := [s.rank for s in self.siblings if s.resets != self.resets]:
            raise Error(f"rank {self.rank} and {name_ranks(late)} differ in resets; reset() all")
        self._require(
            [s.rank for s in self.siblings if s.received[kind] + SLOTS <= sent],
            f"this {name} needs the slot of an earlier one, not yet waited for by",
        )
        if not async_op:
            self.require_sent(kind)

    def admit_run(self, kind: int, async_op: bool) -> None:
        """Its rounds take both slots."""
        if self.outstanding[kind]:
            raise Error(
                f"a batch is refused while another {KINDS[kind]} is outstanding; "
                "call wait() on that first"
            )
        self.admit_send(kind, async_op)

    def note_sent(self, call: Call[Any]) -> None:
        call.number, call.thread = next(self._numbers), threading.get_ident()
        self.sent[call.kind] += 1
        self.outstanding[call.kind].append(call)

    def note_run(self, run: Sent) -> None:
        run.number, run.thread = next(self._numbers), threading.get_ident()
        self.runs[run.kind] = run

    def unserved(self) -> list[Sent]:
        """What peers need more of than the send, in the order sent. In-process ranks take such
        steps for each other."""
        waiting: list[Sent] = []
        for run, calls in zip(self.runs, self.outstanding, strict=True):
            waiting += [run] if run else [call for call in tuple(calls) if call.relay]
        return [] if self.siblings else sorted(waiting, key=lambda sent: sent.number)

    def note_whole(self, kind: int) -> None:
        self.sent[kind] += 1
        self.received[kind] += 1

    def is_outstanding(self, call: Call[Any]) -> bool:
        """False once it has been received, or forgotten by a reset."""
        return call in self.outstanding[call.kind]

    def require_current(self, call: Call[Any]) -> None:
        if not self.is_outstanding(call):
            raise Error(f"this {KINDS[call.kind]} was sent before reset(); send it again")

    def sent_since(self, call: Call[Any]) -> int:
        """How many outstanding calls there are from this one on."""
        outstanding = self.outstanding[call.kind]
        return len(outstanding) - outstanding.index(call)

    def admit_receive(self, call: Call[Any]) -> None:
        if self.outstanding[call.kind][0] is not call:
            name = KINDS[call.kind]
            raise Error(f"an earlier {name} is outstanding; call wait() in the order sent")
        self.require_sent(call.kind)

    def siblings_calls(self, kind: int) -> list[Call[Any]]:
        """Their outstanding calls that correspond to this rank's earliest."""
        places = [
            (s.outstanding[kind], self.received[kind] - s.received[kind]) for s in self.siblings
        ]
        return [calls[place] for calls, place in places if 0 <= place < len(calls)]

    def note_received(self, call: Call[Any]) -> Receive:
        """Hands the call's receive over, to be launched once."""
        self.received[call.kind] += 1
        receive: Any = self.outstanding[call.kind].popleft().receive
        call.receive = None
        return receive

    def unfinished_readers(self) -> list[int]:
        """The siblings that have yet to wait for a combine that this rank has waited for."""
        behind = [s.rank for s in self.siblings if s.received[COMBINE] < self.received[COMBINE]]
        return [rank for rank in behind if rank not in self.masked]

    def require_finished_readers(self) -> None:
        self._require(self.unfinished_readers(), "an earlier combine is not yet waited for by")

    def runs_beside_siblings(self, stream: int, captured: bool, sending: bool) -> bool:
        """Notes a launch, and says whether it may have to wait for a kernel on another stream."""
        self.stream, self.captured = stream, captured
        # A send waits only for earlier calls, and those from before a capture have ended by then.
        rivals = [s for s in self.siblings if s.captured or not (captured and sending)]
        return any(s.stream is not None and s.stream != stream for s in rivals)

    def require_sent(self, kind: int) -> None:
        self._require(
            [s.rank for s in self.siblings if s.sent[kind] <= self.received[kind]],
            f"this {KINDS[kind]} has not been sent by",
        )

    def _require(self, behind: list[int], problem: str) -> None:
        if behind := [rank for rank in behind if rank not in self.masked]:
            raise Error(
                f"rank {self.rank} would wait in vain: {problem} {name_ranks(behind)} of the same "
                "process; send on every rank with async_op=True, then call wait() on every rank"
            )
