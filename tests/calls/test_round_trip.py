"""Shapes, values and routings, against the reference."""

import dataclasses

import pytest
import torch
from helpers import (
    ALONE,
    PAIR,
    QUANTS,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    round_trip,
    send_all,
    tokens,
    tune,
    wait_all,
)

import ll_ep
from ll_ep._abi.shape import LIMITS, Shape
from ll_ep._testing.checks import Recipe

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = {
    "deepseek": Shape(8, 256, 7168, 8, 4),
    "h2688": Shape(6, 256, 2688, 22, 5, FP16),
    "h3584 e896": Shape(4, 896, 3584, 16, 3),
    "h16384 k1": Shape(2, 8, 16384, 1, 3, FP32),
    "largest h, k": Shape(3, 8, 32768, 32, 2),
    "ranks without experts": Shape(5, 3, 128, 2, 4),
    "one channel": Shape(2, 2, 1, 2, 1, FP16),
    "odd rows": Shape(3, 8, 131, 5, 33),
    "rows of 4n bytes": Shape(2, 5, 1026, 9, 7, FP16),
    "rows of 8n bytes": Shape(2, 5, 4102, 3, 7, FP32),
    "largest e": Shape(2, 4096, 16, 4, 65),
    "largest m": Shape(2, 70, 24, 3, 4096),
    "w40": Shape(40, 100, 200, 6, 3),
    "largest w": Shape(256, 300, 8, 4, 1),
}
QUICK = ["deepseek", "ranks without experts", "one channel", "odd rows", "rows of 4n bytes"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SHAPES]
)
def test_shapes(local, device, rng, name, monkeypatch):
    monkeypatch.setenv("LL_EP_FORMATS", "fp8 fp8_ue8m0 nvfp4")
    shape = SHAPES[name]
    buffers = local(shape, device)
    recipes = [
        Recipe("fp8", reduce="local"),
        Recipe(),
        Recipe("nvfp4", layout="packed", alignment=4, combine_quant="fp8"),
        Recipe("fp8_ue8m0", layout="rank"),
    ]
    for recipe in recipes[: 2 if shape.world_size > 100 else 4]:
        assert_round_trip(buffers, batches(shape, rng), recipe)


@pytest.mark.parametrize(
    ("name", "unmapped"), [("deepseek", True), ("odd rows", [1]), ("ranks without experts", [0, 4])]
)
def test_put_path(local, device, rng, name, unmapped, monkeypatch):
    monkeypatch.setenv("LL_EP_FORMATS", "fp8")
    buffers = local(SHAPES[name], device, unmapped=unmapped)
    for quant in (None, "fp8", None):
        assert_round_trip(buffers, batches(SHAPES[name], rng), quant)


def test_puts_of_the_most_tokens(local, device, rng):
    shape = dataclasses.replace(PAIR, max_tokens=LIMITS["max_tokens"])
    buffers = local(shape, device, unmapped=True)
    for quant in (None, "fp8", None):
        assert_round_trip(buffers, batches(shape, rng), quant)


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_kind_of_value(local, device, rng, dtype):
    """All 16-bit patterns: subnormals, infinities and NaNs, in order and shuffled."""
    shape = dataclasses.replace(ALONE, max_tokens=512, dtype=dtype)
    patterns = torch.arange(-(2**15), 2**15).repeat(2)
    patterns[2**16 :] = patterns[torch.from_numpy(rng.permutation(2**16))]
    if dtype == FP32:
        patterns = patterns * 2**16 + torch.from_numpy(rng.integers(0, 2**16, 2**17))
    x = patterns.to(torch.int32 if dtype == FP32 else torch.int16).view(dtype).view(512, 256)
    buffers = local(shape, device)
    for recipe in [*map(Recipe, QUANTS), Recipe(reduce="local", combine_quant="fp8")]:
        assert_round_trip(buffers, [tokens(shape, 512, rng)._replace(x=x)], recipe)


def test_result_has_the_documented_form(local, device, rng):
    buffers = local(SMALL, device)
    assert [b.local_experts for b in buffers] == [range(3), range(3, 6), range(6, 8), range(8, 10)]
    assert [(b.rank, b.world_size, b.transport) for b in buffers[1:2]] == [(1, 4, "local")]
    recv = wait_all(send_all(buffers, batches(SMALL, rng), "fp8"))[2]
    assert (recv.x.shape, recv.x.dtype) == ((2, 32, 384), torch.float8_e4m3fn)
    assert (recv.scales.shape, recv.scales.stride()) == ((2, 32, 3), (96, 1, 32))
    assert (recv.counts.shape, recv.src_rank.shape, recv.src_token.shape) == ((2,), *[(2, 32)] * 2)
    assert {recv.counts.dtype, recv.src_rank.dtype, recv.src_token.dtype} == {torch.int32}
    assert (recv.dequantize().shape, recv.dequantize().dtype) == ((2, 32, 384), BF16)
    assert wait_all(send_all(buffers, batches(SMALL, rng)))[0].scales is None


def test_results_are_poisoned_in_these_tests(local, device, rng):
    recv = wait_all(send_all(local(SMALL, device), batches(SMALL, rng, [1] * 4), "fp8"))[0]
    assert recv.x[:, 4:].view(torch.uint8).unique().tolist() == [0x7B]


def test_one_rank_needs_no_group_and_no_waits(device, rng):
    batch = tokens(PAIR, 5, rng)
    with join(None, PAIR, device) as buffer:
        recv = buffer.dispatch(*batch.to(device), quant="fp8")
        assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch, "fp8"))


