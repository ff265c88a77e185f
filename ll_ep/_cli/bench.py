"""Time dispatch and combine."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from .._settings import check_device
from .._shape import LIMITS
from . import job, options, plot, report
from .checks import Recipe
from .job import Job
from .measure import Measurement
from .output import progress_bar
from .workload import Workload

_METHODS = {
    "phased": "all ranks on one stream, all sends and then all receives; time per rank",
    "solo": "one rank",
    "concurrent": "a stream for each rank; time for all of them",
    "processes": "a process for each rank; time of the slowest",
}


def add_options(command: ArgumentParser) -> None:
    options.add_shape(command)
    options.add_job(command, "8 on a GPU and 2 on the CPU")
    options.add_recipe(command)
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
    command.add_argument("--quant", choices=options.QUANTS, default="fp8")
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
    command.add_argument("--cold", action="store_true", help="empty the cache before each call")
    command.add_argument(
        "--shim", action="store_true", help="also time the round trip through DeepEP's interface"
    )
    command.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const="ll-ep-bench.png",
        metavar="FILE",
        help="draw latency against tokens (default: ll-ep-bench.png)",
    )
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
    if args.method == "concurrent" and args.cold:
        raise ValueError("--cold would hold concurrent ranks up; use it with --method phased")
    if args.method == "solo" and args.ranks not in (None, 1):
        raise ValueError(f"--method solo has one rank; leave out --ranks {args.ranks}")
    return 1 if args.method == "solo" else job.world_size(args, 8 if on_gpu else 2)


def run(args: Namespace) -> int:
    on_gpu = check_device(args.device).type == "cuda"
    ranks = _settle_method(args, on_gpu)
    args.iterations = args.iterations or (20 if on_gpu else 4)
    args.recipe = options.recipe(args, args.quant)
    if args.shim and args.recipe not in (Recipe(), Recipe("fp8")):
        raise ValueError("--shim has DeepEP's options only; give it at most --quant fp8 or none")
    args.tokens = [count for counts in args.tokens for count in counts]
    if max(args.tokens) > (most := args.max_tokens or LIMITS["max_tokens"]):
        raise ValueError(f"--tokens {max(args.tokens)} exceeds max_tokens; pass at most {most}")
    args.routing = args.routing or ("trace" if args.trace else "uniform")
    if (args.routing == "trace") != bool(args.trace):
        raise ValueError(f"--routing {args.routing}: --trace FILE goes with --routing trace only")
    for flag, file in (("--plot", args.plot), ("--json", args.json)):
        if file and not Path(file).parent.is_dir():
            raise ValueError(f"{flag} {file} is in a folder that does not exist; create it")
    if args.plot:
        plot.new_figure(args.plot)
    args.workload = Workload.from_args(args, ranks)
    return job.run(_bench, args, ranks, in_process=args.method != "processes")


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
            measurement = Measurement(job, shape, batches)
            with job.buffers(shape) as buffers:
                setting = report.setting(job, workload.shape, buffers)
                result = measurement.library(buffers)
            baseline_name, result["us"]["baseline"] = measurement.baseline()
            result["us"] |= measurement.peers()
            if args.shim:
                result["us"]["shim"] = measurement.shim()
            results.append({"tokens": count, "max_tokens": shape.max_tokens, **result})
            bar.advance(task)
    if not job.leads:
        return 0
    names = ("method", "routing", "cold", "max_sms", "seed", "iterations", "repeats")
    summary = {"format": report.FORMAT, **setting, **{name: getattr(args, name) for name in names}}
    summary |= {**dataclasses.asdict(args.recipe), "baseline": baseline_name, "results": results}
    if args.json == "-":
        print(json.dumps(summary, indent=2))
    else:
        report.print_benchmark(summary, _METHODS[args.method])
        if args.json:
            Path(args.json).write_text(json.dumps(summary, indent=2) + "\n")
    if args.plot:
        plot.draw(summary, args.plot)
    return 0
