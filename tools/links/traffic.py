"""What a routing makes the ranks send. Tables are by source and target."""

from functools import cached_property

import numpy as np
import torch

from ll_ep import reference
from ll_ep._abi.constants import LINE_BYTES, Merging
from ll_ep._abi.formats import FORMATS
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape, round_up
from ll_ep._abi.topology import DIRECT, relayed
from ll_ep._abi.tree import block_stride, merging_of
from ll_ep._testing.checks import Recipe

from .hardware import Messages


def uniform_choices(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Distinct experts for `max_tokens` tokens of each rank, by Floyd's algorithm."""
    ids = np.empty((shape.world_size, shape.max_tokens, shape.top_k), np.int64)
    for k, highest in enumerate(range(shape.num_experts - shape.top_k, shape.num_experts)):
        drawn = rng.integers(0, highest + 1, ids.shape[:2])
        is_taken = (ids[..., :k] == drawn[..., None]).any(2)
        ids[..., k] = np.where(is_taken, highest, drawn)
    return ids


class Routing:
    """All ranks' choices, counted. A token's experts are distinct."""

    def __init__(self, shape: Shape, node_ranks: int, ids: np.ndarray) -> None:
        self.shape = shape
        self.node_ranks = node_ranks
        ranks = np.arange(shape.world_size)
        nodes = ranks // node_ranks
        self.same_node = nodes[:, None] == nodes
        self.near = self.same_node & (ranks[:, None] != ranks)
        self.far = ~self.same_node

        # For a source and any rank, the source's relay in that rank's node.
        node_sizes = self.same_node.sum(0)
        self.relay = nodes * node_ranks + ranks[:, None] % node_ranks % node_sizes
        self.is_relay = self.far & (self.relay == ranks)

        owners = reference.ranks_of(torch.from_numpy(ids), shape.num_experts, len(ranks)).numpy()
        owners = np.sort(owners)
        # The source's choices on the target, and its tokens that have any there.
        self.entries = self._count(owners, once_per_token=False)
        self.tokens = self._count(owners, once_per_token=True)
        # The same for the target's whole node.
        self.node_entries = self._count(owners // node_ranks, once_per_token=False)[:, nodes]
        self.node_tokens = self._count(owners // node_ranks, once_per_token=True)[:, nodes]

    def _count(self, targets: np.ndarray, once_per_token: bool) -> np.ndarray:
        """`targets` is by source, token and choice, with each token's in order."""
        world = self.shape.world_size
        pairs = np.arange(world)[:, None, None] * world + targets
        if once_per_token:
            pairs = pairs[np.diff(targets, prepend=-1) != 0]
        return np.bincount(pairs.ravel(), minlength=world * world).reshape(world, world)

    def between_relays_and_ranks(self, table: np.ndarray) -> np.ndarray:
        """Turns a table for remote sources into one for their relays in the targets' nodes."""
        world = self.shape.world_size
        pairs = self.relay * world + np.arange(world)
        moved = np.bincount(pairs.ravel(), (table * self.far).ravel(), world * world)
        return moved.reshape(world, world) * self.near


class Traffic:
    """The bytes of ll_ep's two calls, on one route and with one recipe."""

    def __init__(self, routing: Routing, relays: bool, recipe: Recipe) -> None:
        self.routing = routing
        self.relays = relays
        shape = routing.shape
        quant = recipe.combine_quant
        topology = relayed(routing.node_ranks) if relays else DIRECT
        self.layout = HeapLayout(shape, topology)
        self.token_bytes = self.layout.row_layouts[FORMATS[recipe.quant]].token_stride

        merging = merging_of(shape, topology, recipe.by_rank, recipe.reduce, quant)
        self.sums_by_node = merging == Merging.AT_RELAYS
        sums_by_rank = merging >= Merging.ON_RANKS
        self.outputs = (routing.tokens if sums_by_rank or recipe.by_rank else routing.entries).T
        if sums_by_rank:
            self.output_bytes = block_stride(shape, quant)
        else:  # block12 is only for sums
            row = self.layout.row_layouts[FORMATS["fp8" if quant == "fp8" else None]]
            self.output_bytes = round_up(row.data_bytes + row.scale_bytes, LINE_BYTES)

    @cached_property
    def dispatch(self) -> Messages:
        """A message has each token once, and a manifest for each rank that reads it."""
        routing = self.routing
        manifest = self.layout.manifest["entries"]
        if self.relays:
            is_sent = routing.is_relay
            tokens = routing.node_tokens
            heads = routing.same_node.sum(0) * manifest.offset
            entries = routing.node_entries
        else:
            is_sent = routing.far
            tokens = routing.tokens
            heads = manifest.offset
            entries = routing.entries
        manifests = heads + np.ceil(entries * manifest.item_bytes / 16) * 16
        return _one_put_each(is_sent, tokens * self.token_bytes + manifests)

    @cached_property
    def combine(self) -> Messages:
        routing = self.routing
        if self.sums_by_node:
            return _one_put_each(routing.is_relay.T, routing.node_tokens.T * self.output_bytes)
        return _one_put_each(routing.far, self.outputs * self.output_bytes)


def _one_put_each(is_sent: np.ndarray, sizes: np.ndarray) -> Messages:
    """A peer that gets no bytes still gets its signal."""
    sizes = sizes * is_sent
    return Messages(sizes, puts=(sizes > 0).astype(int), signals=is_sent.astype(int))
