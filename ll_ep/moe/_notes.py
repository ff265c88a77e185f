"""What a layer's dispatch tells every rank. It travels with the tokens, so its wait is bounded."""

from typing import NamedTuple

from .._errors import Error, name_ranks
from .._results import Received


class Note(NamedTuple):
    more: bool  # another chunk follows
    unread: bool  # its rank does not read the notes, as in a graph
    takes_batches: bool  # its rank can go on with several chunks at a time

    def word(self) -> int:
        return 1 << 3 | self.takes_batches << 2 | self.more << 1 | self.unread


def read(recv: Received) -> dict[int, Note]:
    """Waits for a dispatch, and returns the notes of the ranks that sent one."""
    words = enumerate(recv._notes())
    return {rank: Note(bool(w & 2), bool(w & 1), bool(w & 4)) for rank, w in words if w}


def more_follow(notes: dict[int, Note]) -> bool:
    """Whether any rank has another chunk."""
    more = any(note.more for note in notes.values())
    if more and (gone := [rank for rank, note in notes.items() if note.unread and not note.more]):
        raise Error(
            f"a batch needs more chunks than the graph or `chunks` of {name_ranks(gone)} has; "
            "reset() the buffer, and give all ranks the same `chunks` or none"
        )
    return more


def batches_follow(notes: dict[int, Note]) -> bool:
    """Whether there are more chunks, and all ranks can take them several at a time."""
    told = notes.values()
    return any(note.more for note in told) and all(note.takes_batches for note in told)
