"""Once a call has returned, its caller may do anything to its inputs."""

import pytest
import torch
from batch_trips import assert_received
from helpers import (
    IN_PLACE,
    PAIR,
    RELAY,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    expected,
    send_all,
    tune,
    wait_all,
)
from shims import HOOK, each, local_shims, trips_for

import ll_ep
from ll_ep import reference
from ll_ep._testing.checks import Recipe
from ll_ep.compat import deep_ep

networks = pytest.mark.parametrize("options", [{}, {"unmapped": True}, RELAY], ids=str)


def overwrite(*arguments):
    for each_one in arguments:
        if isinstance(each_one, tuple):
            overwrite(*each_one)
        elif isinstance(each_one, torch.Tensor):
            each_one.view(-1).view(torch.uint8).fill_(0)


def send_and_overwrite(method, *args, **kwargs):
    """The call gets copies of the tensors."""
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    pending = method(*args, **kwargs, async_op=True)
    overwrite(*args, *kwargs.values())
    return pending


@networks
@pytest.mark.parametrize(("most", "bound"), [(8, 8), (8, None), (30, 30), (30, None)])
def test_the_inputs_of_batches(local, device, rng, options, most, bound):
    buffers = local(SMALL, device, **options)
    for buffer in buffers:
        tune(buffer, few_tokens=2)  # so that a combine would read its own rows from y
    pair, scaled = Recipe("fp8", prequantized=True), Recipe("nvfp4", global_scale=3.0)
    for recipe in (pair, scaled, Recipe()):
        everyones = batches(SMALL, rng, [most, 3, 0, most])
        inputs = [recipe.dispatch_arguments(batch, device) for batch in everyones]
        received = wait_all(
            [
                send_and_overwrite(
                    b.dispatch_any, **inputs[b.rank] | {"layout": "packed"}, bound=bound
                )
                for b in buffers
            ]
        )
        for buffer, recv in zip(buffers, received, strict=True):
            assert_received(buffer, recv, everyones, recipe)

    calls = list(zip(buffers, received, [batch.to(device) for batch in everyones], strict=True))
    again = wait_all([send_and_overwrite(b.dispatch_again, t.x, recv) for b, recv, t in calls])
    outputs = wait_all(
        [send_and_overwrite(b.combine, answer(b, r), r, t.topk_weights) for b, r, t in calls]
    )
    for buffer, recv, out in zip(buffers, again, outputs, strict=True):
        assert_received(buffer, recv, everyones)
        assert_same_bits(out, expected(everyones[buffer.rank]))
    sent = [send_and_overwrite(b.combine_weights, r.src_token.float(), r) for b, r, _ in calls]
    for values, batch in zip(wait_all(sent), everyones, strict=True):
        tokens = torch.arange(len(batch.x), dtype=torch.float32)[:, None]
        assert_same_bits(values, tokens * (batch.topk_idx >= 0))


def test_the_expert_map_of_a_batch(local, device, rng):
    first = torch.arange(4)[:, None]
    buffers, everyones = local(PAIR, device, expert_map=first), batches(PAIR, rng, [30, 30])
    sent = [b.dispatch_any(*everyones[b.rank].to(device), async_op=True) for b in buffers]
    for buffer in buffers:
        buffer.set_expert_map(first.flip(0))
    for buffer, recv in zip(buffers, wait_all(sent), strict=True):
        assert_received(buffer, recv, everyones)


@networks
def test_the_weights_of_two_combines(local, device, rng, options):
    buffers, everyones = local(SMALL, device, **options), batches(SMALL, rng)
    received = wait_all(send_all(buffers, everyones))
    others = [batch._replace(topk_weights=batch.topk_weights + 1) for batch in everyones]
    sent = [
        [
            send_and_overwrite(b.combine, answer(b, recv), recv, t.topk_weights.to(device))
            for b, recv, t in zip(buffers, received, data, strict=True)
        ]
        for data in (everyones, others)
    ]
    for pending, data in zip(sent, (everyones, others), strict=True):
        for out, batch in zip(wait_all(pending), data, strict=True):
            assert_same_bits(out, expected(batch))


def test_the_inputs_of_the_stand_ins_hooks(device, rng):
    with local_shims(PAIR, device) as shims:
        trips = each(trips_for(shims, PAIR, rng), "dispatch")
        for trip in trips:
            trip.ids, trip.weights = trip.ids.clone(), trip.weights.clone()
            trip.combine(y := trip.outputs(), **HOOK)
            overwrite(y, trip.ids, trip.weights)
        for trip in trips:
            trip.hook()
            trip.verify()


def test_the_inputs_of_a_deferred_epilogue(device, rng):
    shims = deep_ep.EPBuffer._local(2, PAIR.max_tokens, PAIR.hidden, PAIR.top_k, device=device)
    everyones = batches(PAIR, rng, [8, 8])
    defer = {"async_with_compute_stream": True, "defer_epilogue": True}

    def call(method, *args, **kwargs):
        event = method(*args, **kwargs, **defer)
        if device == "cuda":  # as with DeepEP, the send is on the buffer's stream
            torch.cuda.synchronize()
        overwrite(*args, *kwargs.values())
        return event

    inputs = [[tensor.to(device, copy=True) for tensor in batch] for batch in everyones]
    sent = [call(b.dispatch, *inputs[b.rank_idx], num_experts=4, do_cpu_sync=False) for b in shims]
    received, bias = wait_all(sent), torch.ones(8, PAIR.hidden, dtype=PAIR.dtype)
    sent = [
        call(shim.combine, rows, handle, bias=bias.to(device, copy=True))
        for shim, (rows, _, _, handle) in zip(shims, received, strict=True)
    ]
    for (out, _), (x, ids, _) in zip(wait_all(sent), everyones, strict=True):
        ranks = reference.ranks_of(ids, 4, 2)
        copies = (ranks == 0).any(1, True).float() + (ranks == 1).any(1, True)
        assert_same_bits(out, ((x * copies).to(x.dtype).float() + 1).to(x.dtype))


def test_tensors_in_the_heap_are_taken_back(local, device, rng):
    buffers, everyones = local(PAIR, device, in_place=IN_PLACE), batches(PAIR, rng, [8, 8])
    recipe = Recipe(layout="rank", combine_input=True)
    received, sent = wait_all(send_all(buffers, everyones, recipe)), []
    for buffer, recv in zip(buffers, received, strict=True):
        y = buffer.combine_input(recv).copy_(answer(buffer, recv))
        sent.append(buffer.combine(y, recv, async_op=True))
        assert recv.x.isnan().all() and y.isnan().all()
        with pytest.raises(RuntimeError, match="more than one element"):
            y.copy_(torch.zeros_like(y))
    for buffer, out in zip(buffers, wait_all(sent), strict=True):
        right = recipe.expected(buffer, everyones[buffer.rank], ll_ep._testing.checks.distinct)
        assert_same_bits(out, right)
