"""The tree by which `reduce="local"` and `"node"` sum: where it can be cut, and its rows."""

import torch

from .constants import BLOCK_CHANNELS, LINE_BYTES, NARROW_BITS, Merging
from .shape import Shape, ceil_div, round_up
from .topology import Topology

COMBINE_QUANTS = (None, "fp8", "block12")


def block_bits(dtype: torch.dtype, quant: str | None) -> int:
    """What a sum has for each channel. 32 stands for plain floats."""
    return NARROW_BITS if quant == "block12" else 8 * dtype.itemsize


def block_bytes(shape: Shape, quant: str | None) -> int:
    """Of a row of sums."""
    blocks = ceil_div(shape.hidden, BLOCK_CHANNELS)
    return blocks * BLOCK_CHANNELS * block_bits(shape.dtype, quant) // 8


def block_stride(shape: Shape, quant: str | None) -> int:
    """From one such row to the next. It is no more than for plain rows."""
    return round_up(block_bytes(shape, quant), LINE_BYTES)


def merging_of(
    shape: Shape,
    topology: Topology,
    by_rank: bool,  # the experts have summed each rank's outputs, which are then the leaves
    reduce: str,
    quant: str | None,
) -> Merging:
    """The earliest place that `reduce` allows, and at which a token's terms are one subtree."""
    if reduce == "exact" or (by_rank and reduce == "local" and quant != "block12"):
        return Merging.NO_TREE
    ranks_are_subtrees = by_rank or (
        _is_power_of_two(shape.world_size) and shape.num_experts % shape.world_size == 0
    )
    if quant == "fp8" or not ranks_are_subtrees:  # sums are too fine for FP8, so leaves travel
        return Merging.AT_HOME
    if reduce == "node" and topology.relays and _is_power_of_two(topology.node_ranks):
        return Merging.AT_RELAYS
    return Merging.AT_HOME if by_rank and quant is None else Merging.ON_RANKS  # as many bytes


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1
