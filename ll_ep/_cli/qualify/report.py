"""What the stages have found, as JSON and as people read it."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from ..._errors import name_ranks
from ..._version import __version__
from ..bench.report import PRINTERS
from ..job import Job
from ..output import for_shell, say
from . import plot
from .survey import Finding, Pair, Survey

FORMAT = 1  # of the JSON report
_SHOWN_FAULTS, _SHOWN_LINES = 20, 5
_PROBLEMS = {
    "wrong": "wrong data",
    "error": "a failed call",
    "latency": "high latency",
    "bandwidth": "low bandwidth",
}


@dataclass
class Fault:
    stage: str
    problem: str  # one of _PROBLEMS, or "unfinished"
    message: str
    ranks: list[int] = field(default_factory=list)  # to blame
    links: list[Pair] = field(default_factory=list)


class Report:
    """Every rank keeps one, so that all come to the same verdict. The first rank's is written."""

    def __init__(self, job: Job) -> None:
        self._job, self._began = job, time.monotonic()
        self._date = datetime.now(UTC).isoformat(timespec="seconds")
        self.stage = ""  # the one under way
        self.stages: dict[str, float] = {}  # the seconds of those that are over
        self.faults: list[Fault] = []  # besides those of the survey
        self.setting: dict[str, Any] | None = None
        self.has_relays = False
        self.doctor: list[str] = []
        self.survey: Survey | None = None
        self.soaks: list[dict[str, Any]] = []
        self.bench: dict[str, Any] | None = None

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def all_faults(self) -> list[Fault]:
        """Those of the links come first, as they explain the others."""
        findings = self.survey.findings() if self.survey else ()
        return [*map(self._fault_of, findings), *self.faults]

    def _name(self, rank: int) -> str:
        hosts = self._job.hosts
        return f"rank {rank}" + f" ({hosts[rank]})" * (len(set(hosts)) > 1)

    def _fault_of(self, finding: Finding) -> Fault:
        problem, (a, b), evidence = finding.defects[0]
        links = [defect.link for defect in finding.defects]
        has_direction = problem in ("wrong", "bandwidth")
        where = "from {} to {}" if has_direction else "between {} and {}"
        where = where.format(self._name(a), self._name(b))
        if finding.rank is not None:
            sides = {"from" if link[0] == finding.rank else "to" for link in links}
            side = sides.pop() if has_direction and len(sides) == 1 else "of"
            where = f"on most links {side} {self._name(finding.rank)}, such as {where}"
        elif len(links) > 1:
            where = f"on links of most ranks, such as {where}"
        message = f"{_PROBLEMS[problem]} {where} [{finding.kind}]: {evidence}"
        ranks = [] if finding.rank is None else [finding.rank]
        return Fault("links", problem, message, ranks, links)

    def _write(self, faults: list[Fault]) -> dict[str, Any]:
        summary = {
            "format": FORMAT,
            "version": __version__,
            "date": self._date,
            "passed": not faults,
            "faults": list(map(asdict, faults)),
            "seconds": {**self.stages, "total": round(self.elapsed(), 1)},
            "hosts": self._job.hosts,
            "setting": self.setting,
            "doctor": self.doctor,
            "soaks": self.soaks,
            "bench": self.bench,
            "links": self.survey and self.survey.as_json(),
        }
        # A launcher ends this rank as soon as another has died, which may be while it writes.
        file = self._job.args.json.resolve()
        draft = file.with_name(f"{file.name}.{os.getpid()}.part")
        draft.write_text(json.dumps(summary, indent=2) + "\n")
        draft.replace(file)
        return summary

    def save(self, stage: str) -> None:
        """Writes what will be true if the job is killed before the next call."""
        self.stage = stage
        if self._job.leads:
            unfinished = Fault(stage, "unfinished", "the job has not got beyond this stage")
            self._write([*self.all_faults(), unfinished])

    def publish(self) -> None:
        if not self._job.leads:
            return
        args, summary = self._job.args, self._write(self.all_faults())
        say(*self.doctor, "", *_links(summary["links"]), *map(_soak, self.soaks), "")
        if self.bench:
            PRINTERS["exchange"](self.bench)
        say("", *_verdict(summary))
        if args.plot:
            plot.draw(summary, args.plot)
        say(f"see {' and '.join(map(for_shell, filter(None, (args.json, args.plot))))}")


def _links(links: dict[str, Any] | None) -> Iterator[str]:
    if links is None:
        return
    for kind, figures in links["kinds"].items():
        latency = "{p50:.1f} us ({min:.1f} to {max:.1f})".format(**figures["latency_us"])
        rate = "{p50:.3g} GB/s ({min:.3g} to {max:.3g})".format(**figures["gb_per_s"])
        pairs = f"{figures['pairs']} pair{'s' * (figures['pairs'] > 1)}"
        yield f"links [{kind}]: {pairs}, {latency}, {rate}"
    if untried := links["untried_pairs"]:
        yield f"links: {untried} pairs were not timed; a larger --seconds gives them more time"
    if unconfirmed := links["unconfirmed"]:
        first = name_ranks(unconfirmed[0])
        yield f"links: {len(unconfirmed)} seemed slow but were not timed again, such as {first}"


def _soak(entry: dict[str, Any]) -> str:
    outcome = "bit-exact" if entry["exact"] else "FAILED"
    return f"soak, {entry['route']} route: {outcome} after {entry['round_trips']} round trips"


def _verdict(summary: dict[str, Any]) -> Iterator[str]:
    faults, seconds = summary["faults"], summary["seconds"]["total"]
    for fault in faults[:_SHOWN_FAULTS]:
        lines = fault["message"].splitlines()  # a compiler's may be hundreds
        yield f"fault in {fault['stage']}: " + "\n".join(lines[:_SHOWN_LINES])
    count = f"{len(faults)} fault{'s' * (len(faults) > 1)}"
    yield f"FAILED with {count} in {seconds:.0f} s" if faults else f"passed in {seconds:.0f} s"
