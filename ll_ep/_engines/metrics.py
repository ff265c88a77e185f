"""The buffers' totals as Prometheus metrics.

Workers are other processes than the server, and one that is stalled answers no request. So a thread
of each writes its totals to a file, and the server reads those files when it is scraped.
"""

import contextlib
import functools
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from .._comm import CommOwner

VARIABLE = "LL_EP_METRICS_DIR"
PERIOD_SECONDS = 5.0
_STALE_SECONDS = 60.0  # after which a file is taken for a dead worker's
_log = logging.getLogger("ll_ep")


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It is deleted at exit."""
    return tempfile.TemporaryDirectory(prefix="ll_ep-metrics-")


def folder() -> Path:
    """A server's first process makes one, and its workers inherit the variable."""
    if not os.environ.get(VARIABLE):
        os.environ[VARIABLE] = _temporary_folder().name
    return Path(os.environ[VARIABLE])


class OfWorker(Collector):
    """The sums over one rank's buffers."""

    def __init__(self, buffers: list[CommOwner]) -> None:
        self.rank = str(buffers[0]._comm.rank)
        self._stats = [buffer.stats(wait=False) for buffer in buffers]
        self._traffic = [buffer.traffic(wait=False) for buffer in buffers]

    def collect(self) -> Iterator[Metric]:
        pair = ["rank", "peer"]
        waits = CounterMetricFamily("ll_ep_wait_seconds", "Time waited for a peer", labels=pair)
        masked = GaugeMetricFamily("ll_ep_masked", "1 if a peer is masked or lost", labels=pair)
        lost = {peer for stats in self._stats for peer in stats.lost_ranks}
        by_peer = zip(*(stats.wait_seconds for stats in self._stats), strict=False)
        for peer, seconds in enumerate(by_peer):
            waits.add_metric([self.rank, str(peer)], sum(seconds))
            masked.add_metric([self.rank, str(peer)], peer in lost)
        yield from (waits, masked)

        for unit in ("bytes", "messages"):
            meaning = f"The {unit} handed to the network"
            sent = CounterMetricFamily(f"ll_ep_network_{unit}", meaning, labels=["rank"])
            sent.add_metric([self.rank], sum(getattr(each, unit) for each in self._traffic))
            yield sent


class OfAllWorkers(Collector):
    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for text in _fresh_files():
            for family in text_string_to_metric_families(text):
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return merged.values()


def _fresh_files() -> Iterator[str]:
    for path in sorted(folder().glob("ll_ep-*.prom")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime < _STALE_SECONDS:
                yield path.read_text()


def write(buffers: list[CommOwner]) -> None:
    if not buffers:
        return
    worker, registry = OfWorker(buffers), CollectorRegistry()
    registry.register(worker)
    write_to_textfile(str(folder() / f"ll_ep-{worker.rank}.prom"), registry)


@functools.cache
def keep_writing(buffers: Callable[[], list[CommOwner]]) -> None:
    """Starts the thread, once."""

    def loop() -> None:
        has_warned = False
        while True:
            try:
                write(buffers())
            except RuntimeError:  # another thread has just made or closed a buffer
                pass
            except OSError as error:
                if not has_warned:
                    _log.warning("ll_ep cannot write its metrics: %s; set %s", error, VARIABLE)
                has_warned = True
            time.sleep(PERIOD_SECONDS)

    threading.Thread(target=loop, name="ll_ep metrics", daemon=True).start()
