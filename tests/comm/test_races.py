"""Ranks that run at their own pace, with no barriers."""

import time

import numpy as np
import pytest
import torch
from helpers import (
    PAIR,
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    round_trip,
    without,
)
from processes import check_ranks

import ll_ep
from ll_ep._abi.constants import EPOCH_TICKS


def delayed_at_each_step(group, device, unmapped, seed):
    rng = np.random.default_rng(seed + group.rank())
    with join(group, SMALL, device, unmapped=unmapped) as buffer:
        for slow_rank, slow_step in np.ndindex(4, 4):

            def pause(step, slow=(slow_rank, slow_step)):
                time.sleep(0.02 * ((buffer.rank, step) == slow))

            # Dispatches without combines leave only the consumed counters to hold a fast rank back.
            data = [batches(SMALL, rng)[buffer.rank] for _ in range(3)]
            pause(0)
            sent = [buffer.dispatch(*batch.to(device), async_op=True) for batch in data[:2]]
            pause(1)
            received = [sent[0].wait()]
            sent.append(buffer.dispatch(*data[2].to(device), async_op=True))
            received += [pending.wait() for pending in sent[1:]]
            for recv, batch in zip(received, data, strict=True):
                pause(2)
                pending = buffer.combine(answer(buffer, recv), recv, async_op=True)
                pause(3)
                assert_same_bits(pending.wait(), expected(batch))
        buffer.check()


@pytest.mark.parametrize("unmapped", [False, [0, 3]])
def test_one_rank_delayed_at_each_step(device, unmapped, seed):
    check_ranks(4, delayed_at_each_step, device, unmapped, seed)


def lopsided(group, device, seed):
    rng, pairs = np.random.default_rng(seed), []
    with join(group, PAIR, device) as buffer:
        for _ in range(1000):
            everyones = [b._replace(topk_idx=b.topk_idx % 2) for b in batches(PAIR, rng, [0, 8])]
            pairs.append((*round_trip([buffer], everyones), everyones[buffer.rank]))
        for out, batch in pairs:
            assert_same_bits(out, expected(batch))


def test_all_tokens_on_one_rank_for_two_experts(device, seed):
    check_ranks(2, lopsided, device, seed)


@pytest.mark.parametrize("options", [{}, {"unmapped": True}, RELAY], ids=str)
@pytest.mark.parametrize("epoch", [2**20 - 2, 2**21 - 2, 2**31 - 2, 2**32 - 2, 2**52 - 2])
def test_counters_wrap_around(local, device, rng, epoch, options):
    """Each of these epochs precedes the overflow of some counter or of its sign."""

    def signed(value):
        return (value + 2**63) % 2**64 - 2**63

    buffers = local(SMALL, device, timeout=2, **options)
    for buffer in buffers:
        comm = buffer._comm
        comm.region("progress").fill_(signed(epoch * EPOCH_TICKS))
        comm.region("arrivals").fill_(signed(epoch // 2 * EPOCH_TICKS << 32))
        for name in ["signals"] + ["relay_signals"] * (options == RELAY):
            comm.region(name).fill_(epoch // 2 % 4 << 32)
        comm.region("credits")[..., 0] = (epoch - 1) % 2**32
    for _ in range(6):
        assert_round_trip(buffers, batches(SMALL, rng))


def late_through_no_fault_of_its_own(group, device, on_timeout, seed):
    """Rank 3 reaches only rank 0 and stalls. Rank 0 goes on to wait for ranks that wait for it."""
    batch = batches(SMALL, np.random.default_rng(seed), [8] * 4)[group.rank()]
    with join(group, SMALL, device, timeout=3, on_timeout=on_timeout) as buffer:
        round_trip([buffer], [batch] * 4)  # loads what the first call loads
        buffer.check()
        torch.distributed.barrier(group)
        if buffer.rank == 3:
            buffer._comm.region("lost")[1:3] = 1
            buffer.dispatch(*batch.to(device), async_op=True)
            buffer._comm.unmask_all()  # or they would take it that they have been masked
        else:
            sent = buffer.dispatch(*batch.to(device), async_op=True)
            time.sleep(buffer.rank * 0.5)  # so that rank 0's own clock would run out first
            if on_timeout == "mask":
                recv = sent.wait()
                out = buffer.combine(answer(buffer, recv), recv)
                assert_same_bits(out, expected(without(batch, SMALL, [3])))
                assert buffer.masked_ranks() == [3]
            else:
                with pytest.raises(ll_ep.PeerTimeout) as info:
                    recv = sent.wait()
                    buffer.check()
                    buffer.combine(answer(buffer, recv), recv)
                    buffer.check()
                assert info.value.ranks == [3]
            assert np.argmax(buffer.stats().wait_seconds) == 3 or buffer.rank == 0
        buffer.reset()
        assert_round_trip([buffer], batches(SMALL, np.random.default_rng(seed)))


@pytest.mark.slow
@pytest.mark.parametrize("on_timeout", ["raise", "mask"])
def test_a_rank_that_waited_for_the_stalled_one_is_not_blamed(device, on_timeout, seed):
    check_ranks(4, late_through_no_fault_of_its_own, device, on_timeout, seed)


def out_of_step(group, device, seed):
    everyones = batches(PAIR, np.random.default_rng(seed))
    with join(group, PAIR, device, timeout=1) as buffer:
        recv = buffer.dispatch(*everyones[buffer.rank].to(device))
        if buffer.rank == 0:
            buffer.combine(recv.x, recv)
        else:
            buffer.dispatch(*everyones[buffer.rank].to(device))
        with pytest.raises(ll_ep.PeerTimeout) as info:
            buffer.check()
        assert info.value.ranks == [1 - buffer.rank]


def test_heartbeats_do_not_keep_a_deadlock_alive(device, seed):
    check_ranks(2, out_of_step, device, seed)
