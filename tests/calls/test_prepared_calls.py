"""Calls with the same options share their checks and their launches, which must not show."""

import sys

import pytest
import torch
from helpers import ALONE, IN_PLACE, answer, assert_same_bits, expected, tokens
from shims import join_shim

import ll_ep
from ll_ep._testing.checks import Recipe, distinct
from ll_ep.compat import deep_ep


def trip(buffer, batch, **options):
    recv = buffer.dispatch(*batch.to(buffer.device), **options)
    return buffer.combine(answer(buffer, recv), recv)


@pytest.mark.parametrize("layout", ["expert", "packed", "rank", "dense"])
@pytest.mark.parametrize("quant", [None, "nvfp4"])
def test_no_call_inherits_an_argument(local, device, rng, layout, quant):
    """Each optional argument comes and goes at random, among so few sizes that tables recur."""
    (buffer,) = local(ALONE, device, in_place=IN_PLACE)

    def maybe(value):
        return value if rng.random() < 0.5 else None

    def finished(call, *arguments, **options):
        is_async = rng.random() < 0.5
        result = call(*arguments, **options, async_op=is_async)
        return result.wait() if is_async else result

    for _ in range(60):
        batch = tokens(ALONE, rng.choice([3, 8]), rng)
        recipe = Recipe(quant, bool(maybe(quant)), quant and maybe(2.5), layout)
        first, second = maybe(batch.topk_weights), None
        arguments = recipe.dispatch_arguments(batch, device)
        arguments["topk_idx"] = arguments["topk_idx"].to(maybe(torch.int32) or torch.int64)
        arguments["topk_weights"] = None if first is None else first.to(device)
        if layout == "dense":
            recv = finished(buffer.dispatch_any, **arguments, bound=rng.choice([None, 8, 12]))
        else:
            recv = finished(buffer.dispatch, **arguments)
        y = answer(buffer, recv)
        if layout != "dense" and maybe(True):
            y = buffer.combine_input(recv).copy_(y)
        if not recipe.sums_locally:
            second = maybe(2 * batch.topk_weights.to(device))
        out = finished(buffer.combine, y, recv, second, out=maybe(y.new_empty(batch.x.shape)))
        applied = next(
            w for w in (second, first, torch.ones(batch.topk_idx.shape)) if w is not None
        )
        right = recipe.expected(buffer, batch._replace(topk_weights=applied.cpu()), distinct)
        assert_same_bits(out, right)


@pytest.mark.parametrize("bad", [True, 1.0, [1]])
def test_an_option_that_equals_a_known_one_is_still_checked(local, rng, bad):
    (buffer,), batch = local(ALONE, "cpu"), tokens(ALONE, 8, rng)
    trip(buffer, batch, alignment=1)
    with pytest.raises(ValueError, match=r"^alignment="):
        trip(buffer, batch, alignment=bad)


def python_calls(function):
    function()
    events = []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_globals["__name__"])))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(event == "call" and module != "helpers" for event, module in events)


def test_a_warm_round_trip_makes_few_python_calls(local, rng):
    """They are most of the host's time. Those of the poisoning allocators do not count."""
    (buffer,), (masking,) = local(ALONE, "cpu"), local(ALONE, "cpu", on_timeout="mask")
    x, ids, weights = batch = tokens(ALONE, 8, rng)
    rows, sums = torch.empty(4, 8, 256, dtype=x.dtype), torch.empty_like(x)
    v1 = join_shim(None, ALONE, "cpu")
    v2 = deep_ep.ElasticBuffer(None, None, 0, 8, 256, 2, device="cpu")

    def native(buffer, send=ll_ep.Buffer.dispatch, dispatch=(), **combine):
        def round_trip():
            recv = send(buffer, *batch, **dict(dispatch))
            buffer.combine(recv.x, recv, **combine)

        return round_trip

    def in_halves():
        recv = buffer.dispatch(*batch, async_op=True).wait()
        buffer.combine(recv.x, recv, async_op=True).wait()

    def through_v1():
        recv, _, handle, _, hook = v1.low_latency_dispatch(
            x, ids, 8, 4, use_fp8=False, return_recv_hook=True
        )
        hook()
        v1.low_latency_combine(recv, ids, weights, handle, return_recv_hook=True)[2]()

    def through_v2():
        recv, _, _, handle, _ = v2.dispatch(*batch, num_experts=4, do_cpu_sync=False)
        v2.combine(recv, handle)

    for most, round_trip in [
        (55, native(buffer)),
        (65, native(buffer, dispatch={"out": rows}, out=sums)),
        (65, native(masking)),
        (65, native(buffer, reduce="local")),
        (85, in_halves),
        (85, native(buffer, ll_ep.Buffer.dispatch_any, {"bound": 8})),
        (125, through_v1),
        (125, through_v2),
    ]:
        assert 20 < python_calls(round_trip) <= most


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
