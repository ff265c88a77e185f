"""The figures of all links, and which links and ranks they accuse.

No rate is known to be right, so a link is compared with the typical one of its kind. Noise only
adds time. So it is the link's best sample that meets the others' medians, and a link that loses
is timed again, with few others under way, before it is called slow. A sound link of its kind is
then timed too, as a *control*, in case the whole job has become slower since the first rounds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import numpy as np

Pair = tuple[int, int]

# A link at half its rate, as with half of its lanes, is well beyond the first. More switches on the
# way stay well below the second.
SLOW_TRANSFER, SLOW_PING = 1.5, 2.0
_MARGIN_FOR_TURNS = 2  # two ranks are that much slower if they happen to share a processor
ATTEMPTS = 3
_SUSPECTS_AT_ONCE = 4
_LEAST_TRANSFER = 0.25  # of a ping. Anything shorter is lost in that ping's own noise


class Time(NamedTuple):
    """In microseconds."""

    best: float
    median: float


@dataclass
class Reading:
    """What one rank has found in a round."""

    rank: int
    partner: int
    ping: Time | None = None
    bulk: Time | None = None  # a ping that takes many rows to the partner
    wrong: dict[str, str] = field(default_factory=dict)  # by the call that has brought it here
    error: str | None = None


class Defect(NamedTuple):
    problem: str  # wrong, error, latency or bandwidth
    link: Pair  # from and to. If the problem has no direction, the lower rank comes first
    evidence: str


class Finding(NamedTuple):
    """Defects of one problem and kind of link that have one likely cause."""

    defects: list[Defect]
    kind: str
    rank: int | None = None


def _typical(times: np.ndarray) -> float:
    """The better of two middle values, so that slow links show even if they are half of all."""
    return float(np.sort(times)[(len(times) - 1) // 2])


class Survey:
    def __init__(
        self, kinds: Sequence[Sequence[str]], bulk_bytes: int, takes_turns: bool = False
    ) -> None:
        """`kinds` is by source and target, as are all tables here. `takes_turns`: the ranks do not
        each have a GPU of their own."""
        self._margin = _MARGIN_FOR_TURNS if takes_turns else 1
        self.kinds, self.bulk_bytes, self.rounds = np.array(kinds), bulk_bytes, 0
        self.names = sorted(set(self.kinds[~np.eye(len(kinds), dtype=bool)].tolist()))
        self.attempts = np.zeros(self.kinds.shape, dtype=int)
        self._ping, self._bulk = np.full((2, len(Time._fields), *self.kinds.shape), np.nan)
        self._defects: dict[tuple[str, Pair], Defect] = {}
        self._control: Pair | None = None  # if the round under way is one
        self._control_pings: dict[str, list[float]] = defaultdict(list)
        self._control_transfers: dict[str, list[float]] = defaultdict(list)

    def add(self, readings: Sequence[Reading], defects: Sequence[Defect]) -> None:
        self.rounds += 1
        failed = {rank for each in readings if each.error for rank in (each.rank, each.partner)}
        for reading in readings:
            link = (reading.rank, reading.partner)
            self.attempts[link] += not self._control
            if reading.rank in failed or not (reading.ping and reading.bulk):
                continue
            if self._control:
                kind = self.kinds[link]
                self._control_pings[kind].append(reading.ping.median)
                self._control_transfers[kind].append(reading.bulk.median - reading.ping.best)
                continue
            for table, time in ((self._ping, reading.ping), (self._bulk, reading.bulk)):
                table[:, *link] = np.fmin(table[:, *link], time)
        for defect in defects:
            self._defects.setdefault((defect.problem, defect.link), defect)

    def _pings(self) -> np.ndarray:
        """Both ranks of a pair have timed the same thing."""
        return np.fmin(self._ping, self._ping.swapaxes(1, 2))

    @staticmethod
    def _transfer(bulk: np.ndarray, ping: np.ndarray) -> np.ndarray:
        return np.maximum(bulk - ping, _LEAST_TRANSFER * ping)

    def latency_us(self) -> np.ndarray:
        """Of one dispatch of one token."""
        return self._pings()[1] / 2

    def gb_per_s(self) -> np.ndarray:
        return self.bulk_bytes / self._transfer(self._bulk[1], self._pings()[1]) / 1e3

    def _suspects(self) -> Iterator[Defect]:
        (best_ping, ping), (best_bulk, bulk) = self._pings(), self._bulk
        latencies, rates = self.latency_us(), self.gb_per_s()
        # Each difference is taken in the way that favours the link that is judged.
        shortest, longest = best_bulk - ping, self._transfer(bulk, best_ping)
        for kind in self.names:
            peers = (self.kinds == kind) & ~np.isnan(bulk)
            if not peers.any():
                continue
            latency, rate = _typical(latencies[peers]), -_typical(-rates[peers])
            usual_ping = max(_typical(ping[peers]), median(self._control_pings[kind] or [0]))
            usual = max(_typical(longest[peers]), median(self._control_transfers[kind] or [0]))
            is_late = np.triu(peers & (best_ping > self._margin * SLOW_PING * usual_ping))
            for a, b in np.argwhere(is_late).tolist():
                evidence = f"{latencies[a, b]:.1f} us, where {latency:.1f} is typical"
                yield Defect("latency", (a, b), evidence)
            is_thin = peers & (shortest > self._margin * SLOW_TRANSFER * usual)
            for a, b in np.argwhere(is_thin).tolist():
                evidence = f"{rates[a, b]:.3g} GB/s, where {rate:.3g} is typical"
                yield Defect("bandwidth", (a, b), evidence)

    def _is_certain(self, defect: Defect) -> bool:
        return defect.problem in ("wrong", "error") or self.attempts[defect.link] >= ATTEMPTS

    def unconfirmed(self) -> list[Pair]:
        """The pairs that seem slow and that no finding covers, the most often timed first."""
        covered = {defect for finding in self.findings() for defect in finding.defects}
        links = [defect.link for defect in self._suspects() if defect not in covered]
        pairs = sorted({(min(link), max(link)) for link in links})
        return sorted(pairs, key=lambda pair: -self.attempts[pair])

    def rounds_of_suspects(self) -> Iterator[list[Pair]]:
        """Each round must be added before the next is asked for."""
        while suspects := self.unconfirmed():
            pairs: list[Pair] = []
            for pair in suspects:
                if len(pairs) < _SUSPECTS_AT_ONCE and not any({*pair} & {*p} for p in pairs):
                    pairs.append(pair)
            yield pairs
            for kind in sorted({self.kinds[pair] for pair in pairs}):
                if control := self._sound_pair(kind):
                    self._control = control
                    yield [control]
                    self._control = None

    def _sound_pair(self, kind: str) -> Pair | None:
        sound = (self.kinds == kind) & ~np.isnan(self.latency_us())
        for defect in (*self._defects.values(), *self._suspects()):
            sound[defect.link] = sound[defect.link[::-1]] = False
        pairs = [(a, b) for a, b in np.argwhere(np.triu(sound)).tolist()]
        return pairs[self.rounds % len(pairs)] if pairs else None

    def findings(self) -> Iterator[Finding]:
        groups = defaultdict(list)
        for defect in (*self._defects.values(), *self._suspects()):
            groups[defect.problem, str(self.kinds[defect.link])].append(defect)
        for (_, kind), defects in groups.items():
            yield from self._explain(defects, kind)

    def _explain(self, defects: list[Defect], kind: str) -> Iterator[Finding]:
        """A rank is to blame if most of its links of a kind are bad, unless most ranks are so."""
        tried = ((self.kinds == kind) & (self.attempts > 0)).sum(1)
        bad, certain = np.zeros((2, *self.kinds.shape), dtype=bool)
        for defect in defects:
            for link in (defect.link, defect.link[::-1]):
                bad[link] = True
                certain[link] |= self._is_certain(defect)
        blamed = np.flatnonzero((2 * bad.sum(1) > tried) & (certain.sum(1) > 1)).tolist()
        defects = sorted(defects, key=self._is_certain, reverse=True)
        if 2 * len(blamed) > np.count_nonzero(tried):
            yield Finding(defects, kind)
            return
        for rank in blamed:
            yield Finding([each for each in defects if rank in each.link], kind, rank)
        for defect in defects:
            if self._is_certain(defect) and not any(rank in blamed for rank in defect.link):
                yield Finding([defect], kind)

    def as_json(self) -> dict[str, Any]:
        def table(values: np.ndarray) -> list[list[float | None]]:
            rows = values.round(3).tolist()
            return [[None if np.isnan(value) else value for value in row] for row in rows]

        latencies, rates = self.latency_us(), self.gb_per_s()
        kinds: dict[str, dict[str, Any]] = {}
        for kind in self.names:
            if (peers := (self.kinds == kind) & ~np.isnan(rates)).any():
                kinds[kind] = {"pairs": int(peers.sum()) // 2}
                for name, values in (("latency_us", latencies), ("gb_per_s", rates)):
                    figures = np.percentile(values[peers], [0, 50, 100]).round(3).tolist()
                    kinds[kind][name] = dict(zip(("min", "p50", "max"), figures, strict=True))
        return {
            "bulk_bytes": self.bulk_bytes,
            "untried_pairs": int(np.triu(self.attempts == 0, 1).sum()),
            "unconfirmed": self.unconfirmed(),
            "kinds": kinds,
            "latency_us": table(latencies),
            "gb_per_s": table(rates),
        }
