"""The jobs of rig.py that concern IBGDA alone."""

import logging
import os
import tempfile
import time
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from edits import edited_csrc
from helpers import (
    IN_PLACE,
    PAIR,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    expected,
    join,
    return_all,
    round_trip,
    send_all,
    wait_all,
    without,
)

import ll_ep
from ll_ep._comm import comm
from ll_ep._jit import nvrtc
from ll_ep._transports import ibgda

__all__ = ["one_cannot_ring", "one_dies_and_is_masked", "own_entries_are_checked"]


def assert_puts(group, rng, header, words):
    """A new buffer is exact, puts through that file of csrc/transport, and says so once."""
    log, handler = logging.getLogger("ll_ep"), BufferingHandler(1000)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    with join(group, PAIR, "cuda", transport="nvshmem") as buffer:
        lines = [line for record in handler.buffer if "IBGDA" in (line := record.getMessage())]
        assert [words in line for line in lines] == [True] * (buffer.rank == 0), lines
        assert buffer._comm.programs.transport.puts == header
        for _ in range(3):
            assert_round_trip([buffer], batches(PAIR, rng))
    log.removeHandler(handler)


def own_entries_are_checked(group, rng):
    """All buffers share the queues, so NVSHMEM's entries and ll_ep's take turns in them."""
    assert_puts(group, rng, "ibgda", "IBGDA (every rank can use it), and are posted by ll_ep's")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ibgda, "KNOWN_RELEASES", [])
        assert_puts(group, rng, "nvshmem", "does not know the queues of NVSHMEM 3.")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # One bit, which the emulated NIC would not even read.
        csrc = edited_csrc(folder, "transport/mlx5.h", "COMPLETION = 0x08", "COMPLETION = 0x0a")
        patch.setattr(nvrtc, "build_ibgda_setup", partial(nvrtc.build_ibgda_setup, csrc=csrc))
        assert_puts(group, rng, "nvshmem", "queue entries differ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ibgda, "PATIENCE_SECONDS", 0)
        with pytest.raises(ll_ep.Error, match="a trial put over IBGDA did not reach rank"):
            join(group, PAIR, "cuda", transport="nvshmem")
    assert_puts(group, rng, "ibgda", "posted by ll_ep's")


def one_cannot_ring(group, rng):
    if group.rank() == 1:
        os.environ["SOFTNIC_NO_DOORBELLS"] = "1"
    assert_puts(group, rng, "nvshmem", "not IBGDA (on rank 1, mlx5_soft has doorbells that")


def one_dies_and_is_masked(group, rng):
    """Rank 1's outputs for rank 3 must wait for staging, which holds some for the dead rank 0."""
    options = {"on_timeout": "mask", "timeout": 1.5, "in_place": IN_PLACE}
    buffer = join(group, SMALL, "cuda", transport="nvshmem", **options)
    everyones = crowded(SMALL, rng, [3, 4, 5])
    batches(SMALL, rng)[0].to("cuda").x.float().mul(2).sum().item()  # loads PyTorch's kernels
    dist.barrier(group)
    received = wait_all(send_all([buffer], everyones))
    torch.cuda.synchronize()
    dist.barrier(group)
    if buffer.rank == 0:
        os._exit(0)  # without a word, but with no kernel running, which MPS needs
    time.sleep(1)
    (out,) = wait_all(return_all([buffer], received))
    assert_same_bits(out, expected(everyones[buffer.rank]))

    steps = 300  # which take longer than the NIC's retries
    for _ in range(steps):
        everyones = batches(SMALL, rng)
        (out,) = round_trip([buffer], everyones)
        assert_same_bits(out, expected(without(everyones[buffer.rank], SMALL, [0])))
        time.sleep(float(os.environ["SOFTNIC_RETRY_S"]) / steps)
    assert buffer.masked_ranks() == [0]
    buffer.close()
    assert not comm._NEVER_FREED
