"""Jobs for the emulated network, whose ranks are processes that start and end as a user's do.

python rig.py JOB RANKS          prints each rank's exit status
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from batch_trips import assert_batch_trip
from edits import edited_csrc
from helpers import (
    IN_PLACE,
    PAIR,
    RECIPES,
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
    tune,
    wait_all,
)
from rig_ibgda import *  # noqa: F403 (more jobs)

import ll_ep
from ll_ep._abi.shape import Shape
from ll_ep._cli.soak import Burst
from ll_ep._jit.base import Program
from ll_ep._testing.checks import Recipe
from ll_ep._transports import nvshmem_settings


def every_way(group, rng):
    for route in ("direct", "relay"):
        buffer = join(group, SMALL, "cuda", transport="nvshmem", route=route, in_place=IN_PLACE)
        assert sum(buffer._comm.mapped) == 2 and not buffer._comm.flushes
        for flushes in (False, True):  # as on a GPU that does not order a NIC's writes
            tune(buffer, flushes=flushes, streamed_tokens=(6, 6))
            for how in [*RECIPES, Recipe(reduce="node"), Recipe(layout="rank", reduce="node")]:
                assert_round_trip([buffer], batches(SMALL, rng), how)
            assert_round_trip([buffer], crowded(SMALL, rng, [0, 1, 2]))
            for how, bound in ((Recipe("fp8", layout="dense"), 40), (None, None)):
                assert_batch_trip([buffer], batches(SMALL, rng, [37, 0, 9, 20]), how, bound)
        send_all([buffer], batches(SMALL, rng))
        buffer.reset()
        assert_round_trip([buffer], batches(SMALL, rng))
        buffer.close()


def one_ends_first(group, rng):
    """Rank 0 ends without closing. Rank 1 outlives the retries of any message to it."""
    buffer = join(group, PAIR, "cuda", transport="nvshmem")
    for is_last in (False, False, False, True):
        everyones = batches(PAIR, rng, [8, 8])
        sent = return_all([buffer], wait_all(send_all([buffer], everyones)))
        time.sleep(3 * is_last * buffer.rank)
        assert_same_bits(sent[0].wait(), expected(everyones[buffer.rank]))
    time.sleep(2 * buffer.rank)


def one_is_killed(group, rng):
    with join(group, PAIR, "cuda", transport="nvshmem", timeout=2) as buffer:
        assert_round_trip([buffer], batches(PAIR, rng))
        dist.barrier(group)
        if buffer.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        with pytest.raises(ll_ep.PeerTimeout, match="rank 1 in dispatch"):
            round_trip([buffer], batches(PAIR, rng))
            buffer.check()


def one_is_killed_under_the_defaults(group, rng):
    """The timeout is twice the time after which the proxy ends the survivor."""
    with join(group, PAIR, "cuda", transport="nvshmem", timeout=60) as buffer:
        assert_round_trip([buffer], batches(PAIR, rng))
        dist.barrier(group)
        if buffer.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        with pytest.raises(ll_ep.PeerTimeout, match="no answer from rank 1") as info:
            round_trip([buffer], batches(PAIR, rng))
            buffer.check()
        assert info.value.ranks == [1]


def one_is_slow_and_one_is_paused(group, rng):
    """Rank 0 waits for longer than the retries last. At first it is stopped, and its proxy too."""
    retry_seconds = float(os.environ["SOFTNIC_RETRY_S"])
    nvshmem_settings.retry_seconds = lambda version: retry_seconds
    with join(group, PAIR, "cuda", transport="nvshmem", timeout=60) as buffer:
        assert_round_trip([buffer], batches(PAIR, rng))
        processes = [None, None]
        dist.all_gather_object(processes, os.getpid(), group)
        if buffer.rank == 1:
            time.sleep(retry_seconds / 10)
            os.kill(processes[0], signal.SIGSTOP)
            time.sleep(retry_seconds)
            os.kill(processes[0], signal.SIGCONT)
            time.sleep(retry_seconds)
        assert_round_trip([buffer], batches(PAIR, rng))


def count_wrong_round_trips(group, rng):
    """Only the values change, so a receive that comes too soon finds stale rows, and no worse."""
    routing, wrong = batches(PAIR, rng, [8, 8], unrouted=0), torch.zeros(())

    def after_landing(pending):
        torch.cuda.synchronize()
        dist.barrier(group)
        time.sleep(0.2)
        return wait_all(pending)

    with join(group, PAIR, "cuda", transport="nvshmem") as buffer:
        for _ in range(2):  # fills both slots
            after_landing(return_all([buffer], after_landing(send_all([buffer], routing))))
        for _ in range(20):
            fresh = zip(routing, batches(PAIR, rng, [8, 8]), strict=True)
            everyones = [batch._replace(x=other.x) for batch, other in fresh]
            (out,) = round_trip([buffer], everyones)
            wrong += not torch.equal(out.cpu(), expected(everyones[buffer.rank]))
        buffer.check()
    dist.all_reduce(wrong, group=group)
    return int(wrong)


def signals_add_and_then_set(group, rng):
    adding = count_wrong_round_trips(group, rng)
    with tempfile.TemporaryDirectory() as folder:
        csrc = edited_csrc(folder, "transport/nvshmem.h", "adds = !peer.heap;", "adds = false;")
        ll_ep._comm.programs.Program = partial(Program, csrc=csrc)
        setting = count_wrong_round_trips(group, rng)
    print(f"wrong round trips: {adding} by adding, {setting} by setting")


SOAKED = Shape(world_size=4, num_experts=16, hidden=512, top_k=4, max_tokens=16)
# Both spoil only a combine's rows. A wrong manifest could crash the ranks, and MPS with them.
SABOTAGE = {
    "a head that stands for all chunks": (
        "paths/put.h",
        "landed_chunks(signal, epoch) < chunks",
        "landed_chunks(signal, epoch) < (kind == COMBINE ? 1 : chunks)",
    ),
    "one slot for staged outputs": (
        "heap.h",
        "(region, slot_of(epoch))",
        "(region, &region == &me.regions.staged_outputs ? 0 : slot_of(epoch))",
    ),
}


def soak_finds_a_fault(group, rng, route):
    with join(group, SOAKED, "cuda", transport="nvshmem", route=route) as buffer:
        tune(buffer, streamed_tokens=(8, 8))
        seed = int(rng.integers(2**31)) + buffer.rank
        burst = Burst([buffer], SOAKED, 32, seed, "node", is_small=False)
        for number in range(100):
            faults = torch.tensor(int(burst.run(number) is not None))
            dist.all_reduce(faults, group=group)
            if faults:
                return True
    return False


def soaks_notice_sabotage(group, rng):
    for name, edit in SABOTAGE.items():
        with tempfile.TemporaryDirectory() as folder:
            ll_ep._comm.programs.Program = partial(Program, csrc=edited_csrc(folder, *edit))
            for route in ("direct", "relay"):
                assert soak_finds_a_fault(group, rng, route), (name, route)


def without_a_nic(group, rng):
    del os.environ["SOFTNIC"]
    with pytest.raises(ll_ep.Error, match="NVSHMEM could not start"):
        join(group, PAIR, "cuda", transport="nvshmem")
    with join(group, PAIR, "cuda", transport="ipc") as buffer:
        assert_round_trip([buffer], batches(PAIR, rng))


def start_ranks(job, ranks):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, job, ranks, f"file://{folder}/store"]
        started = [subprocess.Popen([*command, str(rank)]) for rank in range(int(ranks))]
        try:
            print("statuses", [process.wait(100) for process in started])
        finally:
            for process in started:
                process.kill()


def play(job, ranks, store, rank):
    dist.init_process_group("gloo", store, rank=int(rank), world_size=int(ranks))
    globals()[job](dist.group.WORLD, np.random.default_rng(int(os.environ["LL_EP_TEST_SEED"])))


if __name__ == "__main__":
    (play if sys.argv[3:] else start_ranks)(*sys.argv[1:])
