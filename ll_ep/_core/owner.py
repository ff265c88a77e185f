"""The base of every interface's buffer."""

import weakref
from typing import NoReturn, Self

from .comm import Comm


class CommOwner:
    """Closes its comm when it is dropped. It stands for a rank, so there is only ever one of it."""

    def _own(self, comm: Comm) -> None:
        self._comm, self._finalizer = comm, weakref.finalize(self, comm.abandon)

    def _close(self, patience: float) -> None:
        if self._finalizer.detach():
            self._comm.close(patience)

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
