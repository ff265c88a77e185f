"""Repeated eager calls take a shorter way on the host, which must make no difference."""

from dataclasses import replace

import pytest
import torch
from gemms import E4M3, Case, weights_for
from helpers import ALONE, QUANTS, answer, assert_same_bits, expected, tokens
from shims import Trip, join_shim

import ll_ep
from ll_ep import moe
from ll_ep._core.exchange import Exchange


@pytest.fixture
def long_ways(monkeypatch):
    """A list that gets the name of each call that takes no shortcut."""
    names = []
    for name in ("dispatch", "combine"):
        method = getattr(Exchange, name)
        spy = lambda *arguments, n=name, m=method: names.append(n) or m(*arguments)  # noqa: E731
        monkeypatch.setattr(Exchange, name, spy)
    return names


def trip(buffer, batch, **options):
    recv = buffer.dispatch(*batch.to(buffer.device), **options)
    return buffer.combine(answer(buffer, recv), recv)


@pytest.mark.parametrize("layout", [{}, {"layout": "packed", "alignment": 4}])
def test_the_same_bits(local, device, rng, long_ways, layout):
    (buffer,) = local(ALONE, device)
    for quant in QUANTS:
        trip(buffer, tokens(ALONE, 8, rng), quant=quant, **layout)
        long_ways.clear()
        for count in (8, 1, 5, 8):
            batch = tokens(ALONE, count, rng)
            x, ids, weights = batch.to(device)
            ids, out = ids.to([torch.int32, torch.int64][rng.integers(2)]), torch.empty_like(x)
            recv = buffer.dispatch(x, ids, weights, quant=quant, **layout)
            assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch, quant))
            recv = buffer.dispatch(x, ids, quant=quant, **layout)
            assert buffer.combine(answer(buffer, recv), recv, weights, out=out) is out
            assert_same_bits(out, expected(batch, quant))
        assert long_ways == []


def test_through_the_shim(device, rng, long_ways):
    buffer = join_shim(None, ALONE, device)
    for count in (8, 3, 8):
        batch = tokens(ALONE, count, rng)
        assert_same_bits(Trip(buffer, ALONE, batch).dispatch().combine().out, expected(batch))
    assert long_ways == ["dispatch"]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(1)
    return tensor


SPOILERS = [
    torch.Tensor.double,
    torch.Tensor.tolist,
    torch.Tensor.to_sparse,
    torch._neg_view,
    freed,
    lambda tensor: tensor[..., 1:].contiguous(),
    lambda tensor: tensor.repeat_interleave(2, 0),
    lambda tensor: tensor.mT.contiguous().mT,
    lambda tensor: tensor.to("meta"),
]


def test_the_same_refusals(local, device, rng):
    (buffer,), batch = local(ALONE, device), tokens(ALONE, 8, rng)
    trip(buffer, batch)
    sent = batch.to(device)._asdict()
    recv = buffer.dispatch(**sent)
    returned = {"y": answer(buffer, recv), "topk_weights": sent["topk_weights"], "out": sent["x"]}
    for call, good in (
        (buffer.dispatch, sent),
        (lambda **a: buffer.combine(recv=recv, **a), returned),
    ):
        for name in good:
            for spoil in SPOILERS:
                with pytest.raises((TypeError, ValueError), match=f"^{name} "):
                    call(**good | {name: spoil(good[name])})
    assert_same_bits(trip(buffer, batch), expected(batch))


def test_nothing_outstanding_is_overtaken(local, device, rng):
    (buffer,), batch = local(ALONE, device), tokens(ALONE, 8, rng)
    trip(buffer, batch)
    pending = buffer.dispatch(*batch.to(device), async_op=True)
    with pytest.raises(ll_ep.Error, match="outstanding"):
        trip(buffer, batch)
    pending.wait()
    trip(buffer, batch._replace(topk_idx=batch.topk_idx + 99))
    buffer._comm.synchronize()
    with pytest.raises(ll_ep.RoutingError):
        trip(buffer, batch)


def experts_of(case, device):
    up, down = (replace(case, width=256, depth=depth) for depth in (256, 128))
    matrices = (weights_for(each, 4, ALONE.dtype, device)[0] for each in (up, down))
    return moe.Experts(*matrices, quant=case.x and "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [(), "expert"])
@pytest.mark.parametrize(
    "case",
    [
        Case("up", bias=True),
        Case("up", E4M3),
        Case("up", 4, zeros=True),
        Case("up", "mxfp4", E4M3, bias=True),
    ],
    ids=str,
)
@torch.no_grad()
def test_layers_launch_each_others_gemms_again(local, rng, monkeypatch, case, in_place):
    (buffer,) = local(ALONE, "cuda", in_place=in_place)
    layers = [moe.MoE(buffer, experts_of(case, "cuda"), quant="fp8") for _ in range(2)]
    calls = [(layer, tokens(ALONE, count, rng).to("cuda")) for count in (8, 3) for layer in layers]
    right = []
    for layer, batch in calls:
        monkeypatch.setattr(moe._experts, "_REPEATS", {})
        right.append(layer(*batch))
    monkeypatch.setattr(moe._experts, "run_gemm", None)
    for (layer, batch), out in zip(calls, right, strict=True):
        assert_same_bits(layer(*batch), out)
