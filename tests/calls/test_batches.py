"""Dispatch and combine of any number of tokens, in rounds."""

import dataclasses

import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip, assert_received, return_batches, send_batches
from helpers import (
    ALONE,
    IN_PLACE,
    NODES,
    PAIR,
    QUANTS,
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    wait_all,
)
from processes import TRANSPORTS, check_ranks

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._testing.checks import Recipe, distinct

DENSE = Recipe(layout="dense")
WAYS = [
    *(Recipe(quant, layout=layout) for quant in QUANTS for layout in ("packed", "dense")),
    Recipe("fp8", prequantized=True, layout="packed", alignment=16, reduce="local"),
    Recipe("nvfp4", global_scale=0.3, layout="packed", alignment=256, combine_quant="fp8"),
    Recipe("mxfp8", prequantized=True, layout="dense", combine_quant="fp8"),
]
NETWORKS = {
    "mapped": (SMALL, {}),
    "puts": (SMALL, {"unmapped": [1], "in_place": IN_PLACE}),
    "relays": (NODES, {**RELAY, "in_place": IN_PLACE}),
}


def uneven(shape, rng, most=37):
    counts = rng.integers(0, most + 1, shape.world_size)
    counts[rng.permutation(shape.world_size)[:2]] = [most, 0][: shape.world_size]
    return batches(shape, rng, counts)


@pytest.fixture(params=NETWORKS)
def ranks(request, local, device):
    shape, options = NETWORKS[request.param]
    return shape, local(shape, device, **options)


@pytest.mark.parametrize(("most", "bound"), [(37, None), (37, 50), (5, 6), (0, None), (0, 0)])
def test_every_way(ranks, rng, most, bound):
    shape, buffers = ranks
    by_node = [Recipe("fp8", layout=name, reduce="node") for name in ("packed", "dense")]
    for how in [*WAYS, *by_node * (shape == NODES)]:
        assert_batch_trip(buffers, uneven(shape, rng, most), how, bound)
    assert_round_trip(buffers, batches(shape, rng))  # decoding goes on in the same buffer


def test_routing_that_crowds_one_rank(ranks, rng):
    shape, buffers = ranks
    ids = torch.arange(3, 3 + shape.top_k).repeat(30, 1)
    everyones = [b._replace(topk_idx=ids) for b in batches(shape, rng, [30] * shape.world_size)]
    for bound in (None, 30):
        assert_batch_trip(buffers, everyones, bound=bound)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(world_size=5, num_experts=3, hidden=33, top_k=2, max_tokens=1, dtype=torch.half),
        pytest.param(Shape(2, 140, 72, 3, 70, torch.float32), marks=pytest.mark.slow),
    ],
    ids=["ranks without experts", "many experts"],
)
def test_odd_shapes(local, device, rng, shape):
    buffers = local(shape, device)
    for how in WAYS:
        for bound in (None, 3 * shape.max_tokens + 1):
            assert_batch_trip(buffers, uneven(shape, rng, 3 * shape.max_tokens + 1), how, bound)


@pytest.mark.slow
def test_a_prefill_on_a_small_heap(local, device, rng):
    buffers = local(dataclasses.replace(PAIR, max_tokens=512), device)
    everyones = batches(PAIR, rng, [65536, 3])
    outputs = wait_all(return_batches(buffers, wait_all(send_batches(buffers, everyones))))
    for out, batch in zip(outputs, everyones, strict=True):
        assert_same_bits(out, expected(batch))
    assert buffers[0].nbytes < everyones[0].x.nbytes / 10


def test_the_number_of_rounds_changes_no_bit(local, device, rng):
    everyones, results = uneven(SMALL, rng, 100), []
    for size in (1, 8, 33, 128):
        buffers = local(dataclasses.replace(SMALL, max_tokens=size), device, max_send_sms=size)
        received = assert_batch_trip(buffers, everyones)
        results.append([recv.x for recv in received])
    for other in results[1:]:
        for got, wanted in zip(other, results[0], strict=True):
            assert_same_bits(got, wanted)


