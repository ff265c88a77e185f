"""A batch that goes wrong on one rank ends on all, with an error that says why."""

import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip, return_batches, send_batches
from helpers import (
    ALONE,
    PAIR,
    RELAY,
    SMALL,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    join,
    send_all,
    unguarded,
    wait_all,
    without,
)
from processes import check_ranks

import ll_ep
from ll_ep._abi.constants import MAX_BATCH_TOKENS
from ll_ep._abi.outputs import OutputSpec
from ll_ep._calls import BORROWING
from ll_ep._testing.checks import Recipe, distinct

networks = pytest.mark.parametrize("options", [{}, {"unmapped": True}, RELAY], ids=str)


def assert_raises(buffer, pending, kind, message):
    """Without a wait on the host, what a peer did is raised by the next call, or by check()."""
    with pytest.raises(kind, match=message):
        pending.wait()
        buffer.check()


def assert_refused_by_rank_1(buffers, sent, kind, message, reason):
    assert_raises(buffers[1], sent[1], kind, message)
    for rank in (0, 2, 3):
        assert_raises(buffers[rank], sent[rank], ll_ep.Error, f"rank 1 had {reason}")


@networks
@pytest.mark.parametrize("bound", [5, 20])
def test_more_tokens_than_the_bound(local, device, rng, options, bound):
    buffers = local(SMALL, device, **options)
    sent = send_batches(buffers, batches(SMALL, rng, [3, bound + 1, bound, 0]), bound=bound)
    assert_refused_by_rank_1(buffers, sent, ValueError, f"bound={bound}", "too many tokens")
    assert_batch_trip(buffers, batches(SMALL, rng), bound=20)


def test_more_tokens_than_any_batch(local, device, rng):
    buffers, everyones = local(SMALL, device), batches(SMALL, rng, [3, 1, 20, 0])
    everyones[1] = everyones[1].take(torch.zeros(MAX_BATCH_TOKENS + 1, dtype=int))
    sent = send_batches(buffers, everyones)
    assert_refused_by_rank_1(buffers, sent, ValueError, "at most 262144", "too many tokens")
    assert_batch_trip(buffers, batches(SMALL, rng))


@networks
@pytest.mark.parametrize("bound", [None, 8, 30])
def test_a_result_that_does_not_fit(local, device, rng, monkeypatch, options, bound):
    buffers, allocators = local(SMALL, device, **options), OutputSpec.allocators

    def too_large_on_rank_1(spec):
        if spec.plan is buffers[1]._exchange.layout.plan and spec.rows[0] > 0:
            torch.empty(2**60, dtype=torch.uint8, device=device)
        return allocators.func(spec)

    with monkeypatch.context() as patch:
        patch.setattr(OutputSpec, "allocators", property(too_large_on_rank_1))
        sent = send_batches(buffers, batches(SMALL, rng, [bound or 30] * 4), bound=bound)
        assert_refused_by_rank_1(buffers, sent, torch.OutOfMemoryError, r"\d+ rows", "no room")
    assert_batch_trip(buffers, batches(SMALL, rng), bound=20)


def test_a_void_batch_combines_to_nan(local, device, rng, monkeypatch):
    buffers, everyones = local(PAIR, device), batches(PAIR, rng, [20, 20], unrouted=0)
    on_device = [batch.to(device) for batch in everyones]
    buffers[1]._deferred = BORROWING  # as if another stream wrote during the call
    sent = send_batches(buffers, on_device)
    on_device[1].topk_idx.fill_(0)
    received = wait_all(sent)
    for buffer in buffers:
        assert_raises(buffer, sent[buffer.rank], ll_ep.Error, "rank 1 changed topk_idx")
    ignore_reports(buffers, monkeypatch)
    outputs = wait_all(
        [b.combine(r.x, r, async_op=True) for b, r in zip(buffers, received, strict=True)]
    )
    assert all(out[-4:].isnan().all() for out in outputs)


@networks
@pytest.mark.parametrize(
    ("field", "how", "bounds"),
    [
        ("quant", "fp8", (None, None)),
        ("layout", Recipe(layout="dense"), (None, None)),
        ("bound", None, (20, 21)),
        ("bound", None, (8, 7)),
    ],
)
def test_ranks_that_disagree(local, device, rng, options, field, how, bounds):
    buffers, everyones = local(SMALL, device, **options), batches(SMALL, rng, [7] * 4)
    sent = send_batches(buffers[:3], everyones, None, bounds[0])
    sent += send_batches(buffers[3:], everyones, how, bounds[1])
    for buffer in buffers:
        assert_raises(buffer, sent[buffer.rank], ll_ep.ConfigMismatch, f"different {field}")
    assert_batch_trip(buffers, everyones)


@networks
@pytest.mark.parametrize("bound", [None, 8])
def test_a_batch_that_meets_a_plain_dispatch(local, device, rng, options, bound):
    buffers, everyones = local(SMALL, device, **options), batches(SMALL, rng)
    sent = send_batches(buffers[:2], everyones, bound=bound) + send_all(buffers[2:], everyones)
    for buffer in buffers:
        assert_raises(buffer, sent[buffer.rank], ll_ep.ConfigMismatch, "different (method|layout)")
    assert_batch_trip(buffers, everyones)


