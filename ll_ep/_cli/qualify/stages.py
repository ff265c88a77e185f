"""Runs the stages, so that there is a report whichever way one of them ends.

- A rank raises. It tells the others in place of its next gather, and all go on to the next stage.
- A rank hangs where no timeout reaches, as in NCCL. A watchdog publishes the report, and exits.
- The job is killed. The report was saved as the stage began, with that as a fault.
"""

import copy
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from ..._errors import Explained, PeerFailed, PeerTimeout
from ..job import Job
from ..output import announce
from .report import Fault, Report

SETUP_SECONDS = 180  # the most between two gathers, such as for compiling, beyond the waits
_TIMEOUTS_IN_A_WAIT = 4  # heartbeats can stretch a wait that far
_PUBLISHING_SECONDS = 20  # a launcher would end the first rank as soon as another has exited


@dataclass(frozen=True)
class Failure:
    """What a rank has raised."""

    rank: int
    message: str
    awaited: list[int]
    is_echo: bool  # of another rank's error

    @classmethod
    def of(cls, rank: int, error: Exception) -> Self:
        problem = error.problem if isinstance(error, Explained) else error
        awaited = error.ranks if isinstance(error, PeerTimeout) else []
        message = f"{type(error).__name__}: {problem}"
        return cls(rank, message, awaited, isinstance(error, PeerFailed))


class Abandoned(Exception):
    """The stage is over, because of what another rank has raised."""


class Stages:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report = job, report
        self.has_lost_contact = False
        self._name = "set-up"
        self._failures: list[Failure] = []
        self._heard = time.monotonic()
        self._is_over = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()

    def run(self, name: str, stage: Callable[[Job, Report], None]) -> None:
        """Collective. The stage may change the flags of the job that it is given."""
        if self.has_lost_contact:
            return
        self._name, self._failures, began = name, [], self.report.elapsed()
        job = copy.copy(self.job)
        job.args, job.group = copy.copy(job.args), replace(job.group, all_gather=self._gather)
        if job.leads:
            announce(f"{name}, at {began:.0f} of about {job.args.seconds} s")
        try:
            self.report.save(name)
            job.group.barrier()
            stage(job, self.report)
            job.group.barrier()
        except Exception as error:
            if not self._failures:
                self._exchange(Failure.of(job.group.rank, error))
        if self._failures:
            self.report.faults.append(self._fault())
        self.report.stages[name] = round(self.report.elapsed() - began, 1)

    def _exchange(self, value: Any) -> list[Any]:
        try:
            values = self.job.group.all_gather(value)
        except RuntimeError as error:
            self.has_lost_contact = True
            values = [Failure(self.job.group.rank, f"a rank has left the job: {error}", [], False)]
        self._heard = time.monotonic()
        self._failures = [value for value in values if isinstance(value, Failure)]
        return values

    def _gather(self, value: Any) -> list[Any]:
        """After a failure it sends nothing more, even if the stage catches the exception."""
        values = [] if self._failures else self._exchange(value)
        if self._failures:
            raise Abandoned
        return values

    def _fault(self) -> Fault:
        """A timeout is often the result of another error, so any other is named first."""
        causes = [each for each in self._failures if not each.is_echo] or self._failures
        if others := [each for each in causes if not each.awaited]:
            first, ranks = others[0], {each.rank for each in others}
        else:
            first, ranks = causes[0], {rank for each in causes for rank in each.awaited}
        if self.has_lost_contact or len(ranks) == self.job.group.size:
            return Fault(self._name, "error", first.message)
        return Fault(self._name, "error", f"on rank {first.rank}, {first.message}", sorted(ranks))

    def _watch(self) -> None:
        limit = SETUP_SECONDS + _TIMEOUTS_IN_A_WAIT * self.job.args.timeout
        grace = 0 if self.job.leads else _PUBLISHING_SECONDS
        while time.monotonic() - self._heard < limit + grace:
            if self._is_over.wait(1):
                return
        try:
            message = f"the stage has stood still for {limit:.0f} s"
            self.report.faults.append(Fault(self._name, "unfinished", message))
            self.report.publish()
        finally:
            os._exit(1)  # the main thread cannot be made to return
