"""Synchronous calls that are one kernel, beside peers that make theirs in halves."""

import itertools

import pytest
import torch
from batch_trips import assert_received, return_batches, send_batches
from helpers import (
    ALONE,
    IN_PLACE,
    PAIR,
    QUANTS,
    RECIPES,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    crowded,
    expected,
    lacking,
    launched_by,
    return_all,
    send_all,
    tokens,
    tune,
    unguarded,
    wait_all,
)

import ll_ep
from ll_ep._calls import launches
from ll_ep._calls.kernels import Launch
from ll_ep._testing.checks import Arrivals, Recipe, distinct


def trip_with_one_synchronous(buffers, rank, everyones, recipe):
    own, others = buffers[rank], buffers[:rank] + buffers[rank + 1 :]
    sent = send_all(others, everyones, recipe)
    recv = own.dispatch(**recipe.dispatch_arguments(everyones[rank], own.device))
    assert list(Arrivals(own, recv).faults(everyones, recipe)) == []
    returning = return_all(others, wait_all(sent), recipe)
    y = answer(own, recv)
    y = own.combine_input(recv).copy_(y) if recipe.combine_input else y
    outputs = [own.combine(y, recv, **recipe.combine_arguments()), *wait_all(returning)]
    for buffer, out in zip([own, *others], outputs, strict=True):
        assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], distinct))
        buffer.check()


@pytest.mark.parametrize("few_tokens", [0, 8])
def test_every_option(local, device, rng, few_tokens):
    buffers = local(SMALL, device, in_place=IN_PLACE)
    for buffer in buffers:
        tune(buffer, few_tokens=few_tokens)
    recipes = [*map(Recipe, QUANTS), *RECIPES, Recipe(layout="rank"), Recipe("fp8", True)]
    for rank, recipe in zip(itertools.cycle(range(4)), recipes):
        trip_with_one_synchronous(buffers, rank, batches(SMALL, rng), recipe)
        trip_with_one_synchronous(buffers, 3, batches(SMALL, rng, [8, 8, 8, 0]), recipe)
        trip_with_one_synchronous(buffers, 0, crowded(SMALL, rng, [0, 0, 1]), recipe)


WHOLE = ["dispatch_whole", "combine_whole"]
HALVES = ["dispatch_send", "dispatch_receive", "combine_send", "combine_receive"]


@pytest.mark.parametrize(
    ("options", "kernels"),
    [({}, WHOLE), ({"max_send_sms": 1}, WHOLE), ({"on_timeout": "mask"}, HALVES)],
)
def test_which_kernels_run(local, device, rng, monkeypatch, options, kernels):
    buffers = local(PAIR, device, **options)
    names = launched_by(buffers[1], monkeypatch)
    trip_with_one_synchronous(buffers, 1, batches(PAIR, rng), Recipe())
    assert names == kernels


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(layout="dense"),
        Recipe("fp8", True, layout="dense"),
        Recipe("fp8", layout="packed", alignment=8),
    ],
)
def test_the_combine_of_a_batch_of_one_round(local, device, rng, monkeypatch, recipe):
    own, *others = buffers = local(SMALL, device)
    names = launched_by(own, monkeypatch)
    for counts in ([8, 3, 0, 5], [0, 8, 8, 1], [1, 0, 0, 0]):
        everyones = batches(SMALL, rng, counts)
        sent = send_batches(others, everyones, recipe, bound=8)
        recv = own.dispatch_any(**recipe.dispatch_arguments(everyones[0], own.device), bound=8)
        assert_received(own, recv, everyones, recipe)
        returning = return_batches(others, wait_all(sent), recipe)
        out = own.combine(answer(own, recv), recv, **recipe.combine_arguments())
        for buffer, sums in zip(buffers, [out, *wait_all(returning)], strict=True):
            assert_same_bits(sums, recipe.expected(buffer, everyones[buffer.rank], distinct))
            buffer.check()
    assert names == ["dispatch_send", "dispatch_round_receive", "combine_whole"] * 3


def test_the_result_may_overwrite_y(local, device, rng):
    (buffer,), batch = local(ALONE, device), tokens(ALONE, 8, rng)
    recv = buffer.dispatch(*batch.to(device))
    y = answer(buffer, recv)
    assert_same_bits(buffer.combine(y, recv, out=y[0]), expected(batch))


def test_a_silent_peer_is_blamed_and_not_the_own_send(local, device, rng, monkeypatch):
    """From its third call on, the send has to wait for credit too."""
    buffer = unguarded(local(PAIR, device, timeout=0.2))[0]
    monkeypatch.setattr(buffer._comm.status, "raise_reported", lambda *which: None)
    for _ in range(3):
        buffer._comm.region("lost").zero_()
        batch = tokens(PAIR, 8, rng)
        recv = buffer.dispatch(*batch.to(device))
        assert recv.counts.tolist() == [(batch.topk_idx == e).any(1).sum() for e in (0, 1)]
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), lacking(batch, PAIR, [1]))
    monkeypatch.undo()
    with pytest.raises(ll_ep.PeerTimeout) as caught:
        buffer.check()
    assert list(caught.value.ranks) == [1]


@pytest.mark.gpu
def test_waiting_blocks_leave_room_for_what_they_wait_for(local, rng, monkeypatch):
    """Rank 1 sends on another stream, from blocks that fill a processor."""
    buffers, everyones = local(PAIR, "cuda", timeout=5), batches(PAIR, rng)
    trip_with_one_synchronous(buffers, 0, everyones, Recipe())  # loading a kernel would wait
    inputs, streams = [batch.to("cuda") for batch in everyones], [torch.cuda.Stream() for _ in "01"]
    for buffer in buffers:
        buffer._comm.order.siblings = []
        tune(buffer)

    def filling_the_gpu(kernels, kind, name, halves, most_threads, arguments):
        arguments.send_blocks = count = kernels.budget
        return Launch(kernels.by_name[kind][name], 3 * count, 1024, False, arguments)

    monkeypatch.setattr(launches, "_fused", filling_the_gpu)

    def on_each(call):
        torch.cuda.synchronize()
        results = []
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results.append(call(rank))
        torch.cuda.synchronize()
        return results

    received = on_each(lambda rank: buffers[rank].dispatch(*inputs[rank]))
    ys = list(map(answer, buffers, received))
    outputs = on_each(lambda rank: buffers[rank].combine(ys[rank], received[rank]))
    for buffer, out, batch in zip(buffers, outputs, everyones, strict=True):
        buffer.check()
        assert_same_bits(out, expected(batch))