def test_ranks_that_repeat_different_batches(local, device, rng):
    buffers, everyones = local(PAIR, device), batches(PAIR, rng, [20, 20])
    twice = [assert_batch_trip(buffers, everyones) for _ in range(2)]
    sent = [
        b.dispatch_again(everyones[b.rank].x.to(device), twice[b.rank][b.rank], async_op=True)
        for b in buffers
    ]
    for buffer in buffers:
        assert_raises(buffer, sent[buffer.rank], ll_ep.ConfigMismatch, "different recv")


def test_a_bad_id_is_named_by_its_place_in_the_batch(local, device, rng):
    (buffer,), (batch,) = local(ALONE, device), batches(ALONE, rng, [30])
    right = expected(batch)
    batch.topk_idx[19, 1], right[19] = 77, torch.nan
    (out,) = wait_all(return_batches([buffer], wait_all(send_batches([buffer], [batch]))))
    assert_same_bits(out, right)
    with pytest.raises(ll_ep.RoutingError, match="token 19 to expert 77"):
        buffer.check()


@pytest.mark.parametrize("bound", [None, 30])
def test_a_silent_peer_costs_one_timeout(local, device, rng, bound):
    buffers = unguarded(local(PAIR, device, timeout=0.3))
    (pending,) = send_batches(buffers[:1], batches(PAIR, rng, [30, 30]), bound=bound)
    assert_raises(buffers[0], pending, ll_ep.PeerTimeout, "rank 1")
    assert buffers[0].stats().wait_seconds[1] < 2 * 0.3


def stops_in_mid_batch(group, layout, seed):
    """Rank 1 sends its totals, agrees on the rounds, and sends two."""
    everyones = batches(PAIR, np.random.default_rng(seed), [40, 40])
    with join(group, PAIR, "cpu", on_timeout="mask", timeout=1) as buffer:
        (pending,) = send_batches([buffer], everyones, Recipe(layout=layout))
        if buffer.rank == 1:
            for _ in range(5):
                buffer._comm.order.batches[0].step()
        else:
            recv = pending.wait()
            ids = recv.expert_ids if layout == "packed" else recv.topk_idx.amax(1)
            assert (ids == -1).any() and ((ids >= -1) & (ids < 2)).all()
            assert (recv.src_token[ids >= 0][recv.src_rank[ids >= 0] == 1] < 16).all()
            (out,) = wait_all(return_batches([buffer], [recv]))
            how = Recipe(layout=layout)
            assert_same_bits(out, how.expected(buffer, without(everyones[0], PAIR, [1]), distinct))
            assert buffer.masked_ranks() == [1]
        torch.distributed.barrier()
        if buffer.rank == 1:
            with pytest.raises(ll_ep.Error, match="has been masked by rank 0"):
                pending.wait()
                buffer.check()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["packed", "dense"])
def test_a_peer_that_is_masked_between_rounds(layout, seed):
    check_ranks(2, stops_in_mid_batch, layout, seed)


def test_what_is_refused_before_anything_is_sent(local, rng):
    buffers, everyones = local(PAIR, "cpu"), batches(PAIR, rng, [20, 20])
    buffer, (x, ids, _) = buffers[0], everyones[0]
    recv, _ = assert_batch_trip(buffers, everyones)
    short = batches(PAIR, rng)
    plain, _ = wait_all(send_all(buffers, short))
    wide = (x.to(torch.float8_e4m3fn), torch.ones(20, 3))
    for call, message in [
        (lambda: buffer.dispatch(x, ids), "or call dispatch_any"),
        (lambda: buffer.dispatch_any(x, ids, layout="expert"), '"packed" or "dense"'),
        (lambda: buffer.dispatch_any(x, ids, layout="dense", alignment=4), "alignment=4"),
        (lambda: buffer.dispatch_any(x, ids, bound=-1), "bound=-1"),
        (lambda: buffer.dispatch_any(x, ids, quant="opaque"), r"pass \(data, scales\)"),
        (lambda: buffer.dispatch_any(wide, ids, quant="opaque"), "1 to 2 words"),
        (lambda: buffer.dispatch_any(x, ids), "has not been sent by rank 1"),
        (lambda: buffer.dispatch_again(x[1:], recv), "earlier dispatch had 20"),
        (lambda: buffer.dispatch_again(x, plain), "earlier dispatch had"),
        (lambda: buffer.combine(recv.x[1:], recv), "y has shape"),
        (lambda: buffer.combine_weights(recv.row_weights[1:], recv), "values has shape"),
        (lambda: buffer.combine_input(recv), "never in place"),
    ]:
        with pytest.raises((TypeError, ValueError, ll_ep.Error), match=message):
            call()
    outstanding = send_all(buffers, short)
    with pytest.raises(ll_ep.Error, match=r"call wait\(\) on the earliest first"):
        send_batches(buffers, everyones)
    wait_all(outstanding)
    assert_batch_trip(buffers, everyones)


def test_a_reset_forgets_a_batch(local, device, rng):
    buffers, everyones = local(PAIR, device), batches(PAIR, rng, [20, 20])
    kept = assert_batch_trip(buffers, everyones)
    sent = send_batches(buffers, everyones)
    for buffer in buffers:
        buffer.reset()
    with pytest.raises(ll_ep.Error, match=r"before reset\(\)"):
        sent[0].wait()
    for out, batch in zip(wait_all(return_batches(buffers, kept)), everyones, strict=True):
        assert_same_bits(out, expected(batch))