def test_replicas_take_turns_over_the_whole_batch(local, device, rng):
    table = torch.tensor([[0, 4, 9], [7, -1, -1], [3, 5, -1]])
    buffers = local(SMALL, device, expert_map=table)
    everyones = [b._replace(topk_idx=b.topk_idx.clamp(max=2)) for b in uneven(SMALL, rng)]
    mapped = [
        batch._replace(topk_idx=reference.map_experts(batch.topk_idx, table, rank))
        for rank, batch in enumerate(everyones)
    ]
    received = wait_all(send_batches(buffers, everyones))
    for buffer in buffers:
        buffer.set_expert_map(table.flip(0))  # the earlier routing stays
    for results in (received, again(buffers, everyones, received)):
        for buffer, recv in zip(buffers, results, strict=True):
            assert_received(buffer, recv, mapped)


def again(buffers, everyones, received, **options):
    triples = zip(buffers, everyones, received, strict=True)
    return wait_all(
        [b.dispatch_again(t.x.to(b.device), r, **options, async_op=True) for b, t, r in triples]
    )


@pytest.mark.parametrize(("most", "bound"), [(37, None), (5, 6)])
@pytest.mark.parametrize("layout", ["packed", "dense"])
def test_other_rows_go_the_same_way(ranks, rng, layout, most, bound):
    shape, buffers = ranks
    everyones, alignment = uneven(shape, rng, most), 4 if layout == "packed" else 1
    how = Recipe("fp8", layout=layout, alignment=alignment)
    received = assert_batch_trip(
        buffers, everyones, Recipe(None, layout=layout, alignment=alignment), bound
    )
    assert_batch_trip(buffers, uneven(shape, rng))  # as another layer would
    others = [batch._replace(x=torch.randn_like(batch.x)) for batch in everyones]
    repeated = again(buffers, others, received, quant="fp8")
    outputs = wait_all(return_batches(buffers, repeated))
    for buffer, recv, out in zip(buffers, repeated, outputs, strict=True):
        assert len(recv.x) == len(received[buffer.rank].x)
        assert_received(buffer, recv, others, how)
        assert_same_bits(out, how.expected(buffer, others[buffer.rank], distinct))


@pytest.mark.parametrize("layout", ["packed", "dense"])
def test_values_come_home_to_their_choices(ranks, rng, layout):
    shape, buffers = ranks
    everyones = uneven(shape, rng)
    received = assert_batch_trip(buffers, everyones, Recipe(layout=layout), bound=40)

    def value(rank, token, expert):
        return ((rank * 100 + token) * 100 + expert + 1).float() / 7

    sent = []
    for buffer, recv in zip(buffers, received, strict=True):
        ids = recv.expert_ids[:, None] if layout == "packed" else recv.topk_idx
        origin = (recv.src_rank[:, None], recv.src_token[:, None])
        values = value(*origin, ids + buffer.local_experts.start).where(ids >= 0, torch.nan)
        sent.append(buffer.combine_weights(values.squeeze(1), recv, async_op=True))
    for rank, (home, batch) in enumerate(zip(wait_all(sent), everyones, strict=True)):
        ids = batch.topk_idx.to(home.device)
        tokens = torch.arange(len(ids), device=home.device)[:, None]
        assert_same_bits(home, value(rank, tokens, ids).where(ids >= 0, 0))


@pytest.mark.parametrize("layout", ["packed", "dense"])
@pytest.mark.parametrize("words", [1, 2, 3])
def test_opaque_scales_pass_through(local, device, rng, layout, words):
    buffers, everyones, pairs = local(SMALL, device), uneven(SMALL, rng), []
    for batch in everyones:
        data = torch.from_numpy(rng.integers(0, 256, batch.x.shape, np.uint8))
        scales = torch.from_numpy(rng.integers(-(2**31), 2**31, (words, len(data)), np.int32))
        pairs.append((data.to(device), scales.to(device).T))
    sent = [
        b.dispatch_any(pair, t.topk_idx.to(device), quant="opaque", layout=layout, async_op=True)
        for b, pair, t in zip(buffers, pairs, everyones, strict=True)
    ]
    for recv in wait_all(sent):
        assert recv.scales.stride(1 if layout == "dense" else 0) == 1
        for row, (rank, token) in enumerate(zip(recv.src_rank, recv.src_token, strict=True)):
            assert torch.equal(recv.x[row], pairs[rank][0][token])
            assert torch.equal(recv.scales[row], pairs[rank][1][token])
        with pytest.raises(ll_ep.Error, match="opaque"):
            recv.dequantize()


