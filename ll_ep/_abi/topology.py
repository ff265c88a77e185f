"""What the heap and the kernels need to know of how the ranks reach each other."""

from typing import NamedTuple

from .constants import Peers
from .shape import ceil_div


class Topology(NamedTuple):
    has_put_peers: bool = False  # some pair of ranks uses puts
    relays: bool = False
    node_ranks: int = 1  # that share one message. On the direct route each rank gets its own
    peers: Peers = Peers.REAL_PEERS

    def nodes(self, world: int) -> int:
        return ceil_div(world, self.node_ranks)

    def relayed_sources(self, world: int) -> int:
        """The most ranks whose relay one rank is. A short last node has fewer to share them."""
        last_node = (world - 1) % self.node_ranks + 1
        return self.relays * (self.nodes(world) - 1) * ceil_div(self.node_ranks, last_node)


ALL_MAPPED, DIRECT = Topology(), Topology(has_put_peers=True)


def relayed(node_ranks: int) -> Topology:
    return Topology(has_put_peers=True, relays=True, node_ranks=node_ranks)
