"""What an operator can see of a buffer, also while it is stalled."""

import threading
import time
from collections import Counter

import pytest
import torch
from helpers import ALONE, PAIR, SMALL, batches, send_all, tokens, unguarded, wait_all

import ll_ep


def loads_of(everyones, experts):
    return {e: sum(int((b.topk_idx == e).any(1).sum()) for b in everyones) for e in experts}


def test_loads_are_kept_for_each_tag(local, device, rng):
    buffers, calls = local(SMALL, device), {7: [], 2**32 - 1: []}
    for method, options, counts in [
        (ll_ep.Buffer.dispatch, {}, [8, 1, 0, 5]),
        (ll_ep.Buffer.dispatch_any, {"bound": 8}, [8, 1, 0, 5]),
        (ll_ep.Buffer.dispatch_any, {}, [30, 1, 0, 9]),
    ]:
        for tag, sent in calls.items():
            everyones = batches(SMALL, rng, counts)
            sent += everyones
            pairs = zip(buffers, everyones, strict=True)
            wait_all(
                [method(b, *t.to(device), tag=tag, async_op=True, **options) for b, t in pairs]
            )
    for buffer in buffers:
        stats, experts = buffer.stats(), buffer.local_experts
        assert stats.expert_tokens_by_tag == {t: loads_of(b, experts) for t, b in calls.items()}
        assert stats.expert_tokens == loads_of([*calls[7], *calls[2**32 - 1]], experts)
        assert buffer.stats(wait=False) == stats
    for buffer in buffers:
        buffer.reset()
        assert buffer.stats().expert_tokens_by_tag == {}


def test_tags_without_end_lose_no_row_and_take_no_more_memory(local, rng):
    (buffer,) = local(ALONE, "cpu")
    buffer._comm.totals._next_place = buffer._comm.regions["expert_tokens"].dims[0] - 2 * 4 - 3
    batch = tokens(ALONE, 8, rng, unrouted=0)
    for tag in [*range(10), 1]:
        buffer.dispatch(*batch, tag=tag)
    by_tag, experts = buffer.stats().expert_tokens_by_tag, buffer.local_experts
    assert by_tag == {tag: loads_of([batch] * n, experts) for tag, n in [(0, 1), (1, 2), (None, 8)]}
    assert Counter(buffer.stats().expert_tokens) == sum(map(Counter, by_tag.values()), Counter())
    assert len(buffer._exchange.load_places) == 2


def test_a_stall_shows_while_it_lasts(local, device, rng):
    buffers, everyones = unguarded(local(PAIR, device)), batches(PAIR, rng)
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in buffers]
    inputs = [batch.to(device) for batch in everyones]

    def call(rank):
        with torch.cuda.stream(streams[rank]):
            buffers[rank].dispatch(*inputs[rank], async_op=True).wait()

    with torch.cuda.stream(streams[1]):  # so that its allocations need nothing of a stalled GPU
        torch.empty(2**16, device=device)
    stalled = threading.Thread(target=call, args=(0,))
    seen, start = [0.0], time.monotonic()
    stalled.start()
    while len(set(seen)) < 4 and time.monotonic() < start + 10:
        seen.append(buffers[0].stats(wait=False).wait_seconds[1])
        assert buffers[0].traffic(wait=False) == ll_ep.Traffic(0, 0)
        time.sleep(0.005)
    call(1)
    stalled.join()
    assert len(set(seen)) == 4
    assert seen == sorted(seen)
    assert seen[-1] <= buffers[0].stats().wait_seconds[1] < time.monotonic() - start  # counted once


def test_masked_ranks_show_without_a_wait(local, device, rng):
    buffers = local(SMALL, device, on_timeout="mask")
    for buffer in buffers[:3]:
        buffer.mask(3)
    wait_all(send_all(buffers[:3], batches(SMALL, rng)))
    assert buffers[0].stats().lost_ranks == buffers[0].stats(wait=False).lost_ranks == [3]


def test_bad_uses(local):
    (buffer,) = local(ALONE, "cpu")
    with pytest.raises(TypeError, match="wait='no' is not supported"):
        buffer.stats(wait="no")
    buffer.close()
    with pytest.raises(ll_ep.Error, match="closed"):
        buffer.stats(wait=False)


@pytest.mark.gpu
def test_another_thread_may_look_during_a_capture(local, rng):
    (buffer,) = local(ALONE, "cuda")
    batch, graph, seen = tokens(ALONE, 8, rng).to("cuda"), torch.cuda.CUDAGraph(), []
    buffer.dispatch(*batch)
    with torch.cuda.graph(graph):
        buffer.dispatch(*batch, tag=3)
        watcher = threading.Thread(target=lambda: seen.append(buffer.stats(wait=False)))
        watcher.start()
        watcher.join()
    graph.replay()
    loads = loads_of([batch], buffer.local_experts)
    assert seen[0].expert_tokens_by_tag == {0: loads}
    assert buffer.stats().expert_tokens_by_tag == {0: loads, 3: loads}
