"""Builds a model from a checkpoint. transformers loads all but the experts, which are read here."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from ..._abi.shape import DTYPES
from ..._buffer import Buffer
from ..._errors import Error
from ...moe import Weights
from ...moe._held import Held
from ...moe._weights import in_steps
from .._models import MATRICES, experts_in, sizes_of
from . import formats
from .files import Files

_STACKING = (conversion.MergeModulelist, conversion.Concatenate)


class _Later:
    """transformers reads a tensor of a state dict by indexing it, and casts it at once."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


@dataclasses.dataclass
class _Sources:
    """The stored tensors that make up one parameter of an experts module."""

    fused: str | None = None  # it holds all experts
    separate: dict[int, dict[int, str]] = dataclasses.field(default_factory=dict)  # gate first


class Loading:
    """Making one checks what can be checked without reading any weights."""

    def __init__(self, checkpoint: str | os.PathLike[str], dtype: torch.dtype | None) -> None:
        self._files = files = Files(checkpoint)
        self._settings = _quantization_of(files)
        formats.require_known(self._settings)
        self._config = config = transformers.AutoConfig.from_pretrained(files.folder)
        vars(config).pop("quantization_config", None)
        self._dtype = dtype or config.dtype or torch.bfloat16
        if self._dtype not in DTYPES.values():
            raise ValueError(f"dtype={self._dtype} is not supported; pass one of {list(DTYPES)}")
        with torch.device("meta"):
            self._outline = transformers.AutoModelForCausalLM.from_config(config, dtype=self._dtype)
        modules = experts_in(self._outline)
        self.sizes = [sizes_of(self._outline, module) for module in modules]
        self._names = [name for name, each in self._outline.named_modules() if each in modules]

        self._parts: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key in files.keys():  # noqa: SIM118
            stem, part = formats.split_key(key)
            self._parts[stem][part] = key
        self._sources = {
            f"{name}.{own}": _Sources()
            for name, module in zip(self._names, modules, strict=True)
            for own in module._parameters
        }
        self._others = [stem for stem in self._parts if not self._feeds_experts(stem)]

    @functools.cached_property
    def _renaming(self) -> tuple[list[Any], list[Any], str, dict[str, Any]]:
        """What transformers needs to find the parameter for a stored name."""
        outline, mapping = self._outline, get_model_conversion_mapping(self._outline)
        renamings = [each for each in mapping if isinstance(each, conversion.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, conversion.WeightConverter)]
        return renamings, converters, outline.base_model_prefix, outline.state_dict()

    def _feeds_experts(self, stem: str) -> bool:
        """Notes where it goes, if so."""
        target, pattern = conversion.rename_source_key(stem, *self._renaming)
        if stem in self._sources:  # saved under the model's own names
            target, pattern = stem, None
        if (sources := self._sources.get(target)) is None:
            return False
        if pattern is None:
            sources.fused = stem
            return True
        converter = next(each for each in self._renaming[1] if pattern in each.source_patterns)
        if "*" not in pattern or not all(isinstance(op, _STACKING) for op in converter.operations):
            raise ValueError(
                f"{stem} is rearranged as it is loaded; pass the model of from_pretrained to shard"
            )
        expert = int(re.findall(r"\.(\d+)(?=\.)", stem)[-1])
        sources.separate.setdefault(expert, {})[converter.source_patterns.index(pattern)] = stem
        return True

    def model(self, buffers: list[Buffer]) -> nn.Module:
        """With each layer's own experts on its buffer's device, and all else on the CPU."""
        model = self._all_but_experts()
        for name, buffer in zip(self._names, buffers, strict=True):
            module = model.get_submodule(name)
            for own in list(module._parameters):
                with self._naming(f"{name}.{own}"):
                    loaded = self._own_experts(f"{name}.{own}", module, buffer)
                delattr(module, own)
                setattr(module, own, loaded)
        if (self._files.folder / "generation_config.json").exists():
            settings = transformers.GenerationConfig.from_pretrained(self._files.folder)
            model.generation_config = settings
        return model

    def _all_but_experts(self) -> Any:
        state: dict[str, Any] = {stem: _Later(self._reader(stem)) for stem in self._others}
        for target in self._sources:  # each stands in for all experts, and takes no memory
            like = self._outline.get_parameter(target)
            state[target] = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        model, report = type(self._outline).from_pretrained(
            None, config=self._config, state_dict=state, dtype=self._dtype, output_loading_info=True
        )
        if lacking := sorted(report["missing_keys"]):
            raise Error(f"{self._files.folder} lacks {lacking[0]}; download all of the checkpoint")
        return model

    def _reader(self, stem: str) -> Callable[[], Tensor]:
        def read() -> Tensor:
            parts = self._read(stem)
            if list(parts) == ["weight"] and parts["weight"].dtype not in formats.FP8:
                return parts["weight"]
            with self._naming(stem):
                weights = formats.matrix_of(parts, self._settings, self._dtype).weights()
            return weights._dequantized(0, weights.values[0]).to(self._dtype)

        return read

    def _read(self, stem: str, expert: int | None = None) -> formats.Parts:
        return {part: self._files.read(key, expert) for part, key in self._parts[stem].items()}

    def _own_experts(self, target: str, module: Any, buffer: Buffer) -> nn.Parameter | Held:
        like, own = self._outline.get_parameter(target), buffer.local_experts
        is_matrix = target.rpartition(".")[2] in MATRICES
        turns = is_matrix and module.is_transposed
        size = (like.mT if turns else like).shape[1:]

        def expert(number: int) -> Weights:
            weights = self._expert(self._sources[target], number, is_matrix, turns)
            if (found := weights.shape[1 if is_matrix else 2 :]) != size:
                raise ValueError(f"it has shape {list(found)}, where config.json says {list(size)}")
            return weights

        stacked = _stacked(expert, own, buffer.device)
        if stacked.scales is not None:
            return Held(stacked)
        values = stacked.values if is_matrix else stacked.values[:, 0]
        return nn.Parameter(values.mT.contiguous() if turns else values)

    def _expert(self, sources: _Sources, number: int, is_matrix: bool, turns: bool) -> Weights:
        """As `[1, N, D]`, or for a bias `[1, 1, N]`."""
        if sources.fused:
            pieces = [self._read(sources.fused, number)]
        elif stems := sources.separate.get(number):
            pieces, turns = [self._read(stems[place]) for place in sorted(stems)], False
        else:
            raise ValueError(f"expert {number} is missing")
        if not is_matrix:
            return Weights(
                torch.cat([parts["weight"] for parts in pieces]).to(self._dtype)[None, None]
            )
        if turns and "weight" in pieces[0]:  # packed values always have the outputs first
            pieces = [{name: tensor.t() for name, tensor in pieces[0].items()}]
        matrices = [formats.matrix_of(parts, self._settings, self._dtype) for parts in pieces]
        return in_steps(formats.joined(matrices).weights())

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


def _quantization_of(files: Files) -> dict[str, Any]:
    """NVIDIA's checkpoints may say it in a file of their own."""
    if not (config := files.json("config.json")):
        raise Error(f"{files.folder} has no config.json; pass the folder of a transformers model")
    if nvidias := files.json("hf_quant_config.json").get("quantization"):
        return config.get("quantization_config") or {"quant_method": "modelopt", **nvidias}
    return config.get("quantization_config") or {}


def _stacked(expert: Callable[[int], Weights], own: range, device: torch.device) -> Weights:
    """Only one expert at a time is held twice. A rank without any reads one for its form."""
    first = expert(own.start if own else 0)
    stacks = {
        name: value.new_empty((len(own), *value.shape[1:]), device=device)
        for name, value in vars(first).items()
        if isinstance(value, Tensor)
    }
    for place, number in enumerate(own):
        weights = expert(number) if place else first
        for name, stack in stacks.items():
            value = getattr(weights, name, None)
            if value is None or (value.dtype, value.shape[1:]) != (stack.dtype, stack.shape[1:]):
                raise ValueError(f"experts {own.start} and {number} have different formats")
            stack[place] = value[0]
    return dataclasses.replace(first, **stacks)
