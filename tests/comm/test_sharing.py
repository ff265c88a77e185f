"""One buffer among threads, signal handlers, forked children, copies and graphs."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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
    join,
    tokens,
    unguarded,
)
from processes import check_ranks
from shims import Trip, join_shim

import ll_ep
from ll_ep import moe


def native_trip(buffer, batch):
    recv = buffer.dispatch(*batch.to(buffer.device))
    return buffer.combine(answer(buffer, recv), recv)


def shim_trip(buffer, batch):
    return Trip(buffer, ALONE, batch).dispatch().combine().out


@pytest.mark.parametrize("interface", ["native", "shim"])
def test_threads_take_turns(device, seed, interface):
    make, trip = (join, native_trip) if interface == "native" else (join_shim, shim_trip)
    buffer = make(None, ALONE, device)

    def play(number):
        rng = np.random.default_rng(seed + number)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(60):
                batch = tokens(ALONE, 8, rng)
                assert_same_bits(trip(buffer, batch), expected(batch))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(play, range(3)))


def one_thread_for_each_kind(group, device, seed):
    """Each rank starts with the call that the other makes last, so the two must run at once."""
    rng = np.random.default_rng(seed + group.rank())
    with join(group, PAIR, device, timeout=10) as buffer, ThreadPoolExecutor(2) as pool:
        batch = tokens(PAIR, 8, rng).to(device)
        recv = buffer.dispatch(*batch)
        y = answer(buffer, recv)
        buffer.check()

        def later(turn, call, *arguments):
            time.sleep(0.2 * (turn == buffer.rank))
            with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
                return call(*arguments)

        dispatched = pool.submit(later, 0, buffer.dispatch, *batch)
        out = pool.submit(later, 1, buffer.combine, y, recv).result()
        dispatched.result()
        buffer.check()
        assert_same_bits(out, expected(batch.to("cpu")))
        assert torch.equal(dispatched.result().counts, recv.counts)


def test_a_dispatch_and_a_combine_may_wait_at_once(device, seed):
    check_ranks(2, one_thread_for_each_kind, device, seed)


def closed_during_a_wait(group, device, closer, seed):
    buffers = unguarded(ll_ep.Buffer.local(**vars(PAIR), device=device, timeout=3))
    buffers[1].close()
    buffer, batch = buffers[0], tokens(PAIR, 8, np.random.default_rng(seed)).to(device)
    refusals = []

    def handler(*_):
        try:
            buffer.dispatch(*batch, async_op=True)
        except ll_ep.Error as error:
            refusals.append(str(error))
        buffer.close()

    if closer == "thread":
        threading.Timer(0.3, buffer.close).start()
    else:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    # On a GPU the handler runs between calls, so its close() waits for the kernel and raises.
    message = "gave up waiting" if (closer, device) == ("signal", "cuda") else "closed"
    with pytest.raises(ll_ep.Error, match=message):
        buffer.dispatch(*batch)
        buffer.check()
    assert all("signal handler" in refusal for refusal in refusals)
    assert len(refusals) == (closer == "signal" and device == "cpu")


@pytest.mark.parametrize("closer", ["thread", "signal"])
def test_closing_during_a_wait(device, closer, seed):
    check_ranks(1, closed_during_a_wait, device, closer, seed)


def test_a_copy_is_the_same_rank(local, device, rng):
    (buffer,), shim = local(ALONE, device, in_place=IN_PLACE), join_shim(None, ALONE, device)
    model = {"layer": moe.MoE(buffer, torch.nn.Identity()), "shim": shim}
    twin, batch = copy.deepcopy(model), tokens(ALONE, 8, rng)
    assert twin["layer"].buffer is copy.copy(buffer) is buffer and twin["shim"] is shim
    pending = buffer.dispatch(*batch.to(device), layout="rank", async_op=True)
    recv = copy.deepcopy(copy.deepcopy(pending).wait())
    buffer.combine(answer(buffer, recv), recv)
    with pytest.raises(ValueError, match="released it"):
        buffer.combine(recv.x, pending.wait())
    for original in (buffer, shim):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(original)
    buffer.close()
    with pytest.raises(ll_ep.Error, match="closed"):
        twin["layer"](*batch.to(device))


@pytest.mark.gpu
def test_a_graph_outlives_its_buffer(rng):
    buffers = ll_ep.Buffer.local(**vars(PAIR), device="cuda")
    graph, heap = Captured(buffers, PAIR, rng, 8), weakref.ref(buffers[0]._comm.memory)
    for buffer in buffers:
        buffer.close()
    torch.cuda.empty_cache()
    for out, batch in graph.replay():
        assert_same_bits(out, expected(batch))
    del graph
    gc.collect()
    for _ in range(50):  # the driver tells in its own time that the graph is gone
        if heap() is not None:
            join(None, ALONE, "cuda").close()
            time.sleep(0.1)
    assert heap() is None


def in_child(work):
    """Starts a forked child. The result waits for it, and gives what it returned or raised."""
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = work()
        except BaseException as error:
            outcome = error
        os.write(writable, pickle.dumps(outcome))
        os._exit(0)
    os.close(writable)

    def result():
        assert os.waitpid(child, 0)[1] == 0
        with open(readable, "rb") as pipe:
            return pickle.load(pipe)

    return result


def exact_trips(buffer, seed, count=1):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        batch = tokens(PAIR, 8, rng)
        assert_same_bits(native_trip(buffer, batch), expected(batch))
    return "exact"


def with_private_heaps(group, device, seed):
    buffer = join(None, ALONE, device)
    exact_trips(buffer, seed)
    if device == "cpu":
        children = [in_child(lambda n=n: exact_trips(buffer, seed + n, 100)) for n in range(2)]
        assert [child() for child in children] == ["exact"] * 2
    else:
        assert "works across a fork" in str(in_child(buffer.check)())
        assert in_child(buffer.close)() is None
    exact_trips(buffer, seed)


def test_forked_children_of_a_lone_rank(device, seed):
    check_ranks(1, with_private_heaps, device, seed)


def with_shared_heaps(group, seed):
    buffer = join(group, PAIR, "cpu", timeout=10)
    exact_trips(buffer, seed)
    assert in_child(lambda: exact_trips(buffer, seed + 1))() == "exact"
    exact_trips(buffer, seed + 2)

    (started, start), (ended, end) = os.pipe(), os.pipe()

    def owner():
        exact_trips(buffer, seed + 3)
        os.write(start, b".")
        os.read(ended, 1)
        buffer.dispatch(*tokens(PAIR, 8, np.random.default_rng(seed)), async_op=True)

    first = in_child(owner)
    os.read(started, 1)
    assert "one at a time" in str(in_child(lambda: exact_trips(buffer, seed))())
    with pytest.raises(ll_ep.Error, match="one at a time"):
        exact_trips(buffer, seed)
    os.write(end, b".")
    assert first() is None
    with pytest.raises(ll_ep.Error, match="has begun or ended a call"):
        exact_trips(buffer, seed)


def test_forked_children_share_a_heap_one_at_a_time(seed):
    check_ranks(2, with_shared_heaps, seed)


def forked_during_a_call(group, seed):
    buffers = unguarded(ll_ep.Buffer.local(**vars(PAIR), device="cpu"))
    everyones = batches(PAIR, np.random.default_rng(seed))
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as afterwards:
        waiting = pool.submit(native_trip, buffers[0], everyones[0])
        afterwards.callback(native_trip, buffers[1], everyones[1])
        while not buffers[0]._comm.access.busy:
            time.sleep(0.01)
        assert "middle of a call" in str(in_child(lambda: native_trip(buffers[0], everyones[0]))())
    assert_same_bits(waiting.result(), expected(everyones[0]))
    assert_round_trip(buffers, everyones)


def test_a_child_forked_during_a_call_is_refused(seed):
    check_ranks(1, forked_during_a_call, seed)
