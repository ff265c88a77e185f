"""Peers that stall, die or disagree. Ranks share a process; test_lifetime.py kills real ones."""

import pickle

import pytest
import torch
from graphs import Captured
from helpers import (
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    lacking,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
    without,
)

import ll_ep

TIMEOUT = 0.3
mappings = pytest.mark.parametrize("unmapped", [False, True])


@pytest.fixture
def ranks(local, device):
    return lambda **options: unguarded(local(SMALL, device, timeout=TIMEOUT, **options))


def assert_blames(buffers, ranks, phase):
    for buffer in buffers:
        with pytest.raises(ll_ep.PeerTimeout, match=f"ranks? {ranks[0]}.* in {phase}") as info:
            buffer.check()
        error = pickle.loads(pickle.dumps(info.value))
        assert (error.ranks, error.phase) == (ranks, phase)


@mappings
@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_silent_peer_is_named_and_reset_readmits_it(ranks, rng, monkeypatch, phase, unmapped):
    buffers, everyones = ranks(unmapped=unmapped), batches(SMALL, rng, [8] * 4)
    assert_round_trip(buffers, batches(SMALL, rng))
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        received = wait_all(send_all(buffers[: 3 if phase == "dispatch" else 4], everyones))
        outputs = wait_all(return_all(buffers[:3], received[:3]))
    for out, batch in zip(outputs, everyones, strict=False):
        assert_same_bits(out, lacking(batch, SMALL, [3]))
    assert_blames(buffers[:3], [3], phase)
    with pytest.raises(ll_ep.PeerTimeout):
        send_all(buffers[:1], everyones)
    for buffer in buffers:
        buffer.reset()
    for _ in range(3):
        assert_round_trip(buffers, batches(SMALL, rng))


def test_two_silent_peers_are_both_named(ranks, rng):
    buffers = ranks()[::2]
    wait_all(send_all(buffers, batches(SMALL, rng)))
    assert_blames(buffers, [1, 3], "dispatch")


def test_nothing_waits_again_for_a_peer_that_timed_out(ranks, rng, monkeypatch):
    buffers = ranks()[:3]
    ignore_reports(buffers, monkeypatch)
    round_trip(buffers, batches(SMALL, rng))
    waited = [buffer.stats().wait_seconds[3] for buffer in buffers]
    for _ in range(4):
        round_trip(buffers, batches(SMALL, rng))
    assert [buffer.stats().wait_seconds[3] for buffer in buffers] == waited
    assert min(waited) >= TIMEOUT


@mappings
def test_a_peer_that_never_receives_is_not_overwritten(ranks, rng, monkeypatch, unmapped):
    buffers, data = ranks(unmapped=unmapped), [batches(SMALL, rng, [8] * 4) for _ in range(3)]
    first, second = send_all(buffers, data[0]), send_all(buffers, data[1])
    wait_all(first[:3] + second[:3])
    send_all(buffers[:3], data[2])
    assert_blames(buffers[:3], [3], "dispatch")
    rows = ll_ep.reference.dispatch(*zip(*(batch[:2] for batch in data[0]), strict=True), expert=9)
    assert_same_bits(first[3].wait().x[1, : len(rows.x)], rows.x)


@mappings
@pytest.mark.parametrize("how", ["in dispatch", "in combine", "by hand"])
def test_survivors_go_on_without_a_masked_rank(ranks, rng, how, unmapped):
    buffers = ranks(on_timeout="mask", unmapped=unmapped)
    survivors, everyones = [buffers[0], *buffers[2:]], batches(SMALL, rng)
    assert_round_trip(buffers, everyones)
    assert buffers[0].masked_ranks() == []
    for buffer in survivors if how == "by hand" else []:
        buffer.mask(1)
    sent = send_all(survivors, everyones)
    if how != "in dispatch":
        send_all(buffers[1:2], everyones)
    received = wait_all(sent)
    for recv in received if how != "in combine" else []:
        counts = recv.counts.tolist()
        assert all(1 not in row[:n] for row, n in zip(recv.src_rank.tolist(), counts, strict=True))
    outputs = wait_all(return_all(survivors, received))
    for _ in range(4):
        for buffer, out in zip(survivors, outputs, strict=True):
            assert_same_bits(out, expected(without(everyones[buffer.rank], SMALL, [1])))
            buffer.check()
            assert buffer.masked_ranks() == [1]
        everyones = batches(SMALL, rng)
        outputs = round_trip(survivors, everyones)
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, batches(SMALL, rng))
    assert buffers[0].masked_ranks() == []


@mappings
@pytest.mark.parametrize("on_timeout", ["mask", "raise"])
def test_a_rank_that_wakes_late_puts_no_wrong_token_in(
    ranks, rng, monkeypatch, on_timeout, unmapped
):
    buffers = ranks(on_timeout=on_timeout, unmapped=unmapped)
    ignore_reports(buffers, monkeypatch)
    late = [b._replace(topk_idx=b.topk_idx % 2 + 8) for b in batches(SMALL, rng, [8] * 4)]
    received = wait_all(send_all(buffers, late))
    wait_all(return_all(buffers[:3], received[:3]))
    round_trip(buffers[:3], batches(SMALL, rng))
    # The slot that rank 3 has yet to write is now filled with the others' answers.
    everyones = [b._replace(topk_idx=b.topk_idx % 8) for b in batches(SMALL, rng, [8] * 4)]
    returning = return_all(buffers[:3], wait_all(send_all(buffers[:3], everyones)))
    return_all(buffers[3:], received[3:])
    for out, batch in zip(wait_all(returning), everyones, strict=False):
        right = expected(batch)
        assert_same_bits(out, right if on_timeout == "mask" else torch.full_like(right, torch.nan))


