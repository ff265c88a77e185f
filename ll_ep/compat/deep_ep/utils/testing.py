"""DeepEP's two ways of timing a function on a GPU. Times are in seconds."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

_EVICTING_BYTES = 256_000_000
_HEAD_START_CYCLES = 20_000_000


def _evict_cache() -> None:
    torch.zeros(_EVICTING_BYTES, dtype=torch.uint8, device="cuda")


def bench(
    fn: Callable[[], Any],
    num_warmups: int = 50,
    num_tests: int = 50,
    post_fn: Callable[[], Any] | None = None,
    flush_l2: bool = True,
) -> tuple[float, float, float]:
    """The mean, the least and the most time between events round a call."""
    for _ in range(num_warmups):
        fn()
    stream, spans = torch.cuda.current_stream(), []
    for _ in range(num_tests):
        if flush_l2:
            _evict_cache()
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        fn()
        spans.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
        if post_fn:
            post_fn()
    torch.cuda.synchronize()
    # The first call also waits for the slowest rank to begin.
    times = [start.elapsed_time(end) / 1e3 for start, end in spans[1:] or spans]
    return fmean(times), min(times), max(times)


def bench_kineto(
    fn: Callable[[], Any],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    barrier_comm_profiling: bool = False,
    num_kernels_per_period: int = 1,
    barrier: Callable[[], Any] | None = None,
) -> Any:
    """For each name, the mean time of the kernels that have it in theirs. If a call has several,
    such as a send and a receive, each name gets a list."""
    fn()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(num_tests):
            if flush_l2:
                _evict_cache()
            if barrier_comm_profiling:  # so that no rank's kernel waits for another's host
                torch.cuda._sleep(_HEAD_START_CYCLES)
                barrier() if barrier else dist.all_reduce(torch.ones(1, device="cuda"))
            fn()
        torch.cuda.synchronize()
    if trace_path:
        profiler.export_chrome_trace(trace_path)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)

    def means(name: str) -> float | list[float]:
        times = [event.time_range.elapsed_us() / 1e6 for event in events if name in event.name]
        period = num_kernels_per_period
        if not times or len(times) % period:
            raise ValueError(
                f"{len(times)} kernels have {name!r} in their names, which does not suit "
                f"num_kernels_per_period={period}; pass as many as one call launches"
            )
        return [fmean(times[i::period]) for i in range(period)] if period > 1 else fmean(times)

    return means(kernel_names) if isinstance(kernel_names, str) else list(map(means, kernel_names))
