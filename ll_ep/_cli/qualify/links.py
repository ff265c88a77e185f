"""Checks and times each pair of ranks.

In an ordinary call every rank waits for every other, so one slow link would slow all pairs alike.
Here each rank masks all but one partner. The two then neither send to nor wait for anyone else, and
a timeout stays between them. All pairs of a round run at once, and a reset ends the round.

A *ping* is two dispatches. A rank sends the second only when it has received its partner's first,
so a ping ends no sooner than its first dispatch has crossed, and an answer has come back. With many
rows in that dispatch on one rank alone, the time that they add is that of one direction.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..._abi.shape import LIMITS
from ..._buffer import Buffer
from ..._errors import ConfigMismatch, Error, HeapTooLarge
from ..._testing import checks
from ..._transports import Site
from ..bench.timing import GraphClock, HostClock
from ..job import Job
from ..workload import Tokens, random_tokens
from .report import Report
from .survey import Defect, Pair, Reading, Survey, Time

_SHARE = 0.4  # of --seconds, at most
_LEAST_SECONDS = 30  # for the rounds of all pairs, and again for those of the suspects
_BULK_BYTES = {"cuda": 2**24, "cpu": 2**20}
_ALL_BULKS_BYTES = 2**30  # the heap has room for four bulks of every rank
_CHECKED_TOKENS = 64
FLAGS = ("transport", "timeout", "unmapped", "ranks_per_node")  # those that make the links
_ITERATIONS, _REPEATS = 4, 5


def rounds_of_all_pairs(ranks: int) -> Iterator[list[Pair]]:
    """A round-robin tournament. With an odd number of ranks, each sits one round out."""
    circle = ranks - 1 + ranks % 2
    for turn in range(circle):
        pairs = [((turn + i) % circle, (turn - i) % circle) for i in range(1, circle // 2 + 1)]
        pairs += [(turn, circle)] * (circle < ranks)
        yield [(min(pair), max(pair)) for pair in pairs]


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    logger = logging.getLogger("ll_ep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Probe:
    """One rank's part in the rounds. Rank r holds expert r, so an id names a peer."""

    def __init__(self, buffer: Buffer, seed: int) -> None:
        self.buffer, self.seed = buffer, seed
        shape = self.shape = buffer._exchange.shape
        size, device = (shape.max_tokens, shape.hidden), buffer.device
        self.x = torch.randn(size, dtype=shape.dtype, device=device)
        self.ids = torch.zeros((shape.max_tokens, 1), dtype=torch.int64, device=device)
        self.out = self.x.new_empty((1, shape.capacity, shape.hidden))
        clock = GraphClock if device.type == "cuda" else HostClock
        self.clock = clock(_ITERATIONS, _REPEATS, lambda: None)  # the warm-ups bring a pair in step

    def read(self, pair: Pair, number: int) -> Reading:
        """Both ranks of the pair call this, with a number that no other round has."""
        rank, partner = self.buffer.rank, sum(pair) - self.buffer.rank
        with _without_warnings():
            for other in range(self.shape.world_size):
                if other not in pair:
                    self.buffer.mask(other)
        self.ids.fill_(partner)
        reading = Reading(rank, partner)
        try:
            for source, target in (pair, pair[::-1]):
                faults = self._check(source, target, number)
                if faults and partner not in self.buffer.masked_ranks():
                    reading.wrong["dispatch" if rank == target else "combine"] = faults[0]
            reading.ping = self._ping(1)
            for source in pair:
                if source == rank:
                    reading.bulk = self._ping(self.shape.max_tokens)
                else:
                    self._ping(1)
        except ConfigMismatch as error:  # both ranks make the same calls
            reading.wrong.setdefault("dispatch", "a call's description came late or damaged")
            reading.error = error.problem
        except Error as error:
            reading.error = error.problem
        if partner in self.buffer.masked_ranks():
            reading.error = f"rank {rank} gave up waiting for rank {partner}"
        return reading

    def _check(self, source: int, target: int, number: int) -> list[str]:
        """Only the source has tokens. They are fresh, so that rows which come late are wrong."""
        rng = np.random.default_rng([self.seed, number, source])
        tokens = random_tokens(self.shape, _CHECKED_TOKENS, rng, skewed=False)
        tokens.topk_idx.fill_(target)
        batches = [Tokens(*(tensor[:0] for tensor in tokens))] * self.shape.world_size
        batches[source] = tokens
        self._dispatch(0)  # so that the target is waiting by the time that the rows arrive
        self.buffer.check()
        _, faults = checks.checked_round_trip(
            [self.buffer], batches, checks.Recipe(), checks.distinct
        )
        return faults

    def _dispatch(self, rows: int) -> None:
        self.buffer.dispatch(self.x[:rows], self.ids[:rows], out=self.out)

    def _ping(self, rows: int) -> Time:
        def ping() -> None:
            self._dispatch(rows)
            self._dispatch(1)

        ping()  # loads its kernels before a capture
        self.buffer.check()
        samples = self.clock.total([ping])
        self.buffer.check()
        return Time(min(samples), float(np.median(samples)))


