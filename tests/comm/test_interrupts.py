"""After an interrupt or a misplaced replay, values are right or there is an error."""

import itertools

import pytest
import torch
from graphs import Captured
from helpers import (
    ALONE,
    IN_PLACE,
    PAIR,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    return_all,
    send_all,
    wait_all,
)
from interrupts import Alarm, interrupting

import ll_ep
from ll_ep._testing.checks import Recipe


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer
@pytest.mark.parametrize("kind", [KeyboardInterrupt, Alarm])
@pytest.mark.parametrize("how", ["whole", "halves", "batch"])
def test_an_interrupt_at_any_moment(local, device, rng, how, kind):
    (buffer,), refused = local(ALONE, device, timeout=2), 0
    method = buffer.dispatch_any if how == "batch" else buffer.dispatch
    data = [batches(ALONE, rng, [20 if how == "batch" else 8])[0] for _ in range(3)]
    inputs, right = [batch.to(device) for batch in data], list(map(expected, data))

    def call(method, *arguments):
        return method(*arguments) if how == "whole" else method(*arguments, async_op=True).wait()

    def trip(number):
        recv = call(method, *inputs[number])
        return call(buffer.combine, answer(buffer, recv), recv)

    step = 5 if how == "batch" else 1
    for moment in itertools.count(int(rng.integers(step)), step):
        with interrupting(moment, kind) as fired:
            trip(0)
        if not fired:
            break
        try:
            outputs = [trip(1), trip(2)]
            buffer.check()
        except ll_ep.Error:
            refused += 1
            buffer.reset()
            outputs = [trip(1), trip(2)]
        for out, expectation in zip(outputs, right[1:], strict=True):
            assert_same_bits(out, expectation)
    assert moment > 30 and refused < moment / step * (0.9 if how == "batch" else 0.6)


@pytest.mark.parametrize("kind", ["dispatch", "combine"])
def test_a_wait_that_was_interrupted_may_be_repeated(local, device, rng, kind):
    (buffer,) = local(ALONE, device, timeout=2)
    for moment in itertools.count():
        (batch,) = batches(ALONE, rng)
        pending = buffer.dispatch(*batch.to(device), async_op=True)
        if kind == "combine":
            (pending,) = return_all([buffer], [pending.wait()])
        with interrupting(moment) as fired:
            pending.wait()
        try:
            out = pending.wait()
        except ll_ep.Error:
            buffer.reset()
            continue
        out = out if kind == "combine" else buffer.combine(answer(buffer, out), out)
        assert_same_bits(out, expected(batch))
        if not fired:
            break


def assert_halted(buffers, rng, message):
    for buffer in buffers:
        with pytest.raises(ll_ep.Error, match=message):
            buffer.check()
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, batches(PAIR, rng))


@pytest.mark.gpu
@pytest.mark.parametrize("unmapped", [False, True])
@pytest.mark.parametrize("kind", ["dispatch", "combine"])
def test_a_replay_while_a_call_is_outstanding(local, rng, monkeypatch, kind, unmapped):
    buffers = local(PAIR, "cuda", unmapped=unmapped)
    graph = Captured(buffers, PAIR, rng, count=8)
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        sent = send_all(buffers, batches(PAIR, rng))
        sent = return_all(buffers, wait_all(sent)) if kind == "combine" else sent
        outputs = [out for out, _ in graph.replay()]
        outputs += wait_all(sent if kind == "combine" else return_all(buffers, wait_all(sent)))
    assert all(out.isnan().all() for out in outputs)
    assert_halted(buffers, rng, "replayed a graph while a call was outstanding")


@pytest.mark.gpu
def test_a_replay_that_combines_the_same_result(local, rng):
    buffers = local(PAIR, "cuda")
    received = wait_all(send_all(buffers, batches(PAIR, rng)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        wait_all(return_all(buffers, received))
    sent = return_all(buffers, received)
    graph.replay()
    wait_all(sent)
    assert_halted(buffers, rng, "replayed a graph while a call was outstanding")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [Recipe(layout="rank"), Recipe(combine_input=True)], ids=str)
def test_a_replay_while_a_result_is_held_in_place(local, rng, recipe):
    buffers = local(PAIR, "cuda", in_place=IN_PLACE)
    graph = Captured(buffers, PAIR, rng, count=8, quant=recipe)
    everyones = batches(PAIR, rng, unrouted=0)
    held = list(zip(buffers, wait_all(send_all(buffers, everyones, recipe)), strict=True))
    inputs = [b.combine_input(recv) if recipe.combine_input else recv.x for b, recv in held]
    graph.replay()
    torch.cuda._sleep(200_000_000)  # so that both ranks send before either hears of it
    sent = [b.combine(y, recv, async_op=True) for (b, recv), y in zip(held, inputs, strict=True)]
    assert all(out.isnan().all() for out in wait_all(sent))
    assert_halted(buffers, rng, "replayed a graph while a result was held in place")
