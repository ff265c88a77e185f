"""Who holds the heap's rows and combine inputs, and when they are handed out again."""

import time

import numpy as np
import pytest
import torch
from graphs import Captured
from helpers import (
    IN_PLACE,
    PAIR,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
)
from processes import TRANSPORTS, check_ranks

import ll_ep
from ll_ep._testing.checks import Recipe, distinct

PULLED = Recipe(combine_input=True)
BY_RANK = Recipe("fp8", layout="rank", combine_input=True)


def in_heap(buffer, tensor):
    return 0 <= tensor.data_ptr() - buffer._comm.memory.data_ptr() < buffer.nbytes


def test_only_buffers_that_ask_pay_for_the_room():
    sizes = [ll_ep.Buffer.heap_bytes(**vars(SMALL), in_place=asked) for asked in ((), "expert")]
    assert sizes[1] - sizes[0] >= 2 * 3 * 32 * 768
    with pytest.raises(ValueError, match="in_place=True"):
        ll_ep.Buffer.heap_bytes(**vars(SMALL), in_place=True)


def test_slots_follow_what_is_held_and_not_the_history(local, device, rng):
    buffers = local(SMALL, device, in_place=IN_PLACE)

    def hold():
        everyones = batches(SMALL, rng)
        received = wait_all(send_all(buffers, everyones, BY_RANK))
        tensors = (received[0].x, received[0].scales, buffers[0].combine_input(received[0]))
        assert all(in_heap(buffers[0], tensor) for tensor in tensors)
        return received, everyones, [tensor.data_ptr() for tensor in tensors]

    def release(received, everyones, addresses):
        outputs = wait_all(return_all(buffers, received, BY_RANK))
        for out, batch in zip(outputs, everyones, strict=True):
            assert_same_bits(out, BY_RANK.expected(buffers[0], batch, distinct))
        return addresses

    lowest = release(*hold())
    round_trip(buffers, batches(SMALL, rng))
    first, second = hold(), hold()
    assert first[2] == lowest and not set(lowest) & set(second[2])
    with pytest.raises(ll_ep.Error, match="2 results in place are in use"):
        hold()
    copied = wait_all(send_all(buffers, batches(SMALL, rng)))
    with pytest.raises(ll_ep.Error, match="2 combine inputs are in use"):
        buffers[0].combine_input(copied[0])
    release(*first)
    assert release(*hold()) == lowest
    release(*second)


@pytest.mark.parametrize("recipe", [PULLED, Recipe(layout="rank")])
def test_a_result_in_place_is_combined_once(local, device, rng, recipe):
    buffers = local(SMALL, device, in_place=IN_PLACE)
    received = wait_all(send_all(buffers, batches(SMALL, rng), recipe))
    wait_all(return_all(buffers, received, recipe))
    for call in (buffers[0].combine_input, lambda recv: buffers[0].combine(recv.x, recv)):
        with pytest.raises(ValueError, match="a combine or reset released it"):
            call(received[0])


@pytest.mark.parametrize("unmapped", [False, [3]])
def test_rows_in_place_last_until_their_combine_is_sent(local, device, rng, unmapped):
    buffers = unguarded(local(SMALL, device, in_place=IN_PLACE, unmapped=unmapped))
    recipe, everyones = Recipe(layout="rank"), batches(SMALL, rng, [8] * 4, unrouted=0)
    received = wait_all(send_all(buffers, everyones, recipe))
    rows = received[0].x.clone()
    for _ in range(3):
        round_trip(buffers, batches(SMALL, rng, [8] * 4), recipe)
    assert_same_bits(received[0].x, rows)

    sent = return_all(buffers, received, recipe)
    wait_all(sent[1:])
    send_all(buffers[1:], batches(SMALL, rng, [8] * 4), recipe)  # into the rows just handed back
    assert_same_bits(sent[0].wait(), recipe.expected(buffers[0], everyones[0], distinct))


def test_ranks_may_differ_in_using_their_combine_input(local, device, rng):
    buffers, everyones = local(SMALL, device, in_place=IN_PLACE), batches(SMALL, rng)
    received = wait_all(send_all(buffers, everyones))
    buffers[3].combine_input(received[3]).fill_(torch.nan)  # taken, but not passed to combine
    sent = return_all(buffers[:2], received[:2], PULLED) + return_all(buffers[2:], received[2:])
    for out, batch in zip(wait_all(sent), everyones, strict=True):
        assert_same_bits(out, expected(batch))


def slow_reader(group, device, transport, seed):
    rng = np.random.default_rng(seed)
    with join(group, PAIR, device, transport=transport, in_place=IN_PLACE) as buffer:
        data = [batches(PAIR, rng, [8, 8])[buffer.rank] for _ in range(4)]
        received = [buffer.dispatch(*batch.to(device)) for batch in data]
        for recv, batch in zip(received, data, strict=True):
            (pending,) = return_all([buffer], [recv], PULLED)
            time.sleep(0.2 * buffer.rank)  # rank 0 wants to refill its input meanwhile
            assert_same_bits(pending.wait(), expected(batch))
        own = np.random.default_rng(seed + 1 + buffer.rank)
        graphs = [
            Captured([buffer], PAIR, own, 8, r) for r in (PULLED, BY_RANK) if device == "cuda"
        ]
        for choice in rng.integers(0, 2, 12):
            recipe = (PULLED, BY_RANK)[choice]
            if graphs and own.random() < 0.5:
                ((out, batch),) = graphs[choice].replay()
            else:
                everyones = batches(PAIR, own)
                (out,), batch = round_trip([buffer], everyones, recipe), everyones[buffer.rank]
            assert_same_bits(out, recipe.expected(buffer, batch, distinct))
        y = buffer.combine_input(buffer.dispatch(*data[0].to(device)))
        buffer.check()
    assert y.fill_(1).sum() > 0  # a view keeps the closed heap alive


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_an_input_is_not_refilled_while_a_peer_reads_it(device, transport, seed):
    check_ranks(2, slow_reader, device, transport, seed)


@pytest.mark.parametrize("on_timeout", ["raise", "mask"])
def test_a_reader_that_stalled_gets_nan_from_a_refilled_input(local, device, rng, on_timeout):
    options = {"in_place": IN_PLACE, "timeout": 0.3, "on_timeout": on_timeout}
    buffers = unguarded(local(SMALL, device, **options))
    first, second = (wait_all(send_all(buffers, batches(SMALL, rng, [8] * 4))) for _ in range(2))
    sent = return_all(buffers, first, PULLED)
    wait_all(sent[:3])
    buffers[0].combine_input(second[0]).copy_(answer(buffers[0], second[0]))
    assert sent[3].wait().isnan().all()
    for buffer, other in ((buffers[0], 3), (buffers[3], 0)):
        if on_timeout == "mask":
            assert buffer.masked_ranks() == [other]
        else:
            with pytest.raises(ll_ep.PeerTimeout, match=f"for rank {other} in combine"):
                buffer.check()
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, batches(SMALL, rng), PULLED)


def test_in_process_ranks_raise_rather_than_wait_for_a_reader(local, device, rng):
    buffers = local(SMALL, device, in_place=IN_PLACE)
    first, second = (wait_all(send_all(buffers, batches(SMALL, rng))) for _ in range(2))
    sent = return_all(buffers, first, PULLED)
    sent[0].wait()
    with pytest.raises(ll_ep.Error, match="not yet waited for by ranks 1, 2, 3"):
        buffers[0].combine_input(second[0])
    wait_all(sent)
    wait_all(return_all(buffers, second, PULLED))
