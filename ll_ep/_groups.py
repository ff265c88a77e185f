"""The ranks of a job, as far as set-up needs them. No token travels through a group."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._devices import check_device
from ._errors import Error, Explained, PeerFailed

T = TypeVar("T")


def _explaining(step: Callable[[], T]) -> T:
    """Any step of set-up may open a file. The loader reports running out of them only in words."""
    try:
        return step()
    except Exception as error:
        if os.strerror(errno.EMFILE) not in str(error):
            raise
        raise Error("set-up stopped at too many open files; raise `ulimit -n`") from error


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    all_gather: Callable[[Any], list[Any]]

    def barrier(self) -> None:
        self.all_gather(None)

    def share(self, step: Callable[[], T]) -> list[T]:
        """Runs `step` on every rank and returns all results. If one rank fails, all raise."""
        try:
            result = _explaining(step)
        except Exception as error:
            problem, fix = (
                (error.problem, error.fix) if isinstance(error, Explained) else (error, "")
            )
            self.all_gather((None, (f"{type(error).__name__}: {problem}", fix)))
            raise
        outcomes = self.all_gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise PeerFailed(f"rank {rank} failed with {failure[0]}", fix=failure[1])
        return [result for result, _ in outcomes]

    def attempt(self, step: Callable[[], T]) -> T:
        """Like `share`, for a result that stays on its rank."""
        results = []
        self.share(lambda: results.append(step()))
        return results[0]


def wrap(group: Any, device: Any = None) -> Group:
    """`device` is the buffer's, as the caller gave it."""
    if group is None:
        return Group(0, 1, lambda value: [value])
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return _torch_group(group, _gpu_index(device))
    mpi = sys.modules.get("mpi4py.MPI")  # importing it would start MPI
    if mpi and isinstance(group, mpi.Intracomm) and group != mpi.COMM_NULL:
        return Group(group.Get_rank(), group.Get_size(), group.allgather)
    raise TypeError(
        f"group={group!r} is not a group that this process belongs to; pass a torch.distributed "
        "ProcessGroup such as dist.group.WORLD, an mpi4py communicator, or None for one rank"
    )


def _gpu_index(device: Any) -> int:
    """-1 stands for the current GPU. A bad device is refused later, when all ranks can be told."""
    with contextlib.suppress(ValueError):
        if device is not None and (chosen := check_device(device)).type == "cuda":
            return chosen.index
    return -1


def _torch_group(group: "dist.ProcessGroup", gpu: int) -> Group:
    def all_gather(value: Any) -> list[Any]:
        values = [None] * group.size()
        # Pickles become tensors on the default device, which NCCL then moves to the current GPU.
        with torch.device("cpu"), torch.cuda.device(gpu):
            dist.all_gather_object(values, value, group)
        return values

    return Group(group.rank(), group.size(), all_gather)
