"""Lets ranks be in different layers, of one model or of several, or in none.

Before each layer, every rank says which one it wants, in the note of an empty dispatch. Then all
run the same one, and those that wanted another bring no tokens and ask again. One thread at a time
speaks for a rank, and serves all of its models.
"""

import contextlib
import functools
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._abi.constants import Purpose
from .._buffer import Buffer
from .._errors import Error
from .._groups import wrap
from ..moe import MoE
from ..moe._trips import Trips

_BYTE = 0xFF
MANY = _BYTE  # chunks, on whose number the ranks then agree as they go
# In place of a wish, a rank says which models it is finishing, with a bit for each.
_MODEL_BITS = 29
_UNTHREADED, _FINISHING = 1 << _MODEL_BITS, 2 << _MODEL_BITS
_PAUSE_SECONDS = 0.001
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


@dataclass(eq=False)
class _Model:
    bit: int
    thread: int  # that has sharded it, or run it last
    error: Exception | None = None  # the first that serving it has met


class _Layer(NamedTuple):
    buffer: Buffer
    quant: str | None
    home: Buffer
    copies: Iterator[int]


class _Absent(nn.Module):
    def forward(self, *_: Any) -> Tensor:
        raise Error(
            "another rank runs a sharded model, or a copy of one, that this rank does not have; "
            "make and keep the same ones on all ranks"
        )


class _Floor:
    """A lock for which a thread that wants a layer goes before one that only serves."""

    def __init__(self) -> None:
        self._changed, self._is_taken, self._wishing = threading.Condition(), False, 0

    @contextlib.contextmanager
    def taken(self, with_wish: bool) -> Iterator[None]:
        with self._changed:
            self._wishing += with_wish
            try:
                self._changed.wait_for(
                    lambda: not self._is_taken and (with_wish or not self._wishing)
                )
            finally:
                self._wishing -= with_wish
                self._changed.notify_all()
            self._is_taken = True
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()


