"""`ll-ep doctor` under a launcher: the job's nodes, how they are connected, and what to change."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._abi.shape import Shape
from .._buffer import Buffer
from .._errors import Error
from .._testing import checks
from .._transports import Site, networks, nvshmem
from .._transports.networks import Network
from . import output
from .job import Job
from .workload import Workload


@dataclass(frozen=True)
class Member:
    """What one rank knows before it connects."""

    site: Site
    network: Network


def report(job: Job, flags: Sequence[str] = ("transport",)) -> int:
    """`flags` names those of the command that are arguments of `Buffer`."""

    def say(lines: Iterator[str] | list[str]) -> None:
        if job.leads:
            output.say(*lines)

    members = job.group.share(lambda: Member(Site.here(job.device), networks.find()))
    say(nodes(members))  # first, as it explains why connecting fails
    size = job.group.size
    sizes = {"num_experts": size, "hidden": 256, "top_k": 1, "max_tokens": 4}
    _, batches = Workload(Shape(size, **sizes), None, 0).batches(4, skewed=False)  # type: ignore[arg-type]
    options = {"device": job.device} | {flag: getattr(job.args, flag) for flag in flags}
    with Buffer(job.communicator, **sizes, **options) as buffer:  # type: ignore[arg-type]
        mapped = job.group.all_gather(buffer._comm.mapped)
        remote = nvshmem.remote_transports() if buffer.transport == "nvshmem" else []
        say([f"transport {buffer.transport}" + f", through {' and '.join(remote)}" * bool(remote)])
        transport = buffer._comm.programs.transport
        if isinstance(transport, nvshmem.Nvshmem) and transport.posting:
            say([transport.posting])
        say(paths(mapped))
        if buffer._comm.topology.has_put_peers:
            say([buffer._comm.route_choice.describe()])
        _, faults = checks.checked_round_trip([buffer], batches, checks.Recipe(), checks.distinct)
        if fault := job.first_fault(faults):
            raise Error(fault)
    say(["a round trip is exact", *advice(members, mapped)])
    return 0


def _runs(ranks: Sequence[int]) -> str:
    """Such as 0-3,8."""
    groups = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = ([rank for _, rank in run] for _, run in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def nodes(members: Sequence[Member]) -> Iterator[str]:
    ranks_by_host = collections.defaultdict(list)
    for rank, member in enumerate(members):
        ranks_by_host[member.site.host].append(rank)
    for ranks in ranks_by_host.values():
        first, gpus = members[ranks[0]], {members[rank].site.gpu for rank in ranks} - {None}
        devices = f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "the CPU"
        network = first.network.describe()
        yield f"{first.site.hostname}: ranks {_runs(ranks)} on {devices}; {network}"


def paths(mapped: Sequence[Sequence[bool]]) -> Iterator[str]:
    """Ranks that reach their peers in the same way share a line."""
    ranks_by_row = collections.defaultdict(list)
    for rank, row in enumerate(mapped):
        ranks_by_row[tuple(row)].append(rank)
    for row, ranks in ranks_by_row.items():
        direct = [peer for peer, is_mapped in enumerate(row) if is_mapped]
        by_puts = [peer for peer, is_mapped in enumerate(row) if not is_mapped]
        puts = f", and put to {_runs(by_puts)}" if by_puts else ""
        yield f"ranks {_runs(ranks)} map {_runs(direct)}{puts}"


def advice(members: Sequence[Member], mapped: Sequence[Sequence[bool]]) -> Iterator[str]:
    sites = [member.site for member in members]
    gpus = [site.gpu for site in sites if site.gpu]
    if len(set(gpus)) < len(gpus) and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        yield "ranks share a GPU, on which they take turns; give each its own, or run under MPS"
    pairs = itertools.combinations(range(len(sites)), 2)
    slow = [(a, b) for a, b in pairs if sites[a].host == sites[b].host and not mapped[a][b]]
    if gpus and slow:
        yield (
            "ranks {} and {} share a host but use puts, as their GPUs lack NVLink or are hidden "
            "from each other; make all of a host's GPUs visible to each rank".format(*slow[0])
        )
