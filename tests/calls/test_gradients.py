"""Gradients flow through the plain calls, or the backward pass raises."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import ALONE, IN_PLACE, PAIR, assert_round_trip, batches, ignore_reports, join
from processes import TIMEOUTS, check_ranks

import ll_ep

SHAPE = dataclasses.replace(PAIR, dtype=torch.float32)


def expert(gains, ids, rows):
    return torch.tanh(rows * gains[ids.long()])


def whole_model(x, ids, weights, gains):
    outputs = expert(gains, ids, x[:, None]) * (weights * (ids >= 0))[..., None]
    return x + outputs.sum(1)


def answer(buffer, recv, gains):
    first = buffer.local_experts.start
    if recv.topk_idx is not None:
        outputs = expert(gains, first + recv.topk_idx, recv.x[:, None])
        return (outputs * recv.topk_weights[..., None]).sum(1)
    if recv.expert_ids is not None:
        return expert(gains, first + recv.expert_ids, recv.x)
    return expert(gains, first + torch.arange(len(recv.x))[:, None], recv.x)


def sharded_model(buffer, x, ids, weights, gains, how):
    def call(method, *args, **kwargs):
        if "async" not in how:
            return method(*args, **kwargs)
        args = [each.clone() if torch.is_tensor(each) else each for each in args]
        pending = method(*args, **kwargs, async_op=True)
        for each in filter(torch.is_tensor, args):
            each.zero_()
        return pending.wait()

    layout = next((name for name in ("packed", "rank", "dense") if name in how), "expert")
    options = {"layout": layout} | ({"alignment": 4} if layout == "packed" else {})
    early = None if "late" in how else weights
    if "batch" in how:
        recv = call(
            buffer.dispatch_any, x, ids, early, **options, bound=24 if "bound" in how else None
        )
    else:
        if "out" in how:
            options["out"] = x.new_empty(2, 16, SHAPE.hidden)
        recv = call(buffer.dispatch, x, ids, early, **options)
        recv.x = options.get("out", recv.x)
    recv = call(buffer.dispatch_again, x, recv) if "again" in how else recv
    y, late = answer(buffer, recv, gains), weights if "late" in how else None
    if "weighted" in how:
        y, late = y * recv.row_weights[..., None], torch.ones_like(weights)
    y = buffer.combine_input(recv).copy_(y) if "input" in how else y
    options = {"reduce": "local" if "local" in how else "exact"}
    options |= {"out": torch.empty_like(x)} if "out" in how else {}
    out = call(buffer.combine, y, recv, late, **options)
    return x + options.get("out", out)


WAYS = [
    *("", "late", "local", "weighted", "async", "async late", "out", "input"),
    *("packed", "packed weighted", "rank", "rank input"),
    *("batch packed", "batch packed bound async", "batch packed weighted", "batch packed again"),
    *("batch packed local", "batch dense", "batch dense bound"),
]


def gradients(group, device, seed, options):
    rng, rank = np.random.default_rng(seed), group.rank()
    with join(group, SHAPE, device, in_place=IN_PLACE, **options) as buffer:
        for how in map(str.split, WAYS):
            counts = [24, 11] if "batch" in how else [8, int(rng.integers(0, 9))]
            everyones = [t._replace(x=t.x.tanh()).to(device) for t in batches(SHAPE, rng, counts)]
            gains = torch.from_numpy(rng.standard_normal((4, SHAPE.hidden), "float32")).to(device)
            leaves = [(x.requires_grad_(), w.requires_grad_()) for x, _, w in everyones]
            losses = [whole_model(*t, gains.requires_grad_()).square().sum() for t in everyones]
            right = torch.autograd.grad(sum(losses), (*leaves[rank], gains))
            loss = sharded_model(buffer, *everyones[rank], gains, how).square().sum()
            *got, grad_gains = torch.autograd.grad(loss, (*leaves[rank], gains))
            own = slice(buffer.local_experts.start, buffer.local_experts.stop)
            pairs = ((*got, grad_gains[own]), (*right[:2], right[2][own]))
            torch.testing.assert_close(*pairs, rtol=1e-3, atol=1e-3, msg=lambda m: f"{how}: {m}")  # noqa: B023

        # A rank whose experts have used no row still takes its part in the backward pass.
        x, ids, _ = batches(SHAPE, rng, [8, 8])[rank].to(device)
        recv = buffer.dispatch(x.requires_grad_(), ids.clamp_(0, 1))
        buffer.combine(torch.zeros_like(recv.x) if rank else recv.x, recv).sum().backward()
        assert (x.grad == SHAPE.top_k).all()

        # Each backward pass is one call, since on a GPU only some ranks might skip a second.
        received = [buffer.dispatch(x.detach(), ids) for _ in range(2)]
        outputs = [buffer.combine(recv.x.requires_grad_(), recv) for recv in received]
        with pytest.raises(ll_ep.ConfigMismatch, match="different recv"):
            outputs[rank].sum().backward()
            buffer.check()
        buffer.reset()


def test_gradients_are_those_of_the_whole_model(device, seed):
    check_ranks(2, gradients, device, seed, {})


def mismatch_seen_late(group, seed):
    """As on a GPU, where rank 1's host may send again before a kernel has reported."""
    with join(group, SHAPE, "cpu", in_place=IN_PLACE, timeout=TIMEOUTS["cpu"]) as buffer:
        x, ids, _ = batches(SHAPE, np.random.default_rng(seed), [8, 8])[buffer.rank]
        received = [buffer.dispatch(x.requires_grad_(), ids) for _ in range(2)]
        outputs = [buffer.combine(recv.x, recv) for recv in received]
        error = ll_ep.PeerTimeout if buffer.rank else ll_ep.ConfigMismatch
        with pytest.raises(error, match="different recv"):
            with pytest.MonkeyPatch.context() as patch:
                ignore_reports([buffer] * buffer.rank, patch)
                outputs[buffer.rank].sum().backward()
            buffer.check()
        buffer.reset()
        assert_round_trip([buffer], batches(SHAPE, np.random.default_rng(seed)))


