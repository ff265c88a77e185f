"""Time dispatch and combine, the experts' GEMMs, or a whole layer."""

import dataclasses
import importlib
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from ..._abi.constants import MAX_BATCH_TOKENS
from ..._abi.shape import LIMITS, Shape
from ..._devices import check_device, platform_of
from ..._testing.checks import Recipe
from .. import job, options
from ..job import Job
from ..output import announce
from ..workload import Workload, preset
from . import mirror, plot, report

_SUITES = {
    "exchange": "dispatch and combine",
    "gemms": "one rank's GEMMs in each format, with a cold cache",
    "layer": "ll_ep.moe.MoE, with a process for each rank, or with --method mirror or wire",
}

_REPORTED = (
    "suite",
    "method",
    "routing",
    "cold",
    "batch",
    "bound",
    "max_sms",
    "max_send_sms",
    "seed",
    "iterations",
    "repeats",
)


def _choices(meanings: dict[str, str]) -> str:
    return "; ".join(f"{name} ({meaning})" for name, meaning in meanings.items())


def add_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--suite",
        choices=_SUITES,
        default="exchange",
        help=f"{_choices(_SUITES)}. Default: the first",
    )
    command.add_argument(
        "--intermediate",
        type=options.positive,
        metavar="I",
        help="the experts' inner size, for gemms and layer (default: the model's)",
    )
    options.add_shape(command)
    options.add_job(command, "8 on a GPU and 2 on the CPU")
    options.add_recipe(command)
    command.add_argument(
        "--method",
        choices=report.METHODS,
        help=f"{_choices(report.METHODS)}. Default: phased on a GPU, otherwise processes",
    )
    command.add_argument(
        "--tokens",
        type=lambda text: [options.positive(count) for count in text.split(",")],
        nargs="+",
        metavar="T",
        help="per rank (default: 1 8 32 128, or 128 for gemms)",
    )
    command.add_argument(
        "--bound", type=options.positive, metavar="T", help="of a --batch (default: its tokens)"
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
        "--free-puts",
        action="store_true",
        help="also time the round trip with puts that carry nothing but their signals",
    )
    command.add_argument(
        "--overlap",
        action="store_true",
        help="also time it with a GEMM as long as the transfer between each send and its wait",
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
    usual = 8 if on_gpu or args.method in report.MIRROR_METHODS else 2
    return 1 if args.method == "solo" else job.world_size(args, usual)


def _refuse(flags: dict[str, object], choice: str) -> None:
    if flag := next((flag for flag, given in flags.items() if given), None):
        raise ValueError(f"{flag} is not for {choice}; leave it out")


def _settle_suite(args: Namespace, on_gpu: bool) -> None:
    """Refuses the flags that a suite would ignore."""
    if args.suite == "exchange":
        if args.intermediate:
            raise ValueError("--intermediate sizes the experts; add --suite gemms or --suite layer")
        return
    is_in_step = args.suite == "layer" and args.method in report.MIRROR_METHODS
    unused = {"--method": args.method and not is_in_step, "--shim": args.shim, "--plot": args.plot}
    unused |= {"--free-puts": args.free_puts, "--overlap": args.overlap, "--batch": args.batch}
    unused["an option of the calls"] = options.recipe(args, "none") != Recipe()
    unused[f"--quant {args.quant}"] = args.quant not in ("fp8", "none")
    unused["--cold"] = args.cold and args.suite == "layer"
    _refuse(unused, f"--suite {args.suite}")
    args.intermediate = args.intermediate or preset(args)[3]
    if args.suite == "gemms":
        args.method, args.cold, args.tokens = "phased", True, args.tokens or [[128]]
    elif not is_in_step:
        args.method = "processes"
        if on_gpu and not job.launched_ranks():
            args.ranks = args.ranks or torch.cuda.device_count()


def _check_one_rank(args: Namespace, shape: Shape) -> None:
    """Refuses what a method that times rank 0 alone cannot show."""
    unused = {"--batch": args.batch, "--cold": args.cold, "--shim": args.shim}
    unused |= {"--free-puts": args.free_puts, "--route relay": args.route == "relay"}
    ranks, experts, choice = shape.world_size, shape.num_experts, f"--method {args.method}"
    if args.method != "model":
        unused |= {"--unmapped": args.unmapped, "--ranks-per-node": args.ranks_per_node}
        unused["--ranks 1"] = ranks == 1
    if args.method == "wire":
        unused[f"--ranks {ranks}"] = ranks != mirror.WIRED_RANKS
        unused["--combine-input"] = args.combine_input  # whose reads would not cross the wire
    _refuse(unused, choice)
    if args.method == "pcie" and platform_of(check_device(args.device)) != "cuda":
        raise ValueError(f"{choice} needs an NVIDIA GPU; use --method model")
    if args.method in report.MIRROR_METHODS and experts % ranks:
        raise ValueError(
            f"{choice} needs as many experts on each rank, but {ranks} ranks have {experts}; "
            "pass a multiple as --experts, or use --method model"
        )


def _check_shim(args: Namespace) -> None:
    """Refuses what DeepEP's interface cannot ask for."""
    recipe, only = args.recipe, "--shim has DeepEP's options only"
    if args.route != "auto" or args.ranks_per_node:
        raise ValueError(f"{only}; leave out --route and --ranks-per-node")
    if not args.batch:
        if recipe not in (Recipe(), Recipe("fp8")):
            raise ValueError(f"{only}; give it at most --quant fp8 or none")
    elif recipe.quant and not (recipe.quant == "fp8" and recipe.prequantized):
        raise ValueError(f"{only}; with --batch pass --prequantized FP8, or --quant none")
    elif recipe.combine_quant or args.unmapped:
        raise ValueError(f"{only}; with --batch leave out --combine-quant and --unmapped")


def run(args: Namespace) -> int:
    on_gpu = check_device(args.device).type == "cuda"
    options.settle_layout(args)
    _settle_suite(args, on_gpu)
    ranks = _settle_method(args, on_gpu)
    args.iterations = args.iterations or (20 if on_gpu else 4)
    args.recipe = options.recipe(args, args.quant)
    if args.shim:
        _check_shim(args)
    if args.overlap and not (on_gpu and args.method == "processes"):
        raise ValueError("--overlap needs a GPU and --method processes; leave it out")
    args.tokens = [count for counts in args.tokens or [[1, 8, 32, 128]] for count in counts]
    if args.batch and (args.overlap or args.method == "concurrent"):
        raise ValueError("--batch has no halves to overlap; use --method phased, solo or processes")
    most = MAX_BATCH_TOKENS if args.batch else args.max_tokens or LIMITS["max_tokens"]
    if max(args.tokens) > most:
        raise ValueError(f"--tokens {max(args.tokens)} exceeds max_tokens; pass at most {most}")
    if args.bound and not (args.batch and max(args.tokens) <= args.bound <= most):
        raise ValueError(
            f"--bound {args.bound} is for --batch, and from {max(args.tokens)} to "
            f"{MAX_BATCH_TOKENS} tokens; pass such a one, or leave it out"
        )
    args.routing = args.routing or ("trace" if args.trace else "uniform")
    if (args.routing == "trace") != bool(args.trace):
        raise ValueError(f"--routing {args.routing}: --trace FILE goes with --routing trace only")
    for flag, file in (("--plot", args.plot), ("--json", args.json)):
        if file and not Path(file).parent.is_dir():
            raise ValueError(f"{flag} {file} is in a folder that does not exist; create it")
    if args.plot:
        plot.new_figure(args.plot)
    args.workload = Workload.from_args(args, ranks)
    if args.method in report.ONE_RANK_METHODS:
        _check_one_rank(args, args.workload.shape)
    return job.run(_bench, args, ranks, in_process=args.method != "processes")


def summarize(
    args: Namespace, setting: dict[str, Any], results: list[dict[str, Any]]
) -> dict[str, Any]:
    """The JSON report."""
    flags = {name: getattr(args, name) for name in _REPORTED}
    recipe = dataclasses.asdict(args.recipe)
    return {"format": report.FORMAT, **setting, **flags, **recipe, "results": results}


def _bench(job: Job) -> int:
    args, workload = job.args, job.args.workload
    suite = importlib.import_module(f".{args.suite}", __name__)  # the experts are slow to import
    results = []
    for number, count in enumerate(args.tokens, 1):
        if job.leads:
            work = "compiling if need be, checking and timing" if number == 1 else "timing"
            announce(f"{work} --tokens {count} ({number} of {len(args.tokens)})")
        shape, batches = workload.batches(count, args.routing == "skewed", args.batch)
        setting, result = suite.measure(job, shape, batches)
        results.append({"tokens": count, "max_tokens": shape.max_tokens, **result})
    if not job.leads:
        return 0
    summary = summarize(args, setting, results)
    if args.json == "-":
        print(json.dumps(summary, indent=2))
    else:
        report.PRINTERS[args.suite](summary)
        if args.json:
            Path(args.json).write_text(json.dumps(summary, indent=2) + "\n")
    if args.plot:
        plot.draw(summary, args.plot)
    return 0
