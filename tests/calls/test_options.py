"""Formats, layouts, local sums, combine inputs, supplied outputs and expert maps."""

import dataclasses
import itertools

import pytest
import torch
from graphs import Captured
from helpers import (
    IN_PLACE,
    PAIR,
    QUANTS,
    RECIPES,
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    return_all,
    round_trip,
    send_all,
    tokens,
    wait_all,
)

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._testing.checks import Recipe, distinct

PLACEMENTS = [
    {"layout": "expert"},
    {"layout": "packed"},
    {"layout": "packed", "alignment": 16},
    {"layout": "rank"},
]
mappings = pytest.mark.parametrize("unmapped", [False, [1, 2]])
ODD = Shape(3, 8, 1131, 5, 50, torch.float16)


@mappings
@pytest.mark.parametrize("shape", [SMALL, ODD], ids=["small", "odd"])
def test_each_format_in_each_layout(local, device, rng, shape, unmapped):
    buffers = local(shape, device, unmapped=unmapped, in_place=IN_PLACE)
    for quant, placement in itertools.product(QUANTS, PLACEMENTS[:1] + PLACEMENTS[2:]):
        for prequantized in (False, True)[: 2 if quant else 1]:
            scale = float(rng.uniform(0.1, 9)) if quant == "nvfp4" and rng.random() < 0.7 else None
            recipe = Recipe(quant, prequantized, scale, **placement)
            assert_round_trip(buffers, batches(shape, rng), recipe)


@mappings
@pytest.mark.parametrize(
    ("shape", "on_timeout"),
    [(SMALL, "raise"), (SMALL, "mask"), (ODD, "raise")],
    ids=["small", "mask", "odd"],
)
def test_each_way_to_combine(local, device, rng, shape, on_timeout, unmapped):
    buffers = local(shape, device, unmapped=unmapped, in_place=IN_PLACE, on_timeout=on_timeout)
    choices = [PLACEMENTS, ("exact", "local"), (None, "fp8"), (False, True)]
    for placement, reduce, quant, pulled in itertools.product(*choices):
        recipe = Recipe(**placement, reduce=reduce, combine_quant=quant, combine_input=pulled)
        assert_round_trip(buffers, batches(shape, rng), recipe)


@mappings
def test_rank_layout_needs_no_room_in_the_heap(local, device, rng, unmapped):
    buffers = local(SMALL, device, unmapped=unmapped)
    for quant in QUANTS:
        assert_round_trip(buffers, batches(SMALL, rng), Recipe(quant, layout="rank"))


@pytest.mark.parametrize(("quant", "placement"), [(q, p) for q in QUANTS for p in PLACEMENTS[::3]])
def test_dequantize_matches_the_reference(local, device, rng, quant, placement):
    buffers, everyones = local(ODD, device, in_place=IN_PLACE), batches(ODD, rng)
    recipe = Recipe(quant, global_scale=3.7 if quant == "nvfp4" else None, **placement)
    for out, batch in zip(round_trip(buffers, everyones, recipe), everyones, strict=True):
        assert_same_bits(out, recipe.expected(buffers[0], batch, distinct))


def test_a_pair_passes_through_whatever_its_bits(local, device, rng):
    (buffer,) = local(dataclasses.replace(PAIR, world_size=1), device)
    ids = torch.tensor([[2, -1]] * 8, device=device)
    for quant in QUANTS[1:]:
        pair = [
            torch.from_numpy(rng.integers(0, 256, part.view(torch.uint8).shape, "uint8"))
            .to(device)
            .view(part.dtype)
            for part in reference.quantize(torch.ones(8, 256), quant)
        ]
        recv = buffer.dispatch(tuple(pair), ids, layout="rank")  # the dtypes name the format
        for got, sent in zip((recv.x, recv.scales), pair, strict=True):
            assert torch.equal(got.view(torch.uint8), sent.view(torch.uint8))


