"""The base of every interface's buffer."""

import weakref
from typing import Any, NoReturn, Self

import torch

from .. import _groups
from .comm import Comm
from .connect import connect_in_process
from .totals import Stats, Traffic


class CommOwner:
    """Closes its comm when it is dropped. It stands for a rank, so there is only ever one of it."""

    @classmethod
    def _in_process(cls, settings: Any, **arrangement: Any) -> list[Self]:
        """A buffer for each rank. `arrangement` is `connect_in_process`'s."""
        buffers = []
        for comm in connect_in_process(settings, **arrangement):
            buffers.append(cls.__new__(cls))
            buffers[-1]._adopt(comm, settings, _groups.wrap(None))
        return buffers

    def _adopt(self, comm: Comm, settings: Any, group: _groups.Group, /) -> None:
        """Sets an interface's buffer up round a connected comm."""
        raise NotImplementedError

    def _own(self, comm: Comm) -> None:
        self._comm, self._finalizer = comm, weakref.finalize(self, comm.abandon)

    def stats(self, wait: bool = True) -> Stats:
        """The totals that the kernels keep, after the work that is enqueued.

        With `wait=False` they are those so far. Any thread gets them at once, also during a stall.
        """
        return self._comm.totals.stats(self._heap_for_totals(wait), is_idle=wait)

    def traffic(self, wait: bool = True) -> Traffic:
        """What this rank has handed to the network. `wait` is as for `stats`."""
        return self._comm.totals.traffic(self._heap_for_totals(wait), is_idle=wait)

    def _heap_for_totals(self, wait: bool) -> torch.Tensor:
        if not isinstance(wait, bool):
            raise TypeError(f"wait={wait!r} is not supported; pass True or False")
        self._comm.access.require()
        if wait:
            self._comm.synchronize()
        return self._comm.memory

    def _close(self, patience: float, failing: BaseException | None) -> None:
        """An error of the buffer's must not hide the exception that is `failing` the caller."""
        if self._finalizer.detach():
            self._comm.close(patience, raises=failing is None)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """So a copy of a model shares its buffer."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Buffer cannot be pickled, since it stands for memory that its peers have mapped; "
            "make one in each process, and save a model by its state_dict()"
        )
