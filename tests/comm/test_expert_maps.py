"""Ranks whose maps put different experts in one slot would answer with the wrong weights."""

import pytest
import torch
from helpers import PAIR, join
from processes import check_ranks

import ll_ep
from ll_ep import balance


def own_plans(group):
    """Each rank plans from the loads that it has seen itself."""
    loads = [[9, 8, 1, 2], [8, 9, 2, 1]][group.rank()]
    plan = balance.plan(loads, world_size=2, slots=4, tokens=1000, top_k=2)
    message = "expert_map on rank 0 sends id 1 to expert 2, but that on rank 1, which holds it,"
    with pytest.raises(ll_ep.ConfigMismatch, match=message) as info:
        join(group, PAIR, "cpu", expert_map=plan.expert_map)
    assert info.value.field == "expert_map"


def own_replicas(group):
    """Ranks may differ in which replicas they use."""
    expert_map = torch.tensor([[[0, -1], [1, 3]], [[2, 0], [3, -1]]][group.rank()])
    with join(group, PAIR, "cpu", expert_map=expert_map) as buffer:
        x, ids = torch.ones(2, PAIR.hidden, dtype=PAIR.dtype), torch.tensor([[0, 1], [0, 1]])
        counts = buffer.dispatch(x, ids).counts
        assert counts.tolist() == [[3, 1], [1, 3]][group.rank()]


@pytest.mark.parametrize("scenario", [own_plans, own_replicas])
def test_maps_must_agree_on_what_each_expert_stands_for(scenario):
    check_ranks(2, scenario)
