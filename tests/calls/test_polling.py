"""Small calls, whose rows are their own flags."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from batch_trips import assert_batch_trip, send_batches
from graphs import Captured
from helpers import (
    QUANTS,
    ROOMY,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    ignore_reports,
    lacking,
    return_all,
    round_trip,
    send_all,
    tune,
    unguarded,
    wait_all,
    with_nans_as_sentinels,
    with_sentinels,
)
from polling import polled_sources, warmed_up
from shims import assert_exact, each, local_shims, trips_for

import ll_ep
from ll_ep import reference
from ll_ep._abi.constants import COMBINE, DISPATCH, ESCAPE, KINDS
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape
from ll_ep._testing.checks import Arrivals, Recipe, distinct

ALL = [0, 1, 2, 3]


def small(rng, counts=(8, 8, 8, 8)):
    return batches(ROOMY, rng, counts)


def polled(buffer):
    return [polled_sources(buffer, kind) for kind in (DISPATCH, COMBINE)]


@pytest.fixture
def buffers(local, device, rng):
    return warmed_up(local(ROOMY, device), ROOMY, rng)


@pytest.mark.parametrize("layout", ["expert", "packed", "rank"])
def test_every_format_and_layout(buffers, rng, layout):
    for quant in QUANTS:  # each of these covers no more than plain rows do
        for prequantized in {False, quant is not None}:
            recipe = Recipe(
                quant, prequantized, layout=layout, alignment=1 + 3 * (layout == "packed")
            )
            assert_round_trip(warmed_up(buffers, ROOMY, rng), small(rng, [8, 0, 1, 5]), recipe)
            assert polled(buffers[0]) == [ALL, ALL]


def test_which_calls_are_polled(local, device, rng):
    """A call needs the last one in its slot to have blanked enough, on every rank."""
    buffers = local(ROOMY, device)
    for counts, dispatches, combines in [
        ([4, 4, 4, 4], [], []),
        ([4, 4, 4, 4], [], []),
        ([4, 0, 4, 4], ALL, ALL),
        ([4, 4, 5, 4], [0, 1, 3], []),
        ([4, 1, 2, 3], [0, 2, 3], ALL),
        ([48, 4, 4, 4], [1, 2, 3], []),
        ([4, 1, 2, 48], [0, 1, 2], []),
        ([1, 1, 1, 1], [], []),
        ([1, 1, 1, 1], [], []),
        ([1, 1, 1, 1], ALL, ALL),
    ]:
        assert_round_trip(buffers, small(rng, counts))
        assert [polled(buffer) for buffer in buffers] == [[dispatches, combines]] * 4, counts


def test_any_sequence_of_calls(buffers, rng):
    most = buffers[0]._exchange.kernels.small_tokens
    recipes = [Recipe(), Recipe("fp8"), Recipe(layout="rank"), Recipe(reduce="local")]
    recipes += [Recipe("nvfp4", layout="packed"), Recipe(combine_quant="fp8")]
    for _ in range(40):
        counts = rng.choice([most, 2, 0, most + 1], 4, p=[0.7, 0.15, 0.1, 0.05])
        tune(buffers[rng.integers(4)], budget=int(rng.integers(1, 20)))
        if rng.random() < 0.1:
            assert_batch_trip(buffers, small(rng, counts), Recipe(layout="packed"))
        else:
            assert_round_trip(buffers, small(rng, counts), recipes[rng.integers(len(recipes))])


def test_the_fullest_small_call_stays_in_its_third(local, device, rng):
    buffers = local(ROOMY, device)
    most = buffers[0]._exchange.kernels.small_tokens
    for _ in range(6):
        ids = torch.tensor([3, 4, 5]).repeat(most, 1)
        assert_round_trip(buffers, [b._replace(topk_idx=ids) for b in small(rng, [most] * 4)])
    assert polled(buffers[1]) == [ALL, ALL]


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@pytest.mark.parametrize("share", [0.005, 1])
@pytest.mark.parametrize("quant", [None, "fp8"])
def test_a_dispatch_delivers_any_bits(buffers, rng, share, quant):
    for _ in range(2):
        everyones, rows = small(rng), []
        weights = [with_sentinels(batch.topk_weights, rng, share) for batch in everyones]
        for batch in everyones:
            parts = reference.quantize(batch.x) if quant else [batch.x]
            rows.append(tuple(with_sentinels(part, rng, share) for part in parts))
        sent = []
        for buffer, batch, x, given in zip(buffers, everyones, rows, weights, strict=True):
            x = tuple(part.to(buffer.device) for part in x)
            choices = (batch.topk_idx.to(buffer.device), given.to(buffer.device))
            sent.append(
                buffer.dispatch(x if quant else x[0], *choices, layout="rank", async_op=True)
            )
        for buffer, recv in zip(buffers, wait_all(sent), strict=True):
            arrivals = Arrivals(buffer, recv)
            assert polled_sources(buffer, DISPATCH) == ALL
            for i, (rank, token) in enumerate(arrivals.origins.tolist()):
                for got, part in zip(arrivals.parts, rows[rank], strict=True):
                    assert torch.equal(bits(got[i]), bits(part[token]))
                here = arrivals.ids[arrivals.rows[i]] >= 0
                got = recv.topk_weights[arrivals.rows[i]].cpu()
                assert torch.equal(bits(got[here]), bits(weights[rank][token][here]))


@pytest.mark.parametrize("share", [0.005, 1])
def test_a_combine_sums_any_bits(buffers, rng, share):
    for _ in range(2):
        everyones = [batch._replace(x=with_sentinels(batch.x, rng, share)) for batch in small(rng)]
        received = wait_all(send_all(buffers, everyones))
        ys = [with_nans_as_sentinels(answer(*pair)) for pair in zip(buffers, received, strict=True)]
        assert any((y.view(torch.int32) >= ESCAPE).any() for y in ys)
        sent = [b.combine(ys[b.rank], received[b.rank], async_op=True) for b in buffers]
        for out, batch in zip(wait_all(sent), everyones, strict=True):
            assert_same_bits(out, expected(batch))
        assert polled(buffers[0]) == [ALL, ALL]


def test_a_tag_may_look_blank(buffers, rng):
    """It travels in the manifest."""
    everyones = small(rng)
    inputs = [batch.to(buffers[0].device) for batch in everyones]
    sent = [b.dispatch(*inputs[b.rank], tag=ESCAPE + 1, async_op=True) for b in buffers]
    for out, batch in zip(wait_all(return_all(buffers, wait_all(sent))), everyones, strict=True):
        assert_same_bits(out, expected(batch))
    assert polled(buffers[0]) == [ALL, ALL]


def test_two_calls_outstanding(buffers, rng):
    for _ in range(3):
        data = [small(rng), small(rng)]
        sent = [send_all(buffers, everyones) for everyones in data]
        received = [wait_all(pending) for pending in sent]
        sent = [return_all(buffers, recv) for recv in received]
        for pending, everyones in zip(sent, data, strict=True):
            for out, batch in zip(wait_all(pending), everyones, strict=True):
                assert_same_bits(out, expected(batch))
        assert polled(buffers[0]) == [ALL, ALL]


@pytest.mark.parametrize("few_tokens", [0, 8])
def test_whole_calls_beside_halves(buffers, rng, few_tokens):
    own, *others = buffers
    tune(own, few_tokens=few_tokens)
    for recipe in (Recipe(), Recipe(layout="rank"), Recipe("fp8")):
        everyones = small(rng)
        sent = send_all(others, everyones, recipe)
        recv = own.dispatch(**recipe.dispatch_arguments(everyones[0], own.device))
        returning = return_all(others, wait_all(sent), recipe)
        outputs = [own.combine(answer(own, recv), recv), *wait_all(returning)]
        for buffer, out, batch in zip(buffers, outputs, everyones, strict=True):
            assert_same_bits(out, recipe.expected(buffer, batch, distinct))
        assert polled(own) == [ALL, ALL]


@pytest.mark.gpu
def test_graphs_of_any_sizes_mix(local, rng):
    buffers = local(ROOMY, "cuda")
    graphs = [
        Captured(buffers, ROOMY, rng, count, "fp8", trips)
        for count, trips in [(8, 3), (1, 1), (48, 1)]
    ]
    for choice in [*rng.integers(0, 3, 20), 0, 0]:
        for out, batch in graphs[choice].replay():
            assert_same_bits(out, expected(batch, "fp8"))
    assert polled(buffers[0]) == [ALL, ALL]


def test_many_choices_and_many_ranks(local, device, rng):
    """A sum takes several batches of terms, and a manifest more than one look."""
    shape = Shape(world_size=5, num_experts=300, hidden=136, top_k=22, max_tokens=32)
    buffers = local(shape, device)
    most = buffers[0]._exchange.kernels.small_tokens
    for _ in range(4):
        everyones = batches(shape, rng, [most] * 5)
        everyones[0].topk_idx[:] = torch.arange(22)
        assert_round_trip(buffers, everyones)
    assert polled(buffers[0]) == [[*range(5)]] * 2


def test_zeroing_the_heap_starts_afresh(device, rng):
    with local_shims(ROOMY, device) as shims:
        for _ in range(2):
            for count in (8, 8, 8):
                assert_exact(trips_for(shims, ROOMY, rng, "fp8", [count] * 4))
            assert polled(shims[0]) == [ALL, ALL]
            for shim in shims:
                shim.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
                shim._comm.notice_zeroing()  # as ranks of one process compare their resets


def test_choices_may_be_dropped_at_the_combine(device, rng):
    with local_shims(ROOMY, device) as shims:
        for _ in range(4):
            trips = each(trips_for(shims, ROOMY, rng, counts=[8] * 4), "dispatch")
            for trip in trips:
                trip.ids = trip.ids.masked_fill(torch.rand_like(trip.weights) < 0.3, -1)
            for trip in each(trips, "combine"):
                trip.verify(trip.batch._replace(topk_idx=trip.ids.cpu()))
        assert polled(shims[0]) == [ALL, ALL]


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_silent_peer(local, device, rng, monkeypatch, phase):
    buffers, everyones = (
        unguarded(warmed_up(local(ROOMY, device, timeout=0.3), ROOMY, rng)),
        small(rng),
    )
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        received = wait_all(send_all(buffers[: 3 if phase == "dispatch" else 4], everyones))
        outputs = wait_all(return_all(buffers[:3], received[:3]))
    for buffer, out, batch in zip(buffers, outputs, everyones, strict=False):
        assert_same_bits(out, lacking(batch, ROOMY, [3]))
        with pytest.raises(ll_ep.PeerTimeout, match=f"rank 3.* in {phase}"):
            buffer.check()
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(warmed_up(buffers, ROOMY, rng), small(rng))
    assert polled(buffers[0]) == [ALL, ALL]


class HeldSend:
    """A send that has signalled its arrival at one rank, and has stored nothing there yet."""

    def __init__(self, sender, receiver, kind, send):
        inbox = receiver._exchange.layout.heap[f"{KINDS[kind]}_inbox"]
        self._places = [
            receiver._comm.memory[inbox.offset : inbox.end].view(torch.int32),
            sender._comm.region("progress"),
        ]
        before = [place.clone() for place in self._places]
        self.pending = send()
        self._after = [place.clone() for place in self._places]
        self._changed = [now != then for now, then in zip(self._after, before, strict=True)]
        for place, values in zip(self._places, before, strict=True):
            place.copy_(values)

    def go_on(self):
        for place, values, changed in zip(self._places, self._after, self._changed, strict=True):
            place[changed] = values[changed]


def held(buffers, everyones, kind):
    """All ranks' pending calls of a kind, of which the last rank's is held up for the first."""
    calls = lambda some: send_all(some, everyones)  # noqa: E731
    if kind == COMBINE:
        received = wait_all(send_all(buffers, everyones))
        calls = lambda some: return_all(some, [received[b.rank] for b in some])  # noqa: E731
    pending = calls(buffers[:3])
    late = HeldSend(buffers[3], buffers[0], kind, lambda: calls(buffers[3:]))
    return pending + late.pending, late


def crossing(rng):
    """Ranks 0 and 3 have rows for each other, and for no other rank's sake."""
    everyones = small(rng)
    everyones[0].topk_idx[:4, 0], everyones[3].topk_idx[:4, 0] = 9, 0
    return everyones


