"""Clocks. Each returns samples in microseconds for one run of some calls, given as steps."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._buffer import Buffer
from ..._groups import Group
from ..._testing.clock import read_clock

Step = Callable[[], object]
Timed = Callable[[Step], Any]  # runs a step under a clock, and returns its result
_WARM_UPS = 3


@dataclass
class HostClock:
    """Eager calls, each iteration a sample."""

    iterations: int
    repeats: int
    barrier: Step
    settle: Step = lambda: None  # waits for the device

    def each(self, *calls: Sequence[Step]) -> list[list[float]]:
        steps, samples = [*itertools.chain(*calls)], []
        self.barrier()
        for _ in range(_WARM_UPS + self.iterations * self.repeats):
            times = [time.perf_counter()]
            for step in steps:
                step()
                self.settle()
                times.append(time.perf_counter())
            samples.append([(end - start) * 1e6 for start, end in itertools.pairwise(times)])
        return [list(column) for column in zip(*samples[_WARM_UPS:], strict=True)]

    def total(self, *calls: Sequence[Step]) -> list[float]:
        return [sum(parts) for parts in zip(*self.each(*calls), strict=True)]

    def in_turns(self, *rivals: Sequence[Step]) -> list[list[float]]:
        return [self.total(steps) for steps in rivals]


@dataclass
class GraphClock:
    """Iterations captured in one CUDA graph. `streams` are those that the steps switch to."""

    iterations: int
    repeats: int
    barrier: Step
    streams: Sequence[torch.cuda.Stream] = ()

    def capture(self, steps: Sequence[Step]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for stream in self.streams:
                stream.wait_stream(torch.cuda.current_stream())
            for _ in range(self.iterations):
                for step in steps:
                    step()
            for stream in self.streams:
                torch.cuda.current_stream().wait_stream(stream)
        self.barrier()
        for _ in range(_WARM_UPS):
            graph.replay()
        return graph

    def total(self, *calls: Sequence[Step]) -> list[float]:
        """A sample is the mean over one replay."""
        return self.in_turns([*itertools.chain(*calls)])[0]

    def in_turns(self, *rivals: Sequence[Step]) -> list[list[float]]:
        """The samples of each, whose graphs are replayed alternately."""
        graphs = [self.capture(steps) for steps in rivals] * self.repeats
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        events[0].record()
        for graph, event in zip(graphs, events[1:], strict=True):
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = [a.elapsed_time(b) * 1e3 / self.iterations for a, b in itertools.pairwise(events)]
        return [times[i :: len(rivals)] for i in range(len(rivals))]

    def each(self, *calls: Sequence[Step]) -> list[list[float]]:
        """Events between the steps keep kernels from overlapping, and take time themselves."""
        steps = [*itertools.chain(*calls)]
        events: list[torch.cuda.Event] = []

        def mark() -> None:
            events.append(torch.cuda.Event(enable_timing=True, external=True))
            events[-1].record()

        graph = self.capture([mark, *(part for step in steps for part in (step, mark))])
        samples: list[list[float]] = [[] for _ in steps]
        for _ in range(self.repeats):
            graph.replay()
            torch.cuda.synchronize()
            for first in range(0, len(events), len(steps) + 1):
                for i, column in enumerate(samples, first):
                    column.append(events[i].elapsed_time(events[i + 1]) * 1e3)
        return samples


class ColdClock:
    """Another clock, with the cache emptied before each call, as a model's other layers do."""

    def __init__(self, clock: HostClock | GraphClock, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        cache = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else 2**25
        # Reading, unlike writing, leaves no dirty lines for the call to write back.
        self._clock, self._evict = clock, torch.ones(cache, dtype=torch.float32, device=device).max
        self._evict()

    def each(self, *calls: Sequence[Step]) -> list[list[float]]:
        steps = [step for call in calls for step in (self._evict, *call)]
        columns = zip(steps, self._clock.each(steps), strict=True)
        return [column for step, column in columns if step is not self._evict]

    def total(self, *calls: Sequence[Step]) -> list[float]:
        if isinstance(self._clock, HostClock):
            return [sum(parts) for parts in zip(*self.each(*calls), strict=True)]
        evicting = statistics.median(self._clock.total([self._evict] * len(calls)))
        return [t - evicting for t in self._clock.total(*([self._evict, *call] for call in calls))]


Clock = HostClock | GraphClock | ColdClock


def spans(buffer: Buffer, run: Callable[[Timed], None], repeats: int) -> np.ndarray:
    """For each repeat of `run`, the time of each step that it has timed, between two kernels that
    read the clock. It runs eagerly once, and then on a GPU in a graph."""
    pairs: list[torch.Tensor] = []

    def timed(step: Step) -> object:
        pairs.append(torch.empty(2, dtype=torch.int64, device=buffer.device))
        before, after = pairs[-1]
        read_clock(buffer, before)
        result = step()
        read_clock(buffer, after)
        return result

    def once() -> None:
        pairs.clear()
        run(timed)

    once()
    on_gpu = buffer.device.type == "cuda"
    repeat = GraphClock(1, repeats, lambda: None).capture([once]).replay if on_gpu else once
    samples = []
    for _ in range(repeats):
        repeat()
        samples.append(torch.stack(pairs).diff().flatten())
    return torch.stack(samples).cpu().numpy() / 1e3


def percentiles(group: Group, samples: Sequence[float], divisor: int = 1) -> dict[str, float]:
    """Collective: those of the slowest rank."""
    p50, p99 = np.max(group.all_gather(np.percentile(samples, [50, 99])), 0) / divisor
    return {"p50": round(float(p50), 2), "p99": round(float(p99), 2)}


@functools.cache
def microseconds_per_byte(device: torch.device) -> float:
    """Read or written, by a copy that is too large for any cache."""
    on_gpu = device.type == "cuda"
    source, target = torch.ones((2, 2**28 if on_gpu else 2**26), dtype=torch.uint8, device=device)
    clock = (GraphClock if on_gpu else HostClock)(4, 3, lambda: None)
    return min(clock.total([lambda: target.copy_(source)])) / (2 * len(source))
