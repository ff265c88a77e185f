"""What callers read from the handles of batches, and what they do to them."""

import copy
import itertools

import numpy as np
import pytest
import torch
from batch_trips import sources
from helpers import PAIR, assert_same_bits, batches
from processes import check_ranks
from torch.utils.checkpoint import checkpoint

from ll_ep import reference
from ll_ep._testing.checks import distinct
from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep._heap import _tensors_in

EXPERTS, TOP_K, LOCAL = PAIR.num_experts, PAIR.top_k, PAIR.num_experts // 2


def everyones_tokens(rng, counts):
    """No token names an expert twice, as DeepEP demands. Its weights scale rows exactly."""
    drawn = batches(PAIR, rng, counts)
    for _, ids, weights in drawn:
        ids[ids[:, 0] == ids[:, 1], 1] = -1
        weights.copy_(weights.abs().log2().round().exp2())
    return drawn


def elastic_buffer(group, device, **options):
    return deep_ep.ElasticBuffer(group, None, 0, 8, PAIR.hidden, TOP_K, device=device, **options)


def dispatched(buffer, batch, cap, **options):
    routing = {"num_experts": EXPERTS, "num_max_tokens_per_rank": cap, "expert_alignment": 4}
    return buffer.dispatch(*batch.to(buffer._comm.device), **routing, **options)


def round_trip_by_rank(batch, reduce="exact"):
    ranks = reference.ranks_of(batch.topk_idx, EXPERTS, 2)
    return reference.round_trip(*batch, distinct, ranks=ranks, reduce=reduce)


