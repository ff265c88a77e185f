"""ll_ep's round trip: the kernels of ll_ep/_calls/launches.py, and the messages between them.

A small call's puts are posted as its send ends, and its receive begins when all have landed. Large
ones stream where the library's would. Each call takes the times at which the ranks begin it, and
returns those at which they end.
"""

import numpy as np

from ll_ep._abi.constants import CHUNKS, COMBINE, DISPATCH
from ll_ep._calls import streaming

from .hardware import Hardware, Kernel, Messages, last_of
from .reports import Halves
from .traffic import Traffic

# From the landing of a dispatch's last chunk to the receive's end, less the rows' own time.
LAST_CHUNK_US = 4.0


def round_trip(hardware: Hardware, traffic: Traffic, dispatch: Halves, combine: Halves) -> float:
    """From a common start to the last rank's end."""
    received = _dispatch(hardware, traffic, dispatch, np.zeros(traffic.routing.shape.world_size))
    steps = _combine_by_node if traffic.sums_by_node else _combine_straight_home
    return float(steps(hardware, traffic, combine, received).max())


def _streamed_tokens(traffic: Traffic, kind: int) -> int:
    return streaming.streamed_tokens(traffic.layout)[kind]


def _dispatch(
    hardware: Hardware, traffic: Traffic, halves: Halves, start: np.ndarray
) -> np.ndarray:
    routing = traffic.routing
    stores = routing.tokens * routing.near * traffic.token_bytes
    sent = hardware.run(halves.send, start, nvlink=stores)
    # With relays a rank fetches its manifests from them all, and reads a row there for each entry.
    reads = routing.between_relays_and_ranks(routing.entries) * traffic.token_bytes * traffic.relays

    def received(messages: Messages, kernel: Kernel, part: float = 1) -> np.ndarray:
        landed = hardware.deliver(messages, sent)
        if traffic.relays:
            landed = last_of(landed, routing.same_node) + hardware.hop_us
        arrived = np.maximum(landed, last_of(sent, routing.same_node))
        return hardware.run(kernel, arrived, routing.entries.sum(0), reads * part)

    messages = traffic.dispatch
    if routing.shape.max_tokens < _streamed_tokens(traffic, DISPATCH):
        return received(messages, halves.receive)
    # The receive begins with the first chunks, and cannot end before it has copied the last.
    first = messages._replace(bytes=messages.bytes / CHUNKS)
    every = Messages(messages.bytes, CHUNKS * messages.puts, CHUNKS * messages.signals)
    last = Kernel(LAST_CHUNK_US, halves.receive.rows_us / CHUNKS)
    return np.maximum(received(first, halves.receive), received(every, last, 1 / CHUNKS))


def _staged_and_landed(
    hardware: Hardware,
    traffic: Traffic,
    kernel: Kernel,
    start: np.ndarray,
    rows: np.ndarray,  # that each rank's kernel stores
    nvlink: np.ndarray,
    head_rows: int,  # of each message, which are staged and posted first
) -> tuple[np.ndarray, np.ndarray]:
    """When the kernel that posts a combine ends, and when the messages for each rank are there."""
    messages, staged = traffic.combine, hardware.run(kernel, start, rows, nvlink)
    if not head_rows or not messages.bytes.any():
        return staged, hardware.deliver(messages, staged)
    head = np.minimum(messages.bytes, head_rows * traffic.output_bytes)
    has_rest = (messages.bytes > head).astype(int)
    rest = Messages(messages.bytes - head, has_rest, has_rest)
    both = Messages(messages.bytes, messages.puts + has_rest, messages.signals + has_rest)

    part = head.sum() / (rows.sum() * traffic.output_bytes)
    reads = nvlink * part * traffic.sums_by_node  # a send's head has no rows for its own node
    posted = hardware.run(Kernel(kernel.fixed_us, kernel.rows_us * part), start, nvlink=reads)
    return staged, np.maximum(hardware.deliver(both, posted), hardware.deliver(rest, staged))


def _combine_straight_home(
    hardware: Hardware, traffic: Traffic, halves: Halves, start: np.ndarray
) -> np.ndarray:
    routing, head_rows = traffic.routing, 0
    tokens, least = routing.shape.max_tokens, _streamed_tokens(traffic, COMBINE)
    if tokens >= least:
        head_rows = streaming.head_of_outputs(traffic.layout, tokens, least, routing.far[0].sum())
    stores = traffic.outputs * routing.near * traffic.output_bytes
    stored, landed = _staged_and_landed(
        hardware, traffic, halves.send, start, traffic.outputs.sum(1), stores, head_rows
    )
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
    least = _streamed_tokens(traffic, COMBINE)
    head_rows = streaming.head_of_sums(traffic.layout, routing.shape.max_tokens, least)
    posted, landed = _staged_and_landed(
        hardware, traffic, halves.receive.part(relay_part), offered, sums, reads, head_rows
    )
    return hardware.run(halves.receive.part(1 - relay_part), np.maximum(landed, posted))
