import re
from dataclasses import replace

import torch

import ll_ep
from ll_ep import reference
from ll_ep._abi.constants import BLANK, ESCAPE
from ll_ep._abi.shape import Shape
from ll_ep._testing.checks import Recipe, checked_round_trip, differences, distinct
from ll_ep._testing.tokens import Tokens
from ll_ep._testing.tuning import tune

# Tests share this shape where they can, because each new one has to be compiled.
SMALL = Shape(world_size=4, num_experts=10, hidden=384, top_k=3, max_tokens=8)
ROOMY = replace(SMALL, max_tokens=48)  # the same kernels, and calls of 8 tokens are small
PAIR = Shape(world_size=2, num_experts=4, hidden=256, top_k=2, max_tokens=8)
ALONE = Shape(world_size=1, num_experts=4, hidden=256, top_k=2, max_tokens=8)
NODES = Shape(world_size=7, num_experts=28, hidden=384, top_k=4, max_tokens=8)
RELAY = {"ranks_per_node": 3, "route": "relay"}  # the last node is short
IN_PLACE = ("expert", "packed", "rank")
QUANTS = [None, "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"]
RECIPES = [
    Recipe("fp8_pow2", reduce="local"),
    Recipe("fp8_ue8m0", combine_input=True),
    Recipe("mxfp8", layout="packed", alignment=8, combine_quant="fp8"),
    Recipe("nvfp4", layout="packed", combine_input=True),
    Recipe("fp8", prequantized=True, layout="rank", combine_input=True),
]


ALLOCATORS = [
    (torch, "empty_like"),
    (torch.Tensor, "new_empty"),
    (torch.Tensor, "new_empty_strided"),
    (torch._C._dynamo.guards, "_empty_strided_cpu"),
    (torch._C._dynamo.guards, "_empty_strided_cuda"),
]


