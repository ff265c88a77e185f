"""What a layer's dispatch tells every rank. It travels with the tokens, so its wait is bounded."""

from typing import NamedTuple

from .._buffer import Buffer
from .._errors import Error, name_ranks
from .._results import Received


class Note(NamedTuple):
    layer: int  # among those that share the buffer
    more: bool  # another chunk follows
    deaf: bool  # its rank does not read the notes

    def attach(self, buffer: Buffer) -> None:
        buffer._kernels.note = (self.layer + 1) << 2 | self.more << 1 | self.deaf


def read(buffer: Buffer, recv: Received) -> Note | None:
    """Waits for a dispatch and sums its notes up. None if no rank had one."""
    words = recv._notes()
    buffer._kernels.status.raise_reported()
    notes = {r: Note((w >> 2) - 1, bool(w & 2), bool(w & 1)) for r, w in enumerate(words) if w}
    if not notes:
        return None
    if len(layers := {note.layer for note in notes.values()}) > 1:
        raise Error(
            f"the ranks are at different layers, {sorted(layers)}; all must run the same ones"
        )
    more = any(note.more for note in notes.values())
    if more and (gone := [rank for rank, note in notes.items() if note.deaf and not note.more]):
        raise Error(
            f"a batch needs more chunks than the graph or `chunks` of {name_ranks(gone)} has; "
            "reset() the buffer, and give all ranks the same `chunks` or none"
        )
    return Note(layers.pop(), more, False)
