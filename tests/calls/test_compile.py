"""torch.compile and inference mode."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    ALONE,
    IN_PLACE,
    PAIR,
    RELAY,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    expected,
    join,
    launched_by,
    round_trip,
    tokens,
    wait_all,
)
from layers import batch_of, layer_for, whole_model
from processes import check_ranks

from ll_ep._testing.checks import Recipe, distinct, identity


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.undo()  # the compiler cannot trace the poisoning allocators
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(),
        Recipe("fp8", layout="packed", alignment=8, reduce="local", combine_input=True),
        Recipe("nvfp4", True, 2.5, layout="rank", combine_quant="fp8"),
    ],
    ids=["plain", "packed", "rank"],
)
def test_a_whole_layer_compiles_for_any_number_of_tokens(local, device, rng, recipe):
    (buffer,) = local(ALONE, device, in_place=IN_PLACE)

    @whole
    def layer(arguments):
        recv = buffer.dispatch(**arguments)
        y = answer(buffer, recv)
        y = buffer.combine_input(recv).copy_(y) if recipe.combine_input else y
        return buffer.combine(y, recv, **recipe.combine_arguments()), recv.counts

    for count in (8, 3, 5):
        batch = tokens(ALONE, count, rng)
        with torch.inference_mode():
            out, counts = layer(recipe.dispatch_arguments(batch, device))
        assert_same_bits(out, recipe.expected(buffer, batch, distinct))
        assert counts.tolist() == [int((batch.topk_idx == e).any(1).sum()) for e in range(4)]


@pytest.mark.parametrize(
    ("recipe", "async_op"),
    [
        (Recipe(layout="packed", alignment=8), False),
        (Recipe("fp8", True, layout="dense"), True),
    ],
    ids=["packed", "dense"],
)
def test_a_batch_with_a_bound_compiles_whole(local, device, rng, recipe, async_op):
    (buffer,) = local(ALONE, device)

    @whole
    def layer(arguments, bound):
        recv = buffer.dispatch_any(**arguments, bound=bound, async_op=async_op)
        recv = recv.wait() if async_op else recv
        out = buffer.combine(answer(buffer, recv), recv, async_op=async_op)
        return out.wait() if async_op else out, recv.src_token

    with torch._dynamo.config.patch(recompile_limit=4):  # so bounds share their graphs
        for count, bound in ((5, 8), (21, 30), (33, 40), (9, 50), (40, 41), (2, 60)):
            batch = tokens(ALONE, count, rng)
            out, sources = layer(recipe.dispatch_arguments(batch, device), bound)
            assert_same_bits(out, recipe.expected(buffer, batch, distinct))
            assert len(sources) >= bound


@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_one_scale_for_each_token_compiles(local, device, rng, layout):
    (buffer,), (x, ids, weights) = local(ALONE, device), tokens(ALONE, 8, rng).to(device)
    scales = x.float().abs().amax(1, keepdim=True) / 448
    pair = ((x / scales).to(torch.float8_e4m3fn), scales)

    def layer(pair):
        recv = buffer.dispatch(pair, ids, weights, layout=layout)
        return buffer.combine(answer(buffer, recv), recv)

    assert_same_bits(whole(layer)(pair), layer(pair))


def test_a_compiled_call_launches_what_an_eager_one_does(local, device, rng, monkeypatch):
    (buffer,), batch = local(ALONE, device), tokens(ALONE, 8, rng).to(device)
    names = launched_by(buffer, monkeypatch)

    def layer(x, ids, weights):
        recv = buffer.dispatch(x, ids, weights)
        return buffer.combine(recv.x, recv)

    assert_same_bits(whole(layer)(*batch), layer(*batch))
    assert names == ["dispatch_whole", "combine_whole"] * 2


@pytest.mark.slow
def test_node_sums_compile(local, rng):
    buffers, recipe = local(SMALL, "cpu", **RELAY), Recipe(reduce="node")

    @whole
    def layer(everyones):
        sent = [b.dispatch(*everyones[b.rank], async_op=True) for b in buffers]
        pairs = zip(buffers, wait_all(sent), strict=True)
        return wait_all([b.combine(r.x, r, reduce="node", async_op=True) for b, r in pairs])

    everyones = batches(SMALL, rng)
    for buffer, out in zip(buffers, layer(everyones), strict=True):
        assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], identity))


@pytest.mark.slow
def test_inductor_keeps_overlapped_and_unused_calls_in_order(local, device, rng):
    buffers = local(SMALL, device)

    def layer(first, second):
        wait_all([b.dispatch(*second[b.rank], async_op=True) for b in buffers])
        sent = [
            [b.dispatch(*each[b.rank][:2], async_op=True) for b in buffers]
            for each in (first, second)
        ]
        returning = [
            b.combine(recv.x * 2, recv, each[b.rank][2] / 2, async_op=True)
            for pending, each in zip(sent, (first, second), strict=True)
            for b, recv in zip(buffers, wait_all(pending), strict=True)
        ]
        return wait_all(returning)

    compiled = whole(layer, "inductor")
    for _ in range(2):
        data = [batches(SMALL, rng, [8, 8, 3, 8]) for _ in range(2)]
        inputs = [[batch.to(device) for batch in everyones] for everyones in data]
        for out, batch in zip(compiled(*inputs), data[0] + data[1], strict=True):
            assert_same_bits(out, Recipe().expected(buffers[0], batch, identity))
    assert [buffer._comm.order.sent for buffer in buffers] == [[6, 4]] * 4


def test_results_of_other_sizes_have_another_key(local):
    """The compiler's cache on disk knows a buffer by its key, which starts with a count."""
    routes = [local(SMALL, "cpu", ranks_per_node=2, route=way)[0] for way in ("direct", "relay")]
    direct, relay = (buffer._exchange for buffer in routes)
    assert direct.layout.plan.nbytes != relay.layout.plan.nbytes
    assert direct.key.partition(" ")[2] != relay.key.partition(" ")[2]


