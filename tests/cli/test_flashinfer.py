"""The benchmark's use of FlashInfer."""

import json
import sys

import pytest
from helpers import batches
from one_sided import OneSided

import ll_ep
from ll_ep._abi.shape import Shape
from ll_ep._cli import main
from ll_ep._cli.bench import flashinfer, peers
from ll_ep._cli.bench.model import ModelClock

SHAPE = Shape(world_size=4, num_experts=8, hidden=384, top_k=2, max_tokens=8)
ITERATIONS, REPEATS = 3, 2


@pytest.fixture
def kernels(monkeypatch, rng):
    monkeypatch.setitem(sys.modules, flashinfer._KERNELS, OneSided(rng))
    return sys.modules[flashinfer._KERNELS]


@pytest.fixture
def tokens(rng):
    return batches(SHAPE, rng, [8] * SHAPE.world_size)


def in_lock_step(tokens, quant):
    with ll_ep.Buffer(None, num_experts=4, hidden=256, top_k=2, max_tokens=8, device="cpu") as own:
        clock = ModelClock(own, tokens[0].x, ITERATIONS, REPEATS)
        return flashinfer.in_lock_step(clock, SHAPE, tokens, quant)


@pytest.mark.parametrize("quant", [None, "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"])
def test_ranks_on_one_stream_never_wait(kernels, tokens, quant):
    ranks = flashinfer.AllRanks(SHAPE, tokens, quant, streams=())
    ranks.dispatch()
    assert len(ranks.combine()) == SHAPE.world_size
    assert kernels.signals_awaited == 0


def test_in_lock_step_each_call_waits_for_its_own_signal(kernels, tokens):
    assert len(in_lock_step(tokens, "fp8")) == REPEATS
    assert kernels.signals_awaited == 2 * ITERATIONS * (1 + REPEATS)


def test_stale_rows_are_not_timed(kernels, tokens):
    dispatch, first_rows = kernels.moe_a2a_dispatch, {}

    def stale(ids, payloads, *rest):
        return dispatch(ids, first_rows.setdefault("rows", payloads), *rest)

    kernels.moe_a2a_dispatch = stale
    with pytest.raises(peers.Unsuitable, match="other tokens"):
        in_lock_step(tokens, None)
    with pytest.raises(peers.Unsuitable, match="other tokens"):
        flashinfer.AllRanks(SHAPE, tokens, None, streams=())


def test_what_cannot_be_timed_is_named(kernels, tokens, monkeypatch, rng):
    many = batches(SHAPE, rng, [65] * SHAPE.world_size)
    with pytest.raises(peers.Unsuitable, match="pass --tokens 64 or fewer"):
        flashinfer.AllRanks(SHAPE, many, None, streams=[None])
    kernels.moe_a2a_sentinel_available = lambda: True
    with pytest.raises(peers.Unsuitable, match="defaults to a protocol"):
        flashinfer.AllRanks(SHAPE, tokens, None, streams=())
    monkeypatch.setitem(sys.modules, flashinfer._KERNELS, None)
    with pytest.raises(peers.Unsuitable, match=r"from version 0\.7\.6"):
        flashinfer.AllRanks(SHAPE, tokens, None, streams=())


@pytest.mark.gpu
@pytest.mark.skipif(not peers.installed("flashinfer"), reason="needs FlashInfer")
@pytest.mark.timeout(900)  # it may have to compile its kernels
@pytest.mark.parametrize("method", ["mirror", "phased", "solo", "concurrent"])
def test_the_real_library_is_timed(method, capsys):
    flags = ["--experts=16", "--hidden=256", "--top-k=2", "--tokens=8", "--repeats=2", "--json"]
    assert main(["bench", *flags, "--method", method]) == 0
    output = capsys.readouterr()
    assert "flashinfer" in json.loads(output.out)["results"][0]["us"], output.err