def poison_allocators(replace=setattr):
    """Makes torch's allocators fill their memory, so a byte that nobody wrote cannot be right."""

    def poisoning(allocate):
        def allocator(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            storage = tensor.untyped_storage()
            if 0 < storage.nbytes() < 2**26 and not tensor.is_meta:
                tensor.new_zeros(0, dtype=torch.uint8).set_(storage).fill_(0x7B)
            return tensor

        return allocator

    for owner, name in ALLOCATORS:
        replace(owner, name, poisoning(getattr(owner, name)))


def tokens(shape, count, rng, unrouted=0.1):
    """Ids are drawn with repetition, so some tokens name an expert twice."""
    x = rng.standard_normal((count, shape.hidden), "float32") * 10.0 ** rng.integers(
        -3, 3, (count, 1)
    )
    ids = rng.integers(0, shape.num_experts, (count, shape.top_k))
    ids[rng.random(ids.shape) < unrouted] = -1
    weights = rng.standard_normal(ids.shape, "float32")
    return Tokens(torch.from_numpy(x).to(shape.dtype), *map(torch.from_numpy, (ids, weights)))


def batches(shape, rng, counts=None, **options):
    if counts is None:
        counts = rng.integers(0, shape.max_tokens + 1, shape.world_size)
        counts[rng.integers(shape.world_size)] = shape.max_tokens
    return [tokens(shape, count, rng, **options) for count in counts]


def crowded(shape, rng, experts):
    """Every token of every rank names the same experts."""
    ids = torch.tensor(experts).repeat(shape.max_tokens, 1)
    full = batches(shape, rng, [shape.max_tokens] * shape.world_size)
    return [batch._replace(topk_idx=ids) for batch in full]


def with_sentinels(tensor, rng, share=0.02):
    """A copy in which some words look like those that a polled row has a meaning for."""
    words = tensor.clone(memory_format=torch.contiguous_format).view(torch.int32)
    sentinels = torch.from_numpy(rng.choice([BLANK, ESCAPE, ESCAPE - 1], words.shape)).to(words)
    is_planted = torch.from_numpy(rng.random(words.shape) < share).to(words.device)
    return sentinels.where(is_planted, words).view(tensor.dtype)


def with_nans_as_sentinels(y):
    """Changes no sum: each pair of 16-bit NaNs becomes BLANK or ESCAPE, by its place."""
    words, is_nan = y.view(torch.int32), y.isnan().unflatten(-1, (-1, 2)).all(-1)
    sentinels = BLANK - torch.arange(words.shape[-1], dtype=torch.int32, device=y.device) % 2
    return sentinels.where(is_nan, words).view(y.dtype)


def as_recipe(how):
    """Tests give a whole recipe, or just the dispatch's `quant`."""
    return how if isinstance(how, Recipe) else Recipe(how)


def assert_round_trip(buffers, everyones, how=None):
    outputs, faults = checked_round_trip(buffers, everyones, as_recipe(how), distinct)
    assert faults == [], (how, faults[:3])
    return outputs


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert differences(got.cpu(), expected.cpu()).nonzero()[:3].tolist() == []


def expected(batch, quant=None):
    return reference.round_trip(*batch, distinct, quant=quant)


def answer(buffer, recv):
    """Runs the experts without reading the counts on the host, so a graph can hold it."""
    first, rows = buffer.local_experts.start, recv.dequantize()
    if recv.topk_idx is not None:
        terms = distinct(first + recv.topk_idx[..., None], rows[:, None])
        return reference.combine(terms, recv.topk_idx, recv.topk_weights)
    if recv.expert_ids is not None:
        return distinct(first + recv.expert_ids[:, None], rows)
    return distinct(first + torch.arange(len(rows), device=rows.device)[:, None, None], rows)


def send_all(buffers, everyones, how=None):
    arguments = as_recipe(how).dispatch_arguments
    return [b.dispatch(**arguments(everyones[b.rank], b.device), async_op=True) for b in buffers]


def return_all(buffers, received, how=None):
    recipe, sent = as_recipe(how), []
    for buffer, recv in zip(buffers, received, strict=True):
        y = answer(buffer, recv)
        y = buffer.combine_input(recv).copy_(y) if recipe.combine_input else y
        sent.append(buffer.combine(y, recv, **recipe.combine_arguments(), async_op=True))
    return sent


def wait_all(pending):
    return [each.wait() for each in pending]


def round_trip(buffers, everyones, how=None):
    return wait_all(return_all(buffers, wait_all(send_all(buffers, everyones, how)), how))


def ignore_reports(buffers, monkeypatch):
    """Calls go on after an error, as the replays of a graph do."""
    for buffer in buffers:
        monkeypatch.setattr(buffer._comm.status, "raise_reported", lambda *which: None)
        monkeypatch.setattr(buffer._comm.status, "raise_uncollected", lambda: None)


def launched_by(buffer, monkeypatch):
    """A list that gets the name of each kernel that the buffer launches."""
    names = []

    def spy(name, kernel):
        return lambda *arguments: (
            names.append(re.sub("_few|_small", "", name)) or kernel(*arguments)
        )

    for kernels in buffer._exchange.kernels.by_name:
        for name, kernel in kernels.items():
            monkeypatch.setitem(kernels, name, spy(name, kernel))
    return names


def unguarded(buffers):
    """Lets in-process ranks wait for calls that have not been made, as processes can."""
    for buffer in buffers:
        buffer._comm.order.siblings = []
        tune(buffer, budget=buffer._exchange.kernels.budget_beside_siblings)
    return buffers


def join(group, shape, device, **options):
    """This process's buffer for a shape."""
    sizes = {name: value for name, value in vars(shape).items() if name != "world_size"}
    return ll_ep.Buffer(group, **{**sizes, "device": device, "timeout": 30, **options})


def _chooses(batch, shape, ranks):
    experts = [expert for rank in ranks for expert in shape.experts_of(rank)]
    return torch.isin(batch.topk_idx, torch.tensor(experts))


def without(batch, shape, ranks):
    """The same tokens, with their choices on some ranks unrouted."""
    return batch._replace(topk_idx=batch.topk_idx.masked_fill(_chooses(batch, shape, ranks), -1))


def lacking(batch, shape, ranks):
    """The right output, with NaN for each token that needs one of some ranks."""
    return expected(batch).masked_fill(_chooses(batch, shape, ranks).any(1, True), torch.nan)
