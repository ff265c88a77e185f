"""Generated shapes, routings and call schedules."""

import contextlib

import numpy as np
import pytest
import torch
from helpers import (
    RELAY,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    return_all,
    send_all,
    wait_all,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ll_ep
from ll_ep._abi.shape import DTYPES, Shape

seeds = st.integers(0, 2**32)
unmapped_ranks = st.sets(st.integers(0, SMALL.world_size - 1))
topologies = st.fixed_dictionaries({"unmapped": unmapped_ranks}) | st.just(RELAY)
shapes = st.builds(
    Shape,
    world_size=st.integers(1, 7),
    num_experts=st.integers(1, 80),
    hidden=st.integers(1, 1500),
    top_k=st.integers(1, 32),
    max_tokens=st.integers(1, 70),
    dtype=st.sampled_from(list(DTYPES.values())),
)


def examples(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count, deadline=None, derandomize=True, suppress_health_check=checks
    )


@contextlib.contextmanager
def opened(shape, device, **options):
    with contextlib.ExitStack() as stack:
        buffers = ll_ep.Buffer.local(**vars(shape), device=device, timeout=5, **options)
        yield [stack.enter_context(buffer) for buffer in buffers]


@pytest.mark.optimised
@pytest.mark.slow
@examples(6)
@given(shapes, st.booleans(), st.sampled_from(["raise", "mask"]), seeds)
def test_any_shape(device, shape, unmapped, on_timeout, seed):
    rng = np.random.default_rng(seed)
    with opened(shape, device, unmapped=unmapped, on_timeout=on_timeout) as buffers:
        for quant in ("fp8", None):
            assert_round_trip(buffers, batches(shape, rng), quant)


choice = st.integers(-1, SMALL.num_experts - 1) | st.integers(-(2**63), -1)
routes = st.lists(st.lists(choice, min_size=3, max_size=3), max_size=SMALL.max_tokens)


@examples(40)
@given(st.lists(routes, min_size=4, max_size=4), topologies, seeds)
def test_any_routing(device, routing, topology, seed):
    everyones = batches(SMALL, np.random.default_rng(seed), list(map(len, routing)))
    for batch, ids in zip(everyones, routing, strict=True):
        batch.topk_idx.copy_(torch.tensor(ids, dtype=torch.int64).view(-1, 3))
    with opened(SMALL, device, **topology) as buffers:
        assert_round_trip(buffers, everyones)


@examples(25)
@given(st.lists(st.sampled_from("DQdCc"), min_size=8, max_size=40), topologies, seeds)
def test_any_schedule(device, steps, topology, seed):
    """D and Q send a dispatch and C a combine of any earlier one; d and c receive."""
    rng, dispatches, results, combines = np.random.default_rng(seed), [], [], []
    with opened(SMALL, device, **topology) as buffers:
        for step in ["D", "d", *steps, "C", "c", "c"]:
            if step in "DQ" and len(dispatches) < 2:
                everyones, quant = batches(SMALL, rng), "fp8" if step == "Q" else None
                right = [expected(batch, quant) for batch in everyones]
                dispatches.append((send_all(buffers, everyones, quant), right))
            elif step == "d" and dispatches:
                sent, right = dispatches.pop(0)
                results.append((wait_all(sent), right))
            elif step == "C" and len(combines) < 2:
                received, right = results[rng.integers(len(results))]
                combines.append((return_all(buffers, received), right))
            elif step == "c" and combines:
                sent, right = combines.pop(0)
                for out, expectation in zip(wait_all(sent), right, strict=True):
                    assert_same_bits(out, expectation)
        for buffer in buffers:
            buffer.check()
