"""The soak of `ll-ep verify`, for a time instead of a number of round trips."""

from ..job import Job
from ..setting import setting_of
from ..soak import soak
from .report import Fault, Report

_END = 0.8  # of --seconds, by when all soaks are over
_LEAST_SHARE = 0.1  # of --seconds, however late a soak begins
_FIRST_ROUNDS, _GROWTH = 8, 8
_LONGEST_LEG_SECONDS = 15  # a fault is heard of only at the end of a leg


def soak_route(job: Job, report: Report, route: str) -> None:
    """It goes in legs, each sized by the pace of the last, and each with other calls and data."""
    args, shape = job.args, job.args.workload.shape
    args.route, args.combine_input = route, False
    with job.buffers(shape) as buffers:
        setting = setting_of(job, shape, buffers)
        report.setting = report.setting or setting
        relays = buffers[0]._comm.topology.relays
        report.has_relays |= relays
        args.reduce = "node" if relays else "local"
        entry = {"route": setting["route"], "reduce": args.reduce, "round_trips": 0, "exact": False}
        report.soaks.append(entry)

        left = (_END * args.seconds - report.elapsed()) / (2 if relays else 1)
        end = report.elapsed() + max(left, _LEAST_SHARE * args.seconds)
        args.soak = _FIRST_ROUNDS
        while args.soak >= _FIRST_ROUNDS:
            began = report.elapsed()
            _, faults = soak(job, buffers, shape)
            entry["round_trips"] += args.soak
            if faults:
                message = faults[0] + f", and {len(faults) - 1} more" * (len(faults) > 1)
                report.faults.append(Fault(report.stage, "wrong", message))
                return
            seconds = min(end - report.elapsed(), _LONGEST_LEG_SECONDS)
            growth = min(seconds / (report.elapsed() - began), _GROWTH)
            args.soak = min(job.group.all_gather(int(args.soak * growth)))
            args.seed += 1
        entry["exact"] = True
