"""Ranks whose maps put different experts in one slot would answer with the wrong weights."""

import pytest
import torch
from helpers import PAIR, ignore_reports, wait_all

import ll_ep

AGREED = [[0, 2], [1, 3]]


def send(buffers, method=ll_ep.Buffer.dispatch, **options):
    device = buffers[0].device
    x = torch.ones(2, PAIR.hidden, dtype=PAIR.dtype, device=device)
    ids = torch.tensor([[0, 1], [0, 1]], device=device)
    return wait_all([method(buffer, x, ids, async_op=True, **options) for buffer in buffers])


def combine(buffers, received):
    pairs = zip(buffers, received, strict=True)
    return wait_all([buffer.combine(recv.x, recv, async_op=True) for buffer, recv in pairs])


def set_maps(buffers, *maps):
    for buffer, expert_map in zip(buffers, maps, strict=True):
        buffer.set_expert_map(torch.tensor(expert_map))


@pytest.fixture
def buffers(local, device):
    return local(PAIR, device, expert_map=torch.tensor(AGREED))


@pytest.mark.parametrize("own", [[[0, 3], [1, 2]], [[0, 2], [1, -1]]], ids=["swapped", "unused"])
@pytest.mark.parametrize("bound", [None, 2])
def test_a_rank_notices_that_a_peer_means_another_expert(buffers, own, bound):
    set_maps(buffers, AGREED, own)
    options = {"method": ll_ep.Buffer.dispatch_any, "bound": bound} if bound else {}
    send(buffers, **options)
    with pytest.raises(ll_ep.ConfigMismatch, match="of rank 0 lists an expert of rank 1") as info:
        buffers[1].check()
    assert info.value.field == "expert_map"

    set_maps(buffers, AGREED, AGREED)
    for buffer in buffers:
        buffer.reset()
    for out in combine(buffers, send(buffers, **options)):
        assert (out == 2).all()


def test_no_output_of_a_wrong_expert_is_summed(buffers, monkeypatch):
    ignore_reports(buffers, monkeypatch)
    set_maps(buffers, AGREED, [[0, 3], [1, 2]])
    assert all(out.isnan().all() for out in combine(buffers, send(buffers)))


def test_ranks_may_use_different_replicas(buffers):
    set_maps(buffers, [[0, -1], [1, 3]], [[2, 0], [3, -1]])
    received = send(buffers)
    assert [recv.counts.tolist() for recv in received] == [[3, 1], [1, 3]]
    assert all((out == 2).all() for out in combine(buffers, received))


def test_a_map_may_be_replaced_while_a_call_is_outstanding(buffers):
    x = torch.ones(1, PAIR.hidden, dtype=PAIR.dtype, device=buffers[0].device)
    sent = [b.dispatch(x, x.new_tensor([[0, 1]]).long(), async_op=True) for b in buffers]
    set_maps(buffers, *[[[3, 1], [2, 0]]] * 2)
    assert all((out == 2).all() for out in combine(buffers, wait_all(sent)))