def test_masking_needs_a_masking_buffer_and_another_rank(local):
    with pytest.raises(ll_ep.Error, match='on_timeout="mask"'):
        local(SMALL, "cpu")[0].mask(1)
    buffer = local(SMALL, "cpu", on_timeout="mask")[0]
    for rank, message in [(0, "own"), (4, "0 to 3"), (-1, "0 to 3")]:
        with pytest.raises(ValueError, match=f"rank={rank} .*{message}"):
            buffer.mask(rank)


def test_in_process_ranks_need_not_drive_a_masked_one(local, device, rng):
    buffers, everyones = local(SMALL, device, on_timeout="mask")[:3], batches(SMALL, rng)
    for buffer in buffers:
        buffer.mask(3)
    for _ in range(3):
        for out, batch in zip(round_trip(buffers, everyones), everyones, strict=False):
            assert_same_bits(out, expected(without(batch, SMALL, [3])))


@pytest.mark.gpu
def test_replays_honour_a_mask_set_after_the_capture(local, rng):
    buffers = local(SMALL, "cuda", on_timeout="mask", timeout=TIMEOUT)
    graph = Captured(buffers, SMALL, rng, count=8)
    for out, batch in graph.replay():
        assert_same_bits(out, expected(batch))
    for buffer in buffers[:3]:
        buffer.mask(3)
    for _ in range(3):
        for out, batch in graph.replay()[:3]:
            assert_same_bits(out, expected(without(batch, SMALL, [3])))
    with pytest.raises(ll_ep.Error, match="rank 3 has been masked"):
        buffers[3].check()


@pytest.mark.gpu
def test_replays_without_a_peer_give_nan_and_keep_the_context(local, rng):
    buffers = unguarded(local(SMALL, "cuda", timeout=TIMEOUT))[:3]
    graph = Captured(buffers, SMALL, rng, count=8)
    for replay in range(5):
        for out, batch in graph.replay():
            nothing = torch.full_like(batch.x, torch.nan)
            assert_same_bits(out, lacking(batch, SMALL, [3]) if replay < 2 else nothing)
    assert_blames(buffers, [3], "dispatch")


def assert_all_mismatch(buffers, field):
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"different {field}") as info:
            buffer.check()
        assert info.value.field == field


@mappings
def test_ranks_that_disagree_on_quant(local, device, rng, unmapped):
    buffers, everyones = local(SMALL, device, unmapped=unmapped), batches(SMALL, rng)
    received = wait_all(send_all(buffers[:1], everyones, "fp8") + send_all(buffers[1:], everyones))
    assert_all_mismatch(buffers, "quant")
    assert all(out.isnan().all() for out in wait_all(return_all(buffers, received)))
    assert_round_trip(buffers, everyones)


def test_a_mismatch_that_one_rank_cannot_see_still_spoils_its_tokens(ranks, rng, monkeypatch):
    buffers, everyones = ranks(on_timeout="mask"), batches(SMALL, rng)
    ignore_reports(buffers, monkeypatch)
    buffers[0].mask(3)
    buffers[3].mask(0)
    received = wait_all(send_all(buffers[:3], everyones) + send_all(buffers[3:], everyones, "fp8"))
    assert all(out.isnan().all() for out in wait_all(return_all(buffers, received)))


@mappings
def test_ranks_that_combine_different_dispatches(local, device, rng, unmapped):
    buffers = local(SMALL, device, unmapped=unmapped)
    first, second = (wait_all(send_all(buffers, batches(SMALL, rng))) for _ in range(2))
    outputs = wait_all(return_all(buffers, first[:3] + second[3:]))
    assert_all_mismatch(buffers, "recv")
    assert all(out.isnan().all() for out in outputs)
    assert_round_trip(buffers, batches(SMALL, rng))


def test_reset_forgets_outstanding_calls(local, device, rng):
    buffers = local(SMALL, device)
    recv = wait_all(send_all(buffers, batches(SMALL, rng)))[0]
    stale = buffers[0].combine(answer(buffers[0], recv), recv, async_op=True)
    buffers[0].reset()
    with pytest.raises(ll_ep.Error, match=r"reset\(\) all"):
        send_all(buffers[:1], batches(SMALL, rng))
    for buffer in buffers[1:]:
        buffer.reset()
    with pytest.raises(ll_ep.Error, match="sent before reset"):
        stale.wait()
    assert_round_trip(buffers, batches(SMALL, rng))


def test_stats_count_the_rows_of_each_expert(local, device, rng):
    buffers, data = local(SMALL, device), [batches(SMALL, rng) for _ in range(3)]
    for everyones in data:
        round_trip(buffers, everyones)
    ids = torch.cat([batch.topk_idx for everyones in data for batch in everyones])
    for buffer in buffers:
        right = {expert: int((ids == expert).any(1).sum()) for expert in buffer.local_experts}
        assert buffer.stats().expert_tokens == right
