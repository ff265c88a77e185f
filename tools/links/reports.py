"""The kernels' times, from the reports of `ll-ep bench --json`."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ll_ep._abi.shape import Shape
from ll_ep._cli.bench.report import HALVES
from ll_ep._testing.checks import Recipe

from .hardware import Kernel

# For reports with no puts. At 8 ranks and 8 tokens a round trip takes 15.9 us with free puts, and
# 11.1 with mapped peers.
POSTING_US = (15.9 - 11.1) / 2

_SIZES = ("num_experts", "hidden", "top_k")
_RECIPE = [f.name for f in dataclasses.fields(Recipe) if f.name not in ("reduce", "combine_quant")]
# Times of different reports are put together, so only their ranks, routes and sums may differ.
_MUST_AGREE = (*_SIZES, *_RECIPE, "dtype", "method", "cold")


class Halves(NamedTuple):
    send: Kernel  # with the posting
    receive: Kernel  # with a relay's work


class Sums(NamedTuple):
    """A combine's options."""

    reduce: str = "exact"
    quant: str | None = None

    def __str__(self) -> str:
        return f"{self.reduce} sums" + (f" in {self.quant}" if self.quant else "")


class Timings:
    """One call's send and receive, at the world sizes and numbers of tokens that were timed."""

    def __init__(self) -> None:
        self.us: dict[int, dict[int, np.ndarray]] = defaultdict(dict)

    @property
    def tokens(self) -> list[int]:
        return sorted({tokens for by_tokens in self.us.values() for tokens in by_tokens})

    def covers(self, tokens: int) -> bool:
        return self.tokens[0] <= tokens <= self.tokens[-1]

    def halves(self, ranks: int, tokens: int) -> Halves:
        timed = np.array([self._at(ranks, count) for count in self.tokens])
        total = np.array([np.interp(tokens, self.tokens, half) for half in timed.T])
        fixed = np.minimum(timed[0], total)
        return Halves(*map(Kernel, fixed, total - fixed))

    def _at(self, ranks: int, tokens: int) -> np.ndarray:
        """One GPU holds many ranks only with few tokens. Those runs say what more ranks add. Beyond
        the largest world that was timed, they add nothing."""
        worlds = sorted(self.us)
        nearest = min((w for w in worlds if tokens in self.us[w]), key=lambda w: abs(w - ranks))
        everywhere = set.intersection(*map(set, self.us.values()))
        if not everywhere:
            return self.us[nearest][tokens]
        few = np.array([self.us[world][max(everywhere)] for world in worlds])
        scaled = np.array([np.interp(ranks, worlds, half) for half in few.T])
        return np.maximum(self.us[nearest][tokens] + scaled - few[worlds.index(nearest)], 0)

    def with_posting(self) -> "Timings":
        timings = Timings()
        for world, by_tokens in self.us.items():
            timings.us[world] = {n: us + np.array([POSTING_US, 0]) for n, us in by_tokens.items()}
        return timings


@dataclasses.dataclass
class Calls:
    """A dispatch's kernels depend on the route, and a combine's on its sums. So a dispatch of one
    report can go with a combine of another."""

    dispatch: dict[str, Timings] = dataclasses.field(default_factory=dict)
    combine: dict[Sums, Timings] = dataclasses.field(default_factory=dict)


class Reports:
    """Of one model. A file that cannot be used is named in a ValueError."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.mapped = Calls()
        self.with_puts = Calls()
        self.options: dict[str, Any] = {}
        for path in paths:
            try:
                self._add(json.loads(path.read_bytes()))
            except (OSError, UnicodeError, json.JSONDecodeError, LookupError, TypeError) as error:
                advice = "make it with `ll-ep bench --json FILE`"
                raise ValueError(f"cannot use {path} ({error!r}); {advice}") from error
            except ValueError as error:
                raise ValueError(f"{path} {error}; leave it out") from error

    def _add(self, report: dict[str, Any]) -> None:
        options = {name: report[name] for name in _MUST_AGREE}
        if report.get("batch"):
            raise ValueError("times batches, whose rounds are not modelled")
        if not report["results"]:
            raise ValueError("has no results")
        self.options = self.options or options
        for name in _MUST_AGREE:
            if options[name] != self.options[name]:
                raise ValueError(f"has {name} {options[name]}, not {self.options[name]}")

        calls = self.with_puts if report["unmapped_pairs"] else self.mapped
        route = report.get("route", "direct") if report["unmapped_pairs"] else "direct"
        by_node = report["reduce"] == "node" and route == "relay"
        reduce = "local" if report["reduce"] == "node" and not by_node else report["reduce"]
        sums = Sums(reduce, report["combine_quant"])
        # A network's time shows in the receives. In one process a put is a copy, in the half that
        # posts it, and there a relay posts its sums as it waits.
        if report["method"] == "processes":
            slowed = ("dispatch_receive", "combine_receive")
        else:
            slowed = ("dispatch_send", "combine_receive" if by_node else "combine_send")
        world = report["world_size"]
        for result in report["results"]:
            tokens = result["tokens"]
            us = _kernels_us(result, slowed)
            calls.dispatch.setdefault(route, Timings()).us[world][tokens] = us[:2]
            calls.combine.setdefault(sums, Timings()).us[world][tokens] = us[2:]

    @property
    def tokens(self) -> list[int]:
        dispatches = [*self.mapped.dispatch.values(), *self.with_puts.dispatch.values()]
        return sorted({tokens for timings in dispatches for tokens in timings.tokens})

    @property
    def include_sharing(self) -> bool:
        """Whether ranks that were on one GPU ran at the same time."""
        return self.options["method"] == "processes"

    @property
    def include_latency(self) -> bool:
        """Between processes even a free put's signal has crossed the network."""
        return self.options["method"] == "processes" and bool(self.with_puts.dispatch)

    def shape(self, ranks: int, tokens: int) -> Shape:
        sizes = {name: self.options[name] for name in _SIZES}
        dtype = getattr(torch, self.options["dtype"])
        return Shape(world_size=ranks, **sizes, max_tokens=tokens, dtype=dtype)

    def recipe(self, sums: Sums) -> Recipe:
        options = {name: self.options[name] for name in _RECIPE}
        return Recipe(**options, reduce=sums.reduce, combine_quant=sums.quant)

    def calls(self, has_puts: bool) -> Calls:
        """The timings that suit a job best."""
        if not has_puts:
            return self.mapped if self.mapped.dispatch else self.with_puts
        if self.with_puts.dispatch:
            return self.with_puts
        return Calls(
            {route: timings.with_posting() for route, timings in self.mapped.dispatch.items()},
            {sums: timings.with_posting() for sums, timings in self.mapped.combine.items()},
        )


def _kernels_us(result: dict[str, Any], slowed: tuple[str, str]) -> np.ndarray:
    """The four halves with puts that cost nothing.

    Only the whole round trip is timed so. The halves say how to divide it, once the puts' time is
    taken off the two that it has slowed, by their calls' bytes.
    """
    us = {name: times["p50"] for name, times in result["us"].items()}
    total = us.get("free_puts", us["round_trip"])
    if not us.keys() >= set(HALVES):
        return np.full(4, total / 4)
    halves = np.array([us[name] for name in HALVES], float)
    sent = np.array([result["wire_bytes"][call] for call in ("dispatch", "combine")])
    puts_us = (us["round_trip"] - total) * sent / max(sent.sum(), 1)
    halves[[HALVES.index(name) for name in slowed]] -= puts_us
    halves = halves.clip(min=0)
    return halves * total / halves.sum()
