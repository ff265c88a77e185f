"""Round trips of any number of tokens, with every step compared with the reference."""

from dataclasses import replace

import torch
from helpers import answer, as_recipe, assert_same_bits, wait_all

from ll_ep import reference
from ll_ep._testing.checks import distinct


def send_batches(buffers, everyones, how=None, bound=None):
    recipe = as_recipe(how)
    recipe = replace(recipe, layout="packed") if recipe.layout == "expert" else recipe
    sent = []
    for buffer in buffers:
        arguments = recipe.dispatch_arguments(everyones[buffer.rank], buffer.device)
        sent.append(buffer.dispatch_any(**arguments, bound=bound, async_op=True))
    return sent


def sources(everyones, experts):
    """The rank and the token of each row for some experts, in order."""
    chose = [torch.isin(batch.topk_idx, torch.tensor(experts, dtype=int)) for batch in everyones]
    return [(rank, t) for rank, c in enumerate(chose) for t in c.any(1).nonzero()[:, 0].tolist()]


def _gathered(tensors, rows):
    return torch.cat([tensors[0][:0], *(tensors[rank][token, None] for rank, token in rows)])


def _as_sent(buffer, x, recipe):
    if not recipe.quant:
        return x
    scale = recipe.scale_on("cpu")
    pair = reference.quantize(x, recipe.quant, scale, fp8=buffer._exchange.layout.fp8)
    return reference.dequantize(*pair, x.dtype, recipe.quant, scale)[:, : x.shape[1]]


def assert_received(buffer, recv, everyones, how=None, exact_size=False):
    recipe, experts, first = as_recipe(how), list(buffer.local_experts), buffer.local_experts.start
    x = [_as_sent(buffer, batch.x, recipe) for batch in everyones]
    values, by_expert = recv.dequantize().cpu(), [sources(everyones, [e]) for e in experts]
    assert recv.counts.tolist() == list(map(len, by_expert))

    def assert_rows(start, rows):
        part = slice(start, start + len(rows))
        got = zip(recv.src_rank[part].tolist(), recv.src_token[part].tolist(), strict=True)
        assert list(got) == rows
        assert_same_bits(values[part], _gathered(x, rows))
        ids, weights = (_gathered([batch[i] for batch in everyones], rows) for i in (1, 2))
        return part, ids - first, weights

    if recv.topk_idx is not None:
        part, ids, weights = assert_rows(0, sources(everyones, experts))
        here, end = (ids >= 0) & (ids < len(experts)), part.stop
        assert torch.equal(recv.topk_idx[part].cpu(), ids.where(here, -1).int())
        assert_same_bits(recv.topk_weights[part], weights.where(here, 0))
        assert (recv.topk_idx[end:] == -1).all() and (recv.topk_weights[end:] == 0).all()
    else:
        labels, end = torch.full((len(values),), -1), 0
        for expert, rows in enumerate(by_expert):
            part, ids, weights = assert_rows(end, rows)
            mean = weights.where(ids == expert, 0).sum(1) / (ids == expert).sum(1)
            torch.testing.assert_close(recv.row_weights[part].cpu(), mean)
            labels[part], end = expert, end + -(-len(rows) // recipe.alignment) * recipe.alignment
            assert recv.offsets[expert] == end
        assert recv.expert_ids.tolist() == labels.tolist()
    assert len(values) == end or not exact_size


def return_batches(buffers, received, how=None):
    options = as_recipe(how).combine_arguments()
    pairs = zip(buffers, received, strict=True)
    return [b.combine(answer(b, recv), recv, **options, async_op=True) for b, recv in pairs]


def assert_batch_trip(buffers, everyones, how=None, bound=None):
    received = wait_all(send_batches(buffers, everyones, how, bound))
    outputs = wait_all(return_batches(buffers, received, how))
    for buffer, recv, out in zip(buffers, received, outputs, strict=True):
        assert_received(buffer, recv, everyones, how, exact_size=bound is None)
        assert_same_bits(out, as_recipe(how).expected(buffer, everyones[buffer.rank], distinct))
        buffer.check()
    return received