class Turns:
    """Those of all models that are sharded over one group. A model's `home` is its first buffer."""

    def __init__(self, group: Any) -> None:
        self._group = group  # keeps its id from being used again
        self._models: dict[Buffer, _Model] = {}
        self._layers: list[_Layer] = []
        self._served: weakref.WeakValueDictionary[tuple[int, int], MoE] = (
            weakref.WeakValueDictionary()
        )
        # Wishes have a small buffer of their own, since a model's may be in a backward pass.
        self._channel: Buffer | None = None
        self._floor, self._resets, self._last_turn = _Floor(), 0, 0.0
        self._finishing: set[_Model] = set()
        self.has_one_model = True

    @classmethod
    def of(cls, group: Any, device: Any = None) -> "Turns":
        """Collective, since some ranks may have collected the earlier models and others not."""
        known = _FOR_GROUP.get(id(group))
        is_usable = known is not None and bool(known._open_models())
        if not all(wrap(group, device).all_gather(is_usable)) or known is None or group is None:
            known = _FOR_GROUP[id(group)] = cls(group)
        return known

    def admit(self, layer: MoE, home: Buffer, number: int | None = None) -> tuple[int, int]:
        """The layer's number, and which copy of it this is. A copy brings the number, and only a
        model's first layer is collective."""
        if home not in self._models:
            self._admit_model(home)
        if number is None:
            self._layers.append(_Layer(layer.buffer, layer.quant, home, itertools.count()))
            number = len(self._layers)
        made = next(self._layers[number - 1].copies)
        copy = made and 1 + (made - 1) % _BYTE
        self._served[number, copy], layer.tag = layer, _tag_of(number, copy)
        self.has_one_model &= len(self._open_models()) == 1 and not copy
        return number, copy

    def _admit_model(self, home: Buffer) -> None:
        self._models[home] = _Model(1 << len(self._models) % _MODEL_BITS, threading.get_ident())
        if self._channel is None and home.world_size > 1:
            names = ("num_experts", "hidden", "top_k", "dtype", "device", "transport")
            like = {name: getattr(home, name) for name in names}  # so nothing more is compiled
            self._channel = Buffer(self._group, **like, max_tokens=1, timeout=_timeout_of(home))

    def close_if_unused(self) -> None:
        if self._channel and not self._open_models():
            self._channel.close()

    @contextlib.contextmanager
    def waiting(self, wish: Wish, home: Buffer) -> Iterator[Wish]:
        """Serves other layers until the turn that meets the wish."""
        self._models[home].thread = threading.get_ident()
        with self._floor.taken(with_wish=True):
            while not wish.is_met_by(turn := self._ask(wish)):
                self._serve(turn)
            self._last_turn = time.monotonic()
            yield turn

    def finish(self, home: Buffer) -> None:
        """Serves until all ranks finish. Then it raises the first error that serving met."""
        home._open()
        model, self._last_turn = self._models[home], time.monotonic()
        if self._channel is not None:
            self._finishing.add(model)
        try:
            while model in self._finishing:
                with self._floor.taken(with_wish=False):
                    is_stuck = model in self._finishing and not self._serve_or_finish()
                if is_stuck:
                    self._pause(home)
        finally:
            self._finishing.discard(model)
        for each in self._open_models() if self._is_unthreaded() else [model]:
            error, each.error = each.error, None
            if error:
                raise error

    def _open_models(self) -> list[_Model]:
        return [model for home, model in self._models.items() if home._comm.access.open]

    def _is_unthreaded(self) -> bool:
        return all(model.thread == threading.get_ident() for model in self._open_models())

    def _serve_or_finish(self) -> bool:
        """Takes one turn. Returns False if the ranks are finishing different models."""
        finishing = set(self._finishing)  # of all threads
        word = _FINISHING | _UNTHREADED * self._is_unthreaded()
        words = self._tell(functools.reduce(operator.or_, (each.bit for each in finishing), word))
        if turn := _granted(words):
            self._serve(turn)
            return True
        # If one thread runs all models on every rank, no rank has anything left to run.
        common = functools.reduce(operator.and_, words)
        done = {model for model in finishing if common & (model.bit | _UNTHREADED)}
        self._finishing -= done
        return bool(done)

    def _pause(self, home: Buffer) -> None:
        """For other threads, which may yet run or finish the models."""
        if time.monotonic() - self._last_turn > _timeout_of(home):
            raise Error(
                f"the ranks have been finishing different models for {_timeout_of(home):g} s; "
                "with several threads, call finish() for each model on every rank"
            )
        time.sleep(_PAUSE_SECONDS)

    def _ask(self, wish: Wish) -> Wish:
        words = self._tell(wish.word(), reads=wish.can_wait)
        return _granted(words) or wish

    def _tell(self, word: int, reads: bool = True) -> list[int]:
        """Returns every rank's word, unless the host cannot wait for them."""
        channel: Any = self._channel
        if (resets := sum(home._comm.order.resets for home in self._models)) > self._resets:
            self._resets = resets  # users know only of the models' buffers
            channel.reset()
        trips = Trips(channel)
        trips.raise_fatal()
        recv = trips.announce(word, Purpose.TURN)
        words = recv._notes() if reads else []
        trips.raise_fatal()
        return words

    @torch.no_grad()
    def _serve(self, turn: Wish) -> None:
        buffer, quant, home, _ = self._layers[turn.layer - 1]
        layer = self._served.get((turn.layer, turn.copy))
        layer = layer or MoE(buffer, _Absent(), quant=quant, tag=_tag_of(turn.layer, turn.copy))
        try:
            layer(*_no_tokens(buffer), chunks=turn.fixed_chunks)
        except Exception as error:
            if buffer._comm.status.has_failed:
                raise
            # The layer has completed its calls, so serving can go on.
            self._models[home].error = self._models[home].error or error
        self._last_turn = time.monotonic()


def _granted(words: list[int]) -> Wish | None:
    wishes = [Wish.of(word) for word in words if not word & _FINISHING]
    if not wishes:
        return None
    first = min(wishes)
    return max(each for each in wishes if each[:3] == first[:3])  # with the most chunks


def _tag_of(layer: int, copy: int) -> int:
    return layer << 8 | copy


def _timeout_of(buffer: Buffer) -> float:
    return buffer._comm.status.timeout


def _no_tokens(buffer: Buffer) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.empty((0, buffer.hidden), dtype=buffer.dtype, device=buffer.device)
    ids = x.new_empty((0, buffer.top_k), dtype=torch.int64)
    return x, ids, x.new_empty(ids.shape, dtype=torch.float32)
