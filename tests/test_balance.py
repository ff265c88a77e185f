"""Plans are judged on random tokens that they were not made from."""

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_same_bits, tokens, wait_all

from ll_ep import balance, reference
from ll_ep._comm.expert_map import table_of

EXPERTS, TOP_K, BREAK_EVEN = 256, 8, 200


def routed(rng, popularity, count):
    scores = popularity + rng.gumbel(size=(count, EXPERTS))
    return torch.from_numpy(np.argpartition(-scores, TOP_K)[:, :TOP_K].copy())


def mean_time(steps, expert_map, slots):
    """Of the busiest rank, in rows. `steps` is `[steps, ranks, tokens, top_k]`."""
    times = []
    for step in steps:
        chosen = [reference.map_experts(ids, expert_map, rank) for rank, ids in enumerate(step)]
        rows = torch.cat(chosen).flatten().bincount(minlength=slots)
        times.append((rows.clamp(min=BREAK_EVEN) * (rows > 0)).view(len(step), -1).sum(1).max())
    return float(sum(times)) / len(times)


@pytest.mark.parametrize(
    ("world_size", "count", "steps", "most"),
    [(8, 8, 100, 1), (8, 128, 10, 1), (16, 32, 20, 1), (64, 32, 5, 0.9), (64, 128, 3, 0.6)],
)
def test_a_plan_is_as_fast_as_it_says_and_no_slower_than_no_map(world_size, count, steps, most):
    rng = np.random.default_rng(0)
    popularity = rng.standard_normal(EXPERTS)
    loads = routed(rng, popularity, 8192).flatten().bincount(minlength=EXPERTS)
    plan = balance.plan(loads, world_size=world_size, slots=320, tokens=count)
    ids = routed(rng, popularity, steps * world_size * count).view(steps, world_size, count, TOP_K)
    no_map = mean_time(ids, torch.arange(EXPERTS)[:, None], EXPERTS)
    ratio = mean_time(ids, plan.expert_map, 320) / no_map
    assert ratio <= most
    assert ratio * plan.speedup == pytest.approx(1, abs=0.08)


def test_any_plan_is_a_map_of_its_slots(rng):
    for _ in range(60):
        groups, world_size = int(rng.choice([1, 2, 4])), int(rng.choice([1, 3, 4, 8, 12]))
        experts = groups * int(rng.integers(1, 7))
        slots = int(rng.choice([experts, experts + 5, world_size * -(-experts // world_size)]))
        loads = rng.lognormal(sigma=2, size=(3, experts)) * (rng.random((3, experts)) < 0.8)
        options = {"world_size": world_size, "slots": slots, "groups": groups, "ranks_per_node": 2}
        options |= {"tokens": int(rng.choice([1, 100, 5000])), "top_k": 1}
        plan = balance.plan(loads, **options)
        assert plan.expert_map.shape == balance.plan(loads * 0, **options).expert_map.shape
        assert (plan.speedup >= 1).all()
        for of_layer, expert_map, held in zip(loads, plan.expert_map, plan.experts, strict=True):
            table_of(expert_map, slots)
            assert torch.equal(balance.plan(of_layer, **options).expert_map, expert_map)
            for expert, listed in enumerate(expert_map):
                replicas = listed[listed >= 0].tolist()
                assert replicas == (held == expert).nonzero().flatten().tolist()
                rows = of_layer[expert] * world_size * options["tokens"]
                assert len(replicas) == 1 or rows > BREAK_EVEN * of_layer.sum()


@pytest.mark.parametrize("loads", [[0] * 6, [5] * 6, [1e308] * 6, [100, 101, 99, 100, 100, 100]])
def test_nothing_moves_for_nothing(loads):
    plan = balance.plan(loads, world_size=3, slots=9, tokens=1000, top_k=2)
    assert plan.experts.tolist() == [0, 1, -1, 2, 3, -1, 4, 5, -1]
    assert plan.speedup == 1


def nodes_of_groups(loads):
    """Four groups of four experts, on two nodes of two ranks."""
    options = {"world_size": 4, "slots": 16, "tokens": 4000, "top_k": 2, "ranks_per_node": 2}
    plan = balance.plan(loads, **options, groups=4)
    return [set(nodes) for nodes in (plan.expert_map // 8).view(4, -1).tolist()]


def test_a_group_stays_in_one_node_unless_that_is_slower():
    assert nodes_of_groups([3] * 8 + [1] * 8) == [{0}, {1}, {0}, {1}]
    assert nodes_of_groups([9] * 4 + [1] * 12)[0] == {0, 1}


def test_a_buffer_gives_the_same_sums_under_a_plan(local, device, rng):
    """Each expert multiplies by a number of its own."""
    loads = [100, 1, 2, 1, 30, 1]
    plan = balance.plan(loads, world_size=4, slots=10, tokens=8, top_k=3, break_even=4)
    assert (plan.experts == 0).sum() > 1
    buffers = local(SMALL, device, expert_map=plan.expert_map)
    everyones = [tokens(SMALL, 8, rng) for _ in buffers]
    everyones = [b._replace(topk_idx=b.topk_idx.clamp(max=len(loads) - 1)) for b in everyones]
    received = wait_all([b.dispatch(*everyones[b.rank].to(device), async_op=True) for b in buffers])
    pending = []
    for buffer, recv in zip(buffers, received, strict=True):
        factors = (plan.experts[list(buffer.local_experts)] + 1).to(recv.x)
        pending.append(buffer.combine(recv.x * factors[:, None, None], recv, async_op=True))
    for out, batch in zip(wait_all(pending), everyones, strict=True):
        assert_same_bits(out, reference.round_trip(*batch, lambda id_, rows: rows * (id_ + 1)))


def test_the_first_plan_keeps_each_expert_on_its_rank_and_has_the_shape_of_later_ones():
    first = balance.first_plan(5, world_size=3, slots=8)
    assert first.experts.tolist() == [0, 1, -1, 2, 3, -1, 4, -1]
    assert first.expert_map.tolist() == [[slot, -1, -1] for slot in (0, 1, 3, 4, 6)]
    later = balance.plan([9, 1, 1, 1, 1], world_size=3, slots=8, tokens=512, top_k=2)
    assert later.expert_map.shape == first.expert_map.shape
    with pytest.raises(ValueError, match="slots=4 is out of range"):
        balance.first_plan(5, world_size=3, slots=4)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"loads": [1, -2, 3, 4]}, r"loads\[1\] is -2.0; pass finite"),
        ({"loads": [[1, 2], [3, float("nan")]]}, r"loads\[1, 1\] is nan"),
        ({"loads": [[1, 2], [3]]}, "loads is a list"),
        ({"loads": {0: 1, 1: 2}}, "loads is a dict"),
        ({"loads": []}, r"loads has shape \[0\]"),
        ({"loads": torch.ones(2, 2, 4)}, r"loads has shape \[2, 2, 4\]"),
        ({"slots": 3}, "slots=3 is out of range; pass a value from 4"),
        ({"world_size": 0}, "world_size=0"),
        ({"tokens": 1.5}, "tokens=1.5 is not an integer"),
        ({"top_k": 5}, "top_k=5"),
        ({"groups": 3}, "groups=3 does not divide 4 experts"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    arguments = {"loads": [1, 2, 3, 4], "world_size": 2, "slots": 6, "tokens": 8, "top_k": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        balance.plan(**arguments | changed)