def expected_metadata(everyones, rank, cap, expand):
    rows, first = {}, 0
    for expert in PAIR.experts_of(rank):
        own = sources(everyones, [expert])
        rows |= {(*source, expert): first + row for row, source in enumerate(own)}
        first += -(-len(own) // 4) * 4
    lines = []
    for source, token in sources(everyones, list(PAIR.experts_of(rank))):
        chosen = [
            rows.get((source, token, e), -1) for e in everyones[source].topk_idx[token].tolist()
        ]
        last = max(slot for slot, row in enumerate(chosen) if row >= 0)
        lines.append(
            [source * cap + token, source * TOP_K + last, *(chosen if expand else [-1] * 2)]
        )
    return lines, first


def expected_slots(ids, rank, cap):
    sent, slots = [0, 0], []
    for ranks in reference.ranks_of(ids, EXPERTS, 2).tolist():
        slots.append([-1] * TOP_K)
        for peer, slot in {peer: slot for slot, peer in enumerate(ranks) if peer >= 0}.items():
            slots[-1][slot], sent[peer] = rank * cap + sent[peer], sent[peer] + 1
    return slots


def reading(buffer, rng):
    rank = buffer.rank_idx
    for counts, expand, waits in itertools.product(
        ([8, 5], [0, 0], [3, 400]), *[(False, True)] * 2
    ):
        everyones, cap = everyones_tokens(rng, counts), max(*counts, 1)
        ids = everyones[rank].topk_idx.clone()
        options = {"do_expand": expand, "do_cpu_sync": waits, "async_with_compute_stream": waits}
        rows, _, _, handle, event = dispatched(buffer, everyones[rank], cap, **options)
        assert handle._made == {} and (handle._ready is event.event)
        assert (handle._batch.rounds > 1) == (cap == 400)
        lines, expanded = expected_metadata(everyones, rank, cap, expand)
        everyones[rank].topk_idx.fill_(0)
        assert handle.recv_src_metadata[: len(lines)].tolist() == lines
        assert torch.equal(handle.topk_idx.cpu(), ids)
        assert handle.dst_buffer_slot_idx.tolist() == expected_slots(ids, rank, cap)
        most = -(-(4 * cap + 3 * LOCAL) // 4) * 4
        sizes = (len(lines), expanded) if waits else (2 * cap, most)
        assert (handle.num_recv_tokens, handle.num_expanded_tokens) == sizes
        assert (len(handle.recv_src_metadata), len(rows)) == (sizes[0], sizes[expand])
        assert any(tensor is handle.recv_src_metadata for tensor in _tensors_in([handle]))
    ids = everyones[rank].topk_idx.to(buffer._comm.device)
    x = everyones[rank].x.to(ids.device)
    handle = buffer.dispatch(x, ids, None, None, EXPERTS, cap, do_handle_copy=False)[3]
    assert handle.topk_idx is ids


def expanded_outputs(rank, rows, weights, handle):
    ends = -(-handle.psum_num_recv_tokens_per_expert // 4) * 4
    experts = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)
    return (distinct(rank * LOCAL + experts[:, None], rows) * weights[:, None]).bfloat16()


def compact(y, metadata):
    """As LightLLM does: it sums each token's rows, and names that sum in the first column. Its
    kernels write without PyTorch's knowledge, as this does."""
    named = metadata[:, 2:].long()
    terms = torch.cat([y, y.new_zeros(1, y.shape[1])])[named].float()
    metadata.data[:, 2:] = -1
    metadata.data[:, 2] = torch.arange(len(metadata))
    return terms.sum(1).bfloat16()


def rewriting(buffer, rng):
    rank = buffer.rank_idx
    for counts, waits in itertools.product(([8, 5], [0, 0], [3, 400]), (False, True)):
        batch = everyones_tokens(rng, counts)[rank]
        options = {"do_expand": True, "do_cpu_sync": waits}
        rows, _, weights, handle, _ = dispatched(buffer, batch, max(*counts, 1), **options)
        x, y = batch.x.to(rows.device), expanded_outputs(rank, rows, weights, handle)
        unread = buffer.combine(y, handle, weights)
        twin = copy.deepcopy(handle)  # which reads the metadata
        for got, wanted in zip(buffer.combine(y, handle, weights)[:2], unread, strict=False):
            assert_same_bits(got, wanted)
        buffer.dispatch(x, handle=handle)

        tokens = int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
        twin.recv_src_metadata = twin.recv_src_metadata[:tokens]
        for each in (twin, handle):
            sums = compact(y, each.recv_src_metadata)
            out, _, event = buffer.combine(sums, each, async_with_compute_stream=waits)
            event.current_stream_wait()
            reduce = "node" if buffer.allow_multiple_reduction else "exact"  # by the tree
            assert_same_bits(out, round_trip_by_rank(batch, reduce))
            if any(counts):
                with pytest.raises(ValueError, match="recv_src_metadata has been rewritten"):
                    buffer.dispatch(x, handle=each)


def misuse(buffer, rng):
    """Whatever is done to a field, a token comes back right, as NaN, or not at all."""
    rank, everyones = buffer.rank_idx, everyones_tokens(rng, [8, 8])
    for _, ids, _ in everyones:
        ids[:2] = torch.tensor([0, LOCAL])  # so that these go to both ranks
    batch = everyones[rank]

    def trip(edit, expand=True):
        rows, ids, weights, handle, _ = dispatched(buffer, batch, 8, do_expand=expand)
        y = rows if ids is not None else expanded_outputs(rank, rows, weights, handle)
        right = buffer.combine(y, handle)[0]
        edit(handle)
        out = buffer.combine(y, handle)[0]
        is_lost = out.isnan().all(1)
        assert_same_bits(out[~is_lost], right[~is_lost])
        return is_lost.nonzero().flatten().tolist()

    first_of_rank_0 = [0] * (rank == 0)
    for expand, column in [(True, 0), (True, 1), (False, 0), (True, 2)]:
        edit = lambda handle, column=column: handle.recv_src_metadata[0, column].fill_(999)  # noqa: E731
        assert trip(edit, expand) == first_of_rank_0
    for name in ("psum_num_recv_tokens_per_expert", "num_unaligned_recv_tokens_per_expert"):
        assert trip(lambda handle, name=name: getattr(handle, name).fill_(1)) == []
    for name in ("topk_idx", "psum_num_recv_tokens_per_scaleup_rank", "dst_buffer_slot_idx"):
        with torch.inference_mode(), pytest.raises(ValueError, match=f"{name} has been written"):
            trip(lambda handle, name=name: getattr(handle, name)[-1:].zero_())
    for name in ("topk_idx", "do_expand", "num_max_tokens_per_rank", "num_experts"):
        with pytest.raises(AttributeError, match=name):
            trip(lambda handle, name=name: setattr(handle, name, 0))
    with pytest.raises(TypeError, match="recv_src_metadata has dtype"):
        trip(lambda handle: setattr(handle, "recv_src_metadata", handle.recv_src_metadata.long()))
    handle = dispatched(buffer, batch, 8, do_expand=True)[3]
    with pytest.raises(ValueError, match="do_expand=False but the handle has True"):
        buffer.dispatch(batch.x, handle=handle, do_expand=False)


def elastic(group, device, seed):
    rng, buffer = np.random.default_rng(seed), elastic_buffer(group, device)
    reading(buffer, rng)
    misuse(buffer, rng)
    for sums_early in (True, False):
        buffer.allow_multiple_reduction = sums_early
        rewriting(buffer, rng)
    buffer.destroy()


def test_the_elastic_handle(device, seed):
    check_ranks(2, elastic, device, seed)


class There(torch.autograd.Function):
    """It keeps its handle as xtuner's does."""

    @staticmethod
    def forward(ctx, buffer, x, ids):
        by_expert = buffer.get_dispatch_layout(ids, EXPERTS)[2]
        rows, *_, handle, _ = buffer.dispatch(x, num_tokens_per_expert=by_expert, topk_idx=ids)
        ctx.buffer = buffer
        ctx.save_for_backward(*handle)
        return rows, handle

    @staticmethod
    def backward(ctx, grad, _):
        return None, ctx.buffer.combine(grad.contiguous(), ctx.saved_tensors)[0], None


class Back(torch.autograd.Function):
    @staticmethod
    def forward(ctx, buffer, y, handle):
        ctx.buffer = buffer
        ctx.save_for_backward(*handle)
        return buffer.combine(y, handle)[0]

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.buffer.dispatch(grad.contiguous(), ctx.saved_tensors)[0], None


def layer(buffer, x, ids):
    rows, handle = There.apply(buffer, x, ids)
    return Back.apply(buffer, rows * 2, handle)


def offloaded(*arguments):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return layer(*arguments)


def recomputed(*arguments):
    return checkpoint(layer, *arguments, use_reentrant=False)


def training(buffer, rng):
    for counts, run in itertools.product(([8, 0], [3, 400]), (layer, offloaded, recomputed)):
        x, ids, _ = everyones_tokens(rng, counts)[buffer.rank].to(buffer._comm.device)
        factors = 2 * buffer.get_dispatch_layout(ids, EXPERTS)[3].sum(1, keepdim=True)
        out = run(buffer, x.requires_grad_(), ids)
        out.backward(grad := torch.randn_like(x))
        assert torch.equal(out, x * factors) and torch.equal(x.grad, grad * factors)


def by_layout_alone(buffer, rng):
    rank, everyones = buffer.rank, everyones_tokens(rng, [8, 400])
    x, ids, weights = everyones[rank].to(buffer._comm.device)
    *layout, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    given = {"num_tokens_per_expert": layout[2], "is_token_in_rank": in_rank}
    rows, *nothing, counts, handle, _ = buffer.dispatch(x, **given, expert_alignment=4)
    own = sources(everyones, list(PAIR.experts_of(rank)))
    assert nothing == [None, None]
    assert_same_bits(rows, torch.stack([everyones[source].x[token] for source, token in own]))
    assert counts == [-(-len(sources(everyones, [e])) // 4) * 4 for e in PAIR.experts_of(rank)]
    totals, _, _, tokens, marks, _ = handle
    assert totals[:, rank].tolist() == [sum(source <= r for source, _ in own) for r in range(2)]
    assert tokens.tolist() == [token for _, token in own] and marks is in_rank
    assert torch.equal(buffer.combine(rows, list(handle))[0], x * in_rank.sum(1, keepdim=True))

    with pytest.raises(TypeError, match="without topk_weights"):
        buffer.dispatch(x, **given, topk_weights=weights)
    for other in (handle[:5], handle[::-1], None):
        with pytest.raises(TypeError, match="that no dispatch returned"):
            buffer.combine(rows, other)
    handle[5].zero_()
    for edited in (handle, tuple(handle)):
        with pytest.raises(ValueError, match=r"handle\[5\] has been written to"):
            buffer.combine(rows, edited)


def fp4_out_and_bf16_back(buffer, rng):
    rank, everyones, device = buffer.rank, everyones_tokens(rng, [8, 400]), buffer._comm.device
    own, ids = sources(everyones, list(PAIR.experts_of(rank))), everyones[rank].topk_idx.to(device)
    *layout, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    for channels_per_scale in (16, 32):
        widths = (PAIR.hidden // 2, PAIR.hidden // channels_per_scale)
        sent = [
            [torch.from_numpy(rng.integers(0, 256, (len(x), n), "uint8")) for n in widths]
            for x, _, _ in everyones
        ]
        data, scales = (part.to(device) for part in sent[rank])
        pair = (data, scales.view(torch.float32))
        got, *_, handle, _ = buffer.dispatch(pair, num_tokens_per_expert=layout[2], topk_idx=ids)
        for rows in (got, buffer.dispatch(pair, handle)[0]):
            assert rows[1].dtype == torch.float32
            for part in range(2):
                wanted = torch.stack([sent[source][part][token] for source, token in own])
                assert torch.equal(rows[part].view(torch.uint8).cpu(), wanted)
        y = torch.stack([everyones[source].x[token] for source, token in own]).to(device)
        out = buffer.combine(y, handle)[0]
        assert torch.equal(out, everyones[rank].x.to(device) * in_rank.sum(1, keepdim=True))


def normal(group, device, seed):
    rng, buffer = np.random.default_rng(seed), deep_ep.Buffer(group, 2**21, device=device)
    training(buffer, rng)
    by_layout_alone(buffer, rng)
    fp4_out_and_bf16_back(buffer, rng)
    buffer.destroy()


def test_normal_mode_as_trainers_and_tests_call_it(device, seed):
    check_ranks(2, normal, device, seed)
