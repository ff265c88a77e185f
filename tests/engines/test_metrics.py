"""What a scrape of the server shows. test_admission.py scrapes vLLM's own registry."""

import os

import pytest
from helpers import SMALL, batches, round_trip, unguarded
from prometheus_client import CollectorRegistry, generate_latest

from ll_ep._engines import metrics


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv(metrics.VARIABLE, str(tmp_path))
    registry = CollectorRegistry()
    registry.register(metrics.OfAllWorkers())
    return registry


def test_a_scrape_shows_all_workers_waits_masks_and_bytes(local, device, rng, server):
    *others, _ = unguarded(local(SMALL, device, on_timeout="mask", timeout=0.3, unmapped=True))
    round_trip(others, batches(SMALL, rng))
    stats = [buffer.stats() for buffer in others]
    for buffer in others:
        metrics.write([buffer])

    for rank, buffer in enumerate(others):
        for peer in range(4):
            pair = {"rank": str(rank), "peer": str(peer)}
            waited = server.get_sample_value("ll_ep_wait_seconds_total", pair)
            assert waited == stats[rank].wait_seconds[peer]
            assert server.get_sample_value("ll_ep_masked", pair) == (peer == 3)
        assert waited > 0.2
        sent = server.get_sample_value("ll_ep_network_bytes_total", {"rank": str(rank)})
        assert sent == buffer.traffic().bytes > 0
    assert generate_latest(server).count(b"# TYPE ll_ep_masked gauge") == 1


def test_a_ranks_buffers_are_summed_and_a_dead_worker_is_left_out(local, rng, server, tmp_path):
    jobs = [local(SMALL, "cpu", on_timeout="mask", unmapped=True) for _ in range(2)]
    for buffers in jobs:
        round_trip(buffers, batches(SMALL, rng))
    metrics.write(own := [buffers[0] for buffers in jobs])
    sample = ("ll_ep_network_messages_total", {"rank": "0"})
    assert server.get_sample_value(*sample) == sum(each.traffic().messages for each in own)

    os.utime(tmp_path / "ll_ep-0.prom", (0, 0))
    assert server.get_sample_value(*sample) is None
