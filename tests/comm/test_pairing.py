"""Ranks never pair unlike calls without an error."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip, send_batches
from helpers import (
    PAIR,
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    join,
    return_all,
    round_trip,
    send_all,
    wait_all,
)
from layers import batch_of, layer_for, whole_model
from processes import check_ranks
from shims import each, local_shims, trips_for

import ll_ep

networks = pytest.mark.parametrize("options", [{}, {"unmapped": True}, RELAY], ids=str)
FP8 = torch.float8_e4m3fn


def assert_out_of_step(buffers, field):
    """Until a reset, which it then makes."""
    for buffer in buffers * 2:
        with pytest.raises(ll_ep.ConfigMismatch, match=r"out of step.*reset\(\)") as info:
            buffer.check()
        assert info.value.field == field
    with pytest.raises(ll_ep.ConfigMismatch):
        x = torch.empty((0, buffer.hidden), dtype=buffer.dtype, device=buffer.device)
        buffer.dispatch(x, x.new_empty((0, buffer.top_k), dtype=torch.int64), async_op=True)
    for buffer in buffers:
        buffer.reset()


def assert_mismatch(buffers, field):
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"different {field}"):
            buffer.check()


@networks
@pytest.mark.parametrize("method", ["dispatch", "dispatch_any"])
def test_ranks_that_differ_in_their_tags(local, device, rng, monkeypatch, options, method):
    buffers, everyones = local(SMALL, device, **options), batches(SMALL, rng)
    bound = {"bound": 20} if method == "dispatch_any" else {}

    def trip(tags):
        calls = zip(buffers, everyones, tags, strict=True)
        sent = [
            getattr(buffer, method)(*batch.to(device), tag=tag, **bound, async_op=True)
            for buffer, batch, tag in calls
        ]
        return wait_all(return_all(buffers, wait_all(sent)))

    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        assert all(out.isnan().all() for out in trip([7, 7, 7 + 2**31, 7]))
    assert_out_of_step(buffers, "tag")
    for out, batch in zip(trip([2**32 - 1] * 4), everyones, strict=True):
        assert_same_bits(out, expected(batch))


@pytest.mark.parametrize("tag", [-1, 2**32, 1.0, None, True, "a"])
def test_a_tag_is_a_whole_number(local, rng, tag):
    buffers, (batch, _) = local(PAIR, "cpu"), batches(PAIR, rng)
    for method in (buffers[0].dispatch, buffers[0].dispatch_any):
        with pytest.raises((TypeError, ValueError), match=r"tag=.* from 0 to 4294967295"):
            method(*batch, tag=tag, async_op=True)


@networks
def test_a_combine_that_meets_combine_weights(local, device, rng, options):
    buffers = local(SMALL, device, **options)
    received = assert_batch_trip(buffers, batches(SMALL, rng))
    sent = return_all(buffers[:3], received[:3])
    sent += [buffers[3].combine_weights(received[3].row_weights, received[3], async_op=True)]
    assert all(out.isnan().all() for out in wait_all(sent))
    assert_mismatch(buffers, "method")
    assert_batch_trip(buffers, batches(SMALL, rng))


@pytest.mark.parametrize(
    ("quant", "data", "scales", "words"),
    [
        ("opaque", torch.int8, torch.float32, 1),
        ("opaque", FP8, torch.int32, 1),
        ("opaque", FP8, torch.float32, 2),
        (None, FP8, torch.float32, 1),
    ],
)
def test_ranks_that_differ_in_the_form_of_their_scales(
    local, device, rng, quant, data, scales, words
):
    buffers, sent = local(PAIR, device), []
    forms = [("opaque", FP8, torch.float32, 1), (quant, data, scales, words)]
    for buffer, (quant, data, scales, words) in zip(buffers, forms, strict=True):
        x, ids, _ = batches(PAIR, rng, [8])[0].to(device)
        pair = (x.to(data), torch.ones(8, words, dtype=scales, device=device))
        sent.append(buffer.dispatch_any(pair, ids, quant=quant, bound=8, async_op=True))
    wait_all(sent)
    assert_mismatch(buffers, "quant")


def with_other_numbers_of_rounds(group, device, seed):
    with join(group, PAIR, device) as buffer:
        everyones = batches(PAIR, np.random.default_rng(seed))
        wait_all(send_batches([buffer], everyones, bound=16 + 8 * buffer.rank))
        assert_out_of_step([buffer], "bound")
        assert_batch_trip([buffer], everyones)


def test_batches_of_other_numbers_of_rounds_need_a_reset(device, seed):
    check_ranks(2, with_other_numbers_of_rounds, device, seed)


@pytest.mark.parametrize("late", [False, True])
def test_ranks_go_on_only_if_they_raise_in_place_of_the_same_call(
    local, device, rng, monkeypatch, late
):
    """On a GPU, each host hears of an error whenever it happens to."""
    buffers, everyones = local(PAIR, device), batches(PAIR, rng)
    wait_all(send_all(buffers[:1], everyones, "fp8") + send_all(buffers[1:], everyones))

    def raises(buffer):
        buffer._comm.synchronize()
        with pytest.raises(ll_ep.ConfigMismatch, match="different quant"):
            send_all([buffer], everyones)

    raises(buffers[0])
    if late:
        with monkeypatch.context() as patch:
            ignore_reports(buffers, patch)
            assert all(out.isnan().all() for out in round_trip(buffers, everyones))
        assert_out_of_step(buffers, "position")
    else:
        raises(buffers[1])
    assert_round_trip(buffers, everyones)


def test_the_stand_in_tells_its_peers_of_a_call_that_it_has_skipped(device, rng):
    with local_shims(PAIR, device) as shims:
        trips = trips_for(shims, PAIR, rng, counts=[8, 8])
        trips[1].ids[3, 0] = 4
        each(each(trips, "dispatch"), "combine")
        shims[1]._comm.synchronize()
        with pytest.raises(ll_ep.RoutingError):
            each(trips[1:], "dispatch")
        for trip in each(trips_for(shims, PAIR, rng), "dispatch"):
            trip.buffer._comm.synchronize()
            with pytest.raises(ll_ep.ConfigMismatch, match="out of step"):
                trip.combine(return_recv_hook=True)


def plain_layer(buffer, number, tags):
    def layer(x, ids, weights):
        recv = buffer.dispatch(x, ids, weights, **{"tag": number} if tags else {})
        return buffer.combine(answer(buffer, recv) * (1 + number), recv)

    return layer


@torch.no_grad()
def serving(group, device, seed, kind, fault):
    """Rank 1 has one fault in a request, catches any error, and takes the next request."""
    rng = np.random.default_rng(seed + group.rank())
    buffer = join(group, PAIR, device, timeout=5)
    if kind == "MoE":
        layers = [layer_for(buffer, *whole_model(seed + n, PAIR.dtype, device)) for n in range(4)]
    else:
        layers = [plain_layer(buffer, n, tags=kind == "tagged") for n in range(4)]
    x, ids, weights = batch_of(8, rng, PAIR.dtype, device)
    bad_ids = ids.index_fill(0, ids.new_zeros(1), PAIR.num_experts)

    def step(fault):
        rows = x
        for number, layer in enumerate(layers):
            if (fault, number) == ("memory", 2):
                raise torch.OutOfMemoryError
            rows = layer(rows, bad_ids if (fault, number) == ("id", 0) else ids, weights)
        return rows

    right, errors = step(None), []
    for number in range(6):
        try:
            out = step(fault if (buffer.rank, number) == (1, 1) else None)
        except (ll_ep.Error, torch.OutOfMemoryError) as error:
            errors.append(error)
        else:
            assert_same_bits(out, right.where(~out.isnan(), torch.nan))
    if kind == "untagged" or (kind, fault) == ("tagged", "id"):
        assert errors == []
        with pytest.raises(ll_ep.RoutingError) if buffer.rank else contextlib.nullcontext():
            buffer.check()
    elif device == "cpu" or fault == "memory":  # or else the error may come as a request ends
        assert_out_of_step([buffer], "tag")
    buffer.reset()
    assert_same_bits(step(None), right)


def serving_with_each_fault(group, device, seed):
    for kind in ("MoE", "tagged"):
        serving(group, device, seed, kind, "memory")
    for kind in ("MoE", "tagged", "untagged"):
        serving(group, device, seed, kind, "id")


def test_a_rank_that_catches_an_error_and_takes_the_next_request(device, seed):
    check_ranks(2, serving_with_each_fault, device, seed)


def in_other_orders(group, device, seed):
    rank, rng = group.rank(), np.random.default_rng(seed + group.rank())
    with join(group, PAIR, device) as buffer:
        layers = [layer_for(buffer, *whole_model(seed + n, PAIR.dtype, device)) for n in range(2)]
        x, ids, weights = batch_of(8, rng, PAIR.dtype, device)
        spares = [copy.deepcopy(layers[1]) for _ in range(rank)]  # which shift no other's tag
        twin, first_has_run = copy.deepcopy(layers[0]), threading.Event()

        def assert_refused(calls, field):
            with pytest.raises(ll_ep.ConfigMismatch):
                calls[rank]()
                buffer.check()
            assert_out_of_step([buffer], field)

        def run(number):
            number == rank or first_has_run.wait()
            try:
                layers[number](x, ids, weights)
            finally:
                first_has_run.set()

        with ThreadPoolExecutor(2) as threads:
            assert_refused([lambda: list(threads.map(run, range(2)))] * 2, "tag")
        forwards = [lambda each=each: each(x, ids, weights) for each in (layers[0], twin)]
        assert_refused(forwards, "tag")
        assert_refused([forwards[0], lambda: buffer.dispatch(x, ids, layout="packed")], "method")
        assert_refused([forward().sum().backward for forward in forwards], "tag")
        assert_refused([forwards[0]().sum().backward, forwards[0]], "method")
        assert_same_bits(forwards[1](), forwards[0]())
        del spares


def test_layers_know_their_threads_copies_and_backward_passes(device, seed):
    check_ranks(2, in_other_orders, device, seed)
