"""Lets ranks be in different layers, of one model or of several, or in none.

Before each layer, every rank says which one it wants, in the note of an empty dispatch. Then all
run the same one, and those that wanted another bring no tokens and ask again.

Models that threads run side by side need no turns among them, and would fall out of step if they
served each other. So once a second thread is seen on any rank, each model takes turns of its own.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._buffer import Buffer
from .._errors import Error, PeerTimeout
from .._groups import wrap
from ..moe import MoE
from ..moe._trips import Trips

_BYTE = 0xFF
MANY = _BYTE  # chunks, on whose number the ranks then agree as they go
_PART = 1 << 30  # in place of a wish: from now on, each model takes its own turns
_FOR_GROUP: "weakref.WeakValueDictionary[int, Turns]" = weakref.WeakValueDictionary()


class Wish(NamedTuple):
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
        return self.chunks if self.chunks < MANY else None

    def is_met_by(self, turn: "Wish") -> bool:
        return (self.layer, self.copy) == (turn.layer, turn.copy) and self.chunks <= turn.chunks


class _Absent(nn.Module):
    def forward(self, *_: Any) -> Tensor:
        raise Error(
            "another rank runs a sharded model, or a copy of one, that this rank does not have; "
            "make and keep the same ones on all ranks"
        )


class Turns:
    """Those of all models that are sharded over one group. A model's `home` is its first buffer."""

    def __init__(self, group: Any) -> None:
        self._group = group  # keeps its id from being used again
        self._layers: list[tuple[Buffer, str | None, itertools.count[int]]] = []
        self._served: weakref.WeakValueDictionary[tuple[int, int], MoE] = (
            weakref.WeakValueDictionary()
        )
        self._homes: list[Buffer] = []  # that were open when the last model came
        self._errors: dict[Buffer | None, Exception] = {}  # by home, once the models have parted
        self._thread, self._lock, self._have_parted = threading.get_ident(), threading.Lock(), False
        self.has_one_model = True

    @classmethod
    def of(cls, group: Any) -> "Turns":
        """Collective, since some ranks may have collected the earlier models and others not."""
        known = _FOR_GROUP.get(id(group))
        is_usable = known is not None and any(map(_is_open, known._homes))
        if not all(wrap(group).all_gather(is_usable)) or known is None or group is None:
            known = _FOR_GROUP[id(group)] = cls(group)
        return known

    def admit(self, layer: MoE, home: Buffer, number: int | None = None) -> tuple[int, int]:
        """The layer's number, and which copy of it this is. A copy brings the number."""
        if home not in self._homes:
            self._homes = [*filter(_is_open, self._homes), home]
        if number is None:
            self._layers.append((layer.buffer, layer.quant, itertools.count()))
            number = len(self._layers)
        made = next(self._layers[number - 1][2])
        copy = made and 1 + (made - 1) % _BYTE
        self._served[number, copy] = layer
        self.has_one_model &= len(self._homes) == 1 and not copy
        return number, copy

    @contextlib.contextmanager
    def waiting(self, wish: Wish | None, home: Buffer) -> Iterator[Wish | None]:
        """Serves other layers until the turn that meets the wish, or until no rank has one."""
        while True:
            is_shared = not self._have_parted
            with self._lock if is_shared else contextlib.nullcontext():
                if is_shared and self._have_parted:  # while this thread waited for the lock
                    continue
                turn = self._next_turn(wish, home)
                if is_shared and self._have_parted:
                    continue
                if turn is None or (wish and wish.is_met_by(turn)):
                    yield turn
                    return
                self._serve(turn, home)

    def finish(self, home: Buffer) -> None:
        """Serves until no rank wants a layer. Then it raises the first error that serving met."""
        with self.waiting(None, home):
            if error := self._errors.pop(None, None) or self._errors.pop(home, None):
                raise error

    def _channel(self, home: Buffer) -> Buffer:
        """Where wishes are told. Ranks close their models together, so all find the same."""
        return home if self._have_parted else next(filter(_is_open, self._homes), home)

    def _next_turn(self, wish: Wish | None, home: Buffer) -> Wish | None:
        buffer, word = self._channel(home), wish.word() if wish else 0
        in_graph = wish is not None and not wish.can_wait
        is_stranger = threading.get_ident() != self._thread and not (self._have_parted or in_graph)
        if is_stranger and sum(map(_is_open, self._homes)) > 1:
            word = _PART
        trips, (x, ids, _) = Trips(buffer), _no_tokens(buffer)
        trips.raise_timeout()
        recv = trips.dispatch(x, ids, layout="packed", note=word).result
        if in_graph:
            return wish
        words = recv._notes()
        trips.raise_timeout()
        self._have_parted |= _PART in words
        wishes = [Wish.of(word) for word in words if word]
        if not wishes or _PART in words:
            return None
        first = min(wishes)
        if not all(each.layer for each in wishes):
            raise Error("a rank has failed in the middle of a layer; see its error")
        return max(each for each in wishes if each[:3] == first[:3])  # with the most chunks

    @torch.no_grad()
    def _serve(self, turn: Wish, home: Buffer) -> None:
        buffer, quant, _ = self._layers[turn.layer - 1]
        layer = self._served.get((turn.layer, turn.copy)) or MoE(buffer, _Absent(), quant=quant)
        try:
            layer(*_no_tokens(buffer), chunks=turn.fixed_chunks)
        except PeerTimeout:
            raise
        except Exception as error:  # the layer has completed its calls, so serving can go on
            self._errors.setdefault(home if self._have_parted else None, error)


def _is_open(buffer: Buffer) -> bool:
    return buffer._comm.access.open


def _no_tokens(buffer: Buffer) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.empty((0, buffer.hidden), dtype=buffer.dtype, device=buffer.device)
    ids = x.new_empty((0, buffer.top_k), dtype=torch.int64)
    return x, ids, x.new_empty(ids.shape, dtype=torch.float32)
