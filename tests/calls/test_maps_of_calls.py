"""Layers with different expert maps on one buffer."""

import dataclasses
import gc

import pytest
import torch
from helpers import (
    ALONE,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    expected,
    return_all,
    tokens,
    wait_all,
)

import ll_ep
from ll_ep import reference

ROUTER = dataclasses.replace(SMALL, num_experts=6)
OWN = torch.tensor([[0, 4, 9], [1, -1, -1], [2, 7, -1], [3, -1, -1], [5, -1, -1], [6, 8, -1]])
MAPS = [OWN.flip(0), torch.tensor([[9], [8], [7], [6], [5], [4]]), OWN.roll(1, 0)[:, :2].int()]


def send(buffers, everyones, maps, method=ll_ep.Buffer.dispatch, **options):
    return [
        method(buffer, *batch.to(buffer.device), expert_map=expert_map, async_op=True, **options)
        for buffer, batch, expert_map in zip(buffers, everyones, maps, strict=True)
    ]


def finish(buffers, sent):
    return wait_all(return_all(buffers, wait_all(sent)))


def assert_mapped(outputs, everyones, expert_map):
    for rank, (out, batch) in enumerate(zip(outputs, everyones, strict=True)):
        ids = reference.map_experts(batch.topk_idx.cpu(), expert_map.long(), rank)
        assert_same_bits(out, expected(batch.to("cpu")._replace(topk_idx=ids)))


@pytest.fixture
def buffers(local, device):
    return local(SMALL, device, expert_map=OWN)


@pytest.mark.parametrize("prepared", [False, True])
def test_outstanding_calls_each_go_by_their_own_map(buffers, rng, prepared):
    def given(expert_map):
        return [b.new_expert_map(expert_map) if prepared else expert_map for b in buffers]

    for expert_map in MAPS:
        first, second = batches(ROUTER, rng), batches(ROUTER, rng)
        sent = send(buffers, first, given(expert_map)), send(buffers, second, [None] * 4)
        assert_mapped(finish(buffers, sent[0]), first, expert_map)
        assert_mapped(finish(buffers, sent[1]), second, OWN)


def test_a_batch_keeps_the_map_that_it_was_sent_with(buffers, rng):
    maps = [buffer.new_expert_map(MAPS[0]) for buffer in buffers]
    everyones = batches(ROUTER, rng, [20, 0, 9, 3])
    sent = send(buffers, everyones, maps, ll_ep.Buffer.dispatch_any, bound=20)
    for each in maps:
        each.set(MAPS[1])
    assert_mapped(finish(buffers, sent), everyones, MAPS[0])
    sent = send(buffers, everyones, maps, ll_ep.Buffer.dispatch_any)
    assert_mapped(finish(buffers, sent), everyones, MAPS[1])


def test_ranks_compare_the_maps_of_each_call(buffers, rng):
    wait_all(send(buffers, batches(ROUTER, rng), [MAPS[0], None, None, None]))
    with pytest.raises(ll_ep.ConfigMismatch, match="expert_map of rank 0"):
        buffers[3].check()
    for buffer in buffers:
        buffer.reset()


def test_a_bad_map_changes_nothing(buffers, local, device, rng):
    buffer, everyones = buffers[0], batches(ROUTER, rng)
    maps = [buffer.new_expert_map(MAPS[0]) for buffer in buffers]
    batch = everyones[0].to(device)
    for bad, error, message in [
        (OWN.tolist(), TypeError, "expert_map is of type list"),
        (OWN.float(), TypeError, "expert_map is of type torch.float32"),
        (OWN * 2, ValueError, r"expert_map\[0\] is \[0, 8, 18\]"),
        (torch.arange(4)[None], ValueError, "lists 4 replicas"),
        (torch.stack([OWN, OWN]), ValueError, r"shape \[2, 6, 3\]"),
    ]:
        for use in (maps[0].set, buffer.new_expert_map):
            with pytest.raises(error, match=message):
                use(bad)
        with pytest.raises(error, match=message):
            buffer.dispatch(*batch, expert_map=bad, async_op=True)
    with pytest.raises(ValueError, match="from another buffer"):
        buffer.dispatch(*batch, expert_map=maps[1], async_op=True)
    with pytest.raises(ll_ep.Error, match="made with an expert_map"):
        local(SMALL, device)[0].dispatch(*batch, expert_map=OWN, async_op=True)
    assert_mapped(finish(buffers, send(buffers, everyones, maps)), everyones, MAPS[0])


def test_a_compiled_layer_follows_its_map(local, device, rng, monkeypatch):
    monkeypatch.undo()  # the compiler cannot trace the poisoning allocators
    torch.compiler.reset()
    (buffer,) = local(ALONE, device, expert_map=torch.arange(4)[:, None])
    with torch.inference_mode():
        own = buffer.new_expert_map(torch.arange(4)[:, None])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(batch):
        recv = buffer.dispatch(*batch, expert_map=own)
        return buffer.combine(answer(buffer, recv), recv)

    for _ in range(2):
        expert_map, batch = torch.from_numpy(rng.permutation(4))[:, None], tokens(ALONE, 5, rng)
        own.set(expert_map)
        assert_mapped([layer(tuple(batch.to(device)))], [batch], expert_map)


@pytest.mark.gpu
def test_a_graph_follows_its_maps_and_keeps_them(local, rng):
    buffers = local(SMALL, "cuda", expert_map=OWN)
    layers = [[buffer.new_expert_map(each) for buffer in buffers] for each in MAPS[:2]]
    everyones = [batch.to("cuda") for batch in batches(ROUTER, rng)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ll_ep.Error, match="new_expert_map"):
            send(buffers, everyones, [OWN] * 4)
        outputs = [finish(buffers, send(buffers, everyones, maps)) for maps in layers]
    for each in layers[1]:
        each.set(MAPS[2])
    del layers, each
    gc.collect()
    others = [buffer.new_expert_map(OWN) for buffer in buffers * 4]  # they would take freed memory
    graph.replay()
    assert_mapped(outputs[0], everyones, MAPS[0])
    assert_mapped(outputs[1], everyones, MAPS[2])
    del others
