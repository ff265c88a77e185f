"""The words in host memory through which kernels report, and when their errors are raised."""

import ctypes
import logging
from collections import deque
from collections.abc import Callable
from enum import IntEnum

import torch

from .._abi.constants import KINDS
from .._abi.layout import status_layout
from .._errors import Error, name_ranks
from .._transports.ticks import Ticks
from . import pauses, reports

_log = logging.getLogger("ll_ep")
_MOST_UNCLAIMED = 8


class Reports(IntEnum):
    """Which errors to raise. Each level includes those before it."""

    FATAL = 1  # raised again and again, until a reset
    SHARED = 2  # those that every rank gets
    ALL = 3  # also those that spoil some tokens of this rank alone


class Status:
    def __init__(
        self, world: int, rank: int, device: torch.device, timeout: float, ticks: Ticks | None
    ) -> None:
        self._rank, self.timeout = rank, timeout
        self._ticks = ticks
        self.valid_ids = "below num_experts"
        # The most that a call may raise in place of its send. With peers that leaves out this
        # rank's own errors, since its caller would skip calls that the others go on to make.
        self.for_calls = Reports.ALL if world == 1 else Reports.SHARED
        self.unclaimed: deque[Exception] = deque(maxlen=_MOST_UNCLAIMED)  # of batches, for wait()
        block, pinned = status_layout(world), device.type == "cuda"
        self._pauses = pauses.watch() if pinned else None
        memory = torch.zeros(block.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.address = memory.data_ptr()
        self._words = {name: part.view(memory, torch.int64).numpy() for name, part in block.items()}
        self.alert = ctypes.c_int64.from_address(self.address + block["alert"].offset)
        self._shared: dict[str, Error] = {}  # the first of each kind that has not been raised
        self._own: dict[str, Error] = {}
        self._interrupted: str | None = None
        self._fatal_was_raised = False
        self._logged: set[str] = set()  # kinds of own errors
        self.limit_waits(timeout)

    def clear(self) -> None:
        self.log_uncollected()
        for words in self._words.values():
            words.fill(0)
        self._interrupted, self._fatal_was_raised = None, False
        self.limit_waits(self.timeout)
        if self._ticks:
            self._words["ticks_address"].fill(self._ticks.address)
            self._words["tick_ns"].fill(self._ticks.period_ns)

    def limit_waits(self, seconds: float) -> None:
        """Takes effect on running kernels too."""
        self._words["timeout_ns"].fill(int(min(seconds, self.timeout) * 1e9))

    def hurry(self, seconds: float) -> None:
        """Limits the waits of a rank that is leaving. Its peers are not to blame for their end."""
        self._words["is_hurried"].fill(seconds < self.timeout)
        self.limit_waits(seconds)

    def interrupt(self, call: str) -> None:
        """For an exception after which the host no longer knows which kernels it has launched."""
        self._interrupted, self.alert.value = call, 1
        self._fatal_was_raised = True  # the caller is getting that exception

    def require_uninterrupted(self) -> None:
        if self._interrupted:
            self.raise_reported(Reports.FATAL)

    @property
    def has_failed(self) -> bool:
        return self._fatal() is not None

    @property
    def has_reports(self) -> bool:
        if self.alert.value:
            self._collect()
        return bool(self._shared or self._own)

    def raise_reported(self, which: Reports = Reports.ALL) -> None:
        """Raises a fatal error until `clear`, and any other once."""
        if not self.alert.value and not (self._own and which == Reports.ALL):
            return
        self._collect()
        if fatal := self._fatal():
            self._fatal_was_raised = True
            raise fatal
        if self._shared and which >= Reports.SHARED:
            # They have one cause. Raising each would skip more calls on some ranks than on others.
            error, *_ = self._shared.values()
            self._shared.clear()
            raise error
        if self._own and which == Reports.ALL:
            self._logged.discard(kind := next(iter(self._own)))
            raise self._own.pop(kind)
        if not self._shared and not (self._own and self.for_calls == Reports.ALL):
            self._lower_alert()

    def _lower_alert(self) -> None:
        """Spares later calls a look at the reports."""
        for kind in self._own.keys() - self._logged:
            _log.error("%s. check() or close() will raise this", self._own[kind])
            self._logged.add(kind)
        self.alert.value = 0
        if self._collect() or self.has_failed:  # a kernel has reported meanwhile
            self.alert.value = 1

    def raise_uncollected(self) -> None:
        if errors := self._take_uncollected():
            for other in errors[1:]:
                errors[0].add_note(f"Also: {other}")
            raise errors[0]

    def log_uncollected(self) -> None:
        for error in self._take_uncollected():
            _log.error("%s: %s", type(error).__name__, error)

    def log_late_reports(self) -> None:
        """For a reset: what the kernels that were still enqueued have found. The reset's own mark
        of an interruption would hide it."""
        mark, self._interrupted = self._interrupted, None
        try:
            self.log_uncollected()
        finally:
            self._interrupted = mark

    def _take_uncollected(self) -> list[Exception]:
        """All errors that no caller has seen. What follows from a fatal one does not count."""
        self._collect()
        errors: list[Exception] = [*self.unclaimed, *self._shared.values(), *self._own.values()]
        if fatal := self._fatal():
            errors = [] if self._fatal_was_raised else [fatal, *errors]
            self._fatal_was_raised = True
        for held in (self.unclaimed, self._shared, self._own, self._logged):
            held.clear()
        return errors

    def log_masks(self) -> None:
        if masked := self._take("masked")[1]:
            _log.warning("rank %d has masked %s after a timeout", self._rank, name_ranks(masked))

    def _collect(self) -> bool:
        """Takes the kernels' reports over, which frees their words. Returns whether any was new."""
        self.log_masks()
        known = len(self._shared) + len(self._own)
        self._collect_codes(self._shared, "mismatched", reports.mismatch)
        self._collect_codes(self._shared, "refused", reports.refusal)
        if (token := int(self._words["bad_token"]) - 1) >= 0:
            error = reports.bad_route(self._rank, token, int(self._words["bad_id"]), self.valid_ids)
            self._own.setdefault("bad_token", error)
            self._words["bad_token"].fill(0)
        self._collect_codes(self._own, "withheld", reports.withheld)
        return len(self._shared) + len(self._own) > known

    def _collect_codes(
        self, errors: dict[str, Error], name: str, error_for: Callable[[int, list[int], int], Error]
    ) -> None:
        while (taken := self._take(name))[1]:
            errors.setdefault(name, error_for(self._rank, taken[1], taken[0]))

    def _lowest(self, name: str) -> tuple[int, list[int]]:
        """The lowest code that is reported for any peer, and those peers."""
        codes = self._words[name].copy()  # a kernel may be writing
        if not codes.any():
            return 0, []
        code = int(codes[codes > 0].min())
        return code, (codes == code).nonzero()[0].tolist()

    def _take(self, name: str) -> tuple[int, list[int]]:
        code, peers = self._lowest(name)
        self._words[name][peers] = 0
        return code, peers

    def _fatal(self) -> Error | None:
        """A halt cuts waits short, so it comes before the timeouts that it causes."""
        code, peers = self._lowest("halted")
        if peers:
            return reports.halt(self._rank, peers, code)
        if peers := self._lowest("timed_out")[1]:
            phase = KINDS[int(self._words["timeout_phase"]) - 1]
            if silent := self._lowest("silent")[1]:
                return reports.silence(self._rank, peers, phase, silent)
            remark = self._pauses.explanation(self.timeout) if self._pauses else ""
            # A peer whose host has seen it sooner raises it in place of its send.
            if earlier := next(iter(self._shared.values()), None):
                remark += f". The likely cause is an error of all ranks: {earlier.problem}"
            return reports.timeout(self._rank, peers, phase, self.timeout, remark)
        return reports.interruption(self._rank, self._interrupted) if self._interrupted else None
