"""GPUs, NVLink and NICs. Times are arrays by rank, and tables are by source and target.

docs/performance.md says where each constant comes from.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NIC_GBPS = 50.0  # the line rate of 400 Gb/s
NVLINK_BYTES_PER_US = 360e3
NVLINK_HOP_US = 2.0

# Ranks that share a GPU take turns for their rows, and for this part of a kernel's fixed time. It
# is fitted to a round trip of one token without a network, which takes 10.3 us phased and 21.7 as
# eight processes under MPS.
FIXED_TIME_IN_TURNS = (21.7 / 10.3 - 1) / 7


class Transport(NamedTuple):
    latency_us: float  # the put's call, and from there to the landing of its signal
    messages_per_us: float  # of one NIC


IBGDA = Transport(latency_us=1.5 + 4.8, messages_per_us=50)
PROXY = Transport(latency_us=4.6 + 7.3, messages_per_us=5)


class Kernel(NamedTuple):
    fixed_us: float  # with the fewest tokens that were timed
    rows_us: float  # what the other tokens add, on a rank with the mean number of rows

    def part(self, fraction: float) -> "Kernel":
        return Kernel(self.fixed_us * fraction, self.rows_us * fraction)


class Messages(NamedTuple):
    """What a call hands to the NICs."""

    bytes: np.ndarray
    puts: np.ndarray
    signals: np.ndarray


def last_of(times: np.ndarray, awaited: np.ndarray) -> np.ndarray:
    """For each rank, the latest time among the sources that it awaits."""
    return np.where(awaited, times[:, None], 0).max(0)


def drain(ready: np.ndarray, work: np.ndarray) -> np.ndarray:
    """When each target's queue is empty, if it takes the sources' work as that gets ready."""
    free = np.zeros(work.shape[1])
    for source in ready.argsort():
        free = np.where(work[source] > 0, np.maximum(free, ready[source]) + work[source], free)
    return free


@dataclass(frozen=True)
class Hardware:
    transport: Transport = IBGDA
    gbps: float = NIC_GBPS
    # As in tools/softnet: no NVLink between a node's ranks, and no limit on what a NIC receives.
    is_emulated: bool = False
    ranks_per_gpu: int = 1

    @property
    def hop_us(self) -> float:
        """To see a word in a neighbour's memory."""
        return 0 if self.is_emulated else NVLINK_HOP_US

    def run(
        self,
        kernel: Kernel,
        start: np.ndarray,
        rows: np.ndarray | None = None,  # of each rank, if they differ
        nvlink: np.ndarray | None = None,  # the bytes that it moves between a node's ranks
    ) -> np.ndarray:
        """When a kernel ends. Its rows move as fast as it and NVLink both allow."""
        fixed_us = kernel.fixed_us * (1 + (self.ranks_per_gpu - 1) * FIXED_TIME_IN_TURNS)
        rows_us = np.full(len(start), kernel.rows_us * self.ranks_per_gpu)
        if rows is not None and rows.any():
            rows_us *= rows / rows.mean()
        if nvlink is not None and nvlink.any() and not self.is_emulated:
            busier_direction = np.maximum(nvlink.sum(0), nvlink.sum(1))
            rows_us = np.maximum(rows_us, busier_direction / NVLINK_BYTES_PER_US) + self.hop_us
        return start + fixed_us + rows_us

    def deliver(self, messages: Messages, posted: np.ndarray) -> np.ndarray:
        """When the last of its messages has landed at each rank.

        A message queues at the NIC that sends it and at the one that receives it. The switches
        between them are never the limit. A NIC interleaves the packets for its peers, so all that
        it sends ends together.
        """
        rate = self.transport.messages_per_us
        puts_us = np.maximum(messages.bytes / (1e3 * self.gbps), messages.puts / rate)
        work = puts_us + messages.signals / rate
        is_sent = messages.signals > 0

        landed = last_of(posted + work.sum(1), is_sent)
        if not self.is_emulated:
            landed = np.maximum(landed, drain(posted, work))
        return np.where(is_sent.any(0), landed + self.transport.latency_us, 0)