def test_results_cross_into_and_out_of_compiled_code(local, device, rng):
    (buffer,), batch = local(ALONE, device, in_place=IN_PLACE), tokens(ALONE, 8, rng)
    dispatch = whole(lambda *given, out=None: buffer.dispatch(*given, quant="fp8", out=out))
    combine = whole(lambda y, recv, out: buffer.combine(y, recv, out=out))
    recv = dispatch(*batch.to(device))
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch, "fp8"))
    batch, rows = tokens(ALONE, 8, rng), recv.x
    recv = dispatch(*batch.to(device), out=(rows, recv.scales))
    assert recv.x is rows
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch, "fp8"))
    recv, out = buffer.dispatch(*batch.to(device)), torch.zeros_like(batch.x, device=device)
    combine(answer(buffer, recv), recv, out)
    assert_same_bits(out, expected(batch))
    with pytest.raises(ValueError, match="x has 9 tokens but max_tokens=8"):
        dispatch(*tokens(ALONE, 9, rng).to(device))


def compiled_beside_eager(group, device, seed):
    rng = np.random.default_rng(seed + group.rank())
    with join(group, PAIR, device) as buffer:

        def layer(batch):
            recv = buffer.dispatch(*batch, quant="fp8")
            return buffer.combine(answer(buffer, recv), recv)

        layer = whole(layer) if buffer.rank else layer
        for _ in range(3):
            batch = tokens(PAIR, 8, rng)
            assert_same_bits(layer(batch.to(device)), expected(batch, "fp8"))


@pytest.mark.slow
def test_one_rank_compiles_while_another_does_not(device, seed):
    check_ranks(2, compiled_beside_eager, device, seed, poisoned=False)


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs(local, rng):
    (buffer,) = local(ALONE, "cuda")

    def layer(x, ids, weights):
        recv = buffer.dispatch(x, ids, weights)
        return buffer.combine(recv.x.clone(), recv)

    compiled = whole(layer, "inductor", mode="reduce-overhead")
    for _ in range(6):
        batch = tokens(ALONE, 8, rng)
        with torch.inference_mode():
            out = compiled(*batch.to("cuda"))
        assert_same_bits(out, Recipe().expected(buffer, batch, identity))
    assert buffer._comm.order.sent[0] < 6  # the others were replays


def compiled_layers(group, device, seed):
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, device)
    with join(group, PAIR, device, timeout=100) as buffer:
        layer = layer_for(buffer, *model)
        twin = copy.deepcopy(layer)
        twin.experts.down.values.data *= 2
        both = whole(lambda *batch: (layer(*batch), twin(*batch)))
        for count in (8, 3 + 9 * group.rank(), 5):
            batch = batch_of(count, rng, PAIR.dtype, device)
            with torch.no_grad():
                for got, each in zip(both(*batch), (layer, twin), strict=True):
                    assert_same_bits(got, each(*batch))
        gradients = [
            torch.autograd.grad(each(*batch).sum(), layer.experts.up.values)[0]
            for each in (layer, torch.compile(layer, backend="aot_eager"))
        ]
        assert_same_bits(*gradients)


@pytest.mark.slow
def test_moe_compiles_without_breaks_and_still_trains(device, seed):
    check_ranks(2, compiled_layers, device, seed, poisoned=False, timeout=200)


@pytest.mark.gpu
@torch.no_grad()
def test_a_compiled_moe_is_replayed_and_follows_its_weights(local, seed, rng):
    (buffer,) = local(ALONE, "cuda")
    layer = layer_for(buffer, *whole_model(seed, ALONE.dtype, "cuda"))
    layer.shared = None
    compiled = whole(layer, "inductor", mode="reduce-overhead")
    for step in range(12):
        if step == 6:
            layer.load_state_dict({k: 2 * v for k, v in layer.state_dict().items()}, assign=True)
        batch = batch_of(8, rng, ALONE.dtype, "cuda")
        assert_same_bits(compiled(*batch).clone(), layer(*batch))
    assert buffer._comm.order.sent[0] <= 12 + 4


def test_a_buffer_serves_inside_and_outside_inference_mode(local, device, rng):
    recipe = Recipe("fp8", layout="rank", combine_input=True)
    with torch.inference_mode():
        buffers = local(SMALL, device, in_place=IN_PLACE)
    for inference in (True, False, True):
        everyones = batches(SMALL, rng)
        with torch.inference_mode(inference):
            outputs = round_trip(buffers, everyones, recipe)
        for out, batch in zip(outputs, everyones, strict=True):
            assert_same_bits(out, recipe.expected(buffers[0], batch, distinct))
