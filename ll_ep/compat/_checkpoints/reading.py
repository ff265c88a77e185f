"""Reads the matrices of a checkpoint, once their headers have shown that it can read them all."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...moe import Weights
from ...moe._weights.forms import BLOCK
from . import formats, matrices
from .files import Files, Header
from .inventory import ExpertParameter, Inventory
from .settings import Settings


class _Piece(NamedTuple):
    """Where a matrix lies, or one expert's gates or ups."""

    keys: dict[str, str]
    depth: int  # as config.json has it
    expert: int | None = None  # if the tensors hold all
    is_transposed: bool = False


class Reader:
    """`dequantize` is about the experts. All else is dequantized anyway."""

    def __init__(
        self,
        files: Files,
        inventory: Inventory,
        settings: Settings,
        dtype: torch.dtype,
        dequantize: bool,
    ) -> None:
        self._files = files
        self._inventory = inventory
        self._settings = settings
        self._dtype = dtype
        self._dequantize = dequantize

    def check(self) -> None:
        """All experts, so that whether a checkpoint loads does not depend on the ranks."""
        for parameter in self._inventory.parameters.values():
            with self._naming(parameter.name):
                self._check_experts(parameter)
        for stem, like in self._inventory.others.items():
            if not self._is_plain(stem):
                with self._naming(stem):
                    shape = self._format(self._other_piece(stem)).shape
                    if stem not in self._inventory.rearranged:
                        _require_shape(shape, like.shape)
        self._check_zeros()
        if self._settings.may_reorder:
            self._check_order()

    def other(self, stem: str) -> Tensor:
        """A tensor that is not of the experts, dequantized."""
        if self._is_plain(stem):
            return self._files.read(self._inventory.parts[stem]["weight"])
        with self._naming(stem):
            return matrices.dequantized(self._matrix(self._other_piece(stem)), self._dtype).values

    def expert(self, parameter: ExpertParameter, number: int) -> Weights:
        """As `[1, N, D]`, or for a bias `[1, 1, N]`."""
        with self._naming(parameter.name):
            found = [self._matrix(piece) for piece in self._pieces(parameter, number)]
            if self._dequantize or found[0].kind == "unquantized":
                found = [matrices.dequantized(each, self._dtype) for each in found]
            matrix = matrices.joined(found, parameter.is_interleaved)
            if not parameter.is_matrix:
                return Weights(matrix.values[None, None])
            return matrices.as_weights(matrix, self._dtype)

    def _is_plain(self, stem: str) -> bool:
        """Whether it stands for itself. Integers do only where the model has integers too."""
        keys, like = self._inventory.parts[stem], self._inventory.others[stem]
        if list(keys) != ["weight"]:
            return False
        return not like.is_floating_point() or self._files.headers[keys["weight"]].is_plain_float

    def _other_piece(self, stem: str) -> _Piece:
        return _Piece(self._inventory.parts[stem], self._inventory.others[stem].shape[-1])

    def _pieces(self, parameter: ExpertParameter, number: int) -> list[_Piece]:
        by_expert, parts = self._inventory.sources[parameter.name], self._inventory.parts
        index = number if None in by_expert else None
        if not (sources := by_expert.get(None) or by_expert.get(number)):
            raise ValueError(f"expert {number} is missing")
        return [
            _Piece(parts[source.stem], parameter.shape[-1], index, source.is_transposed)
            for _, source in sorted(sources.items())
        ]

    def _format(self, piece: _Piece) -> formats.Format:
        headers = {}
        for part, key in piece.keys.items():
            dtype, shape = self._files.headers[key]
            shape = shape if piece.expert is None else shape[1:]
            headers[part] = Header(dtype, shape[::-1] if piece.is_transposed else shape)
        return formats.format_of(headers, piece.depth, self._settings)

    def _matrix(self, piece: _Piece) -> matrices.Matrix:
        tensors = {part: self._files.read(key, piece.expert) for part, key in piece.keys.items()}
        if piece.is_transposed:
            tensors = {part: tensor.t() for part, tensor in tensors.items()}
        return self._format(piece).matrix(tensors)

    def _check_experts(self, parameter: ExpertParameter) -> None:
        by_expert = self._inventory.sources[parameter.name]
        for stem, _ in by_expert.get(None, {}).values():
            if len(by_expert) > 1:
                raise ValueError(
                    f"its experts are stored in {stem} and one by one; keep the right ones"
                )
            for key in self._inventory.parts[stem].values():
                if (count := self._files.headers[key].shape[:1]) not in ((), (parameter.experts,)):
                    raise ValueError(
                        f"{key} holds {count[0]} experts, "
                        f"where config.json says {parameter.experts}"
                    )
        by_name: dict[str, formats.Format] = {}
        for number in range(1 if None in by_expert else parameter.experts):
            found = [self._format(piece) for piece in self._pieces(parameter, number)]
            for each in found:
                _require_shape((len(found) * each.shape[0], *each.shape[1:]), parameter.shape)
                by_name[each.name] = each
        if not self._dequantize and (obstacle := self._obstacle(parameter, by_name)):
            raise ValueError(
                f"it is {' and '.join(by_name)}, but {obstacle}; load another checkpoint, or pass "
                f"dequantize=True to hold the experts in {self._dtype}"
            )

    def _obstacle(
        self, parameter: ExpertParameter, by_name: dict[str, formats.Format]
    ) -> str | None:
        """Why these experts cannot stay quantized, if they cannot."""
        found, *others = by_name.values()
        if others:
            return "the GEMMs read one format for a layer's gates and ups, and one for its downs"
        is_joined = found.shape != parameter.shape
        if (
            is_joined
            and found.block[0] > 1
            and (found.shape[0] % BLOCK or parameter.is_interleaved)
        ):
            return f"its {found.shape[0]} gates do not fill whole blocks of {BLOCK} outputs"
        return matrices.obstacle_to_gemms(found.kind, found.block, found.shape[-1], self._dtype)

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
        for key, g_idx in self._files.scan(keys["g_idx"] for keys in parts if "g_idx" in keys):
            with self._naming(key):
                formats.require_in_order(g_idx)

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