def test_a_rank_that_is_left_waiting_by_a_mismatch_names_it(seed):
    check_ranks(2, mismatch_seen_late, seed)


@pytest.mark.slow
def test_gradients_through_relays(seed):
    check_ranks(2, gradients, "cpu", seed, {"ranks_per_node": 1, "route": "relay"})


def test_the_backward_pass_raises_where_there_is_no_gradient(local, device, rng):
    (buffer,), (x, ids, weights) = local(ALONE, device), batches(ALONE, rng)[0].to(device)
    x.requires_grad_()
    results = []
    for quant in ("fp8", "fp8_ue8m0", "nvfp4"):
        for method in (buffer.dispatch, buffer.dispatch_any):
            recv = method(x, ids, quant=quant)
            results += [recv.dequantize(), buffer.combine(recv.dequantize().detach(), recv)]
    results.append(buffer.dispatch(x, ids, quant="fp8").scales)
    recv = buffer.dispatch_any(x, ids, weights.requires_grad_())
    results += [buffer.combine(recv.x, recv, quant="fp8")]
    results += [buffer.combine_weights(recv.row_weights, recv)]
    for result in results:
        with pytest.raises(ll_ep.Error, match=r"ha(s|ve) no gradient"):
            (result.sum() + x.sum()).backward(retain_graph=True)


def test_a_compiled_function_has_the_same_gradient(local, device, rng):
    (buffer,), (x, ids, _) = local(ALONE, device), batches(ALONE, rng)[0].to(device)

    @torch.compile(backend="aot_eager")
    def layer(x):
        recv = buffer.dispatch(x, ids)
        return x + buffer.combine(2 * recv.x, recv)

    layer(x.requires_grad_()).sum().backward()
    assert (x.grad == 1 + 2 * (ids >= 0).sum(1, keepdim=True)).all()
