"""reduce="local" and "node": one sum, whether it is made at home, on the ranks or at relays."""

import dataclasses
import itertools

import pytest
import torch
from batch_trips import assert_batch_trip
from graphs import Captured
from helpers import (
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    ignore_reports,
    launched_by,
    return_all,
    round_trip,
    send_all,
    tokens,
    unguarded,
    wait_all,
    without,
)

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._calls import DEFERRED, Combine, CombineOptions
from ll_ep._testing.checks import Recipe, distinct

# Each rank holds a subtree of two odd runs, and rows end within a block.
TREE = Shape(world_size=8, num_experts=48, hidden=268, top_k=8, max_tokens=8)
RELAYED = {"ranks_per_node": 4, "route": "relay"}
MASKING = {"ranks_per_node": 4, "route": "direct", "on_timeout": "mask"}
LOCAL, NODE = Recipe(reduce="local"), Recipe(reduce="node")
NARROW = Recipe(reduce="node", combine_quant="block12")
routes = pytest.mark.parametrize("options", [RELAYED, MASKING], ids=["relay", "direct"])


def tree_sum(batch, shape=TREE, quant=None):
    how = {"reduce": "node", "num_experts": shape.num_experts, "combine_quant": quant}
    return reference.round_trip(*batch, distinct, **how)


@routes
def test_every_way_to_the_tree(local, device, rng, options):
    buffers = local(TREE, device, **options)
    ways = [("expert", "packed", "rank"), ("local", "node"), (None, "block12", "fp8")]
    for layout, reduce, quant in itertools.product(*ways):
        recipe = Recipe(layout=layout, reduce=reduce, combine_quant=quant)
        assert_round_trip(buffers, batches(TREE, rng), recipe)
    for experts in ([7] * 8, [42, 43, 44, 45, 46, 47, 42, 47], range(0, 48, 6), [-1] * 8):
        assert_round_trip(buffers, crowded(TREE, rng, list(experts)), NODE)


@routes
@pytest.mark.parametrize("layout", ["packed", "dense"])
def test_batches(local, device, rng, options, layout):
    buffers = local(TREE, device, **options)
    for how, bound in ((NODE, None), (NARROW, 20), (LOCAL, 8)):
        counts = rng.permutation([bound or 25, 0, *rng.integers(0, 9, 6)])
        recipe = dataclasses.replace(how, layout=layout)
        assert_batch_trip(buffers, batches(TREE, rng, counts), recipe, bound)


@routes
@pytest.mark.parametrize("quant", [None, "block12"])
def test_weights_that_come_late_give_the_same_bits(local, device, rng, options, quant):
    buffers, everyones = local(TREE, device, **options), batches(TREE, rng)
    received = wait_all(send_all(buffers, [b._replace(topk_weights=-b[2]) for b in everyones]))
    sent = []
    for buffer, recv, batch in zip(buffers, received, everyones, strict=True):
        y, weights = answer(buffer, recv), batch.topk_weights.to(device, copy=True)
        sent.append(buffer.combine(y, recv, weights, reduce="node", quant=quant, async_op=True))
        weights.zero_()
    for out, batch in zip(wait_all(sent), everyones, strict=True):
        assert_same_bits(out, tree_sum(batch, quant=quant))


def with_extremes(shape, rng):
    """Each token has another: what is not finite, what is huge or tiny, and what carries."""
    everyones = batches(shape, rng, [8] * shape.world_size)
    for x, _, weights in everyones:
        x[0, 0], x[1, -1], x[2], weights[3, 0] = torch.nan, -torch.inf, -0.0, torch.nan
        weights[4] *= 10.0 ** float(rng.uniform(30, 37))
        weights[5] *= 10.0 ** float(rng.uniform(-44, -27))
        x[6, ::8] *= 60
        weights[7] = 0
        weights[7, 0] = 1 - 2.0 ** -int(rng.integers(9, 18))
        x[7] = 1
    return everyones


@pytest.mark.parametrize("how", [NODE, NARROW])
def test_extremes(local, device, rng, how):
    buffers = local(TREE, device, **RELAYED)
    assert_round_trip(buffers, with_extremes(TREE, rng), how)


