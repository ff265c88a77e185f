"""What batches can do, ordinary calls can too, and the other way round."""

import numpy as np
import pytest
import torch
from helpers import (
    ALONE,
    IN_PLACE,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    expected,
    return_all,
    send_all,
    tokens,
    wait_all,
)

import ll_ep
from ll_ep._testing.checks import Arrivals, Recipe, distinct

layouts = pytest.mark.parametrize(
    "recipe",
    [Recipe(), Recipe(layout="packed", alignment=4), Recipe(layout="rank")],
    ids=lambda recipe: recipe.layout,
)


@pytest.fixture
def ranks(local, device):
    return local(SMALL, device, in_place=IN_PLACE)


@layouts
@pytest.mark.parametrize("words", [1, 2, 3])
def test_opaque_scales_pass_through_a_dispatch(ranks, device, rng, recipe, words):
    everyones, pairs = batches(SMALL, rng), []
    for batch in everyones:
        data = torch.from_numpy(rng.integers(0, 256, batch.x.shape, np.uint8))
        scales = torch.from_numpy(rng.integers(-(2**31), 2**31, (words, len(data)), np.int32))
        pairs.append((data.to(device), scales.to(device).T))
    options = {"quant": "opaque", "layout": recipe.layout, "alignment": recipe.alignment}
    sent = [
        buffer.dispatch(pair, batch.topk_idx.to(device), **options, async_op=True)
        for buffer, pair, batch in zip(ranks, pairs, everyones, strict=True)
    ]
    for buffer, recv in zip(ranks, wait_all(sent), strict=True):
        arrivals = Arrivals(buffer, recv)
        assert recv.scales.shape[-1] == words
        assert len(arrivals.rows) == sum(
            int((batch.topk_idx == expert).any(1).sum())
            for batch in everyones
            for expert in buffer.local_experts
        )
        for data, scales, (rank, token) in zip(*arrivals.parts, arrivals.origins, strict=True):
            assert torch.equal(data, pairs[rank][0][token].cpu())
            assert torch.equal(scales, pairs[rank][1][token].cpu())
        with pytest.raises(ll_ep.Error, match="opaque"):
            recv.dequantize()


@layouts
def test_one_scale_for_each_token_in_a_dispatch(local, device, rng, recipe):
    (buffer,), batch = local(ALONE, device, in_place=IN_PLACE), tokens(ALONE, 7, rng)
    scales = batch.x.float().abs().amax(1, keepdim=True) / 448
    data = (batch.x / scales).to(torch.float8_e4m3fn)
    arguments = recipe.dispatch_arguments(batch, device)
    recv = buffer.dispatch(**arguments | {"x": (data.to(device), scales.to(device))})
    as_sent = batch._replace(x=(data.float() * scales).to(batch.x.dtype))
    out = buffer.combine(answer(buffer, recv), recv)
    assert_same_bits(out, recipe.expected(buffer, as_sent, distinct))


def test_ranks_that_differ_in_their_scales(ranks, device, rng):
    sent = []
    for buffer, batch in zip(ranks, batches(SMALL, rng), strict=True):
        x, ids, _ = batch.to(device)
        pair = (x.to(torch.float8_e4m3fn), x.float()[:, : 1 if buffer.rank else 3].contiguous())
        sent.append(buffer.dispatch(pair, ids, async_op=True))
    wait_all(sent)
    for buffer in ranks:
        with pytest.raises(ll_ep.ConfigMismatch, match="form of scales"):
            buffer.check()


