"""Experts that store their outputs where the combine would send them."""

import pytest
import torch
from batch_trips import send_batches
from graphs import Captured
from helpers import (
    RELAY,
    ROOMY,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
    without,
)
from homes import go_home
from polling import polled_sources, warmed_up

import ll_ep
from ll_ep._abi.constants import COMBINE
from ll_ep._testing.checks import Recipe, distinct


def assert_right(buffers, outputs, everyones, recipe=None):
    for buffer, out in zip(buffers, outputs, strict=True):
        assert_same_bits(
            out, (recipe or Recipe()).expected(buffer, everyones[buffer.rank], distinct)
        )
        buffer.check()


def combine_all(buffers, received, homeless=()):
    """Returns the pending combines, and for each rank those whose heaps it has stored into."""
    sent, visited = [], []
    for buffer, recv in zip(buffers, received, strict=True):
        y, ranks = (
            (answer(buffer, recv), [])
            if buffer.rank in homeless
            else go_home(buffers, buffer, recv)
        )
        sent.append(buffer.combine(y, recv, async_op=True))
        visited.append(ranks)
    return sent, visited


def everywhere(shape, rng, counts=None):
    """Each rank's first tokens visit all ranks."""
    everyones = batches(shape, rng, counts or rng.integers(4, shape.max_tokens + 1, 4))
    for batch in everyones:
        batch.topk_idx[:4, 0] = torch.tensor([0, 3, 6, 8])
    return everyones


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, [1, 2, 3]),
        ({"on_timeout": "mask"}, [1, 2, 3]),
        ({"unmapped": [1]}, [2, 3]),
        (RELAY, [1, 2]),
    ],
    ids=str,
)
def test_every_layout_and_path(local, device, rng, options, reached):
    buffers = local(SMALL, device, **options)
    for recipe in (
        Recipe(),
        Recipe("fp8", layout="packed", alignment=4),
        Recipe(layout="rank"),
    ) * 2:
        everyones = everywhere(SMALL, rng)
        sent, visited = combine_all(buffers, wait_all(send_all(buffers, everyones, recipe)))
        assert visited[0] == reached
        assert_right(buffers, wait_all(sent), everyones, recipe)


@pytest.mark.parametrize("count", [8, 48])
def test_a_synchronous_combine(local, device, rng, count):
    own, *others = buffers = warmed_up(local(ROOMY, device), ROOMY, rng)
    for _ in range(3):
        everyones = everywhere(ROOMY, rng, [count] * 4)
        recv, *received = wait_all(send_all(buffers, everyones))
        y, _ = go_home(buffers, own, recv)
        sent = return_all(others, received)
        assert_right(buffers, [own.combine(y, recv), *wait_all(sent)], everyones)


def test_beside_ranks_whose_rows_are_polled(local, device, rng):
    buffers, everyones = (
        warmed_up(local(ROOMY, device), ROOMY, rng),
        everywhere(ROOMY, rng, [8] * 4),
    )
    sent, _ = combine_all(buffers, wait_all(send_all(buffers, everyones)), homeless=[1, 2])
    assert_right(buffers, wait_all(sent), everyones)
    assert polled_sources(buffers[0], COMBINE) == [1, 2]
    for _ in range(4):
        everyones = everywhere(ROOMY, rng, [8] * 4)
        assert_right(buffers, round_trip(buffers, everyones), everyones)


def test_rows_stay_in_y_for_a_peer_that_still_reads_the_slot(local, device, rng):
    buffers, data = unguarded(local(SMALL, device)), [everywhere(SMALL, rng) for _ in range(3)]
    received = [wait_all(send_all(buffers, everyones)) for everyones in data]
    first, second = (combine_all(buffers, each)[0] for each in received[:2])
    wait_all(first[:2] + first[3:])
    y, visited = go_home(buffers, buffers[0], received[2][0])
    assert visited == [1, 3]
    assert_right(buffers, wait_all(first), data[0])
    third = [
        buffers[0].combine(y, received[2][0], async_op=True),
        *return_all(buffers[1:], received[2][1:]),
    ]
    assert_right(buffers, wait_all(second), data[1])
    assert_right(buffers, wait_all(third), data[2])