def test_scales_lie_as_gemms_read_them(local, device, rng):
    buffers, everyones = local(ODD, device, in_place=IN_PLACE), batches(ODD, rng, [50] * 3)
    everyones = [batch._replace(topk_idx=torch.ones_like(batch.topk_idx)) for batch in everyones]
    x = torch.cat([batch.x for batch in everyones])
    scales = wait_all(send_all(buffers, everyones, "fp8_ue8m0"))[0].scales
    assert (scales.shape, scales.stride(), scales.dtype) == (
        (3, 150, 3),
        (450, 1, 150),
        torch.int32,
    )
    powers = reference.quantize(x, "fp8_pow2")[1]
    assert (scales[1, :, 1].cpu() >> 16 & 255).tolist() == (powers[:, 6].log2() + 127).tolist()
    tiles = wait_all(send_all(buffers, everyones, "nvfp4"))[0].scales.view(torch.uint8).cpu()
    assert tiles.shape == (3, 2, 18, 32, 4, 4) and tiles.is_contiguous()
    by_row = reference.quantize(x, "nvfp4")[1].view(torch.uint8)
    for row, group in itertools.product((0, 33, 127, 149), (0, 5, 70)):
        tile = tiles[1, row // 128, group // 4]
        assert tile[row % 32, row % 128 // 32, group % 4] == by_row[row, group]


@pytest.mark.parametrize("alignment", [1, 8, 256])
def test_packed_results_feed_a_grouped_gemm(local, device, rng, alignment):
    buffers, everyones = local(SMALL, device), batches(SMALL, rng)
    recv = wait_all(send_all(buffers, everyones, Recipe(layout="packed", alignment=alignment)))[0]
    counts, ends = recv.counts.tolist(), recv.offsets.tolist()
    assert ends == list(itertools.accumulate(-(-n // alignment) * alignment for n in counts))
    weights = torch.from_numpy(rng.standard_normal((3, 16, 384))).to(device, torch.bfloat16)
    products = torch._grouped_mm(recv.x, weights.mT, recv.offsets).cpu()
    ids = [-1] * len(recv.x)
    for expert, start, count in zip(range(3), [0, *ends], counts, strict=False):
        ids[start : start + count] = [expert] * count
        rows = reference.dispatch(*zip(*(batch[:2] for batch in everyones), strict=True), expert).x
        exact = rows.double() @ weights[expert].double().cpu().T
        errors = (products[start : start + count] - exact).norm(dim=1)
        assert (errors <= 2**-7 * exact.norm(dim=1)).all()
    assert recv.expert_ids.tolist() == ids


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("quant", [None, "fp8", "mxfp8"])
def test_outputs_supplied_by_the_caller(local, device, rng, placement, quant):
    (buffer,) = local(dataclasses.replace(PAIR, world_size=1), device, in_place="rank")
    recipe, batch = Recipe(quant, **placement), tokens(PAIR, 8, rng)
    model = buffer.dispatch(**recipe.dispatch_arguments(tokens(PAIR, 0, rng), device))
    out = torch.empty_like(model.x)
    out = (out, torch.empty_like(model.scales)) if quant else out
    recv = buffer.dispatch(**recipe.dispatch_arguments(batch, device), out=out)
    assert recv.x is (out[0] if quant else out) and recv.scales is (out[1] if quant else None)
    assert_same_bits(
        buffer.combine(answer(buffer, recv), recv), recipe.expected(buffer, batch, distinct)
    )


@mappings
def test_supplied_outputs_with_async_calls(local, device, rng, unmapped):
    buffers, everyones = local(SMALL, device, unmapped=unmapped), batches(SMALL, rng)
    outs = [
        (recv.x, recv.scales) for recv in wait_all(send_all(buffers, batches(SMALL, rng), "fp8"))
    ]
    calls = zip(buffers, everyones, outs, strict=True)
    sent = [
        b.dispatch(*batch.to(device), quant="fp8", out=out, async_op=True)
        for b, batch, out in calls
    ]
    assert sent[0].wait().x is outs[0][0]
    for out, batch in zip(wait_all(return_all(buffers, wait_all(sent))), everyones, strict=True):
        assert_same_bits(out, expected(batch, "fp8"))


@pytest.mark.gpu
@mappings
def test_supplied_outputs_in_a_graph(local, rng, unmapped):
    buffers = local(SMALL, "cuda", unmapped=unmapped)
    statics = [batch.to("cuda") for batch in batches(SMALL, rng, [8] * 4)]
    outs = [(recv.x, recv.scales) for recv in wait_all(send_all(buffers, statics, "fp8"))]
    graph, calls = torch.cuda.CUDAGraph(), list(zip(buffers, statics, outs, strict=True))
    with torch.cuda.graph(graph):
        sent = [b.dispatch(*batch, quant="fp8", out=out, async_op=True) for b, batch, out in calls]
        outputs = wait_all(return_all(buffers, wait_all(sent)))
    assert all(pending.wait().x is out[0] for pending, out in zip(sent, outs, strict=True))
    for _ in range(3):
        everyones = batches(SMALL, rng, [8] * 4)
        for static, tensor in zip(sum(statics, ()), sum(everyones, ()), strict=True):
            static.copy_(tensor)
        graph.replay()
        for out, batch in zip(outputs, everyones, strict=True):
            assert_same_bits(out, expected(batch, "fp8"))


def test_a_supplied_output_needs_the_padding_of_its_last_row(local, rng):
    buffers, recipe = local(ODD, "cpu", in_place=IN_PLACE), Recipe("nvfp4", layout="rank")
    recv = wait_all(send_all(buffers, batches(ODD, rng), recipe))[0]
    tight = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in (recv.x, recv.scales)]
    arguments = recipe.dispatch_arguments(tokens(ODD, 1, rng), "cpu")
    with pytest.raises(ValueError, match="padding of its last row"):
        buffers[0].dispatch(**arguments, out=tuple(tight), async_op=True)


def test_bad_options(local, device, rng):
    (buffer,) = local(dataclasses.replace(PAIR, world_size=1), device)
    batch = tokens(PAIR, 8, rng).to(device)
    data, scales = reference.quantize(batch.x)
    recv, by_rank = buffer.dispatch(*batch, quant="fp8"), buffer.dispatch(*batch, layout="rank")
    one = torch.ones(1, device=device)
    for arguments, error, message in [
        ({"layout": "token"}, ValueError, "layout='token'"),
        ({"layout": "packed", "alignment": 3}, ValueError, "alignment=3"),
        ({"alignment": 8}, ValueError, 'for layout="packed"'),
        ({"global_scale": one}, ValueError, 'for quant="nvfp4"'),
        ({"quant": "nvfp4", "global_scale": 2.0}, TypeError, "global_scale is a float"),
        ({"quant": "nvfp4", "global_scale": one.repeat(2)}, ValueError, "one value"),
        ({"x": (data, scales.half())}, TypeError, "no known format"),
        ({"x": (data, scales.repeat(1, 2))}, ValueError, r"x\[1\] has shape \[8, 4\]"),
        ({"x": (data, scales), "quant": "nvfp4"}, TypeError, r"x\[0\] has dtype"),
        ({"out": recv.x}, TypeError, "out has dtype"),
        ({"quant": "fp8", "out": recv.x}, TypeError, r"pass \(data, scales\)"),
        ({"quant": "fp8", "out": (recv.x, recv.scales.contiguous())}, ValueError, "strides"),
    ]:
        with pytest.raises(error, match=message):
            buffer.dispatch(**batch._asdict() | arguments)
    for result, arguments, message in [
        (recv, {"reduce": "fast"}, "reduce='fast'"),
        (recv, {"quant": "nvfp4"}, "quant='nvfp4'"),
        (recv, {"quant": "block12"}, 'reduce="local" or "node"'),
        (by_rank, {"topk_weights": batch[2]}, "give them to dispatch"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.combine(result.dequantize(), result, **arguments)
    with pytest.raises(ll_ep.Error, match="in_place='expert'"):
        buffer.combine_input(recv)
    assert_round_trip([buffer], [tokens(PAIR, 8, rng)])


@pytest.mark.parametrize(
    ("field", "recipe"),
    [
        ("quant", Recipe("mxfp8")),
        ("layout", Recipe(layout="rank")),
        ("reduce", Recipe(reduce="local")),
        ("quant", Recipe(combine_quant="fp8")),
    ],
)
@mappings
def test_ranks_that_differ_in_an_option(local, device, rng, monkeypatch, field, recipe, unmapped):
    buffers = local(SMALL, device, unmapped=unmapped, in_place=IN_PLACE)
    everyones = batches(SMALL, rng, [8] * 4)
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        recv = wait_all(send_all(buffers[:2], everyones, recipe) + send_all(buffers[2:], everyones))
        sent = return_all(buffers[:2], recv[:2], recipe) + return_all(buffers[2:], recv[2:])
        assert all(out.isnan().all() for out in wait_all(sent))
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"different {field}"):
            buffer.check()


@pytest.mark.gpu
@mappings
def test_options_in_graphs_between_eager_calls(local, rng, unmapped):
    buffers = local(SMALL, "cuda", unmapped=unmapped, in_place=IN_PLACE)
    graphs = [Captured(buffers, SMALL, rng, 8, recipe, trips=3) for recipe in RECIPES]
    for choice in rng.permutation(15) % 5:
        for out, batch in graphs[choice].replay():
            assert_same_bits(out, RECIPES[choice].expected(buffers[0], batch, distinct))
        assert_round_trip(buffers, batches(SMALL, rng), RECIPES[rng.integers(5)])


def test_a_limit_on_multiprocessors_bounds_every_grid(local, device, rng, monkeypatch):
    buffers, grids = local(SMALL, device, max_sms=3, unmapped=[1, 2]), set()

    def spy(kernel):
        return lambda blocks, *rest: grids.add((blocks, rest[2])) or kernel(blocks, *rest)

    for kernels in buffers[0]._exchange.kernels.by_name:
        for name, kernel in kernels.items():
            monkeypatch.setitem(kernels, name, spy(kernel))
    assert_round_trip(buffers, batches(SMALL, rng, [8] * 4), "fp8")
    # A kernel that started early would hold further multiprocessors.
    assert max(grids) == ((3, False) if device == "cuda" else (1, True))


# Six ids on ten experts. Id 0 is hot and has three replicas.
MAPS = torch.tensor(
    [
        [[0, 4, 9], [1, -1, -1], [2, 7, -1], [3, -1, -1], [5, -1, -1], [6, 8, -1]],
        [[9, -1, -1], [8, 0, 1], [7, -1, -1], [6, 2, -1], [5, 3, -1], [4, -1, -1]],
    ]
)
ROUTER = dataclasses.replace(SMALL, num_experts=6)


def assert_mapped(pairs, expert_map):
    for rank, (out, batch) in enumerate(pairs):
        physical = reference.map_experts(batch.topk_idx, expert_map, rank)
        assert_same_bits(out, expected(batch._replace(topk_idx=physical)))


@mappings
def test_an_expert_map_can_change_between_calls_and_replays(local, device, rng, unmapped):
    buffers = local(SMALL, device, expert_map=MAPS[0], unmapped=unmapped)
    graph = Captured(buffers, ROUTER, rng, count=8) if device == "cuda" else None
    for turn, expert_map in enumerate([*MAPS, MAPS[0].to(device).int()]):
        for buffer in buffers if turn else []:
            buffer.set_expert_map(expert_map)
        everyones = batches(ROUTER, rng)
        assert_mapped(zip(round_trip(buffers, everyones), everyones, strict=True), expert_map.cpu())
        if graph:
            assert_mapped(graph.replay(), expert_map.cpu())


def test_replicas_share_a_hot_expert_evenly(local, device, rng):
    buffers = local(SMALL, device, expert_map=MAPS[0])
    hot = [b._replace(topk_idx=b.topk_idx * 0) for b in batches(SMALL, rng, [6] * 4)]
    counts = torch.cat([recv.counts for recv in wait_all(send_all(buffers, hot))])
    assert counts.tolist() == [8, 0, 0, 0, 8, 0, 0, 0, 0, 8]
    hot[0].topk_idx[2, 1] = 6
    send_all(buffers, hot)
    with pytest.raises(ll_ep.RoutingError, match=r"token 2 to expert 6.*expert_map"):
        buffers[0].check()


@pytest.mark.slow
def test_replicas_behind_relays(local, rng):
    buffers, everyones = local(SMALL, "cpu", expert_map=MAPS[0], **RELAY), batches(SMALL, rng)
    everyones = [batch._replace(topk_idx=batch.topk_idx.clamp(max=5)) for batch in everyones]
    for rank, out in enumerate(round_trip(buffers, everyones)):
        ids = reference.map_experts(everyones[rank].topk_idx, MAPS[0], rank)
        assert_same_bits(out, expected(everyones[rank]._replace(topk_idx=ids)))


def test_bad_expert_maps(local):
    buffer = local(SMALL, "cpu", expert_map=MAPS[0])[0]
    for expert_map, error, message in [
        (MAPS[0].tolist(), TypeError, "of type list"),
        (MAPS[0][:, 0], ValueError, r"shape \[6\]"),
        (torch.tensor([[0, 1, 2, 3]]), ValueError, r"\[0\] lists 4 replicas, .* room for 3"),
        (MAPS[0] * 2, ValueError, r"expert_map\[0\] is \[0, 8, 18\]"),
        (MAPS[0].flip(1), ValueError, r"expert_map\[1\] is \[-1, -1, 1\]"),
    ]:
        with pytest.raises(error, match=message):
            buffer.set_expert_map(expert_map)
    with pytest.raises(ll_ep.Error, match="made with an expert_map"):
        local(SMALL, "cpu")[0].set_expert_map(MAPS[0])
