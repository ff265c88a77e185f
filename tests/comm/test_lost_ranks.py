"""What the ranks learn, and how soon, when one is slow or dies."""

import logging

import numpy as np
import pytest
import torch
import torch.distributed as dist
from batch_trips import return_batches, send_batches
from helpers import (
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    join,
    round_trip,
    unguarded,
    wait_all,
    without,
)
from processes import DIED, TIMEOUTS, check_ranks, die, run_ranks
from schedules import Experts

import ll_ep
from ll_ep import moe
from ll_ep._abi.constants import Purpose
from ll_ep._calls import DEFERRED, Dispatch, DispatchOptions

mappings = pytest.mark.parametrize("unmapped", [False, True])


@mappings
@pytest.mark.parametrize("how", ["timeout", "by hand"])
def test_a_slow_rank_learns_that_it_was_masked(
    local, device, rng, monkeypatch, caplog, how, unmapped
):
    buffers = unguarded(local(SMALL, device, on_timeout="mask", timeout=0.3, unmapped=unmapped))
    *others, slow = buffers
    for buffer in others if how == "by hand" else []:
        buffer.mask(3)
    round_trip(others, batches(SMALL, rng))
    with monkeypatch.context() as patch:
        ignore_reports([slow], patch)
        (out,) = round_trip([slow], batches(SMALL, rng, [8] * 4))
    assert out.isnan().all()
    for _ in range(2):
        with pytest.raises(ll_ep.Error, match=r"rank 3 has been masked by rank.*reset\(\)"):
            slow.check()

    everyones = batches(SMALL, rng)
    for buffer, out in zip(others, round_trip(others, everyones), strict=True):
        assert_same_bits(out, expected(without(everyones[buffer.rank], SMALL, [3])))
        buffer.check()
    logged = sorted(record.message[:24] for record in caplog.records)
    assert logged == [f"rank {rank} has masked rank 3" for rank in range(3)]
    assert {record.levelno for record in caplog.records} == {logging.WARNING}
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, everyones)


@mappings
def test_a_rank_that_leaves_in_a_hurry_takes_no_other_along(local, device, rng, unmapped):
    buffers = unguarded(local(SMALL, device, on_timeout="mask", timeout=0.3, unmapped=unmapped))
    everyones = batches(SMALL, rng)
    buffers[3]._comm.status.hurry(0)  # as a with block does that ends in an exception
    buffers[3].dispatch(*everyones[3].to(device))
    for buffer, out in zip(buffers, round_trip(buffers[:3], everyones), strict=False):
        assert_same_bits(out, expected(without(everyones[buffer.rank], SMALL, [3])))
        buffer.check()
    with pytest.raises(ll_ep.PeerTimeout):
        buffers[3].check()


def hide_last_dispatch(buffer, source):
    """As if the source had died before it came to this rank."""
    dist.barrier()
    if source is not None:
        buffer._comm.region("arrivals")[0, source].zero_()
    buffer._comm.synchronize()
    dist.barrier()


@torch.no_grad()
def dying_among_its_sends(group, device, seed):
    """Rank 3 has the most tokens, and only rank 0 hears of that."""
    everyones = batches(SMALL, np.random.default_rng(seed), [3, 10, 5, 40])
    for method in ("batch", "layer"):
        with join(group, SMALL, device, on_timeout="mask", timeout=TIMEOUTS[device]) as buffer:
            batch, layer = everyones[buffer.rank], moe.MoE(buffer, Experts(buffer, 1))
            if buffer.rank == 3:
                x, ids, _ = batch.to(device)
                if method == "batch":
                    send_batches([buffer], everyones)
                    buffer._comm.order.restart()
                else:
                    options = DispatchOptions(layout="packed", purpose=Purpose.LAYER_FORWARD)
                    call = Dispatch(buffer._exchange, options, x[:8], ids[:8], tag=layer.tag)
                    call.note = moe._notes.Note(True, False, False).word()
                    call.start(DEFERRED)
                buffer._comm.synchronize()
            hide_last_dispatch(buffer, 3 if buffer.rank else None)
            if buffer.rank == 3:
                continue
            if method == "batch":
                (out,) = wait_all(
                    return_batches([buffer], [buffer.dispatch_any(*batch.to(device))])
                )
            else:
                batch = batch.take(torch.arange(3))
                out = layer(*batch.to(device))
                assert_same_bits(layer(*batch.to(device)), out)
            assert_same_bits(out, expected(without(batch, SMALL, [3])))
            assert buffer.masked_ranks() == [3]


def test_survivors_agree_on_what_follows(device, seed):
    check_ranks(4, dying_among_its_sends, device, seed)


def killed_in_a_batch(group, device, seed, options, victim):
    rng, timeout = np.random.default_rng(seed), TIMEOUTS[device]
    buffer = join(group, SMALL, device, timeout=timeout, **options)
    recv = buffer.dispatch_any(*batches(SMALL, rng, [60] * 4)[buffer.rank].to(device))
    y = answer(buffer, recv)
    buffer.check()
    buffer.reset()  # so that the statistics count only what follows
    if buffer.rank == victim:
        die()
    with pytest.raises(ll_ep.PeerTimeout) as info:
        buffer.combine(y, recv)
        buffer.check()
    return info.value.ranks, sum(buffer.stats().wait_seconds) / timeout


@pytest.mark.parametrize(("options", "victim"), [(RELAY, 0), (RELAY, 1), ({}, 1)], ids=str)
def test_a_dead_rank_costs_less_than_two_timeouts(device, seed, options, victim):
    """The statistics add up waits that run side by side, one for each of three peers."""
    outcomes = run_ranks(4, killed_in_a_batch, device, seed, options, victim)
    assert outcomes.pop(victim) == DIED
    assert all(ranks == [victim] and waited < 2 * 3 for ranks, waited in outcomes), outcomes