def test_each_earlier_sum_sends_fewer_bytes(local, device, rng):
    """Every token has two experts on each rank of the second node."""
    buffers, everyones = local(TREE, device, **RELAYED), crowded(TREE, rng, list(range(24, 48, 3)))
    received, sent = wait_all(send_all(buffers, everyones)), []
    for how in (Recipe(), LOCAL, NODE, NARROW):
        before = buffers[4].traffic().bytes
        wait_all(return_all(buffers, received, how))
        sent.append((buffers[4].traffic().bytes - before) // TREE.max_tokens // 128 * 128)
    assert sent == [8 * 640, 4 * 640, 640, 512]  # a row takes whole lines


@pytest.mark.parametrize("how", [LOCAL, NARROW])
def test_a_masked_rank_is_an_empty_subtree(local, device, rng, how):
    buffers, everyones = local(TREE, device, **MASKING), batches(TREE, rng)
    alive = [buffer for buffer in unguarded(buffers) if buffer.rank not in (2, 5)]
    for buffer, dead in itertools.product(alive, (2, 5)):
        buffer.mask(dead)
    for buffer, out in zip(alive, round_trip(alive, everyones, how), strict=True):
        left = without(everyones[buffer.rank], TREE, [2, 5])
        assert_same_bits(out, tree_sum(left, quant=how.combine_quant))


@routes
def test_a_missing_term_spoils_its_token_alone(local, device, rng, monkeypatch, options):
    buffers, everyones = local(TREE, device, **options), batches(TREE, rng, [8] * 8)
    ignore_reports(buffers, monkeypatch)
    for batch in everyones:
        batch.topk_idx[:6] %= 24
    everyones[0].topk_idx[0, 3:5] = 48
    received = wait_all(send_all(buffers, everyones))
    exchange, handle = buffers[7]._exchange, received[7]._handle
    failed = Combine(exchange, CombineOptions("node"), handle, None, is_checked=True)
    outputs = wait_all([*return_all(buffers[:7], received[:7], NODE), failed.start(DEFERRED)])
    for out, batch in zip(outputs, everyones, strict=True):
        is_spoilt = (batch.topk_idx >= 42).any(1, True)
        assert_same_bits(out, tree_sum(batch).masked_fill(is_spoilt, torch.nan))


@pytest.mark.parametrize(("field", "odd"), [("reduce", LOCAL), ("quant", NARROW)])
def test_ranks_must_agree_on_where_and_how_finely(local, device, rng, field, odd):
    buffers = local(TREE, device, **RELAYED)
    received = wait_all(send_all(buffers, batches(TREE, rng)))
    sent = return_all(buffers[:7], received[:7], NODE) + return_all(buffers[7:], received[7:], odd)
    assert all(out.isnan().all() for out in wait_all(sent))
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"different {field}"):
            buffer.check()
    assert_round_trip(buffers, batches(TREE, rng), NODE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "options", "kernel"),
    [
        (1, {}, "combine_receive_sums"),
        (3, {}, "combine_receive_leaves"),
        (4, {}, "combine_receive_sums"),
        (7, {"ranks_per_node": 4, "route": "relay"}, "combine_receive_leaves"),
        (8, {"ranks_per_node": 3, "route": "relay"}, "combine_receive_sums"),
        (16, {"ranks_per_node": 2, "route": "relay"}, "combine_receive_sums"),
    ],
)
def test_the_world_size_changes_no_bit(local, device, rng, monkeypatch, world, options, kernel):
    shape = dataclasses.replace(TREE, world_size=world)
    buffers, everyones = local(shape, device, **options), batches(shape, rng)
    launched = launched_by(buffers[0], monkeypatch)
    for how in (LOCAL, NODE, NARROW):
        for out, batch in zip(round_trip(buffers, everyones, how), everyones, strict=True):
            assert_same_bits(out, tree_sum(batch, quant=how.combine_quant))
    assert kernel in launched
    assert_round_trip(buffers, everyones, Recipe(layout="rank", reduce="node"))


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        Shape(4, num_experts=20, hidden=77, top_k=32, max_tokens=8, dtype=torch.float16),
        Shape(4, num_experts=4, hidden=1, top_k=5, max_tokens=8, dtype=torch.float32),
        Shape(4, num_experts=256, hidden=2056, top_k=9, max_tokens=8, dtype=torch.float32),
    ],
)
def test_other_dtypes_and_sizes(local, device, rng, shape):
    buffers = local(shape, device, ranks_per_node=2, route="relay")
    for how in (LOCAL, NODE, NARROW, Recipe(reduce="node", combine_quant="fp8")):
        assert_round_trip(buffers, batches(shape, rng), how)
        assert_round_trip(buffers, with_extremes(shape, rng), how)


@pytest.mark.slow
def test_the_bits_follow_an_expert_maps_placement(local, device, rng):
    shape = dataclasses.replace(TREE, world_size=4)
    expert_map = torch.from_numpy(rng.permutation(48)).view(24, 2)
    buffers = local(shape, device, expert_map=expert_map)
    everyones = [tokens(dataclasses.replace(shape, num_experts=24), 8, rng) for _ in buffers]
    for rank, out in enumerate(round_trip(buffers, everyones, NODE)):
        placed = reference.map_experts(everyones[rank].topk_idx, expert_map, rank)
        assert_same_bits(out, tree_sum(everyones[rank]._replace(topk_idx=placed)))


@pytest.mark.gpu
@pytest.mark.parametrize("how", [LOCAL, NODE, NARROW])
def test_a_models_shape_with_few_tokens_and_many(local, rng, how):
    """With many, a lane takes several blocks of a row."""
    shape = Shape(world_size=8, num_experts=256, hidden=7168, top_k=8, max_tokens=128)
    buffers = local(shape, "cuda", **RELAYED)
    for counts in ([1] * 8, [0, 40, 3, 0, 17, 0, 0, 9], [128] * 8):
        assert_round_trip(
            buffers, batches(shape, rng, counts), dataclasses.replace(how, layout="packed")
        )


@pytest.mark.gpu
@pytest.mark.parametrize("how", [NODE, NARROW])
def test_in_a_graph(local, rng, how):
    buffers = local(TREE, "cuda", **RELAYED)
    graph = Captured(buffers, TREE, rng, count=8, quant=how)
    for _ in range(3):
        for out, batch in graph.replay():
            assert_same_bits(out, tree_sum(batch, quant=how.combine_quant))
