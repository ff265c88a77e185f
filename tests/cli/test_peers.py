"""The benchmark's use of DeepEP's interface."""

import json

import pytest
from helpers import PAIR, batches
from processes import start_forkserver

from ll_ep._cli import main, shim
from ll_ep._cli.bench import elastic, peers
from ll_ep._testing.checks import Recipe
from ll_ep.compat import deep_ep

SHAPE = ["--experts=4", "--hidden=256", "--top-k=2", "--max-tokens=8", "--ranks=2"]


CALLS = {
    "low latency": [],
    "dense": ["--batch", "--layout=dense", "--prequantized"],
    "packed": ["--batch", "--quant=none", "--alignment=4"],
}


@pytest.mark.parametrize(
    ("method", "calls"),
    [*(("phased", calls) for calls in CALLS), ("processes", "low latency"), ("processes", "dense")],
)
def test_the_shim_is_timed_beside_the_native_calls(device, method, calls, tmp_path):
    start_forkserver()  # or later tests would get the command's, which imports less
    flags = ["--shim", "--tokens=8", "--repeats=2", "--iterations=1", *CALLS[calls]]
    flags.append(f"--json={tmp_path / 'report'}")
    assert main(["bench", *SHAPE, *flags, "--device", device, "--method", method]) == 0
    (result,) = json.loads((tmp_path / "report").read_text())["results"]
    assert result["us"]["shim"]["p50"] > 0


def test_a_library_is_checked_before_it_is_timed(rng):
    buffers = deep_ep.Buffer._local(2, peers.DeepEP.heap_bytes(deep_ep.Buffer, PAIR), device="cpu")
    combine = buffers[1].low_latency_combine
    buffers[1].low_latency_combine = lambda y, *rest, **hook: combine(2 * y, *rest, **hook)
    with pytest.raises(peers.Unsuitable, match="other tokens"):
        peers.DeepEP(buffers, PAIR, batches(PAIR, rng, [8, 8]), None)


def test_ranks_in_one_process_cannot_time_the_shim_s_rounds(rng):
    buffers = deep_ep.EPBuffer._local(2, 1, PAIR.hidden, PAIR.top_k, device="cpu")
    with pytest.raises(peers.Unsuitable, match="pass --method processes"):
        elastic.ElasticTrip(buffers, PAIR, batches(PAIR, rng, [5000, 5000]), Recipe(layout="dense"))


def test_the_shim_is_not_taken_for_deep_ep(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(shim.FOLDER)
    assert not peers.installed("deep_ep")
    (tmp_path / "deep_ep.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert peers.installed("deep_ep")
