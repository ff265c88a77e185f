"""CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graphs import Captured
from helpers import (
    SMALL,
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

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("unmapped", [False, [1, 2]])
def test_graphs_of_odd_length_mix_with_eager_calls(local, rng, unmapped):
    buffers = local(SMALL, "cuda", unmapped=unmapped)
    graphs = [
        Captured(buffers, SMALL, rng, count=1),
        Captured(buffers, SMALL, rng, count=8, quant="fp8", trips=3),
    ]
    for choice in [0, 0, 1, 2, 1, 1, 0, *rng.integers(0, 3, 20)]:
        if choice == 2:
            assert_round_trip(buffers, batches(SMALL, rng))
            continue
        for out, batch in graphs[choice].replay():
            assert_same_bits(out, expected(batch, graphs[choice].quant))


def test_a_graph_of_two_overlapped_batches(local, rng):
    buffers, data = local(SMALL, "cuda"), [batches(SMALL, rng), batches(SMALL, rng)]
    inputs = [[batch.to("cuda") for batch in everyones] for everyones in data]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sent = [send_all(buffers, everyones) for everyones in inputs]
        sent = [return_all(buffers, wait_all(pending)) for pending in sent]
        outputs = [out for pending in sent for out in wait_all(pending)]
    for _ in range(3):
        graph.replay()
        for out, batch in zip(outputs, data[0] + data[1], strict=True):
            assert_same_bits(out, expected(batch))
            out.fill_(torch.nan)
        assert_round_trip(buffers, batches(SMALL, rng))


def test_eager_calls_do_not_synchronise(local, rng):
    buffers = local(SMALL, "cuda")
    inputs = [batch.to("cuda") for batch in batches(SMALL, rng)]
    round_trip(buffers, inputs, "fp8")
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    round_trip(buffers, inputs, "fp8")
    assert not slept.query()


def test_wait_from_a_thread_that_has_not_used_the_gpu(local, rng):
    buffers, everyones = local(SMALL, "cuda"), batches(SMALL, rng)
    round_trip(buffers, everyones)  # so that the thread's allocations need no driver call
    sent = send_all(buffers, everyones)
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(wait_all, sent).result()
    for out, batch in zip(wait_all(return_all(buffers, received)), everyones, strict=True):
        assert_same_bits(out, expected(batch))


def test_half_a_call_in_a_graph_is_refused(local, rng):
    buffers = local(SMALL, "cuda")
    inputs = [batch.to("cuda") for batch in batches(SMALL, rng)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        sent = send_all(buffers, inputs)
    with pytest.raises(ll_ep.Error, match="only one half"):
        sent[0].wait()
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, batches(SMALL, rng))
