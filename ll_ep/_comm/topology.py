"""From which ranks map each other to the nodes that they form."""

from collections.abc import Sequence

from .._abi.topology import ALL_MAPPED, DIRECT, Topology, relayed
from .._errors import BadArgument
from .settings import CommSettings

Pairs = Sequence[Sequence[bool]]  # by rank and peer


def mapped_pairs(settings: CommSettings, reaches: Pairs | None = None) -> list[list[bool]]:
    """Those that the settings allow, of those whose stores and atomics reach each other."""
    ranks = range(settings.world_size)

    def is_mapped(a: int, b: int) -> bool:
        return settings.allows_mapping(a, b) and (not reaches or (reaches[a][b] and reaches[b][a]))

    return [[is_mapped(a, b) for b in ranks] for a in ranks]


def topology_of(settings: CommSettings, mapped: Pairs) -> Topology:
    if all(map(all, mapped)):
        return ALL_MAPPED
    if settings.route == "direct":
        return DIRECT
    node_ranks = settings.ranks_per_node or [*mapped[0], False].index(False)
    for a, row in enumerate(mapped):
        for b, is_mapped in enumerate(row):
            if is_mapped != (a // node_ranks == b // node_ranks):
                reason = (
                    "needs nodes of consecutive ranks that map each other, all of one size but the "
                    f"last. With {node_ranks} in each, ranks {a} and {b} "
                    f"{'also map' if is_mapped else 'do not map'} each other"
                )
                fix = 'number the ranks host by host, set ranks_per_node, or pass route="direct"'
                raise BadArgument.of("route", "relay", reason, fix)
    return relayed(node_ranks)


def predicted_topology(settings: CommSettings, staging: bool) -> Topology:
    """Before any transport has been asked. `staging`: some peer is going to be unmapped."""
    topology = topology_of(settings, mapped_pairs(settings))
    if topology.has_put_peers or not staging or settings.world_size == 1:
        return topology
    if settings.route == "relay" and not settings.ranks_per_node:
        raise ValueError('the heap of route="relay" depends on the nodes; pass ranks_per_node')
    return DIRECT if settings.route == "direct" else topology
