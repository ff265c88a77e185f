"""`reset(group)`: a new process takes a dead rank's place."""

import itertools
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from graphs import Captured
from helpers import (
    PAIR,
    RELAY,
    SMALL,
    Recipe,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    round_trip,
    send_all,
    without,
)
from processes import TIMEOUTS, check_ranks, die
from replacements import held_resources, supervise

import ll_ep
from ll_ep._comm.hub import Hub
from ll_ep._groups import wrap
from ll_ep._transports.shm import Shm

DEATHS = 20


def trip(buffer, rng):
    """An output, and the tokens that it came from."""
    everyones = batches(SMALL, rng)
    return round_trip([buffer], everyones)[0].cpu(), everyones[buffer.rank]


def assert_exact_without(dead, out, batch):
    assert_same_bits(out, expected(without(batch, SMALL, dead)))


def killed_again_and_again(life, device, seed):
    """Rank 3 lives through all deaths. The others die at any point of a round trip."""
    buffer, graph, resources = None, None, []
    while True:
        rng = np.random.default_rng([seed, life.deaths])
        if buffer:
            buffer.reset(life.next_group())
        else:
            buffer = join(life.next_group(), SMALL, device, on_timeout="mask")
            graph = device == "cuda" and Captured([buffer], SMALL, np.random.default_rng(), 8)
        resources.append((*held_resources(), buffer._comm.memory.data_ptr()))
        assert_round_trip([buffer], batches(SMALL, rng))
        for out, batch in graph.replay() if graph else []:
            assert_exact_without([], out, batch)
        assert buffer.masked_ranks() == []
        if life.deaths > DEATHS:
            break

        trip(buffer, rng)  # so that all are about to begin
        buffer._comm.status.limit_waits(TIMEOUTS[device])
        victim, delay = rng.integers(3), rng.uniform(0, 0.02)
        if life.rank == victim:
            threading.Timer(delay, die).start()
        for number in range(10):
            if life.rank == victim and number == 8:
                die()
            out, batch = trip(buffer, rng)
            if not torch.equal(out, expected(batch)):
                assert_exact_without([victim], out, batch)
        assert buffer.masked_ranks() == [victim]
    assert len(set(resources)) == 1, resources


@pytest.mark.slow
def test_ranks_are_killed_and_replaced_under_load(device, seed):
    assert supervise(4, killed_again_and_again, device, seed, timeout=500) == DEATHS


def two_die_at_once(life, device, seed, options):
    """The survivors have timed out, and leave a call outstanding."""
    rng, is_newcomer = np.random.default_rng(seed), life.deaths > 0
    life.deaths = int(is_newcomer)  # one new group follows both
    buffer = join(life.next_group(), SMALL, device, **options)
    if not is_newcomer:
        assert_round_trip([buffer], batches(SMALL, np.random.default_rng(seed)))
        if life.rank in (0, 2):
            die()
        buffer._comm.status.limit_waits(0.2)
        (pending,) = send_all([buffer], batches(SMALL, np.random.default_rng()))
        send_all([buffer], batches(SMALL, np.random.default_rng()))
        with pytest.raises(ll_ep.PeerTimeout):
            pending.wait()
            buffer.check()
        buffer.reset(life.next_group())
    for recipe in (None, "fp8", Recipe(reduce="node")):
        assert_round_trip([buffer], batches(SMALL, rng), recipe)


@pytest.mark.parametrize("options", [{}, RELAY], ids=str)
def test_several_ranks_are_replaced_on_any_path(device, seed, options):
    assert supervise(4, two_die_at_once, device, seed, options) == 2


def die_at_step(step):
    """Of a newcomer's set-up. Step 0 is before it has connected to the survivors."""
    steps = itertools.count()

    def mortal(method):
        return lambda *args: die() if next(steps) == step else method(*args)

    Hub.connect, Hub.all_gather = mortal(Hub.connect), mortal(Hub.all_gather)


def newcomers_that_die(life, device, seed, on_timeout):
    """Each gets one step further than the last, until one is admitted."""
    if life.deaths:
        die_at_step(life.deaths - 1)
    buffer = join(life.next_group(), SMALL, device, on_timeout=on_timeout)
    if life.deaths == 1:
        trip(buffer, np.random.default_rng(seed))
        if life.rank == 1:
            die()
        outlive_newcomers(life, buffer, np.random.default_rng(seed), on_timeout == "mask")
    assert_round_trip([buffer], batches(SMALL, np.random.default_rng(seed)))


def outlive_newcomers(life, buffer, rng, masks):
    resources = []
    if masks:
        buffer.mask(1)
    while True:
        try:
            buffer.reset(life.next_group())
            break
        except ll_ep.Error as error:
            assert "rank 1 died" in str(error)
        resources.append(held_resources())
        if masks:
            assert_exact_without([1], *trip(buffer, rng))
            assert buffer.masked_ranks() == [1]
    assert len(set(resources)) == 1, resources


@pytest.mark.slow
@pytest.mark.parametrize("on_timeout", ["mask", "raise"])
def test_survivors_go_on_wherever_a_newcomer_dies(device, seed, on_timeout):
    assert supervise(4, newcomers_that_die, device, seed, on_timeout) > 10


def refused_groups(group, seed):
    rng, rank = np.random.default_rng(seed), group.rank()
    buffer, other = join(group, PAIR, "cpu"), join(group, PAIR, "cpu")

    def assert_refused(words, survivor, newcomer=None):
        with pytest.raises((ValueError, ll_ep.Error), match=words):
            (newcomer if newcomer and rank else survivor)()
        assert_round_trip([buffer], batches(PAIR, rng))

    def reset():
        buffer.reset(group)

    def another_call():
        for _ in range(2):
            wrap(group).attempt(list)
        raise ValueError("rank 1 made another collective call")

    alone = [dist.new_group([each]) for each in range(2)][rank]
    swapped = dist.new_group([1, 0], sort_ranks=False)
    assert_refused("rank 0 of 1, and its buffer is rank . of 2", lambda: buffer.reset(alone))
    assert_refused("each survivor keeps its rank", lambda: buffer.reset(swapped))
    assert_refused("not made together", reset, lambda: other.reset(group))
    assert_refused("timeout=-1", reset, lambda: join(group, PAIR, "cpu", timeout=-1))
    masking = {"on_timeout": "mask"}
    assert_refused("on_timeout is 'raise' on", reset, lambda: join(group, PAIR, "cpu", **masking))
    assert_refused("was rank 1 still has its buffer", reset, lambda: join(group, PAIR, "cpu"))
    assert_refused("rank 1 made another collective call", reset, another_call)
    Shm.can_remap = False
    assert_refused("'shm' cannot replace a rank", reset, lambda: join(group, PAIR, "cpu"))

    # With no newcomer, any transport takes a new group.
    buffer.reset(fresh := dist.new_group([0, 1]))
    assert_round_trip([buffer], batches(PAIR, rng))
    fresh.barrier().wait()


def test_a_bad_group_is_refused_and_the_buffer_stays_usable(seed):
    check_ranks(2, refused_groups, seed)


def in_one_process(group):
    (buffer,) = ll_ep.Buffer.local(
        1, num_experts=4, hidden=256, top_k=2, max_tokens=8, device="cpu"
    )
    with pytest.raises(TypeError, match="group='all' is not a group"):
        buffer.reset("all")
    with pytest.raises(ll_ep.Error, match=r"Buffer.local has one; call reset\(\)"):
        buffer.reset(group)


def test_ranks_in_one_process_take_no_group():
    check_ranks(1, in_one_process)