@pytest.mark.parametrize("kind", [DISPATCH, COMBINE])
def test_rows_that_come_long_after_their_arrival(local, rng, kind):
    buffers, everyones = warmed_up(local(ROOMY, "cpu"), ROOMY, rng), crossing(rng)
    pending, late = held(buffers, everyones, kind)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait_all, pending)
        time.sleep(0.1)
        assert not waiting.done()
        late.go_on()
        results = waiting.result()
    outputs = results if kind == COMBINE else wait_all(return_all(buffers, results))
    for out, batch in zip(outputs, everyones, strict=True):
        assert_same_bits(out, expected(batch))


@pytest.mark.parametrize("kind", [DISPATCH, COMBINE])
def test_a_peer_that_dies_after_its_arrival(local, device, rng, monkeypatch, kind):
    buffers, everyones = warmed_up(local(ROOMY, device, timeout=0.3), ROOMY, rng), crossing(rng)
    pending, _ = held(buffers, everyones, kind)
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        out = pending[0].wait()
        if kind == DISPATCH:
            out = return_all(unguarded(buffers)[:1], [out])[0].wait()
    right = lacking(everyones[0], ROOMY, [3]) if kind == COMBINE else everyones[0].x * torch.nan
    assert_same_bits(out, right)
    with pytest.raises(ll_ep.PeerTimeout) as caught:
        buffers[0].check()
    assert 3 in caught.value.ranks


