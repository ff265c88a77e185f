"""Round trips that tell the network's time from the kernels'."""

import contextlib
from collections.abc import Sequence

import torch

from ..._abi.constants import Posting
from ..._abi.shape import round_up
from ..._buffer import Buffer
from ..._testing.tuning import tuned
from ..job import Job
from .timing import GraphClock, HostClock, Step, percentiles
from .trips import RoundTrip
from .volume import Volume

_GEMM_WEIGHTS, _GEMM_TILE = (256, 1024), 128


def free_puts(buffers: Sequence[Buffer]) -> contextlib.AbstractContextManager[None]:
    """Puts are posted as to a NIC, but bring only their signals. The results stay right as long as
    both slots hold the same calls from before."""
    return tuned(buffers, posting=Posting.SIGNAL_ONLY)


def _gemm_lasting(microseconds: float, clock: GraphClock | HostClock, job: Job) -> Step:
    """Collective: all ranks get the same one."""
    # In bfloat16 each block needs a whole processor. Ranks that share a GPU would take those from
    # each other, and their GEMMs would last twice as long at times, whatever the network does.
    dtype = torch.bfloat16 if job.has_own_gpu() else torch.float32
    weights = torch.randn(_GEMM_WEIGHTS, dtype=dtype, device=job.device)

    def gemm_of(rows: int) -> Step:
        x = weights.new_empty((rows, len(weights))).normal_()
        out = x @ weights  # loads the kernel before a capture
        return lambda: torch.mm(x, weights, out=out)

    rows = 8 * _GEMM_TILE
    for _ in range(3):  # the time is not quite proportional to the rows
        measured = percentiles(job.group, clock.total([gemm_of(rows)]))["p50"]
        rows = round_up(max(int(rows * microseconds / measured), 1), _GEMM_TILE)
    return gemm_of(rows)


def overlap(
    job: Job, trip: RoundTrip, clock: GraphClock | HostClock, wire_us: float, volume: Volume
) -> dict[str, list[float]]:
    """Collective: samples with a GEMM before each wait, with it after the wait, and of the GEMMs
    alone. The calls' bytes say how to divide the wire time between them."""
    comm = trip.buffers[0]._comm
    puts = volume.puts(comm.mapped.count(True), comm.topology.relays)
    sizes = [float(table.clamp(min=0).sum()) for table in puts.values()]
    first, second = (_gemm_lasting(wire_us * n / max(sum(sizes), 1), clock, job) for n in sizes)
    dispatch = [trip.send_dispatch, first, trip.receive_dispatch]
    combine = [trip.send_combine, second, trip.receive_combine]
    return {
        "overlapped": clock.total(dispatch, combine),
        "in_turn": clock.total([*trip.dispatch, first], [*trip.combine, second]),
        "gemms": clock.total([first, second]),
    }
