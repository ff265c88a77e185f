"""Time dispatch and combine."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._buffer import Buffer
from .._connect import check_device
from .._errors import Error
from .._shape import LIMITS, Shape
from .._transports import Site
from . import baseline, checks, job, options, report, traffic
from .job import Job
from .output import progress_bar
from .timing import GraphClock, HostClock, Step
from .workload import Tokens, Workload

_METHODS = {
    "phased": "all ranks on one stream, all sends and then all receives; time per rank",
    "solo": "one rank",
    "concurrent": "a stream for each rank; time for all of them",
    "processes": "a process for each rank; time of the slowest",
}


def add_options(command: ArgumentParser) -> None:
    options.add_shape(command)
    options.add_job(command, "8 on a GPU and 2 on the CPU")
    command.add_argument(
        "--method",
        choices=_METHODS,
        help="; ".join(f"{name} ({meaning})" for name, meaning in _METHODS.items())
        + ". Default: phased on a GPU, otherwise processes",
    )
    command.add_argument(
        "--tokens",
        type=lambda text: [options.positive(count) for count in text.split(",")],
        nargs="+",
        default=[[1, 8, 32, 128]],
        metavar="T",
        help="per rank (default: 1 8 32 128)",
    )
    command.add_argument("--quant", choices=["fp8", "none"], default="fp8")
    command.add_argument(
        "--routing",
        choices=["uniform", "skewed", "trace"],
        help="skewed: the nth most popular expert has weight 1/n (default: uniform, or the trace)",
    )
    command.add_argument(
        "--iterations",
        type=options.positive,
        metavar="N",
        help="in each repeat (default: 20 on a GPU, 4 on the CPU)",
    )
    command.add_argument("--repeats", type=options.positive, default=31, metavar="N")
    command.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write the report to FILE or stdout"
    )


def _settle_method(args: Namespace, on_gpu: bool) -> int:
    """Fills in the method and returns the number of ranks."""
    needs_processes = job.launched_ranks() or args.transport not in ("auto", "local")
    in_process = not needs_processes and (on_gpu or args.transport == "local")
    args.method = args.method or ("phased" if in_process else "processes")
    if needs_processes and args.method != "processes":
        raise ValueError(
            f"--method {args.method} runs in one process; leave out the launcher and --transport"
        )
    if args.method == "concurrent" and not on_gpu:
        raise ValueError("--method concurrent needs a GPU; on the CPU use --method processes")
    if args.method == "solo" and args.ranks not in (None, 1):
        raise ValueError(f"--method solo has one rank; leave out --ranks {args.ranks}")
    return 1 if args.method == "solo" else job.world_size(args, 8 if on_gpu else 2)


def run(args: Namespace) -> int:
    on_gpu = check_device(args.device).type == "cuda"
    ranks = _settle_method(args, on_gpu)
    args.iterations = args.iterations or (20 if on_gpu else 4)
    args.quant = None if args.quant == "none" else args.quant
    args.tokens = [count for counts in args.tokens for count in counts]
    if max(args.tokens) > (most := args.max_tokens or LIMITS["max_tokens"]):
        raise ValueError(f"--tokens {max(args.tokens)} exceeds max_tokens; pass at most {most}")
    args.routing = args.routing or ("trace" if args.trace else "uniform")
    if (args.routing == "trace") != bool(args.trace):
        raise ValueError(f"--routing {args.routing}: --trace FILE goes with --routing trace only")
    args.workload = Workload.from_args(args, ranks)
    return job.run(_bench, args, ranks, in_process=args.method != "processes")


class RoundTrip:
    """The four halves of a round trip, each run for all the ranks of this process."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        batches: Sequence[Tokens],
        quant: str | None,
        streams: Sequence[torch.cuda.Stream] = (),
    ) -> None:
        self.buffers, self.quant = buffers, quant
        self.streams: Sequence[torch.cuda.Stream] = ()  # the first dispatch needs none
        self.inputs = [batches[buffer.rank].to(buffer.device) for buffer in buffers]
        self.dispatch: list[Step] = [self.send_dispatch, self.receive_dispatch]
        self.combine: list[Step] = [self.send_combine, self.receive_combine]
        self.send_dispatch()
        self.receive_dispatch()
        self.y = [
            checks.apply_experts(buffer, recv, checks.identity, batches[0].x.dtype)
            for buffer, recv in zip(buffers, self.received, strict=True)
        ]
        self.first_received = self.received
        self.streams = streams

    def _on_each(self, call: Callable[[int], Any]) -> list[Any]:
        if not self.streams:
            return [call(i) for i in range(len(self.buffers))]
        results = []
        for i, stream in enumerate(self.streams):
            with torch.cuda.stream(stream):
                results.append(call(i))
        return results

    def send_dispatch(self) -> None:
        self.received: list[Any] = []  # frees the last result first, as a model's layer would
        self.sent = self._on_each(
            lambda i: self.buffers[i].dispatch(*self.inputs[i], quant=self.quant, async_op=True)
        )

    def receive_dispatch(self) -> None:
        self.received = self._on_each(lambda i: self.sent[i].wait())

    def send_combine(self) -> None:
        self.sent = self._on_each(
            lambda i: self.buffers[i].combine(self.y[i], self.received[i], async_op=True)
        )

    def receive_combine(self) -> None:
        self.outputs = self._on_each(lambda i: self.sent[i].wait())