def test_a_masked_rank_gets_nothing(local, device, rng):
    buffers, everyones = unguarded(local(SMALL, device, on_timeout="mask")), everywhere(SMALL, rng)
    received = wait_all(send_all(buffers, everyones))
    for buffer in buffers[:3]:
        buffer.mask(3)
    ys = [go_home(buffers, buffers[rank], received[rank]) for rank in range(3)]
    assert ys[0][1] == [1, 2]
    sent = [b.combine(ys[b.rank][0], received[b.rank], async_op=True) for b in buffers[:3]]
    for out, batch in zip(wait_all(sent), everyones, strict=False):
        assert_same_bits(out, expected(without(batch, SMALL, [3])))


def test_the_rows_of_a_failed_dispatch_stay_in_y(local, device, rng, monkeypatch):
    buffers, everyones = local(SMALL, device), everywhere(SMALL, rng)
    ignore_reports(buffers, monkeypatch)
    sent = send_all(buffers[:3], everyones) + send_all(buffers[3:], everyones, "fp8")
    returning, visited = combine_all(buffers, wait_all(sent))
    assert visited == [[]] * 4 and all(out.isnan().all() for out in wait_all(returning))


def test_the_next_combine_must_be_theirs(local, device, rng):
    buffers, data = local(SMALL, device, in_place="packed"), [everywhere(SMALL, rng) for _ in "12"]
    received, later = (wait_all(send_all(buffers, everyones)) for everyones in data)
    buffer, recv = buffers[0], received[0]
    y, _ = go_home(buffers, buffer, recv)
    weights = torch.ones(len(data[0][0].x), 3, device=device, requires_grad=True)
    for message, call in [
        ("has not been combined", lambda: buffer.combine(y, later[0], async_op=True)),
        ("has not been combined", lambda: buffer.combine_homes(y, later[0])),
        ("the y that combine_homes", lambda: buffer.combine(y.clone(), recv, async_op=True)),
        ("no quant", lambda: buffer.combine(y, recv, quant="fp8", async_op=True)),
        ('reduce="exact"', lambda: buffer.combine(y, recv, reduce="local", async_op=True)),
        ("at their homes", lambda: buffer.combine_weights(recv.row_weights, recv, async_op=True)),
        ("no gradient", lambda: buffer.combine(y, recv, weights)),
    ]:
        with pytest.raises((ll_ep.Error, ValueError), match=message):
            call()
    sent = [buffer.combine(y, recv, async_op=True), *return_all(buffers[1:], received[1:])]
    assert_right(buffers, wait_all(sent), data[0])
    assert_right(buffers, wait_all(return_all(buffers, later)), data[1])


def test_what_has_no_homes(local, device, rng):
    buffers, how = local(SMALL, device, in_place="packed"), Recipe(layout="packed")
    buffer, recv = buffers[0], wait_all(send_all(buffers, batches(SMALL, rng), how))[0]
    y = torch.empty_like(recv.x)
    batch = wait_all(send_batches(buffers, batches(SMALL, rng), how, bound=8))[0]
    for message, arguments in [
        ("y has shape", (y[1:], recv)),
        ("y has dtype", (y.float(), recv)),
        ("a combine input", (buffer.combine_input(recv), recv)),
        ("no gradient", (y.clone().requires_grad_(), recv)),
        ("in rounds", (torch.empty_like(batch.x), batch)),
    ]:
        with pytest.raises((ll_ep.Error, ValueError, TypeError), match=message):
            buffer.combine_homes(*arguments)
    buffer.combine_homes(y, recv)
    for each in buffers:
        each.reset()
    everyones = batches(SMALL, rng)
    assert_right(buffers, round_trip(buffers, everyones), everyones)


@pytest.mark.gpu
def test_a_replay_before_their_combine_is_noticed(local, rng):
    buffers = local(SMALL, "cuda", timeout=2)
    graph, received = (
        Captured(buffers, SMALL, rng, 8),
        wait_all(send_all(buffers, everywhere(SMALL, rng))),
    )
    y, _ = go_home(buffers, buffers[0], received[0])
    graph.replay()
    wait_all(
        [buffers[0].combine(y, received[0], async_op=True), *return_all(buffers[1:], received[1:])]
    )
    with pytest.raises(ll_ep.Error, match="replayed a graph"):
        buffers[0].check()
    for peer in buffers[1:]:
        with pytest.raises(ll_ep.Error, match="chose experts on rank 0 combined to NaN"):
            peer.check()
