"""What a layer's dispatch tells every rank. It travels with the tokens, so its wait is bounded."""

from typing import NamedTuple

from .._abi.constants import Purpose
from .._calls import Received
from .._errors import Error, name_ranks
from ._round_trips import RoundTrips


class Note(NamedTuple):
    more: bool  # another chunk follows
    unread: bool  # its rank does not read the notes, as in a graph
    takes_batches: bool  # its rank can go on with several chunks at a time

    def word(self) -> int:
        return 1 << 3 | self.takes_batches << 2 | self.more << 1 | self.unread


def agree(trips: RoundTrips, recv: Received) -> Note:
    """Waits for a chunk's dispatch, and returns what all ranks do next."""
    notes = _read(recv)
    trips.raise_fatal()
    more = any(note.more for note in notes.values())
    if more and (gone := [rank for rank, note in notes.items() if note.unread and not note.more]):
        raise Error(
            f"a batch needs more chunks than the graph or `chunks` of {name_ranks(gone)} has; "
            "reset() the buffer, and give all ranks the same `chunks` or none"
        )
    sequel = Note(more, False, all(note.takes_batches for note in notes.values()))
    if not trips.exchange.layout.masking or any(note.unread for note in notes.values()):
        return sequel
    # The note of a rank that dies may reach only some. Each survivor has heard all the others, so
    # they go on only if all think that they should.
    votes = _read(trips.announce(sequel.word(), Purpose.LAYER_AGREEMENT)).values()
    return Note(all(vote.more for vote in votes), False, all(vote.takes_batches for vote in votes))


def _read(recv: Received) -> dict[int, Note]:
    """Those of the ranks that sent one."""
    words = enumerate(recv._handle.notes())
    return {rank: Note(bool(w & 2), bool(w & 1), bool(w & 4)) for rank, w in words if w}
