"""Reads the matrices of a checkpoint, once their headers have shown that it can read them all."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...moe import Weights
from ...moe._weights import in_steps
from .._models import MATRICES
from . import formats
from .files import Files, Header
from .inventory import Inventory
from .settings import Integers


class ExpertParameter(NamedTuple):
    """One of a model's, which holds a matrix or a bias of each expert in a layer."""

    name: str
    experts: int
    shape: tuple[int, ...]  # of one expert's: [N, D], or [N]
    is_matrix: bool
    is_transposed: bool  # the model keeps [D, N]

    @staticmethod
    def of(module: Any, module_name: str, own: str) -> "ExpertParameter":
        like, is_matrix = getattr(module, own), own in MATRICES
        is_transposed = is_matrix and module.is_transposed
        experts, *shape = (like.mT if is_transposed else like).shape
        name = f"{module_name}.{own}"
        return ExpertParameter(name, experts, tuple(shape), is_matrix, is_transposed)


class _Piece(NamedTuple):
    """Where one expert's gates, ups or whole matrix lie."""

    keys: dict[str, str]
    expert: int | None = None  # if the tensors hold all
    is_transposed: bool = False


class Reader:
    def __init__(
        self, files: Files, inventory: Inventory, integers: Integers | None, dtype: torch.dtype
    ) -> None:
        self._files = files
        self._inventory = inventory
        self._integers = integers
        self._dtype = dtype

    def check(self, parameters: Iterable[ExpertParameter]) -> None:
        """All experts, so that whether a checkpoint loads does not depend on the ranks."""
        for parameter in parameters:
            with self._naming(parameter.name):
                self._check_experts(parameter)
        for stem, like in self._inventory.others.items():
            if not self._is_plain(stem):
                with self._naming(stem):
                    shape = self._format(_Piece(self._inventory.parts[stem])).shape
                    _require_shape(shape, shape if like is None else like.shape)
        self._check_zeros()
        if self._integers and self._integers.may_reorder:
            self._check_order()

    def other(self, stem: str) -> Tensor:
        """A tensor that is not of the experts, dequantized."""
        keys = self._inventory.parts[stem]
        if self._is_plain(stem):
            return self._files.read(keys["weight"])
        with self._naming(stem):
            weights = self._matrix(_Piece(keys)).weights()
        return weights._dequantized(0, weights.values[0]).to(self._dtype)

    def expert(self, parameter: ExpertParameter, number: int) -> Weights:
        """As `[1, N, D]`, or for a bias `[1, 1, N]`."""
        with self._naming(parameter.name):
            matrix = formats.joined([self._matrix(p) for p in self._pieces(parameter, number)])
            if not parameter.is_matrix:
                return Weights(matrix.tensors[0][None, None])
            return in_steps(matrix.weights())

    def _is_plain(self, stem: str) -> bool:
        """Whether it stands for itself. Integers do only where the model has integers too."""
        keys, like = self._inventory.parts[stem], self._inventory.others[stem]
        if list(keys) != ["weight"]:
            return False
        takes_integers = like is not None and not like.is_floating_point()
        return takes_integers or self._files.headers[keys["weight"]].is_plain_float

    def _pieces(self, parameter: ExpertParameter, number: int) -> list[_Piece]:
        sources, parts = self._inventory.experts[parameter.name], self._inventory.parts
        if sources.fused:
            keys = parts[sources.fused]  # packed values always have the outputs first
            return [_Piece(keys, number, parameter.is_transposed and "weight" in keys)]
        if not (stems := sources.separate.get(number)):
            raise ValueError(f"expert {number} is missing")
        return [_Piece(parts[stems[place]]) for place in sorted(stems)]

    def _format(self, piece: _Piece) -> formats.Format:
        headers = {}
        for part, key in piece.keys.items():
            dtype, shape = self._files.headers[key]
            shape = shape if piece.expert is None else shape[1:]
            headers[part] = Header(dtype, shape[::-1] if piece.is_transposed else shape)
        return formats.format_of(headers, self._integers, self._dtype)

    def _matrix(self, piece: _Piece) -> formats.Matrix:
        tensors = {part: self._files.read(key, piece.expert) for part, key in piece.keys.items()}
        if piece.is_transposed:
            tensors = {part: tensor.t() for part, tensor in tensors.items()}
        return self._format(piece).matrix(tensors)

    def _check_experts(self, parameter: ExpertParameter) -> None:
        sources = self._inventory.experts[parameter.name]
        if sources.fused and sources.separate:
            raise ValueError(
                f"its experts are stored in {sources.fused} and one by one; keep the right ones"
            )
        for key in self._inventory.parts[sources.fused].values() if sources.fused else ():
            if (count := self._files.headers[key].shape[:1]) not in ((), (parameter.experts,)):
                raise ValueError(
                    f"{key} holds {count[0]} experts, where config.json says {parameter.experts}"
                )
        first = None
        for number in range(1 if sources.fused else parameter.experts):
            found = [self._format(piece) for piece in self._pieces(parameter, number)]
            _require_shape(formats.joined_shape(found), parameter.shape)
            first = first or found[0].name
            if found[0].name != first:
                raise ValueError(
                    f"expert 0 has {first} and expert {number} {found[0].name}; "
                    "load a checkpoint with one format for them"
                )

    def _check_zeros(self) -> None:
        for key, tensor in self._files.scan(self._inventory.must_be_zero):
            if tensor.float().any():
                raise ValueError(
                    f"{self._files.folder} has {key}, which is not zero, and which ll_ep does not "
                    "apply; load a checkpoint without it"
                )

    def _check_order(self) -> None:
        """With static groups or a single one, desc_act leaves the channels in their order."""
        parts = self._inventory.parts.values()
        scales_of = {keys["g_idx"]: keys["scales"] for keys in parts if "g_idx" in keys}
        for key, g_idx in self._files.scan(scales_of):
            with self._naming(key):
                formats.require_in_order(g_idx, self._files.headers[scales_of[key]].shape[-2])

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ValueError(
                f"cannot load {name} of {self._files.folder}: it lacks {error}"
            ) from error
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"cannot load {name} of {self._files.folder}: {error}") from error


def _require_shape(found: tuple[int, ...], right: tuple[int, ...]) -> None:
    if found != right:
        raise ValueError(f"it has shape {list(found)}, where config.json says {list(right)}")
