"""From which ranks map each other to the nodes that they form, and the route between those."""

from collections.abc import Sequence
from typing import NamedTuple

from .._abi.topology import ALL_MAPPED, DIRECT, Topology, relayed
from .._errors import BadArgument
from .settings import CommSettings

Pairs = Sequence[Sequence[bool]]  # by rank and peer


class RouteChoice(NamedTuple):
    topology: Topology
    why_direct: str | None = None  # if there are puts

    def describe(self) -> str:
        if self.topology.relays:
            return f"the route is by relays, with {self.topology.node_ranks} ranks in a node"
        return "the route is direct" + (f": {self.why_direct}" if self.why_direct else "")


def mapped_pairs(settings: CommSettings, reaches: Pairs | None = None) -> list[list[bool]]:
    """Those that the settings allow, of those whose stores and atomics reach each other."""
    ranks = range(settings.world_size)

    def is_mapped(a: int, b: int) -> bool:
        return settings.allows_mapping(a, b) and (not reaches or (reaches[a][b] and reaches[b][a]))

    return [[is_mapped(a, b) for b in ranks] for a in ranks]


def _irregularity(mapped: Pairs, node_ranks: int) -> str | None:
    for a, row in enumerate(mapped):
        for b, is_mapped in enumerate(row):
            if is_mapped != (a // node_ranks == b // node_ranks):
                return (
                    "needs nodes of consecutive ranks that map each other, all of one size but the "
                    f"last. With {node_ranks} in each, ranks {a} and {b} "
                    f"{'also map' if is_mapped else 'do not map'} each other"
                )
    return None


def _drawback(settings: CommSettings, node_ranks: int, needs_flush: bool) -> str | None:
    """Why relays, though possible, would make a poor default."""
    if node_ranks == 1:
        return "each rank is a node by itself"
    if settings.world_size % node_ranks:
        return "the last node is smaller, so each of its NICs would serve several ranks of a node"
    if needs_flush:
        return "these GPUs must flush a NIC's writes, so ranks would wait for their relays to wait"
    return None


def choose_route(settings: CommSettings, mapped: Pairs, needs_flush: bool = False) -> RouteChoice:
    """It depends only on what all ranks share, so they all choose alike."""
    if all(map(all, mapped)):
        return RouteChoice(ALL_MAPPED)
    if settings.route == "direct":
        return RouteChoice(DIRECT, "it was asked for")
    if settings.masking:
        return RouteChoice(DIRECT, "masks need it, since a dead relay would cut off its whole node")
    node_ranks = settings.ranks_per_node or [*mapped[0], False].index(False)
    if reason := _irregularity(mapped, node_ranks):
        if settings.route == "auto":
            return RouteChoice(DIRECT, f"the relay route {reason}")
        fix = 'number the ranks host by host, set ranks_per_node, or pass route="auto"'
        raise BadArgument.of("route", "relay", reason, fix)
    if settings.route == "auto" and (reason := _drawback(settings, node_ranks, needs_flush)):
        return RouteChoice(DIRECT, reason)
    return RouteChoice(relayed(node_ranks))


def predicted_topology(settings: CommSettings, staging: bool) -> Topology:
    """Before any transport has been asked. `staging`: some peer is going to be unmapped."""
    topology = choose_route(settings, mapped_pairs(settings)).topology
    if topology.has_put_peers or not staging or settings.world_size == 1:
        return topology
    if settings.route == "relay" and not settings.ranks_per_node:
        raise ValueError('the heap of route="relay" depends on the nodes; pass ranks_per_node')
    return topology if settings.route == "relay" else DIRECT
