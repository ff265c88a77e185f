"""Lets ranks be in different layers, of one model or of several, or in none.

Before each layer, every rank says which one it wants, in the note of an empty dispatch. Then all
run the same one, and those that wanted another bring no tokens and ask again.
"""

import itertools
import weakref
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._abi.shape import ceil_div
from .._buffer import Buffer
from .._errors import Error, PeerTimeout
from .._groups import wrap
from .._results import Received
from ..moe import MoE
from ..moe._trips import Trips

_BYTE = 0xFF
_MANY = _BYTE  # chunks, on whose number the ranks then agree as they go
_FOR_GROUP: "weakref.WeakValueDictionary[int, Turns]" = weakref.WeakValueDictionary()


class _Wish(NamedTuple):
    """The least is granted first, so that the rank which is furthest behind catches up."""

    can_wait: bool  # a graph's replay cannot
    layer: int  # from 1 on
    copy: int
    chunks: int

    def word(self) -> int:
        return self.layer << 17 | self.copy << 9 | self.chunks << 1 | self.can_wait

    @classmethod
    def of(cls, word: int) -> Self:
        return cls(bool(word & 1), word >> 17, word >> 9 & _BYTE, word >> 1 & _BYTE)

    @property
    def fixed_chunks(self) -> int | None:
        """As a layer takes them."""
        return self.chunks if self.chunks < _MANY else None

    def is_met_by(self, turn: "_Wish") -> bool:
        return (self.layer, self.copy) == (turn.layer, turn.copy) and self.chunks <= turn.chunks


class _Absent(nn.Module):
    def forward(self, *_: Any) -> Tensor:
        raise Error(
            "another rank runs a sharded model, or a copy of one, that this rank does not have; "
            "make and keep the same ones on all ranks"
        )


class Seat:
    """A layer's place among all those of its group. A copy of the layer gets one of its own."""

    def __init__(self, turns: "Turns", layer: MoE, number: int) -> None:
        self.turns, self.layer, self.number = turns, layer, number
        self.copy = turns.admit(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Seat":
        return Seat(self.turns, deepcopy(self.layer, memo), self.number)

    @torch.compiler.disable
    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        buffer = self.layer.buffer
        chunks = max(1, ceil_div(len(x), buffer.max_tokens))
        if buffer.world_size == 1:
            return self.layer(x, ids, weights, chunks=chunks)
        self.layer._checked(x, ids, weights)  # once it has its turn, a rank must take it
        return self.layer(x, ids, weights, chunks=self.turns.wait_for(self, chunks))


class Turns:
    """Those of all models that are sharded over one group."""

    def __init__(self, group: Any) -> None:
        self._group = group  # keeps its id from being used again
        self._layers: list[tuple[Buffer, str | None, itertools.count[int]]] = []
        self._seats: weakref.WeakValueDictionary[tuple[int, int], Seat] = (
            weakref.WeakValueDictionary()
        )
        self._error: Exception | None = None

    @classmethod
    def of(cls, group: Any) -> "Turns":
        """Collective, since some ranks may have collected the earlier models and others not."""
        known = _FOR_GROUP.get(id(group))
        if not all(wrap(group).all_gather(known is not None)) or known is None or group is None:
            known = _FOR_GROUP[id(group)] = cls(group)
        return known

    def seat(self, layer: MoE) -> Seat:
        self._layers.append((layer.buffer, layer.quant, itertools.count()))
        return Seat(self, layer, len(self._layers))

    def admit(self, seat: Seat) -> int:
        """Returns which copy of its layer it is."""
        made = next(self._layers[seat.number - 1][2])
        copy = made and 1 + (made - 1) % _BYTE
        self._seats[seat.number, copy] = seat
        return copy

    def wait_for(self, seat: Seat, chunks: int) -> int | None:
        """Serves other layers until it is this one's turn. Returns that turn's chunks."""
        can_wait = not seat.layer.buffer._comm.capturing()
        wish = _Wish(can_wait, seat.number, seat.copy, min(chunks, _MANY))
        if not can_wait:
            self._tell(wish)
            return wish.fixed_chunks
        while not wish.is_met_by(turn := self._next_turn(wish) or wish):
            self._serve(turn)
        return turn.fixed_chunks

    def finish(self) -> None:
        """Serves until no rank wants a layer. Then it raises the first error that serving met."""
        while turn := self._next_turn(None):
            self._serve(turn)
        error, self._error = self._error, None
        if error:
            raise error

    def _tell(self, wish: _Wish | None) -> tuple[Trips, Received]:
        """Ranks close their models together, so all find the same buffer."""
        buffers = [buffer for buffer, *_ in self._layers]
        buffer = next((each for each in buffers if each._comm.access.open), buffers[-1])
        trips, (x, ids, _) = Trips(buffer), _no_tokens(buffer)
        trips.raise_timeout()
        call = trips.dispatch(x, ids, layout="packed", note=wish.word() if wish else 0)
        return trips, call.result

    def _next_turn(self, wish: _Wish | None) -> _Wish | None:
        trips, recv = self._tell(wish)
        wishes = [_Wish.of(word) for word in recv._notes() if word]
        trips.raise_timeout()
        if not wishes:
            return None
        first = min(wishes)
        if not all(each.layer for each in wishes):
            raise Error("a rank has failed in the middle of a layer; see its error")
        return max(each for each in wishes if each[:3] == first[:3])  # with the most chunks

    @torch.no_grad()
    def _serve(self, turn: _Wish) -> None:
        buffer, quant, _ = self._layers[turn.layer - 1]
        seat = self._seats.get((turn.layer, turn.copy))
        layer = seat.layer if seat else MoE(buffer, _Absent(), quant=quant)
        try:
            layer(*_no_tokens(buffer), chunks=turn.fixed_chunks)
        except PeerTimeout:
            raise
        except Exception as error:  # the layer has completed its calls, so serving can go on
            self._error = self._error or error


def _no_tokens(buffer: Buffer) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.empty((0, buffer.hidden), dtype=buffer.dtype, device=buffer.device)
    ids = x.new_empty((0, buffer.top_k), dtype=torch.int64)
    return x, ids, x.new_empty(ids.shape, dtype=torch.float32)
