"""What a heap shows of calls whose rows are their own flags."""

import torch
from helpers import batches, round_trip

from ll_ep._abi.bits import pack
from ll_ep._abi.constants import COMBINE, EPOCH_TICKS, KINDS, SLOTS, Half

_POLLED_DISPATCH, _POLLED_COMBINE = (
    pack("dispatch_tag", TOKENS=2**13 - 1),
    pack("combine_tag", POLLED=1),
)


def warmed_up(buffers, shape, rng, count=8):
    """Both slots are blank for calls of so many tokens."""
    for _ in range(SLOTS):
        round_trip(buffers, batches(shape, rng, [count] * shape.world_size))
    return buffers


def polled_sources(buffer, kind):
    """The ranks whose rows were polled in the last call of a kind."""
    comm = buffer._comm
    progress = comm.region("progress").view(torch.int64).view(len(KINDS), len(Half), -1)
    slot = (int(progress[kind, Half.RECEIVE, 0]) // EPOCH_TICKS - 1) % SLOTS
    arrivals = comm.region("arrivals").view(torch.int64).view(len(KINDS), comm.world_size, SLOTS)
    tags = arrivals[kind, :, slot] % 2**32
    is_polled = tags & _POLLED_COMBINE if kind == COMBINE else tags == _POLLED_DISPATCH
    return is_polled.nonzero().flatten().tolist()