@layouts
def test_other_rows_follow_a_dispatch(ranks, device, rng, recipe):
    everyones = batches(SMALL, rng)
    received = wait_all(send_all(ranks, everyones, recipe))
    others = [batch._replace(x=torch.randn_like(batch.x)) for batch in everyones]
    triples = zip(ranks, others, received, strict=True)
    sent = [b.dispatch_again(t.x.to(device), r, quant="fp8", async_op=True) for b, t, r in triples]
    repeated, quantized = wait_all(sent), Recipe("fp8", False, None, recipe.layout)
    for buffer, recv in zip(ranks, repeated, strict=True):
        assert recv.x.shape == received[buffer.rank].x.shape
        assert list(Arrivals(buffer, recv).faults(others, quantized)) == []
    for results, data, how in ((repeated, others, quantized), (received, everyones, recipe)):
        for buffer, out in zip(ranks, wait_all(return_all(ranks, results)), strict=True):
            assert_same_bits(out, how.expected(buffer, data[buffer.rank], distinct))


def test_ranks_that_repeat_different_dispatches_get_nan(ranks, device, rng):
    everyones = batches(SMALL, rng)
    twice = [wait_all(send_all(ranks, everyones)) for _ in range(2)]
    origins = [twice[buffer.rank == 2][buffer.rank] for buffer in ranks]
    triples = zip(ranks, everyones, origins, strict=True)
    sent = [b.dispatch_again(t.x.to(device), r, async_op=True) for b, t, r in triples]
    for buffer, recv in zip(ranks, wait_all(sent), strict=True):
        assert recv.x.isnan().all()
        with pytest.raises(ll_ep.ConfigMismatch, match="different recv"):
            buffer.check()


@layouts
def test_values_come_home_from_a_dispatch(ranks, rng, recipe):
    everyones = batches(SMALL, rng)
    received, sent = wait_all(send_all(ranks, everyones, recipe)), []

    def value(rank, token, expert):
        return ((rank * 100 + token) * 100 + expert + 1).float() / 7

    for buffer, recv in zip(ranks, received, strict=True):
        origin, ids = (recv.src_rank, recv.src_token), recv.expert_ids
        if recipe.layout == "rank":
            origin, ids = [part[:, None] for part in origin], recv.topk_idx
        elif recipe.layout == "expert":
            experts, rows = (torch.arange(n, device=buffer.device) for n in recv.x.shape[:2])
            ids = experts[:, None].where(rows < recv.counts[:, None], -1)
        values = value(*origin, ids + buffer.local_experts.start).where(ids >= 0, torch.nan)
        sent.append(buffer.combine_weights(values, recv, async_op=True))
    for rank, (home, batch) in enumerate(zip(wait_all(sent), everyones, strict=True)):
        ids = batch.topk_idx.to(home.device)
        numbers = torch.arange(len(ids), device=home.device)[:, None]
        assert_same_bits(home, value(rank, numbers, ids).where(ids >= 0, 0))
    # A result in place still has its one combine.
    for buffer, out in zip(ranks, wait_all(return_all(ranks, received)), strict=True):
        assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], distinct))


@pytest.mark.parametrize("count", [5, 21])
@pytest.mark.parametrize("is_y", [False, True])
def test_a_dropped_combine_of_a_batch_leaves_its_out_alone(local, device, rng, count, is_y):
    (buffer,), batch = local(ALONE, device), tokens(ALONE, count, rng, unrouted=0)
    recv = buffer.dispatch_any(*batch.to(device), bound=count)
    y = answer(buffer, recv)
    out = y[:count] if is_y else y.new_empty(batch.x.shape)
    buffer.combine(y, recv, out=out, async_op=True)
    out.fill_(7)
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch))
    assert (out == 7).all()


def test_batches_of_one_round_may_be_waited_for_in_any_order(local, device, rng):
    (buffer,) = local(ALONE, device)
    everyones = [tokens(ALONE, count, rng) for count in (8, 0, 5, 3)]
    sent = [buffer.dispatch_any(*batch.to(device), bound=8, async_op=True) for batch in everyones]
    received = wait_all(sent[::-1])[::-1]
    sent = [buffer.combine(answer(buffer, recv), recv, async_op=True) for recv in received]
    for out, batch in zip(wait_all(sent[::-1]), everyones[::-1], strict=True):
        assert_same_bits(out, expected(batch))
