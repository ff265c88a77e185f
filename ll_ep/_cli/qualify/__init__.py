"""Check and time a node or a cluster in about five minutes, and write one report."""

import contextlib
import functools
import io
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..._devices import check_device
from ..._errors import Error, PeerFailed
from .. import cluster, job, options
from ..bench.plot import new_figure
from ..job import Job
from ..output import announce
from ..workload import Workload
from . import links, soaks, timings
from .report import Report
from .stages import Stages

_PICTURE = Path("ll-ep-qualify.png")


def add_options(command: ArgumentParser) -> None:
    options.add_shape(command)
    options.add_job(command, "one for each GPU, or 2")
    command.set_defaults(timeout=20.0)  # every stage waits for a dead link
    command.add_argument(
        "--seconds",
        type=options.positive,
        default=300,
        metavar="N",
        help="the time to aim at, of which the soaks take what is left (default: 300)",
    )
    command.add_argument(
        "--json",
        type=Path,
        default="ll-ep-qualify.json",
        metavar="FILE",
        help="the report (default: ll-ep-qualify.json)",
    )
    command.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"the picture (default: {_PICTURE})"
    )


def run(args: Namespace) -> int:
    gpus = torch.cuda.device_count() if check_device(args.device).type == "cuda" else 0
    ranks = job.world_size(args, max(gpus, 2))
    if ranks < 2:
        raise ValueError("1 rank has no links to qualify; start 2 or more, or use `ll-ep verify`")
    if args.transport == "local":
        raise ValueError("--transport local has no links to qualify; leave it out")
    args.workload = Workload.from_args(args, ranks)
    args.workload.tokens(1)  # refuses a top-k that cannot be drawn
    return job.run(_qualify, args, ranks, in_process=False)


def _prepare_files(args: Namespace) -> None:
    """For the first rank, as the other hosts need neither the folders nor matplotlib."""
    for flag, file in (("--json", args.json), ("--plot", args.plot)):
        if file and not file.parent.is_dir():
            raise ValueError(f"{flag} {file} is in a folder that does not exist; create it")
        if file and file.exists() and not file.is_file():
            raise ValueError(f"{flag} {file} is not an ordinary file; name one")
    announce(f"{args.json} is kept up to date, in case the job is killed")
    try:
        new_figure(args.plot or _PICTURE)
    except Error:
        if args.plot:
            raise
        announce("there will be no picture without matplotlib; pip install '.[plot]' in a checkout")
        return
    args.plot = args.plot or _PICTURE
    args.plot.unlink(missing_ok=True)  # if the job is killed, an old one must not pass for its own


def _doctor(job: Job, report: Report) -> None:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            cluster.report(job, (*links.FLAGS, "route"))
    finally:
        report.doctor = printed.getvalue().splitlines()


def _qualify(job: Job) -> int:
    report = Report(job)
    try:
        job.group.attempt(lambda: _prepare_files(job.args) if job.leads else None)
    except PeerFailed:
        return 2  # the first rank says why
    job.group.attempt(lambda: report.save("set-up"))
    with Stages(job, report) as stages:
        stages.run("doctor", _doctor)
        stages.run("links", links.measure)
        stages.run("soak", functools.partial(soaks.soak_route, route=job.args.route))
        if report.has_relays:  # buffers that mask take the direct route all the same
            stages.run("direct soak", functools.partial(soaks.soak_route, route="direct"))
        stages.run("bench", timings.measure)  # last, since it runs other libraries' code
    report.publish()
    if stages.has_lost_contact:
        raise Error("a rank has left the job; see the launcher's output")
    return 1 if report.all_faults() else 0
