"""Starts the ranks of a command, or joins those of torchrun or mpirun."""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from .. import _groups
from .._abi.shape import Shape
from .._buffer import Buffer
from .._comm.settings import Settings
from .._devices import check_device
from .._errors import Error
from .._transports import Site
from .output import guarded

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_BUFFER_FLAGS = (
    "transport",
    "timeout",
    "unmapped",
    "max_sms",
    "max_send_sms",
    "ranks_per_node",
    "route",
)
_GRACE_SECONDS = 3  # for the other ranks to say their piece once one has failed


@dataclass
class Job:
    """The part that this process plays. With `communicator=None` it holds all the ranks."""

    args: Namespace
    communicator: Any = None

    def __post_init__(self) -> None:
        self.group = _groups.wrap(self.communicator)
        self.leads = self.group.rank == 0
        self.hosts = self.group.all_gather(socket.gethostname())
        self.device = self.group.attempt(self._pick_device)
        # In a container with a quota, more threads than it allows make every check crawl.
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = self.hosts.count(socket.gethostname())
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // neighbours))

    def _pick_device(self) -> torch.device:
        device = check_device(self.args.device)
        if device.type == "cuda":
            if ":" not in (self.args.device or ""):
                local_rank = self.hosts[: self.group.rank].count(socket.gethostname())
                device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        return device

    @contextlib.contextmanager
    def buffers(self, shape: Shape, **arrangement: Any) -> Iterator[list[Buffer]]:
        """Those of the ranks that this process drives. `arrangement` is `connect_in_process`'s."""
        options: dict[str, Any] = {**asdict(shape), "device": self.device}
        options |= {name: getattr(self.args, name) for name in _BUFFER_FLAGS}
        options["in_place"] = [self.args.layout] if self.args.combine_input else []
        world_size = options.pop("world_size")
        with contextlib.ExitStack() as stack:
            if self.communicator is None and world_size > 1:
                buffers = Buffer._in_process(Settings.of(world_size, **options), **arrangement)
                yield [stack.enter_context(buffer) for buffer in buffers]
            else:
                yield [stack.enter_context(Buffer(self.communicator, **options))]

    def first_fault(self, faults: list[str]) -> str | None:
        """Collective: the first that any rank has found."""
        return next((share[0] for share in self.group.all_gather(faults) if share), None)

    def has_own_gpu(self) -> bool:
        """Collective: whether each rank is a process with a GPU to itself."""
        gpus = set(self.group.all_gather(Site.here(self.device).gpu)) - {None}
        return self.communicator is not None and len(gpus) == self.group.size

    def start_gloo(self) -> None:
        """Collective: makes sure of torch.distributed, which mpirun does not set up."""
        if dist.is_initialized():
            return
        address = self.hosts[0]
        if len(set(self.hosts)) == 1:
            address = "127.0.0.1"
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        rank, size = self.group.rank, self.group.size
        store = (
            dist.TCPStore(address, 0, size, True, wait_for_workers=False) if self.leads else None
        )
        port = self.group.all_gather(store and store.port)[0]
        store = store or dist.TCPStore(address, port, size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


Command = Callable[[Job], int]


def launched_ranks() -> int | None:
    """How many ranks torchrun or mpirun started, if one of them started this process."""
    names = ("WORLD_SIZE",) if _under_torchrun() else _MPI_SIZES
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def world_size(args: Namespace, default: int) -> int:
    launched = launched_ranks()
    if launched and args.ranks not in (None, launched):
        raise ValueError(f"--ranks {args.ranks} but the launcher started {launched}; leave it out")
    return launched or args.ranks or default


def run(command: Command, args: Namespace, ranks: int, in_process: bool) -> int:
    if launched_ranks():
        return _join(command, args)
    if in_process:
        return command(Job(args))
    return _spawn(command, args, ranks)


def _finish(command: Command, job: Job) -> int:
    status = command(job)
    sys.stdout.flush()
    job.group.barrier()  # a launcher ends all ranks once one exits with a failure
    if dist.is_initialized():
        dist.destroy_process_group()
    return status


def _join(command: Command, args: Namespace) -> int:
    if _under_torchrun():
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo")
        return _finish(command, Job(args, dist.group.WORLD))
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise Error(f"mpirun needs mpi4py ({error}); pip install '.[mpi]' in a checkout") from error
    try:
        status = guarded(lambda: _finish(command, Job(args, MPI.COMM_WORLD)))
    except Exception:
        traceback.print_exc()
        status = 1
    if status:
        MPI.COMM_WORLD.Abort(status)  # finalising would wait for ranks that wait for this one
    return status


def _spawned(rank: int, command: Command, args: Namespace, ranks: int, store: str) -> None:
    def play() -> int:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        return _finish(command, Job(args, dist.group.WORLD))

    sys.exit(guarded(play, f"ll-ep: rank {rank}"))


def _spawn(command: Command, args: Namespace, ranks: int) -> int:
    multiprocessing.set_forkserver_preload([__name__])  # PyTorch is imported once, not per rank
    with tempfile.TemporaryDirectory() as folder:
        arguments = (command, args, ranks, os.path.join(folder, "store"))
        children = torch.multiprocessing.start_processes(
            _spawned, arguments, ranks, join=False, daemon=True, start_method="forkserver"
        )
        try:
            while not children.join(grace_period=_GRACE_SECONDS):
                pass
        except torch.multiprocessing.ProcessExitedException as exited:
            if exited.exit_code > 0:
                return exited.exit_code
            raise Error(f"rank {exited.error_index} was ended by {exited.signal_name}") from None
    return 0
