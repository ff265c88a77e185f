"""ll_ep's round trip: the kernels of ll_ep/_calls/launches.py, and the messages between them.

Nothing streams. A send ends before its puts are posted, and a receive begins when all have landed.
Each call takes the times at which the ranks begin it, and returns those at which they end.
"""

import numpy as np

from ll_ep._calls import grids

from .hardware import Hardware, Kernel, last_of
from .reports import Halves
from .traffic import Traffic


def round_trip(hardware: Hardware, traffic: Traffic, dispatch: Halves, combine: Halves) -> float:
    """From a common start to the last rank's end."""
    received = _dispatch(hardware, traffic, dispatch, np.zeros(traffic.routing.shape.world_size))
    steps = _combine_by_node if traffic.sums_by_node else _combine_straight_home
    return float(steps(hardware, traffic, combine, received).max())


def _dispatch(
    hardware: Hardware, traffic: Traffic, halves: Halves, start: np.ndarray
) -> np.ndarray:
    routing = traffic.routing
    stores = routing.tokens * routing.near * traffic.token_bytes
    sent = hardware.run(halves.send, start, nvlink=stores)
    landed = hardware.deliver(traffic.dispatch, sent)
    reads = None
    if traffic.relays:
        # A rank fetches its manifests from all relays of its node, and reads a row for each entry.
        landed = last_of(landed, routing.same_node) + hardware.hop_us
        reads = routing.between_relays_and_ranks(routing.entries) * traffic.token_bytes
    arrived = np.maximum(landed, last_of(sent, routing.same_node))
    return hardware.run(halves.receive, arrived, routing.entries.sum(0), reads)


def _combine_straight_home(
    hardware: Hardware, traffic: Traffic, halves: Halves, start: np.ndarray
) -> np.ndarray:
    routing, send = traffic.routing, halves.send
    rows = routing.entries.T
    stores = traffic.outputs * routing.near * traffic.output_bytes
    if routing.far.any() and routing.shape.max_tokens >= grids.streamed_tokens(traffic.layout)[1]:
        # The rows for the own node are stored after the posting, while the others fly.
        far_rows = (rows * routing.far).sum(1)
        own_rows = (rows * routing.same_node).sum(1)
        far_us = send.rows_us * far_rows.sum() / rows.sum()
        posted = hardware.run(Kernel(send.fixed_us, far_us), start, far_rows)
        stored = hardware.run(Kernel(0, send.rows_us - far_us), posted, own_rows, stores)
    else:
        posted = stored = hardware.run(send, start, rows.sum(1), stores)
    landed = hardware.deliver(traffic.combine, posted)
    return hardware.run(halves.receive, np.maximum(landed, last_of(stored, routing.same_node)))


def _combine_by_node(
    hardware: Hardware, traffic: Traffic, halves: Halves, start: np.ndarray
) -> np.ndarray:
    """The ranks are in step, so every node joins its outputs."""
    routing = traffic.routing
    stores = traffic.outputs * routing.near * traffic.output_bytes
    staged = hardware.run(halves.send, start, routing.entries.sum(0), stores)
    offered = last_of(staged, routing.same_node)

    # Reports time the relay's kernel with the receive. Each gets its part of the rows they read.
    sums = (routing.node_tokens * routing.is_relay).sum(0)
    relay_rows = (routing.tokens * routing.far).sum()
    home_rows = (routing.tokens * routing.same_node).sum() + sums.sum()
    relay_part = relay_rows / (relay_rows + home_rows)

    # The node's verdict takes a hop too, but at the same time as these reads.
    reads = routing.between_relays_and_ranks(routing.tokens).T * traffic.output_bytes
    posted = hardware.run(halves.receive.part(relay_part), offered, sums, reads)
    landed = hardware.deliver(traffic.combine, posted)
    return hardware.run(halves.receive.part(1 - relay_part), np.maximum(landed, posted))