def test_one_scale_for_each_token(local, device, rng):
    (buffer,), ((x, ids, _),) = local(ALONE, device), batches(ALONE, rng, [21])
    scales = x.float().abs().amax(1, keepdim=True).to(device) / 448
    data = (x.to(device) / scales).to(torch.float8_e4m3fn)
    recv = buffer.dispatch_any((data, scales), ids.to(device))
    assert_same_bits(recv.scales, scales[recv.src_token])
    assert_same_bits(recv.dequantize(), (data.float() * scales).to(x.dtype)[recv.src_token])


def test_a_later_call_first_finishes_a_batch(local, device, rng):
    buffers, first, second = local(SMALL, device), uneven(SMALL, rng), uneven(SMALL, rng)
    sent = send_batches(buffers, first)
    send_batches(buffers, second)  # and is dropped
    assert_round_trip(buffers, batches(SMALL, rng))
    for buffer, recv in zip(buffers, wait_all(sent), strict=True):
        assert_received(buffer, recv, first)
        assert sum(buffer.stats().expert_tokens.values()) >= int(recv.counts.sum())


@pytest.mark.parametrize("first", [0, 3, 30])
def test_sums_may_replace_the_outputs(local, device, rng, first):
    (buffer,), (batch,) = local(ALONE, device), batches(ALONE, rng, [21])
    recv = buffer.dispatch_any(*batch.to(device), bound=32)
    y = answer(buffer, recv)
    out = y[first : first + 21]
    assert buffer.combine(y, recv, out=out) is out
    assert_same_bits(out, expected(batch))


def test_result_bytes_are_what_a_call_allocates(local, device, rng):
    buffers, sizes = local(SMALL, device), vars(SMALL)
    for how, layout in ((Recipe("fp8", layout="packed", alignment=8), "packed"), (DENSE, "dense")):
        recv = wait_all(send_batches(buffers, uneven(SMALL, rng), how, bound=40))[0]
        tensors = recv._tensors()
        taken = sum(t.untyped_storage().nbytes() for t in tensors if t is not None)
        options = {"quant": how.quant, "layout": layout, "alignment": how.alignment}
        assert ll_ep.Buffer.result_bytes(**sizes, **options, bound=40) == taken


def test_compiled_code_breaks_its_graph_there(local, device, rng):
    (buffer,), (batch,) = local(ALONE, device), batches(ALONE, rng, [21])

    @torch.compile(backend="eager")
    def trip(x, ids, weights):
        recv = buffer.dispatch_any(x + 0, ids, weights)
        return buffer.combine(answer(buffer, recv), recv) + 0

    assert_same_bits(trip(*batch.to(device)), expected(batch) + 0)


@pytest.mark.gpu
@pytest.mark.parametrize("bound", [6, 40])
def test_a_graph_holds_a_bounded_batch(local, rng, bound):
    buffers = local(SMALL, "cuda")
    statics = [batch.to("cuda") for batch in uneven(SMALL, rng, bound)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ll_ep.Error, match="bound"):
            send_batches(buffers, statics)
        outputs = wait_all(
            return_batches(buffers, wait_all(send_batches(buffers, statics, None, bound)))
        )
    for _ in range(3):
        everyones = batches(SMALL, rng, [len(batch.x) for batch in statics])
        for static, tensor in zip(sum(statics, ()), sum(everyones, ()), strict=True):
            static.copy_(tensor)
        graph.replay()
        for out, batch in zip(outputs, everyones, strict=True):
            assert_same_bits(out, expected(batch))


@pytest.mark.gpu
def test_ranks_on_streams_of_their_own(local, rng):
    buffers, everyones = local(SMALL, "cuda"), uneven(SMALL, rng)
    sent = []
    for buffer in buffers:
        with torch.cuda.stream(torch.cuda.Stream()):
            sent += send_batches([buffer], everyones)
    for buffer, recv in zip(buffers, wait_all(sent), strict=True):
        assert_received(buffer, recv, everyones)


def long_trips(group, device, transport, options, seed):
    rng = np.random.default_rng(seed)
    with join(group, SMALL, device, transport=transport, **options) as buffer:
        for how in WAYS[::3]:
            for bound in (None, 200):
                assert_batch_trip([buffer], uneven(SMALL, rng, 200), how, bound)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
@pytest.mark.parametrize(
    "options", [{"unmapped": [1]}, {"ranks_per_node": 2, "route": "relay"}], ids=["puts", "relays"]
)
def test_processes(device, transport, options, seed):
    check_ranks(SMALL.world_size, long_trips, device, transport, options, seed)
