"""`ll-ep bench` with its defaults, for as many of its sizes as there is time for."""

from argparse import ArgumentParser, Namespace

from .. import bench, options
from ..bench import exchange
from ..job import Job
from .report import Report

_TOKENS = (128, 1, 32, 8)  # the most telling first


def _with_defaults(job: Job) -> Namespace:
    parser = ArgumentParser()
    bench.add_options(parser)
    args = Namespace(**vars(parser.parse_args([])) | vars(job.args))
    options.settle_layout(args)
    args.method, args.recipe = "processes", options.recipe(args, args.quant)
    args.routing = "trace" if args.trace else "uniform"
    args.iterations = 20 if job.device.type == "cuda" else 1
    args.tokens = list(dict.fromkeys(min(n, args.workload.shape.max_tokens) for n in _TOKENS))
    return args


def measure(job: Job, report: Report) -> None:
    args = job.args = _with_defaults(job)
    results: list[dict] = []
    for count in args.tokens:
        began = report.elapsed()
        shape, batches = args.workload.batches(count, skewed=False)
        job.group.barrier()  # a buffer's set-up does not listen for failures of the stage
        setting, result = exchange.measure(job, shape, batches)
        results.append({"tokens": count, "max_tokens": shape.max_tokens, **result})
        results.sort(key=lambda result: result["tokens"])
        report.bench = bench.summarize(args, setting, results)
        next_end = report.elapsed() + (report.elapsed() - began)
        if any(job.group.all_gather(next_end > args.seconds)):
            return
