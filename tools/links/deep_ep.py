"""The round trip of DeepEP V1's low-latency mode, on the same hardware."""

import numpy as np

from .hardware import Hardware, Kernel, Messages, last_of
from .traffic import Routing

# All figures here are for this model.
OPTIONS = {"num_experts": 256, "hidden": 7168, "top_k": 8, "quant": "fp8", "dtype": "bfloat16"}
TOP_K = 8
TOKEN_BYTES = 16 + 7168 + 4 * 56  # a header, the channels and their scales
OUTPUT_BYTES = 2 * 7168

# Its kernels' round trip with no link, by tokens: "As in a model" in docs/performance.md. They
# divide their work by expert, so more ranks add none.
KERNELS_US = {1: 23.8, 8: 26.2, 32: 28.0, 128: 45.0}


def round_trip(hardware: Hardware, routing: Routing) -> float:
    """From a common start to the last rank's end."""
    shape, rows = routing.shape, routing.entries
    dispatch_send, dispatch_receive, combine_send, combine_receive = _halves(shape.max_tokens)

    def exchange(send: Kernel, start: np.ndarray, rows: np.ndarray, row_bytes: int) -> np.ndarray:
        """Each row is a put of its own, and leaves as soon as it is ready. A signal follows for
        each expert and rank. Those come last, so the receive cannot begin early."""
        puts = rows * routing.far
        signals = routing.far * shape.num_experts / shape.world_size
        messages = Messages(puts * row_bytes, puts, signals)
        landed = hardware.deliver(messages, posted=start + send.fixed_us)
        stored = hardware.run(send, start, rows.sum(1), rows * routing.near * row_bytes)
        return np.maximum(landed, last_of(stored, routing.same_node))

    arrived = exchange(dispatch_send, np.zeros(shape.world_size), rows, TOKEN_BYTES)
    received = hardware.run(dispatch_receive, arrived, rows.sum(0))
    arrived = exchange(combine_send, received, rows.T, OUTPUT_BYTES)
    return float(hardware.run(combine_receive, arrived).max())


def _halves(tokens: int) -> list[Kernel]:
    """Only their sum was timed. Each gets a quarter of the fixed time, and of the rest the part of
    the bytes that it reads and writes."""
    fixed_us = KERNELS_US[1]
    rows_us = np.interp(tokens, list(KERNELS_US), list(KERNELS_US.values())) - fixed_us
    sent, returned = TOP_K * TOKEN_BYTES, TOP_K * OUTPUT_BYTES
    moved = [OUTPUT_BYTES + sent, 2 * sent, 2 * returned, returned + OUTPUT_BYTES]
    return [Kernel(fixed_us / 4, rows_us * part / sum(moved)) for part in moved]