def _percentiles(job: Job, samples: list[float], divisor: int = 1) -> dict[str, float]:
    p50, p99 = np.max(job.group.all_gather(np.percentile(samples, [50, 99])), 0) / divisor
    return {"p50": round(float(p50), 2), "p99": round(float(p99), 2)}


def _clock(job: Job, streams: Sequence[torch.cuda.Stream] = ()) -> GraphClock | HostClock:
    counts = (job.args.iterations, job.args.repeats, job.group.barrier)
    return GraphClock(*counts, streams) if job.device.type == "cuda" else HostClock(*counts)


def _time_library(job: Job, buffers: Sequence[Buffer], batches: list[Tokens]) -> dict[str, Any]:
    args = job.args
    expected, faults = checks.checked_round_trip(buffers, batches, args.quant, checks.identity)
    streams = [torch.cuda.Stream() for _ in buffers] if args.method == "concurrent" else []
    trip, clock = RoundTrip(buffers, batches, args.quant, streams), _clock(job, streams)
    samples = {"round_trip": clock.total(trip.dispatch + trip.combine)}
    for buffer, out, right in zip(buffers, trip.outputs, expected, strict=True):
        buffer.check()
        if checks.differences(out.cpu(), right).any():
            faults.append(f"the timed round trips changed the output of rank {buffer.rank}")
    if faults := [fault for share in job.group.all_gather(faults) for fault in share]:
        raise Error(f"results are wrong, so nothing is reported: {faults[0]}")
    samples["dispatch"] = clock.total(trip.dispatch)
    trip.received = trip.first_received
    samples["combine"] = clock.total(trip.combine)
    if not streams:
        samples.update(zip(report.HALVES, clock.each(trip.dispatch + trip.combine), strict=True))
    divisor = len(buffers) if args.method == "phased" else 1
    return {name: _percentiles(job, values, divisor) for name, values in samples.items()}


def _time_baseline(job: Job, shape: Shape, batches: list[Tokens]) -> tuple[str, dict[str, float]]:
    tokens = batches[job.group.rank].to(job.device)
    if job.communicator is None:
        alone = baseline.OneRank(shape, tokens, job.args.quant)
        alone.round_trip()  # loads its kernels before the capture
        return alone.name, _percentiles(job, _clock(job).total([alone.round_trip]))
    job.start_gloo()
    gpus = set(job.group.all_gather(Site.here(job.device).gpu)) - {None}
    backend = "nccl" if len(gpus) == shape.world_size else "gloo"  # NCCL shares no GPU
    exchange = baseline.AllToAll(shape, tokens, job.args.quant, backend)
    clock = HostClock(1, job.args.repeats, job.group.barrier)
    if gpus:
        clock.settle = torch.cuda.synchronize
    return exchange.name, _percentiles(job, clock.total([exchange.round_trip]))


def _bench(job: Job) -> int:
    args, workload = job.args, job.args.workload
    results = []
    with progress_bar(job.leads) as bar:
        task = bar.add_task("timing", total=len(args.tokens))
        for count in args.tokens:
            bar.update(task, description=f"{count} tokens", refresh=True)
            shape = workload.shape
            shape = dataclasses.replace(shape, max_tokens=max(shape.max_tokens, count))
            tokens = workload.tokens(count * shape.world_size, skewed=args.routing == "skewed")
            batches = [tokens.take(hand) for hand in torch.arange(len(tokens.x)).split(count)]
            with job.buffers(shape) as buffers:
                setting = report.setting(job, workload.shape, buffers)
                times = _time_library(job, buffers, batches)
            baseline_name, times["baseline"] = _time_baseline(job, shape, batches)
            sizes = {"tokens": count, "max_tokens": shape.max_tokens}
            sizes["heap_bytes"] = buffers[0].nbytes
            wire = traffic.wire_bytes(shape, batches, args.quant)
            results.append(sizes | {"wire_bytes": wire, "us": times})
            bar.advance(task)
    if not job.leads:
        return 0
    names = ("method", "quant", "routing", "seed", "iterations", "repeats")
    summary = {"format": report.FORMAT, **setting, **{name: getattr(args, name) for name in names}}
    summary |= {"baseline": baseline_name, "results": results}
    if args.json == "-":
        print(json.dumps(summary, indent=2))
        return 0
    report.print_benchmark(summary, _METHODS[args.method])
    if args.json:
        with open(args.json, "w") as file:
            json.dump(summary, file, indent=2)
    return 0
