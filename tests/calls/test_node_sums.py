"""A node joins its outputs if its ranks send in time. If not, each puts its own: the same sum."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import (
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    return_all,
    send_all,
    tune,
    unguarded,
    wait_all,
)
from test_tree import LOCAL, NODE, RELAYED, TREE, tree_sum

import ll_ep
from ll_ep._abi.constants import COMBINE

ACROSS = list(range(3, 48, 6))  # an expert on each rank
JOINED, APART = 2, 2 * 4  # the messages of one rank's combine, for the other node


def messages(buffers):
    return [buffer.traffic().messages for buffer in buffers]


def sent_since(before, buffers):
    return [now - then for now, then in zip(messages(buffers), before, strict=True)]


def assert_summed(pending, everyones, shape=TREE):
    for out, batch in zip(wait_all(pending), everyones, strict=True):
        assert_same_bits(out, tree_sum(batch, shape))


def test_a_send_that_is_kept_waiting_puts_its_own_sums(local, device, rng):
    """The ranks send one after another, so the first of each node waits in vain."""
    buffers, everyones = unguarded(local(TREE, device, **RELAYED)), crowded(TREE, rng, ACROSS)
    received = wait_all(send_all(buffers, everyones))
    before = messages(buffers)
    sent = return_all(buffers, received, NODE)
    assert sent_since(before, buffers) == [APART] * 8
    assert_summed(sent, everyones)


def test_joined_sums_stream(local, device, rng):
    buffers, everyones = local(TREE, device, **RELAYED), crowded(TREE, rng, ACROSS)
    for buffer in buffers:
        tune(buffer, streamed_tokens=(1, 1))
    received = wait_all(send_all(buffers, everyones))
    before = messages(buffers)
    assert_summed(return_all(buffers, received, NODE), everyones)
    assert sent_since(before, buffers) == [2 * JOINED] * 8  # the head, and the rest
    for how in (NODE, dataclasses.replace(NODE, combine_quant="block12")):
        assert_round_trip(buffers, batches(TREE, rng), how)


def test_the_joined_sums_leave_before_any_wait(local, rng):
    buffers, everyones = unguarded(local(TREE, "cpu", **RELAYED)), crowded(TREE, rng, ACROSS)
    for buffer in buffers:
        tune(buffer, patience_ns=(0, 60 * 10**9))
    received = wait_all(send_all(buffers, everyones))
    before = messages(buffers)
    with ThreadPoolExecutor(8) as pool:
        sent = list(pool.map(lambda b, recv: return_all([b], [recv], NODE)[0], buffers, received))
    assert sent_since(before, buffers) == [JOINED] * 8
    assert_summed(sent, everyones)


def test_each_node_decides_for_itself_in_each_call(local, device, rng):
    """Rank 5 sends twice before the others send, so its node cannot join the first call."""
    buffers = local(TREE, device, **RELAYED)
    for draw in (lambda: crowded(TREE, rng, ACROSS), lambda: batches(TREE, rng, [8] * 8)) * 3:
        data = [draw(), draw()]
        received = [wait_all(send_all(buffers, everyones)) for everyones in data]
        before, sent = messages(buffers), {}
        for rank in (5, 0, 1, 2, 3, 4, 6, 7):
            sent[rank, 0] = return_all([buffers[rank]], [received[0][rank]], NODE)[0]
            if rank == 5:
                sent[5, 1] = return_all([buffers[5]], [received[1][5]], NODE)[0]
        assert_summed([sent[rank, 0] for rank in range(8)], data[0])
        first = sent_since(before, buffers)
        assert max(first[:4]) <= JOINED and min(first[4:]) >= APART // 2
        for rank in (0, 1, 2, 3, 4, 6, 7):
            sent[rank, 1] = return_all([buffers[rank]], [received[1][rank]], NODE)[0]
        assert_summed([sent[rank, 1] for rank in range(8)], data[1])
        assert_round_trip(buffers, draw(), LOCAL)


def test_a_rank_that_loses_patience_too_late_joins_in(local, device, rng):
    """Rank 0 has settled the verdict. Rank 1 has yet to see rank 2's arrival."""
    buffers, everyones = local(TREE, device, **RELAYED), crowded(TREE, rng, ACROSS)
    received = wait_all(send_all(buffers, everyones))
    before, sent = messages(buffers), return_all(buffers, received, NODE)
    arrivals = buffers[1]._comm.region("arrivals")[COMBINE, 2]
    arrived = arrivals.clone()
    arrivals.zero_()
    for buffer in buffers[:2]:
        buffer._comm.order.outstanding[COMBINE][0].serve()
    arrivals.copy_(arrived)
    assert_summed(sent, everyones)
    assert sent_since(before, buffers) == [JOINED] * 8


@pytest.mark.parametrize("arrange", [list, unguarded])
def test_a_rank_that_overflows_its_staging_keeps_its_node_apart(local, device, rng, arrange):
    shape = dataclasses.replace(TREE, num_experts=8, hidden=512, top_k=1)
    buffers, everyones = arrange(local(shape, device, ranks_per_node=2)), crowded(shape, rng, [3])
    received, sent = wait_all(send_all(buffers, everyones)), []
    for buffer, recv in zip(buffers, received, strict=True):
        y = answer(buffer, recv)
        sent.append(buffer.combine(y, recv, reduce="node", async_op=True))
        y.zero_()
    assert_summed(sent, everyones, shape)


@pytest.mark.parametrize("odd_ranks", [{5}, {4, 5, 6, 7}], ids=str)
def test_ranks_that_alone_sum_by_node_are_noticed(local, device, rng, odd_ranks):
    buffers, sent = local(TREE, device, **RELAYED), []
    for buffer, recv in zip(buffers, wait_all(send_all(buffers, batches(TREE, rng))), strict=True):
        sent += return_all([buffer], [recv], NODE if buffer.rank in odd_ranks else None)
    assert all(out.isnan().all() for out in wait_all(sent))
    for buffer in buffers:
        with pytest.raises(ll_ep.ConfigMismatch, match="different reduce"):
            buffer.check()
    for how in (None, NODE, None):
        assert_round_trip(buffers, batches(TREE, rng), how)
