"""DeepEP's normal mode and its elastic buffer."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from batch_trips import sources
from helpers import ALONE, SMALL, assert_same_bits, batches, tokens
from processes import TRANSPORTS, check_ranks
from shims import Trip, hint

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import ALL_MAPPED, DIRECT, relayed
from ll_ep._testing.checks import distinct
from ll_ep._transports.base import Transport
from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep import _sizes

SHAPE = dataclasses.replace(SMALL, num_experts=12)
LOCAL = SHAPE.num_experts // SHAPE.world_size


def everyones_tokens(rng, most=300):
    """No token names an expert twice, as DeepEP demands."""
    drawn = batches(SHAPE, rng, rng.permutation([0, 1, most // 2, most]))
    for _, ids, _ in drawn:
        ids[(ids[:, :, None] == ids[:, None]).tril(-1).any(2)] = -1
    return drawn


def gathered(everyones, rows, field):
    return torch.cat([everyones[0][field][:0], *(everyones[r][field][t, None] for r, t in rows)])


def quantized(x):
    """With the scales in columns, as SGLang has them."""
    data, scales = reference.quantize(x, "fp8_ue8m0")
    return data, scales.T.contiguous().T


def assert_rows(got, x, where=slice(None)):
    wanted = quantized(x) if isinstance(got, tuple) else (x,)
    for part, rows in zip(got if isinstance(got, tuple) else (got,), wanted, strict=True):
        assert_same_bits(part[where], rows)


def assert_dense(rank, everyones, x, ids, weights):
    rows, first = sources(everyones, list(SHAPE.experts_of(rank))), rank * LOCAL
    sent_x, sent_ids, sent_weights = (gathered(everyones, rows, field) for field in range(3))
    here = (sent_ids >= first) & (sent_ids < first + LOCAL)
    assert_rows(x, sent_x, slice(len(rows)))
    assert ids.dtype == torch.int64 and (ids[len(rows) :] == -1).all()
    assert torch.equal(ids[: len(rows)].cpu(), (sent_ids - first).where(here, -1))
    assert_same_bits(weights[: len(rows)], sent_weights.where(here, 0))
    return rows


def dense_outputs(rank, x, ids, weights):
    return reference.combine(distinct(rank * LOCAL + ids[..., None], x[:, None]), ids, weights)


def summed(batch, by_rank=True, reduce="exact", weighted=True):
    ranks = reference.ranks_of(batch.topk_idx, SHAPE.num_experts, SHAPE.world_size)
    groups = {"ranks": ranks} if by_rank else {"num_experts": SHAPE.num_experts}
    groups["reduce"] = reduce
    return reference.round_trip(*batch[:2], batch[2] if weighted else None, distinct, **groups)


def counts_of(everyones, rank):
    return [len(sources(everyones, [expert])) for expert in SHAPE.experts_of(rank)]


def normal_trip(buffer, everyones, fp8=False, worst=0, ranks_per_node=None, **flags):
    rank, batch = buffer.rank, everyones[buffer.rank]
    x, ids, weights = batch.to(buffer._comm.device)
    *layout, event = buffer.get_dispatch_layout(ids, SHAPE.num_experts, **flags)
    by_rank, by_node, by_expert, in_rank = layout
    routing = {"num_tokens_per_expert": by_expert, "topk_idx": ids, "topk_weights": weights}
    *recv, counts, handle, event = buffer.dispatch(
        quantized(x) if fp8 else x, **routing, expert_alignment=4, num_worst_tokens=worst, **flags
    )
    event.current_stream_wait()
    assert (event.event is not None) == bool(flags) and (by_node is None) == (not ranks_per_node)
    chosen = (ids[:, :, None] == torch.arange(SHAPE.num_experts, device=ids.device)).any(1)
    assert torch.equal(in_rank, chosen.view(len(ids), SHAPE.world_size, LOCAL).any(2))
    assert torch.equal(by_rank, in_rank.sum(0).int())
    assert torch.equal(by_expert, chosen.sum(0).int())
    rows = assert_dense(rank, everyones, *recv)
    assert len(recv[1]) == (worst or len(rows))
    assert counts == ([] if worst else [-(-n // 4) * 4 for n in counts_of(everyones, rank)])

    plain, *nothing, event = buffer.dispatch(x, handle, **flags)
    event.current_stream_wait()
    assert nothing == [None] * 4
    assert_rows(plain, gathered(everyones, rows, 0), slice(len(rows)))
    ones = torch.ones_like(recv[2])
    out, totals, event = buffer.combine(
        dense_outputs(rank, plain, *recv[1:]), handle, ones, x, **flags
    )
    event.current_stream_wait()
    sums = summed(batch, reduce="node" if ranks_per_node else "exact")
    assert_same_bits(out, (sums.float() + batch.x).bfloat16())
    assert torch.equal(totals, in_rank.sum(1, keepdim=True).expand_as(ids).float())


def normal_mode(group, device, transport, seed):
    rng, connection = np.random.default_rng(seed), {"device": device, "transport": transport}
    buffer = deep_ep.Buffer(group, 2**21, **connection)
    assert buffer.num_rdma_bytes == 0 and not buffer.low_latency_mode
    normal_trip(buffer, everyones_tokens(rng))
    normal_trip(buffer, everyones_tokens(rng), fp8=True, async_finish=True)
    normal_trip(buffer, everyones_tokens(rng), worst=1203)
    buffer.destroy()

    both = deep_ep.Buffer(group, 0, hint(SHAPE), True, **connection)
    for _ in range(2):  # as SGLang's auto mode does
        normal_trip(both, everyones_tokens(rng, 50))
        both.clean_low_latency_buffer(SHAPE.max_tokens, SHAPE.hidden, SHAPE.num_experts)
        Trip(both, SHAPE, batches(SHAPE, rng)[both.rank], "fp8").dispatch().combine().verify()
    both.destroy()


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_normal_mode(device, transport, seed):
    check_ranks(SHAPE.world_size, normal_mode, device, transport, seed)


def both_modes_on_two_nodes(group, device, seed):
    """DeepEP's constructor cannot split a host, so its transport is made to find two."""
    Transport.start = lambda self: [rank // 2 == group.rank() // 2 for rank in range(4)]
    rng = np.random.default_rng(seed)
    both = deep_ep.Buffer(group, 0, hint(SHAPE), True, device=device)
    assert both._comm.route == "relay"
    for _ in range(2):
        normal_trip(both, everyones_tokens(rng, 50), ranks_per_node=2)
        both.clean_low_latency_buffer(SHAPE.max_tokens, SHAPE.hidden, SHAPE.num_experts)
        Trip(both, SHAPE, batches(SHAPE, rng)[both.rank], "fp8").dispatch().combine().verify()
    both.destroy()


@pytest.mark.slow
def test_a_buffer_for_prefill_and_decode_has_relays(seed):
    check_ranks(SHAPE.world_size, both_modes_on_two_nodes, "cpu", seed)


def assert_expanded(rank, everyones, x, weights, handle):
    """Returns each row's expert."""
    experts, start, ends = torch.zeros(len(weights), dtype=int), 0, []
    for expert in SHAPE.experts_of(rank):
        rows = sources(everyones, [expert])
        used, gap = (
            slice(start, start + len(rows)),
            slice(start + len(rows), start + -(-len(rows) // 8) * 8),
        )
        sent_x, ids, sent_weights = (gathered(everyones, rows, field) for field in range(3))
        assert_rows(x, sent_x, used)
        assert_same_bits(weights[used], sent_weights[ids == expert])
        for part in (*(x if isinstance(x, tuple) else (x,)), weights):
            assert (part[gap].float() == 0).all()
        experts[used], start, ends = expert, gap.stop, [*ends, used.stop]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    return experts.to(weights.device)


def elastic_trip(buffer, everyones, cap, expand, waits, fp8, ranks_per_node):
    rank, batch = buffer.rank_idx, everyones[buffer.rank_idx]
    x, ids, weights = batch.to(buffer._comm.device)
    stats, flags = ids.new_ones(LOCAL, dtype=torch.int32), {"async_with_compute_stream": fp8}
    rows, ids_here, weights_here, handle, event = buffer.dispatch(
        *(quantized(x) if fp8 else x, ids, weights, stats, SHAPE.num_experts, cap, 8),
        do_cpu_sync=waits,
        do_expand=expand,
        do_zero_padding=True,
        use_tma_aligned_col_major_sf=expand,
        previous_event=buffer.capture(),
        **flags,
    )
    event.current_stream_wait()
    counts = counts_of(everyones, rank)
    aligned, senders = (
        [-(-n // 8) * 8 for n in counts],
        [r for r, _ in sources(everyones, list(SHAPE.experts_of(rank)))],
    )
    assert (stats - 1).tolist() == handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.num_recv_tokens_per_expert_list == aligned * waits
    from_lower = [sum(sender <= r for sender in senders) for r in range(SHAPE.world_size)]
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == from_lower
    worst = -(-(4 * cap * 3 + 7 * LOCAL) // 8) * 8 if expand else 4 * cap
    assert len(weights_here) == (worst if not waits else sum(aligned) if expand else len(senders))
    if fp8 and len(weights_here) > 1:
        assert rows[1].stride() == ((1, -(-len(weights_here) // 4) * 4) if expand else (1, 1))

    plain, _, no_weights, same, _ = buffer.dispatch(x, handle=handle, num_sms=2)
    assert same is handle and no_weights is None
    if expand:
        assert ids_here is None
        y = distinct(assert_expanded(rank, everyones, rows, weights_here, handle)[:, None], plain)
    else:
        assert_dense(rank, everyones, rows, ids_here, weights_here)
        assert handle.psum_num_recv_tokens_per_expert.tolist() == list(
            itertools.accumulate(aligned)
        )
        y = dense_outputs(rank, plain, ids_here, weights_here)
        ids_here.fill_(-1)  # vLLM edits them
    out, home, event = buffer.combine(y, handle, weights_here, (x, x), **flags)
    event.current_stream_wait()
    reduce = "node" if ranks_per_node else "local"
    reduce = reduce if buffer.allow_multiple_reduction else "exact"
    sums = summed(batch, not expand, reduce, weighted=not expand)
    assert_same_bits(out, (sums.float() + batch.x + batch.x).bfloat16())
    assert_same_bits(home, batch.topk_weights.where(batch.topk_idx >= 0, 0) + 0)


def elastic(group, device, transport, early, ranks_per_node, seed):
    rng = np.random.default_rng(seed)
    buffer = deep_ep.ElasticBuffer(
        *(group, None, 0, 16, SHAPE.hidden, SHAPE.top_k),
        allow_multiple_reduction=early,
        device=device,
        transport=transport,
        ranks_per_node=ranks_per_node,
    )
    assert buffer.num_bytes == buffer.get_buffer_size_hint(group, 16, SHAPE.hidden, SHAPE.top_k)
    assert buffer._comm.topology.relays == bool(ranks_per_node)
    for cap, expand, waits in itertools.product((16, 400), (False, True), (False, True)):
        fp8 = bool(rng.integers(2))
        elastic_trip(buffer, everyones_tokens(rng, cap), cap, expand, waits, fp8, ranks_per_node)
    assert len(set(buffer._for_batches.values())) == 1  # no cap has compiled anything

    x, ids, _ = batches(SHAPE, rng, [17, 0, 0, 0])[buffer.rank_idx].to(buffer._comm.device)
    kind, message = (ll_ep.Error, "rank 0 had") if buffer.rank_idx else (ValueError, "per_rank=16")
    with pytest.raises(kind, match=message):
        buffer.dispatch(x, ids, num_experts=SHAPE.num_experts)
    elastic_trip(buffer, everyones_tokens(rng, 16), 16, True, True, False, ranks_per_node)
    buffer.destroy()


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
@pytest.mark.parametrize(("early", "ranks_per_node"), [(False, None), (True, 2)])
def test_the_elastic_buffer(device, transport, early, ranks_per_node, seed):
    check_ranks(SHAPE.world_size, elastic, device, transport, early, ranks_per_node, seed)


def test_a_deferred_epilogue_only_sends(device, rng):
    buffers = deep_ep.EPBuffer._local(4, 16, SHAPE.hidden, SHAPE.top_k, device=device)
    everyones = everyones_tokens(rng, 16)
    later = {"async_with_compute_stream": True, "defer_epilogue": True}
    routing = {"num_experts": SHAPE.num_experts, "do_cpu_sync": False}
    sent = [b.dispatch(*everyones[b.rank_idx].to(device), **routing, **later) for b in buffers]
    returning = []
    for rank, (*recv, handle) in enumerate([event.wait() for event in sent]):
        assert_dense(rank, everyones, *recv)
        returning.append(buffers[rank].combine(dense_outputs(rank, *recv), handle, **later))
    for rank, event in enumerate(returning):
        assert_same_bits(event.wait()[0], summed(everyones[rank]))


def test_positional_arguments_of_the_later_name(rng):
    buffer = deep_ep.EPBuffer(None, None, 8, ALONE.hidden, ALONE.top_k, device="cpu")
    x, ids, _ = tokens(ALONE, 8, rng, unrouted=0)
    *_, handle, _ = buffer.dispatch(x, ids, None, None, ALONE.num_experts)
    rows = buffer.dispatch(x, *[None] * 6, 0, 0, None, False, False, handle)[0]
    event = buffer.combine(rows, handle, None, None, 0, 0, None, True, False, True)
    assert_same_bits(event.wait()[0], x)


def test_bad_arguments_leave_the_buffers_usable(rng):
    elastic = deep_ep.ElasticBuffer(None, 2**21, num_max_tokens_per_rank=8, device="cpu")
    normal = deep_ep.Buffer(None, 2**21, device="cpu")
    (x, ids, weights), experts = tokens(ALONE, 8, rng, unrouted=0), {"num_experts": 4}
    rows, *_, handle, _ = elastic.dispatch(x, ids, **experts)
    other = deep_ep.ElasticBuffer(None, 2**21, device="cpu")
    tiny = deep_ep.ElasticBuffer(None, 2**18, device="cpu")
    for call, message in [
        (lambda: deep_ep.ElasticBuffer(None, device="cpu"), "num_max_tokens_per_rank=0"),
        (lambda: deep_ep.ElasticBuffer(None, 2**21, 2**21), "num_cpu_bytes"),
        (lambda: deep_ep.EPBuffer(None, lb_allocation_plan_or_num_bytes=1), "experts' weights"),
        (lambda: deep_ep.Buffer(None, device="cpu"), "num_nvl_bytes=0 holds no token"),
        (lambda: tiny.dispatch(x.repeat(1, 128), ids, **experts), "does not fit num_bytes"),
        (lambda: elastic.dispatch(x, ids), "num_experts=None"),
        (lambda: elastic.dispatch(x, **experts), "topk_idx is NoneType"),
        (lambda: elastic.dispatch(x, ids, expert_alignment=3, **experts), "expert_alignment=3"),
        (lambda: elastic.dispatch(x, ids, handle=handle), "its own routing"),
        (lambda: elastic.dispatch(x, ids, defer_epilogue=True, **experts), "pass both"),
        (lambda: elastic.dispatch(x, ids, previous_event=1, **experts), "previous_event"),
        (lambda: elastic.combine(rows[1:], handle), "x has shape"),
        (lambda: elastic.combine(rows, handle, weights[1:]), "topk_weights has shape"),
        (lambda: elastic.combine(rows, handle, bias=x[1:]), "bias has shape"),
        (lambda: other.combine(rows, handle), "another buffer"),
        (lambda: normal.combine(rows, handle), "handle is a EPHandle"),
        (lambda: normal.dispatch(x, topk_idx=ids), "num_tokens_per_expert is None"),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            call()
    assert_same_bits(elastic.combine(rows, handle)[0], x)


@pytest.mark.parametrize(
    ("ranks", "topologies", "most"),
    [(8, [ALL_MAPPED], 256e6), (64, [ALL_MAPPED, DIRECT, relayed(8)], 1e9)],
)
def test_the_heap_stops_growing(ranks, topologies, most):
    shape, nbytes = Shape(ranks, 256, 7168, 8, 1), _sizes.normal_hint(2 * 7168, ranks)
    for topology in topologies:
        settings = [_sizes.NormalSettings(ranks, nbytes, nbytes, device="cpu")]
        for cap in (128, 65536):
            settings.append(_sizes.ElasticSettings(ranks, None, cap, 7168, 8, device="cpu"))
        for each in settings:
            assert each.heap(topology).nbytes <= most
            assert each.layout_for_rounds(shape, topology).shape.max_tokens >= 128
