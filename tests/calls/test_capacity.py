"""Full buffers, large offsets, limits and sizes."""

import dataclasses
import itertools

import pytest
import torch
from helpers import (
    IN_PLACE,
    QUANTS,
    RELAY,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    return_all,
    send_all,
    tokens,
    wait_all,
)

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import LIMITS, Shape
from ll_ep._testing.checks import Recipe

PUTS = {"unmapped": True}
DEEPSEEK = {"num_experts": 256, "hidden": 7168, "top_k": 8, "max_tokens": 128}


def guard_mask(layout):
    outside = torch.ones(layout.heap.nbytes, dtype=torch.bool)
    for region in layout.heap.values():
        outside[region.offset : region.end] = False
    return outside


@pytest.mark.parametrize(
    ("max_tokens", "options"), [(1, {}), (2, PUTS), (8, {}), (8, PUTS), (1, RELAY), (8, RELAY)]
)
def test_full_buffers_leave_the_guards_round_each_region(local, device, rng, max_tokens, options):
    shape = dataclasses.replace(SMALL, max_tokens=max_tokens)
    buffers = local(shape, device, **options)
    guards = guard_mask(buffers[0]._exchange.layout).to(device)
    for buffer in buffers:
        buffer._comm.memory[guards] = 0xA5
    for quant in (None, None, "fp8", "fp8"):
        assert_round_trip(buffers, batches(shape, rng, [max_tokens] * 4, unrouted=0), quant)
        for experts in ([0, 1, 2], [7, 8, 9]):
            assert_round_trip(buffers, crowded(shape, rng, experts), quant)
        if options == RELAY:
            assert_round_trip(buffers, batches(shape, rng, [max_tokens] * 4), Recipe(reduce="node"))
    for buffer in buffers:
        assert buffer._comm.memory[guards].unique().tolist() == [0xA5]


def test_offsets_past_32_bits(local, device, rng):
    """The second slot of the heap, and the last expert's rows, lie beyond 4 GiB."""
    shape = Shape(2, 10, 32768, 8, 4096, torch.float32)
    buffers = local(shape, device)
    layout = buffers[0]._exchange.layout
    assert layout.heap["combine_inbox"].strides[0] >= 2**32 <= 4 * shape.capacity * shape.row_bytes
    for _ in range(2):
        everyones = batches(shape, rng, [2, 3])
        everyones[0].topk_idx[0, :2] = torch.tensor([4, 9])
        assert_round_trip(buffers, everyones)


def test_one_token_too_many_can_be_retried(local, device, rng):
    buffers = local(SMALL, device)
    everyones = batches(SMALL, rng)
    sent = send_all(buffers[:3], everyones)
    with pytest.raises(ValueError, match="9 tokens but max_tokens=8"):
        buffers[3].dispatch(*tokens(SMALL, 9, rng).to(device), async_op=True)
    wait_all(sent + send_all(buffers[3:], everyones))
    assert_round_trip(buffers, everyones)


@pytest.mark.parametrize("name", LIMITS)
def test_sizes_beyond_the_limits_are_refused(name):
    for value in (0, LIMITS[name] + 1, 2**70):
        with pytest.raises(ValueError, match=f"{name}={value} .* 1 to {LIMITS[name]}"):
            ll_ep.Buffer.local(**{**vars(SMALL), name: value})
    with pytest.raises(TypeError, match=f"{name}=2.0"):
        ll_ep.Buffer.heap_bytes(**{**vars(SMALL), name: 2.0})


def test_heap_bytes_is_what_gets_allocated(local):
    for staging in (False, True):
        buffer = local(SMALL, "cpu", unmapped=staging)[0]
        predicted = ll_ep.Buffer.heap_bytes(**vars(SMALL), staging=staging)
        assert predicted == buffer.nbytes == buffer._comm.memory.numel()


@pytest.mark.parametrize("in_place", [(), IN_PLACE])
def test_result_bytes_is_what_a_dispatch_allocates(local, rng, in_place):
    buffers = local(SMALL, "cpu", in_place=in_place)
    heap = buffers[0]._comm.memory.untyped_storage().data_ptr()
    for quant, (layout, alignment) in itertools.product(
        QUANTS, [("expert", 1), ("packed", 8), ("rank", 1)]
    ):
        recipe = Recipe(quant, layout=layout, alignment=alignment)
        received = wait_all(send_all(buffers, batches(SMALL, rng), recipe))
        tensors = [*vars(received[0]).values(), received[0].counts]
        storages = [t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor)]
        options = {"quant": quant, "layout": layout, "alignment": alignment, "in_place": in_place}
        predicted = ll_ep.Buffer.result_bytes(**vars(SMALL), **options)
        assert predicted == sum(each.nbytes() for each in storages if each.data_ptr() != heap)
        wait_all(return_all(buffers, received))
    for bad in ({"quant": "fp4"}, {"layout": "rows"}, {"alignment": 8}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
            ll_ep.Buffer.result_bytes(**vars(SMALL), **bad)


@pytest.mark.parametrize("layout", IN_PLACE)
def test_dequantize_takes_a_few_rows_at_a_time(local, rng, monkeypatch, layout):
    buffers, sizes, dequantize = local(SMALL, "cpu"), [], reference.dequantize

    def measuring(data, *rest):
        sizes.append(data.numel())
        return dequantize(data, *rest)

    for quant in QUANTS[1:]:
        recipe = Recipe(quant, layout=layout)
        recv = wait_all(send_all(buffers, crowded(SMALL, rng, [0, 1, 2]), recipe))[0]
        whole, most = recv.dequantize(), 15 * SMALL.hidden
        with monkeypatch.context() as patch:
            patch.setattr("ll_ep._calls.results._DEQUANTIZED_AT_ONCE", most)
            patch.setattr(reference, "dequantize", measuring)
            assert_same_bits(recv.dequantize(), whole)
        assert max(sizes) <= most < whole.numel()


def test_heaps_stay_small():
    assert ll_ep.Buffer.heap_bytes(8, **DEEPSEEK) <= 64e6
    assert ll_ep.Buffer.heap_bytes(8, **DEEPSEEK, staging=True) <= 190e6