@pytest.mark.parametrize("other", [Recipe(reduce="local"), Recipe(combine_quant="fp8")])
def test_ranks_that_disagree_on_a_combine(buffers, rng, other):
    received = wait_all(send_all(buffers, small(rng)))
    sent = return_all(buffers[:3], received[:3]) + return_all(buffers[3:], received[3:], other)
    assert all(out.isnan().all() for out in wait_all(sent))
    for buffer in buffers:
        with pytest.raises(ll_ep.Error, match=r"reduce|quant"):
            buffer.check()
    for _ in range(4):
        assert_round_trip(buffers, small(rng))
    assert polled(buffers[0]) == [ALL, ALL]


@pytest.mark.parametrize("other", [Recipe("nvfp4"), Recipe(layout="rank")])
def test_ranks_that_disagree_on_a_dispatch(buffers, rng, monkeypatch, other):
    everyones = small(rng)
    with monkeypatch.context() as patch:
        ignore_reports(buffers, patch)
        sent = send_all(buffers[:3], everyones) + send_all(buffers[3:], everyones, other)
        assert all(out.isnan().all() for out in wait_all(return_all(buffers, wait_all(sent))))
    for buffer in buffers:
        with pytest.raises(ll_ep.Error, match=r"quant|layout"):
            buffer.check()
    for _ in range(4):
        assert_round_trip(buffers, small(rng))
    assert polled(buffers[0]) == [ALL, ALL]


@pytest.mark.parametrize("bound", [8, None])
def test_a_batch_that_meets_polled_calls(buffers, rng, bound):
    everyones = small(rng)
    sent = send_all(unguarded(buffers)[:3], everyones)
    with pytest.raises(ll_ep.ConfigMismatch, match="different method"):
        wait_all(send_batches(buffers[3:], everyones, Recipe(layout="packed"), bound=bound))
        buffers[3].check()
    wait_all(sent)
    assert polled_sources(buffers[0], DISPATCH) == [0, 1, 2]
    for buffer in buffers[:3]:
        with pytest.raises(ll_ep.ConfigMismatch, match="different method"):
            buffer.check()


def test_calls_that_are_never_polled(local, device, rng):
    for options in ({"on_timeout": "mask"}, {"unmapped": [1]}):
        buffers = warmed_up(local(ROOMY, device, **options), ROOMY, rng)
        round_trip(buffers, small(rng))
        assert polled(buffers[0]) == [[], []]
    assert HeapLayout(dataclasses.replace(ROOMY, hidden=386)).most_small_tokens() < 0
