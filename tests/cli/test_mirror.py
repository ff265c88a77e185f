"""The benchmark's mirrors must do what real peers would, or its times mean nothing."""

import pytest
import torch
from helpers import IN_PLACE, RECIPES, tokens

import ll_ep
from ll_ep._abi.constants import Peers
from ll_ep._abi.shape import Shape
from ll_ep._cli.bench import mirror
from ll_ep._comm.settings import Settings
from ll_ep._testing.checks import Recipe, checked_round_trip, distinct

SHAPE = Shape(world_size=8, num_experts=16, hidden=384, top_k=3, max_tokens=8)


def mirrored(device, peers, **options):
    settings = Settings.of(**vars(SHAPE), device=device, timeout=20, **options)
    (buffer,) = ll_ep.Buffer._in_process(settings, peers=peers)
    return buffer


def alike_on_each_rank(expert, rows):
    return distinct(expert % len(SHAPE.experts_of(0)), rows)


def test_a_rank_gets_from_mirrors_what_its_images_would_send(device, rng):
    with mirrored(device, Peers.MIRRORS, in_place=IN_PLACE) as buffer:
        for recipe in [Recipe(), *RECIPES]:
            images = mirror.images_of(tokens(SHAPE, rng.integers(1, 9), rng), SHAPE)
            _, faults = checked_round_trip([buffer], images, recipe, alike_on_each_rank)
            assert faults == [], recipe


@pytest.mark.parametrize("peer", [0, 1, 2])
def test_only_the_rows_of_one_peer_cross_the_wire(device, rng, peer):
    own = tokens(SHAPE, 8, rng)
    ids = torch.tensor([SHAPE.experts_of(peer)[0], -1, -1]).repeat(8, 1)
    images = mirror.images_of(own._replace(topk_idx=ids), SHAPE)
    with mirrored(device, Peers.WIRED_MIRRORS) as buffer:
        wire = mirror.lay_wire(buffer)
        assert checked_round_trip([buffer], images, Recipe(), alike_on_each_rank)[1] == []
        heap = buffer._comm.memory.cpu()
    crossed = wire.numpy().tobytes()
    for rows in (own.x, alike_on_each_rank(0, own.x)):  # dispatched, and combined
        for row in rows.view(torch.uint8).numpy():
            assert (row.tobytes() in crossed) == (peer == 1)
    assert torch.equal(wire[wire != 0], heap[wire != 0])
