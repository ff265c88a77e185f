"""Real processes, over every transport."""

import dataclasses

import numpy as np
import pytest
import torch.distributed as dist
from graphs import Captured
from helpers import (
    IN_PLACE,
    PAIR,
    RECIPES,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    round_trip,
)
from processes import TRANSPORTS, check_ranks

from ll_ep._testing.checks import distinct

gpu = pytest.mark.gpu


def exact_with_any_mapping(group, device, transport, seed):
    rng = np.random.default_rng(seed)
    for unmapped in (False, True, [1]):
        with join(group, SMALL, device, transport=transport, unmapped=unmapped) as buffer:
            assert (buffer.rank, buffer.transport) == (group.rank(), transport)
            for quant in (None, "fp8", None):
                assert_round_trip([buffer], batches(SMALL, rng), quant)
                batch = batches(SMALL, rng)[buffer.rank]
                recv = buffer.dispatch(*batch.to(device), quant=quant)
                assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch, quant))


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_transports(device, transport, seed):
    check_ranks(4, exact_with_any_mapping, device, transport, seed)


def options_over_puts(group, device, transport, seed):
    rng = np.random.default_rng(seed)
    options = {"transport": transport, "unmapped": [1, 2], "in_place": IN_PLACE, "max_sms": 4}
    with join(group, SMALL, device, **options) as buffer:
        for recipe in RECIPES:
            assert_round_trip([buffer], batches(SMALL, rng), recipe)
            if device == "cuda":
                ((out, batch),) = Captured([buffer], SMALL, rng, 8, recipe).replay()
                assert_same_bits(out, recipe.expected(buffer, batch, distinct))
        first, batch = (batches(SMALL, rng)[buffer.rank] for _ in range(2))
        out = buffer.dispatch(*first.to(device)).x
        recv = buffer.dispatch(*batch.to(device), out=out)
        assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(batch))


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_options_over_puts(device, transport, seed):
    check_ranks(4, options_over_puts, device, transport, seed)


def many_round_trips(group, seed):
    rng, shape = np.random.default_rng(seed), dataclasses.replace(SMALL, world_size=8)
    with join(group, shape, "cpu") as buffer:
        assert buffer.transport == "shm"
        for _ in range(30):
            assert_round_trip([buffer], batches(shape, rng))


@pytest.mark.slow
def test_eight_ranks_share_the_cores_and_an_empty_cache(seed, tmp_path):
    check_ranks(8, many_round_trips, seed, LL_EP_CACHE=str(tmp_path))
    assert len(list(tmp_path.glob("*.so"))) == 1


def in_subgroups(group, device, transport, seed):
    halves = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    rng = np.random.default_rng(seed + group.rank() % 2)
    with join(halves[group.rank() % 2], PAIR, device, transport=transport, unmapped=True) as buffer:
        assert (buffer.rank, buffer.world_size) == (group.rank() // 2, 2)
        assert_round_trip([buffer], batches(PAIR, rng))
    with pytest.raises(TypeError, match="not a group that this process belongs to"):
        join(halves[1 - group.rank() % 2], PAIR, device)


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_subgroups(device, transport, seed):
    check_ranks(4, in_subgroups, device, transport, seed)


def replaying_beside_eager(group, transport, unmapped, seed):
    rng = np.random.default_rng(seed + group.rank())
    with join(group, PAIR, "cuda", transport=transport, unmapped=unmapped) as buffer:
        graph = Captured([buffer], PAIR, rng, count=8)
        for _ in range(20):
            if rng.random() < 0.5:
                ((out, batch),) = graph.replay()
            else:
                everyones = batches(PAIR, rng)
                (out,), batch = round_trip([buffer], everyones), everyones[buffer.rank]
            assert_same_bits(out, expected(batch))
        buffer.check()


@gpu
@pytest.mark.parametrize(("transport", "unmapped"), [("auto", False), ("nvshmem", True)])
def test_one_rank_replays_while_another_runs_eagerly(transport, unmapped, seed):
    check_ranks(2, replaying_beside_eager, transport, unmapped, seed)
