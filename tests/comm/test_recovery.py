"""After an error, a buffer gives right values or further errors, and is never stuck."""

import os
import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import (
    PAIR,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    lacking,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
)
from processes import check_ranks
from shims import assert_exact, each, local_shims, trips_for

import ll_ep
from ll_ep._abi.outputs import OutputSpec
from ll_ep._testing.checks import Recipe

mappings = pytest.mark.parametrize("unmapped", [False, True])


def reset(buffers):
    for buffer in buffers:
        buffer.reset()


@mappings
@pytest.mark.parametrize("reduce", ["exact", "local"])
@pytest.mark.parametrize("cause", ["timeout", "mask"])
def test_a_result_that_lacks_a_peer_brings_it_no_stale_rows(
    local, device, rng, cause, reduce, unmapped
):
    options = {"on_timeout": "mask"} if cause == "mask" else {"timeout": 0.3}
    buffers = unguarded(local(PAIR, device, unmapped=unmapped, **options))
    for _ in range(2):  # fills both slots of the combine inbox
        round_trip(buffers, batches(PAIR, rng, [8, 8], unrouted=0))
    everyones = batches(PAIR, rng, [8, 8])
    everyones[1].topk_idx[0] = torch.tensor([0, 2])
    early = send_all(buffers[:1], everyones)
    cause == "mask" and buffers[0].mask(1)
    received = wait_all(early) + wait_all(send_all(buffers[1:], everyones))
    reset(buffers)

    recipe = Recipe(reduce=reduce)
    outputs = wait_all(return_all(buffers, received, recipe))
    assert torch.equal(outputs[1].isnan().cpu(), lacking(everyones[1], PAIR, [0]).isnan())
    if reduce == "exact":
        assert_same_bits(outputs[0], expected(everyones[0]))
        assert_same_bits(outputs[1], lacking(everyones[1], PAIR, [0]))
    buffers[0].check()
    with pytest.raises(ll_ep.Error, match="on rank 0 combined to NaN, because it had missed"):
        buffers[1].check()
    assert_round_trip(buffers, batches(PAIR, rng))


@mappings
def test_a_complete_result_outlives_a_reset_but_is_not_taken_for_a_later_one(
    local, device, rng, unmapped
):
    buffers, everyones = local(PAIR, device, unmapped=unmapped), batches(PAIR, rng)
    before = wait_all(send_all(buffers, everyones))
    reset(buffers)
    for out, batch in zip(wait_all(return_all(buffers, before)), everyones, strict=True):
        assert_same_bits(out, expected(batch))
    after = wait_all(send_all(buffers, batches(PAIR, rng)))  # the first again, as before
    assert all(out.isnan().all() for out in wait_all(return_all(buffers, [before[0], after[1]])))
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match="different recv"):
            buffer.check()


@mappings
@pytest.mark.parametrize("scales", [(1.0, 4.0), (None, 4.0), (None, 1.0)])
def test_ranks_must_agree_on_the_global_scale(local, device, rng, scales, unmapped):
    buffers, everyones = local(PAIR, device, unmapped=unmapped), batches(PAIR, rng, [8, 8])
    recipes = [Recipe("nvfp4", global_scale=scale) for scale in scales]
    received = wait_all([send_all([b], everyones, recipes[b.rank])[0] for b in buffers])
    if scales[1] == 1:
        for out, batch in zip(wait_all(return_all(buffers, received)), everyones, strict=True):
            assert_same_bits(out, expected(batch, "nvfp4"))
        return
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match="different global_scale"):
            buffer.check()
    assert all(out.isnan().all() for out in wait_all(return_all(buffers, received)))


def test_a_bad_id_does_not_stop_its_rank_from_answering_the_others(local, device, rng):
    buffers, data = local(PAIR, device), [batches(PAIR, rng, [8, 8]) for _ in range(2)]
    right = [[expected(batch) for batch in everyones] for everyones in data]
    data[0][1].topk_idx[3, 0], right[0][1][3] = 99, torch.nan
    first = send_all(buffers, data[0])
    buffers[1]._comm.synchronize()
    received = [wait_all(sent) for sent in (first, send_all(buffers, data[1]))]
    for results, expectations in zip(received, right, strict=True):
        for out, expectation in zip(wait_all(return_all(buffers, results)), expectations):  # noqa: B905
            assert_same_bits(out, expectation)
    round_trip(buffers, data[1])
    with pytest.raises(ll_ep.RoutingError, match="token 3 to expert 99"):
        buffers[1].check()
    assert_round_trip(buffers, data[1])


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


def test_a_result_that_does_not_fit_is_refused_before_anything_is_sent(
    local, device, rng, monkeypatch
):
    buffers, everyones = local(PAIR, device), batches(PAIR, rng)
    with local_shims(PAIR, device) as shims:
        trips = each(trips_for(shims, PAIR, rng), "dispatch")
        recv = wait_all(send_all(buffers, everyones))[0]
        with monkeypatch.context() as patch:
            patch.setattr(OutputSpec, "allocators", property(lambda spec: [out_of_memory] * 5))
            for exchange in (buffers[0]._exchange, next(iter(shims[0]._by_key.values())).exchange):
                patch.setattr(exchange, "new_rows", out_of_memory)
            for call in (
                lambda: send_all(buffers[:1], everyones),
                lambda: return_all(buffers[:1], [recv]),
                lambda: each(trips[:1], "dispatch"),
                lambda: each(trips[:1], "combine"),
            ):
                with pytest.raises(torch.OutOfMemoryError):
                    call()
        assert_round_trip(buffers, everyones)
        assert_exact(trips_for(shims, PAIR, rng))


@mappings
def test_calls_that_were_dropped_do_not_block_later_ones(local, device, rng, unmapped):
    buffers, everyones = local(PAIR, device, unmapped=unmapped), batches(PAIR, rng, [8, 8])
    received = wait_all(send_all(buffers, everyones))
    rows, sums = torch.zeros_like(received[0].x), torch.zeros_like(everyones[0].x, device=device)
    for _ in range(2):
        for buffer, recv in zip(buffers, received, strict=True):
            buffer.dispatch(*everyones[buffer.rank].to(device), out=rows, async_op=True)
            buffer.combine(answer(buffer, recv), recv, out=sums, async_op=True)
        assert_round_trip(buffers, batches(PAIR, rng))
    assert not rows.any() and not sums.any()  # the caller may be using them for something else


def paused_whole(group, device, seed):
    rng = np.random.default_rng(seed)
    with join(group, PAIR, device, timeout=2) as buffer:
        assert_round_trip([buffer], batches(PAIR, rng))
        dist.all_gather_object(pids := [0, 0], os.getpid(), group)
        everyones = batches(PAIR, rng)
        if buffer.rank == 1:
            ranks = " ".join(map(str, pids))
            subprocess.run(
                f"sleep 0.3; kill -STOP {ranks}; sleep 4; kill -CONT {ranks}", shell=True
            )
        pending = buffer.dispatch(*everyones[buffer.rank].to(device), async_op=True)
        recv = pending.wait()
        if device == "cpu":  # the wait was paused too
            assert_same_bits(
                buffer.combine(answer(buffer, recv), recv), expected(everyones[buffer.rank])
            )
            buffer.check()
        elif buffer.rank == 0:
            with pytest.raises(ll_ep.PeerTimeout, match=r"process was paused for [45] s"):
                buffer.check()


@pytest.mark.slow
def test_a_job_that_is_paused_for_longer_than_its_timeout(device, seed):
    check_ranks(2, paused_whole, device, seed)
