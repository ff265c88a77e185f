"""Calls on several streams. A kernel that waits must starve no other."""

import itertools
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import (
    IN_PLACE,
    RECIPES,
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
    tune,
    unguarded,
    wait_all,
)
from processes import ROOT, run

from ll_ep._abi.shape import Shape
from ll_ep._testing.checks import Recipe, distinct

pytestmark = pytest.mark.gpu
# Its kernels fill a GPU.
LARGE = Shape(world_size=2, num_experts=16, hidden=7168, top_k=8, max_tokens=128)


class Gemms:
    """Work that needs whole multiprocessors, and lasts long enough for a peer to start waiting."""

    def __init__(self):
        self.matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        self.streams = [torch.cuda.Stream() for _ in range(4)]
        for stream in self.streams:  # loading a kernel for the first time waits for the whole GPU
            with torch.cuda.stream(stream):
                self.run()
        torch.cuda.synchronize()

    def run(self):
        torch.cuda._sleep(60_000_000)
        for _ in range(4):
            self.matrix @ self.matrix


def crossing_calls(buffers, gemms, rng, recipe):
    """Each rank dispatches on one stream and combines on another. GEMMs precede the combine of
    rank 0 and the dispatch of rank 1, so each has a receive that waits for the other's GEMMs."""
    earlier, later = (batches(LARGE, rng, [128, 128]) for _ in range(2))
    received = wait_all(send_all(buffers, earlier, recipe))
    outputs = [answer(*pair) for pair in zip(buffers, received, strict=True)]
    if recipe.combine_input:
        outputs = [b.combine_input(r).copy_(y) for b, r, y in zip(buffers, received, outputs)]  # noqa: B905
    arguments = [recipe.dispatch_arguments(later[b.rank], b.device) for b in buffers]
    torch.cuda.synchronize()
    sums, fresh = [], []
    for buffer, recv, y, inputs in zip(buffers, received, outputs, arguments, strict=True):
        with torch.cuda.stream(gemms.streams[2 * buffer.rank]):
            buffer.rank == 1 and gemms.run()
            fresh.append(buffer.dispatch(**inputs))
        with torch.cuda.stream(gemms.streams[2 * buffer.rank + 1]):
            buffer.rank == 0 and gemms.run()
            sums.append(buffer.combine(y, recv, **recipe.combine_arguments()))
    for buffer in buffers:
        buffer.check()
    for everyones, outs in ((earlier, sums), (later, wait_all(return_all(buffers, fresh, recipe)))):
        for buffer, out in zip(buffers, outs, strict=True):
            assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], distinct))


def each_with_the_whole_gpu(buffers):
    for buffer in unguarded(buffers):
        tune(buffer, budget=buffer._exchange.runtime.processors)
    return buffers


@pytest.mark.parametrize("unmapped", [False, True])
def test_waiting_receives_leave_room_for_what_they_wait_for(local, rng, unmapped):
    buffers = local(LARGE, "cuda", timeout=5, in_place=IN_PLACE, unmapped=unmapped)
    gemms = Gemms()
    for recipe in (Recipe(), *RECIPES):
        crossing_calls(each_with_the_whole_gpu(buffers), gemms, rng, recipe)


@pytest.mark.parametrize("unmapped", [False, True])
@pytest.mark.parametrize("kind", ["dispatch", "combine"])
def test_a_send_that_waits_for_credit_leaves_room_too(local, rng, kind, unmapped):
    buffers = each_with_the_whole_gpu(local(LARGE, "cuda", timeout=5, unmapped=unmapped))
    gemms, data = Gemms(), [batches(LARGE, rng, [128, 128]) for _ in range(3)]
    inputs = [[batch.to("cuda") for batch in everyones] for everyones in data]
    received = [wait_all(send_all(buffers, everyones)) for everyones in inputs]
    outputs = [[answer(*pair) for pair in zip(buffers, each, strict=True)] for each in received]

    def send(rank, call):
        if kind == "dispatch":
            return buffers[rank].dispatch(*inputs[call][rank], async_op=True)
        return buffers[rank].combine(outputs[call][rank], received[call][rank], async_op=True)

    sent = [[send(rank, 0), send(rank, 1)] for rank in range(2)]
    torch.cuda.synchronize()
    for rank in range(2):  # the third send of rank 0 needs the slot that rank 1 is slow to free
        with torch.cuda.stream(gemms.streams[rank]):
            rank == 1 and gemms.run()
            sent[rank][0].wait()
            sent[rank].append(send(rank, 2))
            wait_all(sent[rank])
    buffers[0].check()
    for call, everyones in enumerate(data):
        results = [sent[rank][call].wait() for rank in range(2)]
        outs = wait_all(return_all(buffers, results)) if kind == "dispatch" else results
        for out, batch in zip(outs, everyones, strict=True):
            assert_same_bits(out, expected(batch))


def crossing_processes(group, seed):
    rng, gemms = np.random.default_rng(seed), Gemms()
    with join(group, LARGE, "cuda", timeout=5) as buffer:
        assert buffer._comm.sharers == 1
        for _ in range(3):
            crossing_calls([buffer], gemms, rng, Recipe("fp8"))


@pytest.mark.skipif(not shutil.which("nvidia-cuda-mps-control"), reason="MPS is not installed")
def test_two_processes_under_mps(seed):
    script = (
        f"import processes as p, test_streams as t; p.check_ranks(2, t.crossing_processes, {seed})"
    )
    result = run([ROOT / "tools/with-mps", 2, sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("unmapped", [False, True])
def test_calls_of_one_kind_keep_their_order_across_streams(local, rng, unmapped):
    buffers, streams = local(SMALL, "cuda", unmapped=unmapped), [torch.cuda.Stream() for _ in "abc"]
    data = [batches(SMALL, rng) for _ in range(12)]
    inputs = [[batch.to("cuda") for batch in everyones] for everyones in data]
    assert_round_trip(buffers, data[0])
    outputs = []
    for turn, everyones in enumerate(inputs):
        with torch.cuda.stream(streams[turn % 3]):
            torch.cuda._sleep(int(rng.integers(1, 20_000_000)))  # so that later ones would overtake
            outputs += round_trip(buffers, everyones)
    buffers[0].check()
    for out, batch in zip(outputs, itertools.chain(*data), strict=True):
        assert_same_bits(out, expected(batch))
