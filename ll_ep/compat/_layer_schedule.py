"""Lets ranks be in different layers, of one model or of several, or in none.

Before each layer, every rank says which one it wants, in the note of an empty dispatch. Then all
run the same one, and those that wanted another bring no tokens and ask again.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._abi.constants import Purpose
from .._buffer import Buffer
from .._comm.expert_map import ExpertMap
from .._errors import Error
from .._groups import wrap
from ..moe import MoE
from ..moe._round_trips import RoundTrips
from ._waiters import Waiter, Waiters

_BYTE = 0xFF
MANY = _BYTE  # chunks, on whose number the ranks then agree as they go
# A rank tells a request, or else which models it is finishing, with a bit for each. Above that it
# says whether it will serve any model, as it expects no other thread to come for one.
_MODEL_BITS = 29
_ALL_MODELS = (1 << _MODEL_BITS) - 1
_UNTHREADED, _FINISHING = 1 << _MODEL_BITS, 2 << _MODEL_BITS
_FOR_GROUP: "weakref.WeakValueDictionary[int, LayerSchedule]" = weakref.WeakValueDictionary()


class LayerRequest(NamedTuple):
    """The least is granted first, so that the rank which is furthest behind catches up."""

    can_wait: bool  # a graph's replay cannot
    layer: int  # from 1 on
    copy: int
    chunks: int

    def word(self) -> int:
        return self.layer << 17 | self.copy << 9 | self.chunks << 1 | self.can_wait

    @classmethod
    def of(cls, word: int) -> Self:
        return cls(bool(word & 1), (word & _ALL_MODELS) >> 17, word >> 9 & _BYTE, word >> 1 & _BYTE)

    @property
    def fixed_chunks(self) -> int | None:
        """As a layer takes them."""
        return self.chunks if self.chunks < MANY else None

    def is_met_by(self, turn: "LayerRequest") -> bool:
        return (self.layer, self.copy) == (turn.layer, turn.copy) and self.chunks <= turn.chunks


@dataclass(eq=False)
class _Model:
    bit: int
    resets: int = 0  # of its home, as last seen
    error: Exception | None = None  # the first that serving it has met


class _Layer(NamedTuple):
    buffer: Buffer
    quant: str | None
    expert_map: ExpertMap | None
    home: Buffer
    copies: Iterator[int]


class _Absent(nn.Module):
    def forward(self, *_: Any) -> Tensor:
        raise Error(
            "another rank runs a sharded model, or a copy of one, that this rank does not have; "
            "make and keep the same ones on all ranks"
        )


class LayerSchedule:
    """Those of all models that are sharded over one group. A model's `home` is its first buffer."""

    def __init__(self, group: Any) -> None:
        self._group = group  # keeps its id from being used again
        self._models: dict[Buffer, _Model] = {}
        self._layers: list[_Layer] = []
        self._served: weakref.WeakValueDictionary[tuple[int, int], MoE] = (
            weakref.WeakValueDictionary()
        )
        # Requests have a small buffer of their own, since a model's may be in a backward pass.
        self._channel: Buffer | None = None
        self._waiters, self.has_one_model = Waiters(), True

    @classmethod
    def of(cls, group: Any, device: Any = None) -> "LayerSchedule":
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
            copies = itertools.count()
            self._layers.append(_Layer(layer.buffer, layer.quant, layer.expert_map, home, copies))
            number = len(self._layers)
        made = next(self._layers[number - 1].copies)
        copy = made and 1 + (made - 1) % _BYTE
        self._served[number, copy], layer.tag = layer, _tag_of(number, copy)
        self.has_one_model &= len(self._open_models()) == 1 and not copy
        return number, copy

    def _admit_model(self, home: Buffer) -> None:
        self._models[home] = _Model(1 << len(self._models) % _MODEL_BITS)
        if self._channel is None and home.world_size > 1:
            names = ("num_experts", "hidden", "top_k", "dtype", "device", "transport")
            like = {name: getattr(home, name) for name in names}  # so nothing more is compiled
            if replicas := home._exchange.layout.replicas:
                like["expert_map"] = torch.zeros((1, replicas), dtype=torch.int64, device="cpu")
            self._channel = Buffer(self._group, **like, max_tokens=1, timeout=_timeout_of(home))

    def close_if_unused(self) -> None:
        if self._channel and not self._open_models():
            self._channel.close()

    @contextlib.contextmanager
    def waiting(self, request: LayerRequest | None, home: Buffer) -> Iterator[Any]:
        """Serves other layers until the turn that meets the request, or until all ranks finish."""
        home._open()
        waiter = Waiter(self._models[home].bit, request)
        take_turn = functools.partial(self._take_turn, waiter)
        with self._waiters.waiting(waiter, _timeout_of(home), take_turn):
            yield waiter.turn

    def finish(self, home: Buffer) -> None:
        """Serves until all ranks finish. Then it raises the first error that serving met."""
        if self._channel is None:
            return
        with self.waiting(None, home):
            models = [self._models[home]] if self._waiters.expects_threads else self._open_models()
        for model in models:
            error, model.error = model.error, None
            if error:
                raise error

    def _open_models(self) -> list[_Model]:
        return [model for home, model in self._models.items() if home._comm.access.open]

    def _take_turn(self, speaker: Waiter) -> list[Waiter] | None:
        """As `Waiters` calls it."""
        if speaker.request and not speaker.request.can_wait:  # it is being captured in a graph
            self._tell(speaker.request.word() | _UNTHREADED, reads=False)
            speaker.turn = speaker.request
            return [speaker]
        present = [
            each for each in self._waiters.present() if not each.request or each.request.can_wait
        ]
        words = self._tell(self._word_for(present))
        if (turn := _granted(words)) and not self._suits_all(turn, words):
            offer = _models_of(present) if self._waiters.expects_threads else _ALL_MODELS
            common = functools.reduce(operator.and_, self._tell(offer))
            present = [each for each in present if each.model & common]
            words = self._tell(self._word_for(present))
            turn = _granted(words)
        if turn is None:
            # If no rank expects another thread, none has anything left to run.
            common = functools.reduce(operator.and_, words)
            return [each for each in present if common & (each.model | _UNTHREADED)] or None
        for waiter in present:
            if waiter.request and waiter.request.is_met_by(turn):
                waiter.turn = turn
                return [waiter]
        self._serve(turn)
        return []

    def _word_for(self, waiters: list[Waiter]) -> int:
        requests = [waiter.request for waiter in waiters if waiter.request]
        word = min(requests).word() if requests else _FINISHING | _models_of(waiters)
        return word | _UNTHREADED * (bool(waiters) and not self._waiters.expects_threads)

    def _suits_all(self, turn: LayerRequest, words: list[int]) -> bool:
        """Whether each rank is at the turn's model, or will serve any. A replay cannot be asked."""
        model = self._model_of(turn).bit
        return not turn.can_wait or all(
            word & _UNTHREADED
            or model & (word if word & _FINISHING else self._model_of(LayerRequest.of(word)).bit)
            for word in words
        )

    def _model_of(self, request: LayerRequest) -> _Model:
        return self._models[self._layers[request.layer - 1].home]

    def _tell(self, word: int, reads: bool = True) -> list[int]:
        """Returns every rank's word, unless the host cannot wait for them."""
        channel: Any = self._channel
        if self._were_reset():  # users know only of the models' buffers
            channel.reset()
        trips = RoundTrips(channel)
        trips.raise_fatal()
        recv = trips.announce(word, Purpose.TURN)
        words = recv._handle.notes() if reads else []
        trips.raise_fatal()
        return words

    def _were_reset(self) -> bool:
        """Whether any model's home has been, since this was last asked."""
        changed = False
        for home, model in self._models.items():
            if home._comm.access.open and model.resets != home._comm.order.resets:
                model.resets, changed = home._comm.order.resets, True
        return changed

    @torch.no_grad()
    def _serve(self, turn: LayerRequest) -> None:
        buffer, quant, expert_map, home, _ = self._layers[turn.layer - 1]
        if (layer := self._served.get((turn.layer, turn.copy))) is None:
            tag = _tag_of(turn.layer, turn.copy)
            # With a copy of the map, since a move refuses one that is shared.
            layer = MoE(buffer, _Absent(), quant=quant, tag=tag, expert_map=deepcopy(expert_map))
        try:
            layer(*_no_tokens(buffer), chunks=turn.fixed_chunks)
        except Exception as error:
            if buffer._comm.status.has_failed:
                raise
            # The layer has completed its calls, so serving can go on.
            self._models[home].error = self._models[home].error or error


def _models_of(waiters: list[Waiter]) -> int:
    return functools.reduce(operator.or_, (waiter.model for waiter in waiters), 0)


def _granted(words: list[int]) -> LayerRequest | None:
    requests = [LayerRequest.of(word) for word in words if not word & _FINISHING]
    if not requests:
        return None
    first = min(requests)
    return max(each for each in requests if each[:3] == first[:3])  # with the most chunks


def _tag_of(layer: int, copy: int) -> int:
    return layer << 8 | copy


def _timeout_of(buffer: Buffer) -> float:
    return buffer._comm.status.timeout


def _no_tokens(buffer: Buffer) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.empty((0, buffer.hidden), dtype=buffer.dtype, device=buffer.device)
    ids = x.new_empty((0, buffer.top_k), dtype=torch.int64)
    return x, ids, x.new_empty(ids.shape, dtype=torch.float32)
