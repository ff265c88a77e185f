"""A batch takes the rounds that its tokens need, however many its bound allows."""

import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip, assert_received
from helpers import (
    IN_PLACE,
    NODES,
    PAIR,
    RELAY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    wait_all,
)
from processes import check_ranks

from ll_ep._abi.constants import EPOCH_TICKS, Half
from ll_ep._testing.checks import Recipe

BOUND = 70
WAYS = [Recipe("fp8", layout="packed", alignment=4, reduce="local"), Recipe(layout="dense")]


def calls_received(buffer):
    """Dispatches and combines, as the device has counted them."""
    buffer.check()
    return buffer._comm.region("progress")[:, Half.RECEIVE].cpu() // EPOCH_TICKS


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (SMALL, {}),
        (SMALL, {"unmapped": [1], "in_place": IN_PLACE}),
        (NODES, {**RELAY, "in_place": IN_PLACE}),
    ],
    ids=["mapped", "puts", "relays"],
)
def test_rounds_follow_the_rank_with_most_tokens(local, device, rng, shape, options):
    buffers, size = local(shape, device, **options), shape.max_tokens
    for number, most in enumerate([0, size, size + 1, 3 * size, BOUND, 2]):
        counts = rng.integers(0, most + 1, shape.world_size)
        counts[rng.permutation(shape.world_size)[:2]] = most, 0
        before, rounds = calls_received(buffers[0]), max(-(-most // size), 1)
        everyones, how = batches(shape, rng, counts), WAYS[number % 2]
        received = assert_batch_trip(buffers, everyones, how, BOUND)
        assert (calls_received(buffers[0]) - before).tolist() == [1 + rounds, rounds]

        again = [
            buffer.dispatch_again(batch.x.to(device), recv, quant=how.quant, async_op=True)
            for buffer, batch, recv in zip(buffers, everyones, received, strict=True)
        ]
        for buffer, recv in zip(buffers, wait_all(again), strict=True):
            assert_received(buffer, recv, everyones, how)
    assert_round_trip(buffers, batches(shape, rng))


def test_with_masks_every_round_runs(local, device, rng):
    """Survivors may not all have heard how many tokens a dead rank had."""
    buffers = local(SMALL, device, on_timeout="mask")
    assert_batch_trip(buffers, batches(SMALL, rng), bound=3 * SMALL.max_tokens)
    assert calls_received(buffers[0]).tolist() == [4, 3]


def graph_beside_eager_peer(group, options, seed):
    """The graph's branch is taken or not, by the tokens of the peer alone."""
    rng, rank = np.random.default_rng(seed), group.rank()
    with join(group, PAIR, "cuda", **options) as buffer:

        def round_trip(batch):
            recv = buffer.dispatch_any(*batch, bound=BOUND)
            return recv, buffer.combine(answer(buffer, recv), recv)

        static, graph = batches(PAIR, rng, [3, 3])[0].to("cuda"), torch.cuda.CUDAGraph()
        round_trip(static)
        if rank == 0:
            with torch.cuda.graph(graph):
                recv, out = round_trip(static)
        for count in [2, BOUND, 0, PAIR.max_tokens + 1, PAIR.max_tokens, 40]:
            everyones = batches(PAIR, rng, [3, count])
            if rank == 0:
                for tensor, fresh in zip(static, everyones[0], strict=True):
                    tensor.copy_(fresh)
                graph.replay()
            else:
                recv, out = round_trip(everyones[1].to("cuda"))
            assert_received(buffer, recv, everyones)
            assert_same_bits(out, expected(everyones[rank]))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"unmapped": [1]}], ids=["mapped", "puts"])
def test_a_graph_serves_a_peer_with_any_tokens(options, seed):
    check_ranks(2, graph_beside_eager_peer, options, seed)
