"""The designs that some reports allow, and their mean round trips at one world size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ll_ep._cli.workload import random_tokens

from . import deep_ep
from .hardware import Hardware
from .reports import Calls, Reports, Sums, Timings
from .round_trip import round_trip
from .traffic import Routing, Traffic, uniform_choices

DRAWS = 16  # of the routing, over which a time is the mean


class Design(NamedTuple):
    name: str
    relays: bool
    sums: Sums
    dispatch: Timings
    combine: Timings


def _designs(calls: Calls, ranks: int, node_ranks: int) -> Iterator[Design]:
    """Each route with each kind of sums, as far as the reports have kernel times for them."""
    can_relay = 1 < node_ranks < ranks
    default_route = "relay" if can_relay and ranks % node_ranks == 0 else "direct"
    for route in ("relay", "direct") if can_relay else ("direct",):
        if route not in calls.dispatch:
            continue
        for sums in sorted(calls.combine, key=str):
            if sums.reduce == "node" and route != "relay":  # their time has a relay's kernel in it
                continue
            name = f"{route}, {sums}"
            if route == default_route and sums == Sums():
                name += " (default)"
            yield Design(name, route == "relay", sums, calls.dispatch[route], calls.combine[sums])


class Job:
    """Ranks on some hardware. All designs get the same routings. Results are by tokens, and lack
    those outside the range that was timed."""

    def __init__(
        self,
        reports: Reports,
        hardware: Hardware,
        ranks: int,
        node_ranks: int,
        tokens: Sequence[int],
    ) -> None:
        self.reports = reports
        self.hardware = hardware
        self.ranks = ranks
        self.designs = list(_designs(reports.calls(ranks > node_ranks), ranks, node_ranks))
        if not self.designs:
            nodes = f"{ranks} ranks in nodes of {node_ranks}"
            raise ValueError(f"{nodes} have no relays; add a report of --route direct")
        self.routings: dict[int, list[Routing]] = {}
        for count in tokens:
            shape = reports.shape(ranks, count)
            rng = np.random.default_rng(0)
            if hardware.is_emulated:  # a run on it has one routing: that of `ll-ep bench`
                choices = random_tokens(shape, ranks * count, rng, skewed=False).topk_idx
                draws = [choices.numpy().reshape(ranks, count, -1)]
            else:
                draws = [uniform_choices(shape, rng) for _ in range(DRAWS)]
            self.routings[count] = [Routing(shape, node_ranks, ids) for ids in draws]

    def ll_ep(self, design: Design) -> dict[int, float]:
        recipe = self.reports.recipe(design.sums)
        times = {}
        for tokens, routings in self.routings.items():
            if not (design.dispatch.covers(tokens) and design.combine.covers(tokens)):
                continue
            dispatch = design.dispatch.halves(self.ranks, tokens)
            combine = design.combine.halves(self.ranks, tokens)
            traffics = (Traffic(routing, design.relays, recipe) for routing in routings)
            trips = [round_trip(self.hardware, each, dispatch, combine) for each in traffics]
            times[tokens] = float(np.mean(trips))
        return times

    def deep_ep(self) -> dict[int, float]:
        return {
            tokens: float(np.mean([deep_ep.round_trip(self.hardware, each) for each in routings]))
            for tokens, routings in self.routings.items()
            if tokens <= max(deep_ep.KERNELS_US)
        }
