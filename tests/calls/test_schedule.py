"""Overlapped calls, and the orders that are refused."""

import itertools

import pytest
import torch
from helpers import (
    PAIR,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    return_all,
    round_trip,
    send_all,
    wait_all,
)

import ll_ep

# D and C send a dispatch and a combine; d and c receive them. Each is followed by its batch.
ORDERS = [
    "Da Db da db Ca Cb ca cb",
    "Da da Db db Ca ca Cb cb",
    "Da Db da Ca db Cb ca cb",
    "Da da Db Ca db ca Cb cb",
    "Da Db da Dc db dc Cc Ca cc Cb ca cb",
    "Da da Db db Cb Cb cb cb",
]


@pytest.mark.parametrize("unmapped", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_overlapped_calls(local, device, rng, order, unmapped):
    buffers = local(SMALL, device, unmapped=unmapped)
    for _ in range(3):
        data = {name: batches(SMALL, rng) for name in "abc"}
        quants = {"a": None, "b": "fp8", "c": None}
        dispatches, combines, received = [], [], {}
        for step, name in order.split():
            if step == "D":
                dispatches.append(send_all(buffers, data[name], quants[name]))
            elif step == "d":
                received[name] = wait_all(dispatches.pop(0))
            elif step == "C":
                combines.append(return_all(buffers, received[name]))
            else:
                for out, batch in zip(wait_all(combines.pop(0)), data[name], strict=True):
                    assert_same_bits(out, expected(batch, quants[name]))


def test_one_rank_may_send_twice_before_another_sends(local, device, rng):
    buffers = local(SMALL, device)
    assert_round_trip(buffers, batches(SMALL, rng))
    data = [batches(SMALL, rng), batches(SMALL, rng)]
    sent = [[send_all([buffer], everyones)[0] for everyones in data] for buffer in buffers]
    for pending, everyones in zip(zip(*sent, strict=True), data, strict=True):
        outputs = wait_all(return_all(buffers, wait_all(pending)))
        for out, batch in zip(outputs, everyones, strict=True):
            assert_same_bits(out, expected(batch))


def test_inputs_may_be_overwritten_after_the_send(local, device, rng):
    buffers, everyones = local(SMALL, device), batches(SMALL, rng)
    right = [expected(batch) for batch in everyones]
    inputs = [batch.to(device) for batch in everyones]
    sent = send_all(buffers, inputs)
    for tensor in sum(inputs, ()):
        tensor.fill_(1)
    received = wait_all(sent)
    answers = [answer(*pair) for pair in zip(buffers, received, strict=True)]
    calls = zip(buffers, answers, received, strict=True)
    sent = [buffer.combine(y, recv, async_op=True) for buffer, y, recv in calls]
    for y in answers:
        y.fill_(1)
    for out, expectation in zip(wait_all(sent), right, strict=True):
        assert_same_bits(out, expectation)


def test_a_result_outlives_later_calls(local, device, rng):
    buffers, everyones = local(SMALL, device), batches(SMALL, rng)
    received = wait_all(send_all(buffers, everyones, "fp8"))
    for _ in range(3):
        round_trip(buffers, batches(SMALL, rng))
    for out, batch in zip(wait_all(return_all(buffers, received)), everyones, strict=True):
        assert_same_bits(out, expected(batch, "fp8"))


def test_impossible_orders_raise_and_lose_nothing(local, device, rng):
    buffers, everyones = local(PAIR, device), batches(PAIR, rng)
    inputs = everyones[0].to(device)
    with pytest.raises(ll_ep.Error, match="has not been sent by rank 1"):
        buffers[0].dispatch(*inputs)
    first = send_all(buffers[:1], everyones)
    with pytest.raises(ll_ep.Error, match="has not been sent by rank 1"):
        first[0].wait()
    first += send_all(buffers[1:], everyones)
    with pytest.raises(ll_ep.Error, match="refused with 1 outstanding"):
        buffers[0].dispatch(*inputs)
    second = send_all(buffers, everyones)
    with pytest.raises(ll_ep.Error, match="refused with 2 outstanding"):
        buffers[0].dispatch(*inputs, async_op=True)
    with pytest.raises(ll_ep.Error, match="in the order sent"):
        second[0].wait()
    assert first[0].wait() is first[0].wait()
    with pytest.raises(ll_ep.Error, match="not yet waited for by rank 1"):
        buffers[0].dispatch(*inputs, async_op=True)
    for received in (wait_all(first), wait_all(second)):
        for out, batch in zip(wait_all(return_all(buffers, received)), everyones, strict=True):
            assert_same_bits(out, expected(batch))


@pytest.mark.gpu
def test_wait_on_another_stream_follows_the_send(local, rng):
    buffers, everyones = local(SMALL, "cuda"), batches(SMALL, rng)
    inputs = [batch.to("cuda") for batch in everyones]
    round_trip(buffers, batches(SMALL, rng))
    torch.cuda._sleep(50_000_000)
    sent = send_all(buffers, inputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        received = wait_all(sent)
        torch.cuda._sleep(50_000_000)
        sent = return_all(buffers, received)
    for out, batch in zip(wait_all(sent), everyones, strict=True):
        assert_same_bits(out, expected(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("unmapped", [False, True])
def test_a_stream_for_each_rank_beside_a_busy_one(local, rng, unmapped):
    buffers = local(SMALL, "cuda", unmapped=unmapped)
    *streams, busy = [torch.cuda.Stream() for _ in range(5)]
    data = [batches(SMALL, rng) for _ in range(20)]
    inputs = [[batch.to("cuda") for batch in everyones] for everyones in data]
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    round_trip(buffers, inputs[0])
    torch.cuda.synchronize()

    def on_each(call, *columns):
        results = []
        for stream, *arguments in zip(streams, *columns, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(int(rng.integers(1, 500_000)))
                results.append(call(*arguments))
        return results

    outputs = []
    for everyones in inputs:
        with torch.cuda.stream(busy):
            matrix @ matrix
        sent = on_each(lambda b, batch: b.dispatch(*batch, async_op=True), buffers, everyones)
        received = on_each(ll_ep.Pending.wait, sent)
        sent = on_each(lambda b, recv: return_all([b], [recv])[0], buffers, received)
        outputs += on_each(ll_ep.Pending.wait, sent)
    buffers[0].check()
    for out, batch in zip(outputs, itertools.chain(*data), strict=True):
        assert_same_bits(out, expected(batch))
