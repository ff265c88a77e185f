"""A dead peer is told from a slow one, over the hostile transport and with ticks made by hand."""

import ctypes
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import (
    IN_PLACE,
    RELAY,
    SMALL,
    assert_same_bits,
    batches,
    expected,
    return_all,
    send_all,
    unguarded,
    wait_all,
)
from processes import ROOT, check_ranks

import ll_ep
from ll_ep._jit.base import CSRC, Program
from ll_ep._transports import nvshmem_settings, ticks

AWAITED = -1
LONG = 3 * ticks.TICKS_PER_RETRY_TIME
HEAPS = []  # the transport may still hold messages for them


class Job:
    """Four ranks in this process. Unless it is given, no timeout can end a wait."""

    def __init__(self, seed, timeout=1000, **options):
        options |= {"device": "cpu", "timeout": timeout, "in_place": IN_PLACE}
        self.buffers = unguarded(ll_ep.Buffer.local(**vars(SMALL), **options))
        HEAPS.extend(buffer._comm.memory for buffer in self.buffers)
        self.tokens = batches(SMALL, np.random.default_rng(seed))
        self.ticks, self.living = ctypes.c_uint64(), [0, 1, 2, 3]
        for buffer in self.buffers:
            buffer._comm.status._ticks = ticks.Ticks(ctypes.addressof(self.ticks), 1000)
            buffer._comm.status.clear()

    def send(self, *ranks):
        return send_all([self.buffers[rank] for rank in ranks], self.tokens)

    def kill(self, rank):
        self.buffers[rank]._comm.memory[0] = 1
        self.living.remove(rank)

    def wait_for_long(self, rank, pending):
        """Lets a rank wait through many ticks. Live peers answer within one, whatever the load."""
        buffer, probes = self.buffers[rank], self.buffers[rank]._comm.region("probes")

        def wait():
            result = pending.wait()
            buffer.check()
            return result

        waiting = ThreadPoolExecutor(1).submit(wait)
        while not waiting.done() and self.ticks.value < LONG:
            has_looked = int(probes[rank, 2]) == self.ticks.value
            self.ticks.value += has_looked and AWAITED not in probes[self.living, 0]
            time.sleep(0.001)
        return waiting

    def assert_names(self, dead, waiting):
        with pytest.raises(ll_ep.PeerTimeout, match=f"no answer from rank {dead}") as info:
            waiting.result()
        assert info.value.ranks == [dead]
        assert self.ticks.value <= ticks.TICKS_PER_RETRY_TIME // 2

    def assert_exact(self, outputs):
        for out, batch in zip(outputs, self.tokens, strict=True):
            assert_same_bits(out, expected(batch))


def a_dead_peer_is_named(seed, **options):
    job = Job(seed, **options)
    job.kill(3)
    job.assert_names(3, job.wait_for_long(0, job.send(0, 1, 2)[0]))


def one_that_dies_after_sending_is_named_and_not_the_slow_one(seed, **options):
    job = Job(seed, **options)
    sent = job.send(3, 1)
    job.kill(3)
    sent += job.send(0)
    job.assert_names(3, job.wait_for_long(0, sent[-1]))


def a_slow_peer_keeps_its_timeout(seed):
    job = Job(seed, unmapped=True)
    sent = job.send(0, 1, 2)
    waiting = job.wait_for_long(0, sent[0])
    sent += job.send(3)
    received = [waiting.result(), *wait_all(sent[1:])]
    job.assert_exact(wait_all(return_all(job.buffers, received)))


def without_ticks_only_the_timeout_counts(seed):
    job = Job(seed, timeout=0.1, unmapped=True)
    job.kill(3)
    with pytest.raises(ll_ep.PeerTimeout, match=r"rank 3 in dispatch after 0.1 s"):
        job.send(0, 1, 2)[0].wait()
        job.buffers[0].check()


def every_case(group, csrc, seed):
    ll_ep._comm.programs.Program = partial(Program, csrc=csrc)
    a_dead_peer_is_named(seed, unmapped=True)
    a_dead_peer_is_named(seed, **RELAY)
    one_that_dies_after_sending_is_named_and_not_the_slow_one(seed, unmapped=True)
    one_that_dies_after_sending_is_named_and_not_the_slow_one(seed, **RELAY)
    a_slow_peer_keeps_its_timeout(seed)
    without_ticks_only_the_timeout_counts(seed)


def test_dead_and_slow_peers(tmp_path, seed):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    shutil.copy(ROOT / "tests/support/hostile.h", csrc / "transport/copy.h")
    check_ranks(1, every_case, csrc, seed)


def ticking(group):
    counter = ctypes.c_uint64.from_address(ticks.start(retry_seconds=0.03).address)
    holding = ctypes.PyDLL(None)  # whose calls keep the interpreter
    before, _, after = counter.value, holding.usleep(300_000), counter.value
    assert after > before + 1


def test_ticks_need_no_interpreter():
    check_ranks(1, ticking)


@pytest.mark.parametrize(
    ("version", "timeout", "retries", "seconds"),
    [
        ("3.4.5", "22", "7", 30),
        ("3.7.2", "22", "7", 120),
        ("3.10.0", "22", "2", 34),
        ("3.7.2", "14", "", 30),
    ],
)
def test_the_retry_time_follows_nvshmems_settings(monkeypatch, version, timeout, retries, seconds):
    monkeypatch.setenv("NVSHMEM_IB_TIMEOUT", timeout)
    monkeypatch.setenv("NVSHMEM_IB_RETRY_CNT", retries)
    assert int(nvshmem_settings.retry_seconds(version)) == seconds
