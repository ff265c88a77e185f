"""Schedules in which ranks differ: a wait needs the peers' sends, and nothing else of them."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from helpers import SMALL, answer, assert_same_bits, batches, join
from processes import check_ranks

from ll_ep._testing.checks import Recipe, distinct

# The steps of the prompt ranks, and those of the late ones. D and C send a dispatch and a combine,
# d and c wait for them, and B sends a batch of one round. Each is followed by the name of its
# tokens, of which z belongs to a second buffer. At | every rank drains its device and joins a
# barrier of another library.
SCHEDULES = {
    "a dispatch is waited for late": ("Da da | Ca ca", "Da | da Ca ca"),
    "a batch is waited for late": ("Ba da | Ca ca", "Ba | da Ca ca"),
    "two dispatches are": ("Da Db da db | Ca Cb ca cb", "Da Db | da db Ca Cb ca cb"),
    "calls are sent late": ("Da | da Ca | ca", "| Da da | Ca ca"),
    "a later wait comes first": ("Da da Db Ca ca | db Cb cb", "Da da Ca ca | Db db Cb cb"),
    "two buffers' dispatches cross": ("Da Dz da dz Ca ca Cz cz", "Da Dz dz da Ca ca Cz cz"),
    "two micro-batches overlap": ("Da da Db Ca db Cb ca cb",) * 2,
    "both combines are outstanding": ("Da Db da db Ca Cb ca cb",) * 2,
    "the kinds are waited for in any order": ("Da da Ca Db ca db Cb cb", "Da da Ca Db db ca Cb cb"),
    "a combine is waited for late": ("Da da Ca ca |", "Da da Ca | ca"),
    "two combines are": ("Da Db da db Ca Cb ca cb |", "Da Db da db Ca Cb | ca cb"),
    "the kinds cross": ("Da da Ca Db ca | db Cb cb", "Da da Db Ca db | ca Cb cb"),
    "two buffers' combines cross": ("Da da Dz dz Ca Cz ca cz", "Da da Dz dz Ca Cz cz ca"),
}
EVEN = dataclasses.replace(SMALL, num_experts=12)  # so that relays can sum
TWO_NODES = {"ranks_per_node": 2, "timeout": 10}
LATE_RANKS = [{1}, {2, 3}]  # one relay, and a whole node


def play(group, buffers, steps, recipe, rng):
    """Each step takes the next of two streams, if there is a GPU."""
    device = buffers[0].device
    tokens = {name: batches(EVEN, rng)[group.rank()] for name in "abz"}
    streams = [torch.cuda.Stream() if device.type == "cuda" else None for _ in range(2)]
    pending, results, outputs = {}, {}, {}
    for step, stream in zip(steps.split(), itertools.cycle(streams)):
        if step == "|":
            buffers[0].check()
            group.barrier().wait()
            continue
        action, name = step
        buffer = buffers[name == "z"]
        with torch.cuda.stream(stream):
            if action == "D":
                pending[name] = buffer.dispatch(*tokens[name].to(device), async_op=True)
            elif action == "B":
                options = {"bound": EVEN.max_tokens, "async_op": True}
                pending[name] = buffer.dispatch_any(*tokens[name].to(device), **options)
            elif action == "d":
                results[name] = pending[name].wait(), stream and stream.record_event()
            elif action == "C":
                recv, is_valid = results[name]
                if stream:
                    stream.wait_event(is_valid)
                y, options = answer(buffer, recv), recipe.combine_arguments()
                pending[name] = buffer.combine(y, recv, **options, async_op=True)
            else:
                outputs[name] = pending[name].wait().cpu()
    for buffer in buffers:
        buffer.check()
    for name, out in outputs.items():
        assert_same_bits(out, recipe.expected(buffers[0], tokens[name], distinct))


def every_schedule(group, device, seed, options):
    rng = np.random.default_rng(seed)
    with (
        join(group, EVEN, device, **TWO_NODES, **options) as first,
        join(group, EVEN, device, **TWO_NODES, **options) as second,
    ):
        assert first.route == options.get("route", "relay")
        for reduce, late in itertools.product(("exact", "local", "node"), LATE_RANKS):
            for name, steps in SCHEDULES.items():
                try:
                    own = steps[group.rank() in late]
                    play(group, [first, second], own, Recipe(reduce=reduce), rng)
                except Exception as error:
                    error.add_note(f"{name}, with reduce={reduce!r} and late ranks {late}")
                    raise


def test_the_default_route_allows_them(device, seed):
    check_ranks(4, every_schedule, device, seed, {})


@pytest.mark.slow
def test_they_are_legal_on_the_direct_route(device, seed):
    check_ranks(4, every_schedule, device, seed, {"route": "direct"})