@pytest.mark.parametrize("unmapped", [False, True])
@pytest.mark.parametrize("counts", [[0, 1], [0, 0]])
def test_empty_batches(local, device, rng, counts, unmapped):
    buffers = local(PAIR, device, unmapped=unmapped)
    for quant in (None, "fp8", None):
        outputs = assert_round_trip(buffers, batches(PAIR, rng, counts), quant)
        assert [len(out) for out in outputs] == counts


def test_a_rank_that_receives_nothing(local, device, rng):
    everyones = [b._replace(topk_idx=b.topk_idx % 3) for b in batches(SMALL, rng)]
    assert_round_trip(local(SMALL, device), everyones)


def test_padding_sends_no_rows_and_comes_back_as_zeros(local, device, rng):
    buffers = local(SMALL, device)
    everyones = batches(SMALL, rng, [8] * 4, unrouted=1)
    for batch in everyones:
        batch.x[1:] = batch.topk_weights[1:] = torch.nan
        batch.topk_idx[1] = -(2**40)
    everyones[2].topk_idx[0] = torch.tensor([9, 0, 4])
    assert sum(int(recv.counts.sum()) for recv in wait_all(send_all(buffers, everyones))) == 3
    for out in assert_round_trip(buffers, everyones):
        assert_same_bits(out[1:], torch.zeros_like(out[1:]))


def test_an_expert_named_twice_gets_one_row_and_both_weights(local, device):
    buffers = local(PAIR, device)
    x, ids = torch.ones(1, 256, dtype=BF16, device=device), torch.tensor([[3, 3]], device=device)
    weights = torch.tensor([[0.5, 2.0]], device=device)
    received = wait_all([b.dispatch(x, ids, weights, async_op=True) for b in buffers])
    assert received[1].counts.tolist() == [0, 2]
    pairs = zip(buffers, received, strict=True)
    for out in wait_all([b.combine(recv.x, recv, async_op=True) for b, recv in pairs]):
        assert out.unique().tolist() == [2.5]


BAD_IDS = [(10, torch.int32), (2**31 - 1, torch.int32)]
BAD_IDS += [(bad, torch.int64) for bad in (10, 2**31, 2**32, 2**32 + 1, 2**63 - 1)]


@pytest.mark.parametrize(("bad", "dtype"), BAD_IDS)
def test_an_id_past_the_last_expert_spoils_only_its_token(local, device, rng, bad, dtype):
    buffers = local(SMALL, device)
    everyones = [b._replace(topk_idx=b.topk_idx.to(dtype)) for b in batches(SMALL, rng, [8] * 4)]
    right = [expected(batch) for batch in everyones]
    everyones[1].topk_idx[5, 2] = everyones[1].topk_idx[7, 0] = bad
    right[1][[5, 7]] = torch.nan
    received = wait_all(send_all(buffers, everyones))
    with pytest.raises(ll_ep.RoutingError, match=f"rank 1 routes token 5 to expert {bad},") as info:
        buffers[1].check()
    assert (info.value.token, info.value.expert) == (5, bad)
    pairs = zip(buffers, received, strict=True)
    outputs = wait_all([b.combine(answer(b, recv), recv, async_op=True) for b, recv in pairs])
    for out, expectation in zip(outputs, right, strict=True):
        assert_same_bits(out, expectation)
    assert_round_trip(buffers, batches(SMALL, rng))


@pytest.mark.slow
@pytest.mark.parametrize("unmapped", [False, True])
def test_any_grid_gives_the_same_bits(local, device, rng, unmapped):
    shape = SHAPES["deepseek"]
    buffers = local(shape, device, unmapped=unmapped)
    for blocks in ([1] * 8, [3] * 8, [21] * 8, [1, 2, 8, 9, 10, 11, 300, 2048]):
        for buffer, count in zip(buffers, blocks, strict=True):
            tune(buffer, budget=count)
        assert_round_trip(buffers, batches(shape, rng), "fp8")


def test_weights_at_combine_replace_those_at_dispatch(local, device, rng):
    (buffer,) = local(ALONE, device)
    batch, other = tokens(PAIR, 6, rng), tokens(PAIR, 6, rng).topk_weights
    weighted, plain = buffer.dispatch(*batch.to(device)), buffer.dispatch(*batch.to(device)[:2])
    y = answer(buffer, plain)
    for recv, given, applied in [
        (weighted, other, other),
        (weighted, None, batch.topk_weights),
        (plain, None, torch.ones(6, 2)),
        (plain, other, other),
    ]:
        out = buffer.combine(y, recv, given if given is None else given.to(device))
        assert_same_bits(out, expected(batch._replace(topk_weights=applied)))


def test_views_that_start_off_a_16_byte_boundary(local, device, rng):
    def shifted(tensor):
        room = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=device)
        return room[1:].view(tensor.shape).copy_(tensor)

    (buffer,) = local(ALONE, device)
    batch = tokens(PAIR, 6, rng)
    recv = buffer.dispatch(*map(shifted, batch))
    out = shifted(batch.x)
    assert buffer.combine(shifted(answer(buffer, recv)), recv, out=out) is out
    assert_same_bits(out, expected(batch))


def test_a_token_does_not_depend_on_its_batch_or_the_world_size(local, device, rng):
    batch = tokens(PAIR, 8, rng)
    (alone,) = round_trip(local(ALONE, device), [batch], "fp8")
    halves = [batch.take(torch.tensor(hand)) for hand in ([7, 0, 2], [1, 3, 4, 5, 6])]
    shared = torch.cat(round_trip(local(PAIR, device), halves, "fp8"))
    assert_same_bits(shared, alone[[7, 0, 2, 1, 3, 4, 5, 6]])
