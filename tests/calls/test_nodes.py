"""Ranks on several nodes: both routes, what they hand to the network, and their heaps."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graphs import Captured
from helpers import (
    IN_PLACE,
    NODES,
    QUANTS,
    RECIPES,
    RELAY,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    expected,
    ignore_reports,
    join,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
)
from processes import TRANSPORTS, check_ranks

import ll_ep
from ll_ep import reference
from ll_ep._abi import topology
from ll_ep._abi.constants import COMBINE, DISPATCH
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape
from ll_ep._calls import DEFERRED, Combine, CombineOptions
from ll_ep._cli.bench.volume import Volume
from ll_ep._testing.checks import Recipe, distinct

DEEPSEEK = {"num_experts": 256, "hidden": 7168, "top_k": 8, "max_tokens": 128}
BY_NODE = Recipe(reduce="node")
routes = pytest.mark.parametrize("route", ["direct", "relay"])


@pytest.fixture
def relayed(local, device):
    return lambda **options: local(NODES, device, **RELAY, in_place=IN_PLACE, **options)


def test_relays_keep_the_bits_of_every_format_and_layout(relayed, rng):
    buffers = relayed()
    for quant, layout in itertools.product(QUANTS, IN_PLACE):
        assert_round_trip(buffers, batches(NODES, rng), Recipe(quant, layout=layout))
    for recipe in RECIPES:
        assert_round_trip(buffers, batches(NODES, rng), recipe)


def test_node_sums(relayed, rng):
    buffers = relayed()
    for layout, quant, in_place in itertools.product(IN_PLACE, [None, "fp8"], [False, True]):
        recipe = Recipe(
            "fp8", layout=layout, reduce="node", combine_quant=quant, combine_input=in_place
        )
        assert_round_trip(buffers, batches(NODES, rng), recipe)
    for counts in ([0] * 7, [0, 0, 0, 0, 0, 0, 1]):
        assert_round_trip(buffers, batches(NODES, rng, counts), BY_NODE)


@routes
def test_any_routing_fits(local, device, rng, route):
    """Crowding one rank overflows its staging."""
    buffers = local(NODES, device, ranks_per_node=3, route=route, in_place=IN_PLACE)
    ways = [Recipe(), Recipe(combine_quant="fp8"), Recipe(layout="packed", combine_input=True)]
    for experts, how in itertools.product([[0, 1, 2, 3], [9, 9, 16, 22], [27, 26, 25, 24]], ways):
        assert_round_trip(buffers, crowded(NODES, rng, experts), how)


@pytest.mark.parametrize(("route", "puts"), [("direct", 6 + 6), ("relay", 3 + 6)])
def test_each_kind_of_row_can_overflow_staging(local, device, rng, route, puts):
    shape = Shape(world_size=8, num_experts=8, hidden=512, top_k=1, max_tokens=8)
    buffers = local(shape, device, ranks_per_node=2, route=route)
    for quant, reduce in [(None, "exact"), ("fp8", "exact"), (None, "local"), ("block12", "local")]:
        before = buffers[3].traffic().messages
        assert_round_trip(
            buffers, crowded(shape, rng, [3]), Recipe(reduce=reduce, combine_quant=quant)
        )
        assert buffers[3].traffic().messages - before == 2 * puts


@routes
def test_more_tokens_than_one_tile(local, device, rng, route):
    shape = dataclasses.replace(NODES, max_tokens=300)
    buffers = local(shape, device, ranks_per_node=3, route=route, in_place=IN_PLACE)
    counts = [300, 128, 129, 0, 257, 1, 256]
    for how in ("fp8", BY_NODE if route == "relay" else Recipe(layout="rank")):
        assert_round_trip(buffers, batches(shape, rng, counts), how)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "node"), [(3, 1), (6, 4), (134, 8)])
def test_other_nodes(local, device, rng, world, node):
    shape = Shape(world, num_experts=67, hidden=72, top_k=9, max_tokens=3)
    buffers = local(shape, device, ranks_per_node=node, route="relay")
    for how in (None, BY_NODE, Recipe("fp8", reduce="local")):
        assert_round_trip(buffers, batches(shape, rng), how)


@routes
@pytest.mark.parametrize("kind", [DISPATCH, COMBINE])
def test_a_put_that_one_block_has_doubted_still_counts(local, device, rng, route, kind):
    """As if that block were about to give up when the signal came."""
    buffers = local(NODES, device, ranks_per_node=3, route=route, in_place=IN_PLACE, timeout=2)
    doubted = 2 << 32  # see csrc/sync/counters.h
    buffers[0]._comm.region("arrivals")[kind, 3:] = doubted
    for _ in range(4):  # the slots come round again
        assert_round_trip(buffers, batches(NODES, rng))
    assert not (buffers[0]._comm.region("arrivals")[kind] & doubted).any()


@routes
def test_within_one_node_its_sum_is_the_local_one(local, device, rng, route):
    buffers, everyones = local(SMALL, device, route=route, ranks_per_node=8), batches(SMALL, rng)
    by_node, by_rank = (round_trip(buffers, everyones, Recipe(reduce=r)) for r in ("node", "local"))
    for buffer, first, second in zip(buffers, by_node, by_rank, strict=True):
        assert_same_bits(first, second)
        assert buffer.traffic() == ll_ep.Traffic(messages=0, bytes=0)


@pytest.mark.parametrize(
    ("route", "reduce"),
    [("direct", "exact"), ("relay", "exact"), ("relay", "local"), ("relay", "node")],
)
def test_traffic_is_what_the_routing_needs_and_no_more(local, device, rng, route, reduce):
    buffers = local(NODES, device, ranks_per_node=3, route=route, in_place=IN_PLACE)
    recipe, everyones = Recipe("fp8", reduce=reduce), batches(NODES, rng)
    for batch in everyones:
        keys = torch.from_numpy(rng.random((len(batch.x), NODES.num_experts)))
        batch.topk_idx.copy_(keys.argsort(1)[:, : NODES.top_k])
    for _ in range(5):  # from the third on, a send needs credit
        assert_round_trip(buffers, everyones, recipe)
    volume = Volume(NODES, [batch.topk_idx for batch in everyones], recipe)
    puts = torch.cat(list(volume.puts(3, route == "relay").values()), 1)
    for buffer, sizes in zip(buffers, puts, strict=True):
        signals, filled = int((sizes >= 0).sum()), sizes[sizes > 0]
        needed = (signals + len(filled), 8 * signals + int(filled.sum()))
        assert buffer.traffic() == ll_ep.Traffic(*(5 * each for each in needed))
    for buffer in buffers:
        buffer.reset()
        assert buffer.traffic().messages == 0


@pytest.mark.parametrize(("world", "tokens"), [(16, 1), (16, 128), (64, 1), (64, 8)])
def test_a_token_crosses_once_for_each_node(rng, world, tokens):
    shape = Shape(world, **DEEPSEEK)
    routing = torch.from_numpy(rng.random((world, tokens, 256)).argsort(2)[..., :8])
    puts = Volume(shape, list(routing), Recipe("fp8", reduce="node")).puts(8, relays=True)
    nodes = reference.nodes_of(routing // (256 // world), torch.arange(world)[:, None, None], 8)
    crossings = (nodes[..., None] == torch.arange(world // 8)).any(2).sum()
    rows = crossings * (7168 + 4 * 56 + 2 * 7168)
    assert all(((table >= 0).sum(1) == world // 8 - 1).all() for table in puts.values())
    # Each node gets the heads of its 8 manifests, however few rows it has. The rest is padding.
    head = HeapLayout(shape, topology.relayed(8)).manifest["entries"].offset
    heads = world * (world // 8 - 1) * 8 * head
    total = sum(table.clamp(min=0).sum() for table in puts.values())
    assert head < 256 and rows <= total - heads <= 1.01 * rows


@pytest.mark.parametrize("options", [{}, {"route": "direct"}, {"route": "relay"}], ids=str)
def test_the_heap_of_64_ranks(options):
    assert ll_ep.Buffer.heap_bytes(64, **DEEPSEEK, ranks_per_node=8, **options) <= 400e6


@routes
def test_two_batches_in_turn_need_no_message_for_credit(local, device, rng, route):
    buffers = local(NODES, device, ranks_per_node=3, route=route, in_place=IN_PLACE)
    everyones = batches(NODES, rng)
    round_trip(buffers, everyones)
    once = [buffer.traffic().messages for buffer in buffers]
    sent = [send_all(buffers, everyones) for _ in range(2)]
    for _ in range(3):
        returning = [return_all(buffers, wait_all(each)) for each in sent]
        sent = [wait_all(each) and send_all(buffers, everyones) for each in returning]
    for each in [return_all(buffers, wait_all(each)) for each in sent]:
        wait_all(each)
    assert [buffer.traffic().messages for buffer in buffers] == [9 * count for count in once]


def test_in_process_ranks_may_wait_one_after_another(relayed, rng):
    buffers, data = relayed(), [batches(NODES, rng) for _ in range(2)]
    for _ in range(3):
        sent = [send_all(buffers, everyones) for everyones in data]
        received = zip(*map(wait_all, zip(*sent, strict=True)), strict=True)
        returning = [return_all(buffers, each) for each in received]
        for rank in reversed(range(len(buffers))):
            for pending, everyones in zip(returning, data, strict=True):
                assert_same_bits(pending[rank].wait(), expected(everyones[rank]))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [Recipe(), Recipe("fp8", reduce="node", combine_quant="fp8")])
def test_relays_in_a_graph_between_eager_calls(local, rng, recipe):
    buffers = local(NODES, "cuda", **RELAY, in_place=IN_PLACE)
    graph = Captured(buffers, NODES, rng, count=8, quant=recipe)
    for _ in range(3):
        for buffer, (out, batch) in zip(buffers, graph.replay(), strict=True):
            assert_same_bits(out, recipe.expected(buffer, batch, distinct))
        assert_round_trip(buffers, batches(NODES, rng), BY_NODE)


def in_processes(group, device, transport, seed):
    rng = np.random.default_rng(seed)
    with join(group, SMALL, device, transport=transport, **RELAY) as buffer:
        for how in (None, BY_NODE, Recipe("fp8", layout="rank", reduce="node")) * 2:
            assert_round_trip([buffer], batches(SMALL, rng), how)


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_relays_between_processes(device, transport, seed):
    check_ranks(4, in_processes, device, transport, seed)


@pytest.mark.parametrize(
    ("field", "odd"),
    [("reduce", Recipe()), ("quant", Recipe(reduce="node", combine_quant="fp8"))],
)
def test_one_rank_that_disagrees_is_noticed_behind_its_relays(relayed, rng, field, odd):
    buffers = relayed()
    received = wait_all(send_all(buffers, batches(NODES, rng)))
    sent = return_all(buffers[:4], received[:4], BY_NODE) + return_all(
        buffers[4:5], received[4:5], odd
    )
    outputs = wait_all(sent + return_all(buffers[5:], received[5:], BY_NODE))
    assert all(out.isnan().all() for out in outputs)
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"different {field}"):
            buffer.check()
    assert_round_trip(buffers, batches(NODES, rng), BY_NODE)


def test_failed_experts_spoil_the_tokens_that_chose_their_rank(relayed, rng):
    buffers, everyones = relayed(), batches(NODES, rng, [8] * 7)
    received = wait_all(send_all(buffers, everyones))
    exchange = buffers[6]._exchange
    sent = return_all(buffers[:6], received[:6])
    failed = Combine(exchange, CombineOptions(), received[6]._handle, None, is_checked=True)
    for out, batch in zip(wait_all([*sent, failed.start(DEFERRED)]), everyones, strict=True):
        on_node = (batch.topk_idx >= NODES.experts_of(6).start).any(1, True)
        assert_same_bits(out, expected(batch).masked_fill(on_node, torch.nan))
    for buffer, batch in zip(buffers[:6], everyones, strict=False):
        if (batch.topk_idx >= NODES.experts_of(6).start).any():
            with pytest.raises(ll_ep.Error, match="its experts raised"):
                buffer.check()


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["", "D", "Dd", "DdC"])
def test_a_timeout_names_the_rank_at_fault(local, rng, monkeypatch, steps):
    """Rank 4 stops after so many halves. It is a relay too, so others miss more than its calls."""
    buffers = unguarded(local(NODES, "cpu", **RELAY, in_place=IN_PLACE, timeout=1))
    everyones = batches(NODES, rng, [8] * 7)
    ignore_reports(buffers, monkeypatch)

    def play(buffer):
        state = None
        for step in steps if buffer.rank == 4 else "DdCc" * 2:
            if step in "dc":
                state = state[0].wait()
            else:
                state = (
                    send_all([buffer], everyones) if step == "D" else return_all([buffer], [state])
                )
            if step == "c":
                right = expected(everyones[buffer.rank])
                assert_same_bits(state, right.masked_fill(state.isnan(), torch.nan))

    with ThreadPoolExecutor(len(buffers)) as pool:
        list(pool.map(play, buffers))
    monkeypatch.undo()
    for buffer in buffers[:4] + buffers[5:]:
        with pytest.raises(ll_ep.PeerTimeout) as info:
            buffer.check()
        assert info.value.ranks == [4]


def test_a_rank_sends_each_heartbeat_once(local, device, rng):
    """Each of its blocks waits for each of six peers, and all of those threads keep time."""
    buffer = unguarded(local(NODES, device, ranks_per_node=1, in_place=IN_PLACE, timeout=0.5))[0]
    sent = send_all([buffer], batches(NODES, rng))
    buffer.check()
    before = buffer.traffic().messages
    with pytest.raises(ll_ep.PeerTimeout):
        wait_all(sent)
        buffer.check()
    assert 6 * 2 <= buffer.traffic().messages - before <= 6 * 20


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"route": "rail"}, ValueError, "route='rail' is not supported"),
        ({"ranks_per_node": 0}, ValueError, "ranks_per_node=0 is out of range"),
        ({"ranks_per_node": 2.0}, TypeError, "ranks_per_node=2.0"),
        ({**RELAY, "on_timeout": "mask"}, ValueError, "dead relay"),
        ({"route": "relay", "unmapped": [1]}, ValueError, "ranks 0 and 2 also map"),
        ({**RELAY, "unmapped": [1]}, ValueError, "ranks 0 and 1 do not map"),
    ],
)
def test_refused_nodes(local, options, error, message):
    with pytest.raises(error, match=message):
        local(SMALL, "cpu", **options)


def test_the_heap_of_relays_depends_on_the_nodes(local):
    with pytest.raises(ValueError, match="pass ranks_per_node"):
        ll_ep.Buffer.heap_bytes(**vars(SMALL), staging=True, route="relay")
    assert ll_ep.Buffer.heap_bytes(**vars(SMALL), **RELAY) == local(SMALL, "cpu", **RELAY)[0].nbytes
