"""Large calls by puts go in chunks, which leave as they are staged and are used as they land."""

import pytest
import torch
from chunks import LateChunks
from helpers import (
    IN_PLACE,
    NODES,
    RECIPES,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    ignore_reports,
    launched_by,
    return_all,
    round_trip,
    send_all,
    tune,
    unguarded,
    wait_all,
)

import ll_ep
from ll_ep._abi.constants import CHUNKS, Posting
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import relayed
from ll_ep._calls import streaming as policy
from ll_ep._testing.checks import Recipe, distinct

NEVER = 10**6
SOURCE = 3  # the first rank of the second node


@pytest.fixture(params=["direct", "relay"])
def streaming(request, local, device):
    def make(streamed_tokens=(4, 4), **options):
        route = {"ranks_per_node": 3, "route": request.param}
        buffers = local(NODES, device, **route, in_place=IN_PLACE, **options)
        for buffer in buffers:
            tune(buffer, streamed_tokens=streamed_tokens)
        return buffers

    return make


@pytest.mark.parametrize("posting", [Posting.BY_WAVE, Posting.BY_BLOCK], ids=["waves", "blocks"])
def test_ranks_that_stream_meet_those_that_do_not(streaming, rng, posting):
    buffers = streaming()
    for buffer in buffers:
        tune(buffer, posting=posting)
    for how in [None, *RECIPES, Recipe(reduce="node"), Recipe(layout="rank")]:
        assert_round_trip(buffers, batches(NODES, rng), how)
        assert_round_trip(buffers, crowded(NODES, rng, [12, 13, 14, 15]), how)


@pytest.mark.parametrize("budget", [1, 2, 3, 8])
def test_the_blocks_that_post_are_within_the_budget(streaming, rng, monkeypatch, budget):
    buffers, blocks = streaming(), []
    kernels = buffers[0]._exchange.kernels
    monkeypatch.setattr(kernels.runtime, "processors", 132)  # as if it were a part of a GPU
    for by_name in kernels.by_name:
        for name, kernel in by_name.items():
            monkeypatch.setitem(by_name, name, lambda *a, k=kernel: blocks.append(a[0]) or k(*a))
    tune(buffers[0], budget=budget)
    assert_round_trip(buffers, batches(NODES, rng, [8] * 7))
    assert max(blocks) == budget


def test_a_send_is_one_kernel(streaming, rng, monkeypatch):
    buffers = streaming()
    launched = launched_by(buffers[0], monkeypatch)
    sent = send_all(buffers, batches(NODES, rng, [8] * 7))
    assert launched == ["dispatch_send"]
    received = wait_all(sent)
    launched.clear()
    sent = return_all(buffers, received)
    assert launched == ["combine_send"]
    wait_all(sent)


def test_chunks_add_messages_but_no_rows(streaming, rng):
    """Ranks 0 and 3 send each other all their tokens, and no other rank has any."""
    everyones = batches(NODES, rng, [8, 0, 0, 8, 0, 0, 0])
    everyones[0].topk_idx.fill_(NODES.experts_of(SOURCE).start)
    everyones[SOURCE].topk_idx.fill_(0)

    def traffic(streamed_tokens):
        buffers = streaming(streamed_tokens)
        assert_round_trip(buffers, everyones)
        return buffers[0].traffic()

    whole = traffic((NEVER, NEVER))
    for streamed_tokens, puts in [((8, NEVER), CHUNKS - 1), ((NEVER, 8), 1)]:
        assert traffic(streamed_tokens) == ll_ep.Traffic(
            whole.messages + 2 * puts, whole.bytes + 8 * puts
        )


@pytest.mark.parametrize("streams", [True, False], ids=["streams", "awaits all"])
def test_chunks_land_in_any_order(streaming, rng, streams):
    buffers = streaming()
    # On the CPU only the first block meets the late chunks, and the others find all there.
    tune(buffers[0], streamed_tokens=(4 if streams else NEVER, 4), budget=3)
    recipes = [Recipe("fp8"), Recipe(layout="packed", reduce="local"), Recipe(layout="rank")]
    for order, how in zip([(1, 2, 3), (3, 1, 2), (2, 3, 1)], recipes, strict=True):
        late = LateChunks(buffers, NODES, rng, SOURCE, how)
        outputs = wait_all(return_all(buffers, late.received(order), how))
        for buffer, out, batch in zip(buffers, outputs, late.everyones, strict=True):
            assert_same_bits(out, how.expected(buffer, batch, distinct))


def test_a_peer_whose_last_chunk_never_lands_is_named_and_spoils_the_call(
    streaming, rng, monkeypatch
):
    buffers = streaming(timeout=0.5)
    how = Recipe(reduce="local")  # whose plan would follow the garbage's routes
    assert_round_trip(buffers, batches(NODES, rng), how)
    ignore_reports(buffers, monkeypatch)
    received = LateChunks(buffers, NODES, rng, SOURCE, how).received((1, 2))
    assert all(out.isnan().all() for out in wait_all(return_all(buffers, received, how)))
    monkeypatch.undo()
    with pytest.raises(ll_ep.PeerTimeout, match="rank 3 in dispatch"):
        buffers[0].check()
    for buffer in buffers:
        buffer.reset()
    round_trip(buffers, batches(NODES, rng))


@pytest.mark.slow
def test_a_send_whose_heap_is_overwritten_does_not_hang(local, rng):
    """Its posters would wait for ever for a pass that they have counted already."""
    buffers = unguarded(local(NODES, "cpu", ranks_per_node=3, in_place=IN_PLACE, timeout=0.1))
    comm = buffers[0]._comm
    posted = comm.regions["passes"].offset_of(1) + 8  # of a dispatch's last pass
    comm.memory[posted : posted + 8].view(torch.int64).fill_(2**40)
    with pytest.raises(ll_ep.PeerTimeout, match="rank 0 in dispatch"):
        send_all(buffers[:1], batches(NODES, rng))
        buffers[0].check()
    assert comm.region("traffic")[0] == 0  # no put


def test_with_masks_such_a_peer_has_sent_nothing(local, device, rng):
    buffers = local(NODES, device, ranks_per_node=3, on_timeout="mask", timeout=0.5)
    for buffer in buffers:
        tune(buffer, streamed_tokens=(4, 4))
    recv = LateChunks(buffers, NODES, rng, SOURCE).received((1, 2))[0]
    assert recv.counts[:2].tolist() == [6 * NODES.max_tokens] * 2
    assert buffers[0].masked_ranks() == [SOURCE]


@pytest.mark.parametrize(("world", "tokens", "sums"), [(16, 71, 104), (64, 32, 25), (256, 50, 18)])
def test_where_deepseeks_calls_begin_to_stream(world, tokens, sums):
    """docs/protocol.md gives these."""
    layout = HeapLayout(Shape(world, 256, 7168, 8, 128), relayed(8))
    assert policy.streamed_tokens(layout) == (tokens, 19)
    assert next(count for count in range(1, 129) if policy.head_of_sums(layout, count, 19)) == sums