def _connect(job: Job) -> Buffer:
    """Collective. A library whose heap cannot grow may have room only for a smaller bulk."""
    shape, ranks = job.args.workload.shape, job.group.size
    nbytes = min(_BULK_BYTES[job.device.type], _ALL_BULKS_BYTES // ranks)
    rows = min(max(nbytes // shape.row_bytes, _CHECKED_TOKENS), LIMITS["max_tokens"])
    options = {flag: getattr(job.args, flag) for flag in FLAGS}
    options |= {"num_experts": ranks, "top_k": 1, "hidden": shape.hidden, "dtype": shape.dtype}
    options |= {"device": job.device, "on_timeout": "mask"}
    while True:
        try:
            return Buffer(job.communicator, max_tokens=rows, **options)
        except Error as error:  # set-up fails on all ranks or on none
            is_too_large = any(job.group.all_gather(isinstance(error, HeapTooLarge)))
            if not is_too_large or rows < 2 * _CHECKED_TOKENS:
                raise
            rows //= 2


def _kinds(job: Job, buffer: Buffer) -> list[list[str]]:
    """Links are compared only with those of their own kind."""
    shares = job.group.all_gather((Site.here(job.device).host, buffer._comm.mapped))
    return [
        [
            f"{'mapped' if is_mapped else 'put'}, {'one host' if host == other else 'two hosts'}"
            for is_mapped, (other, _) in zip(mapped, shares, strict=True)
        ]
        for host, mapped in shares
    ]


def _defects(readings: Sequence[Reading]) -> Iterator[Defect]:
    by_rank = {reading.rank: reading for reading in readings}
    for reading in readings:
        partners, inward = by_rank[reading.partner], (reading.partner, reading.rank)
        if wrong := reading.wrong.get("dispatch"):
            yield Defect("wrong", inward, wrong)
        elif "combine" in reading.wrong and "dispatch" not in partners.wrong:
            yield Defect("wrong", inward, reading.wrong["combine"])  # they had arrived whole
        errors = [each.error for each in (reading, partners) if each.error]
        # A rank that has stopped at wrong data leaves its partner waiting, which is no news.
        if errors and reading.rank < reading.partner and not (reading.wrong or partners.wrong):
            yield Defect("error", (reading.rank, reading.partner), ", and ".join(errors))


def measure(job: Job, report: Report) -> None:
    args = job.args
    with _connect(job) as buffer:
        shape = buffer._exchange.shape
        probe = Probe(buffer, args.seed)
        bulk_bytes = (shape.max_tokens - 1) * shape.row_bytes
        survey = Survey(_kinds(job, buffer), bulk_bytes, takes_turns=not job.has_own_gpu())
        report.survey = survey

        def play(rounds: Iterator[list[Pair]], seconds: float) -> None:
            end = report.elapsed() + seconds
            for pairs in rounds:
                own = next((pair for pair in pairs if buffer.rank in pair), None)
                reading = probe.read(own, survey.rounds) if own else None
                shares = job.group.all_gather((reading, report.elapsed() > end))
                readings = [reading for reading, _ in shares if reading]
                defects = list(_defects(readings))
                survey.add(readings, defects)
                if defects:  # the reset waits for all puts, which a dead link may never take
                    job.group.attempt(lambda: report.save("links"))
                buffer.reset()
                if any(is_late for _, is_late in shares):
                    return

        play(rounds_of_all_pairs(shape.world_size), max(_SHARE * args.seconds, _LEAST_SECONDS))
        play(survey.rounds_of_suspects(), _LEAST_SECONDS)
