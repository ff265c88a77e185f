"""Buffers that come and go leave no GPU memory behind."""

import pytest
import torch
from helpers import ALONE, assert_round_trip, batches, join

from ll_ep.compat import deep_ep

pytestmark = pytest.mark.gpu


def native(rng):
    with join(None, ALONE, "cuda") as buffer:
        assert_round_trip([buffer], batches(ALONE, rng))
    return buffer


def on_a_stream_of_its_own(rng):
    buffer = deep_ep.Buffer(None, 2**24, 0, device="cuda")
    x, ids, weights = batches(ALONE, rng)[0].to("cuda")
    by_rank, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, ALONE.num_experts)
    layout = (by_rank, None, in_rank, by_expert)
    rows, *_, handle, event = buffer.dispatch(x, None, *layout, ids, weights, async_finish=True)
    event.current_stream_wait()
    buffer.combine(rows, handle, async_finish=True)[2].current_stream_wait()
    buffer.destroy()
    return buffer


@pytest.mark.parametrize("come_and_go", [native, on_a_stream_of_its_own])
def test_closed_buffers_hold_no_memory(rng, come_and_go):
    torch.cuda.empty_cache()
    closed = [come_and_go(rng) for _ in range(3)]
    before = torch.cuda.memory_reserved()
    closed += [come_and_go(rng) for _ in range(150)]
    assert torch.cuda.memory_reserved() - before <= 4 * 2**20


def test_open_buffers_do_not_share_a_stream():
    first, second = (deep_ep.Buffer(None, 2**24, 0, device="cuda") for _ in range(2))
    assert first.get_comm_stream() != second.get_comm_stream()
    first.destroy()
    second.destroy()
