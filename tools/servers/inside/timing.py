"""Times a decode step's graph, and the part of it that ll_ep's kernels take."""

import itertools
import os

import torch

TIMES_STEPS = "SERVERS_TIME_STEPS" in os.environ
_STEPS, _REPLAYS, _WARM_UPS = 5, 60, 10
_asked = itertools.count(1)


def time_step(graph: torch.cuda.CUDAGraph) -> None:
    """All ranks must call it for the same step. Replaying a step again changes nothing, and keeps
    the ranks together, so that the exchange includes no wait for another's host."""
    if next(_asked) > _STEPS:  # reading a profile is slow
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_WARM_UPS + _REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
    on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    kernels = sorted(on_gpu, key=lambda event: event.time_range.start)
    kernels = kernels[len(kernels) * _WARM_UPS // (_WARM_UPS + _REPLAYS) :]
    step = kernels[-1].time_range.end - kernels[0].time_range.start
    exchange = sum(each.time_range.elapsed_us() for each in kernels if "ll_ep" in each.name)
    print(f"TIMED {step / _REPLAYS:.1f} {exchange / _REPLAYS:.1f};", flush=True)
