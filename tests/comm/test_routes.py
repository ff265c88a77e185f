"""Which route a buffer takes if it is not told."""

import dataclasses
import logging

import pytest
from helpers import (
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    join,
    launched_by,
    round_trip,
)
from processes import run_ranks

from ll_ep._comm.settings import Settings
from ll_ep._comm.topology import choose_route, mapped_pairs
from ll_ep._testing.checks import Recipe
from ll_ep._transports.base import Transport

DEEPSEEK = {"num_experts": 256, "hidden": 7168, "top_k": 8, "max_tokens": 128, "device": "cpu"}
EVEN = dataclasses.replace(SMALL, num_experts=12)  # so that relays can sum
TWO_NODES = {"ranks_per_node": 2}


def choice_for(world, **options):
    settings = Settings.of(world, **DEEPSEEK, **options)
    return choose_route(settings, mapped_pairs(settings))


@pytest.mark.parametrize(
    ("world", "node"), [(8, 4), (16, 8), (64, 2), (64, 8), (256, 8), (144, 72)]
)
def test_usual_clusters_get_relays(world, node):
    assert choice_for(world, ranks_per_node=node).topology.node_ranks == node


@pytest.mark.parametrize(
    ("world", "options", "reason"),
    [
        (16, {"ranks_per_node": 8, "on_timeout": "mask"}, "masks need it"),
        (16, {"ranks_per_node": 8, "unmapped": [3]}, "ranks 0 and 3 do not map"),
        (16, {"unmapped": True}, "a node by itself"),
        (12, {"ranks_per_node": 8}, "the last node is smaller"),
    ],
)
def test_others_stay_direct_and_say_why(world, options, reason):
    choice = choice_for(world, **options)
    assert not choice.topology.relays and reason in choice.describe()


def test_the_default_changes_no_bit_and_sends_fewer_messages(local, device, rng, caplog):
    with caplog.at_level(logging.INFO, "ll_ep"):
        usual = local(EVEN, device, **TWO_NODES)
    direct = local(EVEN, device, **TWO_NODES, route="direct")
    assert "the route is by relays, with 2 ranks in a node" in caplog.text
    assert (usual[0].route, direct[0].route) == ("relay", "direct")
    for how in (Recipe("fp8"), Recipe(reduce="node"), Recipe(layout="rank")):
        everyones = batches(EVEN, rng, [8] * 4)
        outputs = (round_trip(buffers, everyones, how) for buffers in (usual, direct))
        for first, second in zip(*outputs, strict=True):
            assert_same_bits(first, second)
    assert usual[0].traffic().messages < direct[0].traffic().messages


def test_within_one_node_the_route_is_direct(local):
    assert local(SMALL, "cpu", route="relay")[0].route == "direct"


def test_a_relay_runs_no_kernel_for_its_node(local, device, rng, monkeypatch):
    buffers = local(EVEN, device, **TWO_NODES)
    names = launched_by(buffers[0], monkeypatch)
    assert_round_trip(buffers, batches(EVEN, rng))
    assert "dispatch_fetch" in names and not any("relay" in name for name in names)


def where_one_gpu_must_flush(group):
    Transport.start = lambda self: [rank // 2 == group.rank() // 2 for rank in range(4)]
    Transport.needs_flush = lambda self: group.rank() == 3
    with join(group, EVEN, "cpu") as usual:
        route = usual.route
    with join(group, EVEN, "cpu", route="relay") as relayed:
        return route, relayed._comm.flushes


def test_ranks_agree_on_flushing():
    assert run_ranks(4, where_one_gpu_must_flush) == [("direct", True)] * 4
