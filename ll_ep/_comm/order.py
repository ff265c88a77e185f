"""The host's record of a rank's calls. It refuses those that could only end in a timeout."""

import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .._abi.constants import COMBINE, KINDS, SLOTS
from .._errors import Error, name_ranks
from . import reports


class Sent(ABC):
    """What the order of calls needs to know of one."""

    kind: int
    is_batch = False  # a later call of its kind may receive it, even if it has a Pending
    is_received = False
    needs_relay = False  # peers wait for this rank to flush, or in one process for its node sums
    number = 0  # among all of its rank's, of either kind
    thread = 0  # that sent it
    stream = 0  # of its latest launch
    capture = 0  # that the send is part of
    claim: Callable[[], object] | None = None  # a weak reference to its Pending

    @property
    def is_claimed(self) -> bool:
        return self.claim is not None and self.claim() is not None

    @property
    def is_dropped(self) -> bool:
        return self.claim is not None and self.claim() is None

    @abstractmethod
    def serve(self) -> None:
        """Takes the further steps that peers wait for."""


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
                f"{SLOTS} {self._purpose} are in use, which is all there are",
                fix="combine an earlier result and wait for that first",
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


class OpenHomes(NamedTuple):
    """Of the result whose experts may be storing into the next combine's slot."""

    plan: Any
    y: Any
    addresses: Any


_WITH_HOMES: "weakref.WeakValueDictionary[int, CallOrder]" = weakref.WeakValueDictionary()


def all_open_homes() -> list[OpenHomes]:
    """Of every buffer in the process, since a GEMM that is given only counts names none."""
    orders = [reference() for reference in _WITH_HOMES.valuerefs()]  # a copy, as threads add some
    return [homes for order in orders if order and (homes := order.homes)]


class CallOrder:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.siblings: list[CallOrder] = []  # the other ranks of this process
        self.resets, self._numbers = -1, itertools.count()
        self.restart()

    def restart(self) -> None:
        self.resets += 1
        self.sent = [0 for _ in KINDS]
        self.outstanding: list[deque[Any]] = [deque() for _ in KINDS]
        self.batches: list[Any] = [None for _ in KINDS]  # an unfinished one of several rounds
        self.rows, self.inputs = Slots("results in place"), Slots("combine inputs")
        self.close_homes()
        self.masked: set[int] = set()
        self.stream: int | None = None  # of the latest launch
        self.captured = False

    def open_homes(self, homes: OpenHomes) -> None:
        self.homes: OpenHomes | None = homes
        _WITH_HOMES[id(self)] = self

    def close_homes(self) -> None:
        self.homes = None
        _WITH_HOMES.pop(id(self), None)

    def received(self, kind: int) -> int:
        return self.sent[kind] - len(self.outstanding[kind])

    def admit_send(self, kind: int, async_op: bool, most_outstanding: int) -> None:
        name, sent = KINDS[kind], self.sent[kind]
        if (outstanding := len(self.outstanding[kind])) > most_outstanding:
            raise Error(
                f"this {name} is refused with {outstanding} outstanding: at most {SLOTS} may be, "
                "and none before a synchronous call or a batch of several rounds",
                fix="call wait() on the earliest first",
            )
        if not self.siblings:
            return
        if late := [s.rank for s in self.siblings if s.resets != self.resets]:
            raise Error(f"rank {self.rank} and {name_ranks(late)} differ in resets", "reset() all")
        self._require(
            [s.rank for s in self.siblings if s.received(kind) + SLOTS <= sent],
            f"this {name} needs the slot of an earlier one, not yet waited for by",
        )
        if not async_op:
            self.require_sent(kind)

    def note_sent(self, call: Sent, needs_relay: bool) -> None:
        call.needs_relay = needs_relay
        call.number, call.thread = next(self._numbers), threading.get_ident()
        self.sent[call.kind] += 1
        self.outstanding[call.kind].append(call)

    def note_received(self, call: Sent) -> None:
        self.outstanding[call.kind].popleft()
        call.is_received = True

    def note_batch(self, batch: Sent) -> None:
        batch.number, batch.thread = next(self._numbers), threading.get_ident()
        self.batches[batch.kind] = batch

    def unserved(self) -> list[Sent]:
        """What peers need more of than the send, in the order sent. In-process ranks take such
        steps for each other."""
        waiting: list[Sent] = []
        for batch, calls in zip(self.batches, self.outstanding, strict=True):
            waiting += [batch] if batch else [call for call in tuple(calls) if call.needs_relay]
        return [] if self.siblings else sorted(waiting, key=lambda sent: sent.number)

    def is_outstanding(self, call: Sent) -> bool:
        """False once it has been received, or forgotten by a reset."""
        return call in self.outstanding[call.kind]

    def sent_since(self, call: Sent) -> int:
        """How many outstanding calls there are from this one on."""
        if not self.is_outstanding(call):
            raise reports.forgotten(KINDS[call.kind])
        outstanding = self.outstanding[call.kind]
        return len(outstanding) - outstanding.index(call)

    def admit_receive(self, call: Sent) -> None:
        if self.outstanding[call.kind][0] is not call:
            problem = f"an earlier {KINDS[call.kind]} is outstanding"
            raise Error(problem, fix="call wait() in the order sent")
        if self.siblings:
            self.require_sent(call.kind)

    def siblings_calls(self, kind: int) -> list[Any]:
        """Their outstanding calls that correspond to this rank's earliest."""
        places = [
            (s.outstanding[kind], self.received(kind) - s.received(kind)) for s in self.siblings
        ]
        return [calls[place] for calls, place in places if 0 <= place < len(calls)]

    def unfinished_readers(self) -> list[int]:
        """The siblings that have yet to wait for a combine that this rank has waited for."""
        behind = [s.rank for s in self.siblings if s.received(COMBINE) < self.received(COMBINE)]
        return [rank for rank in behind if rank not in self.masked]

    def require_finished_readers(self) -> None:
        self._require(self.unfinished_readers(), "an earlier combine is not yet waited for by")

    def runs_beside_siblings(self, stream: int, capture: int, sending: bool) -> bool:
        """Notes a launch, and says whether it may have to wait for a kernel on another stream."""
        self.stream, self.captured = stream, capture != 0
        # A send waits only for earlier calls, and those from before a capture have ended by then.
        rivals = [s for s in self.siblings if s.captured or not (capture and sending)]
        return any(s.stream is not None and s.stream != stream for s in rivals)

    def require_sent(self, kind: int) -> None:
        self._require(
            [s.rank for s in self.siblings if s.sent[kind] <= self.received(kind)],
            f"this {KINDS[kind]} has not been sent by",
        )

    def _require(self, behind: list[int], problem: str) -> None:
        if behind := [rank for rank in behind if rank not in self.masked]:
            raise Error(
                f"rank {self.rank} would wait in vain: {problem} {name_ranks(behind)} of the same "
                "process",
                fix="send on every rank with async_op=True, then call wait() on every rank",
            )
