"""Builds a model from a checkpoint. transformers loads all but the experts, which are read here."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..._abi.shape import DTYPES
from ..._buffer import Buffer
from ..._errors import Error
from ...moe import Weights
from ...moe._held import Held
from .._models import experts_in, sizes_of
from .files import Files
from .inventory import Inventory
from .reading import ExpertParameter, Reader
from .settings import checked_settings


class _Later:
    """transformers reads a tensor of a state dict by indexing it, and casts it at once."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


class Loading:
    """Making one checks what can be checked before the long read, the same on every rank."""

    def __init__(self, checkpoint: str | os.PathLike[str], dtype: torch.dtype | None) -> None:
        self._files = files = Files(checkpoint)
        integers = checked_settings(files)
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

        self._parameters = {
            f"{name}.{own}": ExpertParameter.of(module, name, own)
            for name, module in zip(self._names, modules, strict=True)
            for own in module._parameters
        }
        self._inventory = Inventory(files, self._outline, list(self._parameters))
        self._reader = Reader(files, self._inventory, integers, self._dtype)
        self._reader.check(self._parameters.values())

    def model(self, buffers: list[Buffer]) -> nn.Module:
        """With each layer's own experts on its buffer's device, and all else on the CPU."""
        model = self._all_but_experts()
        for name, buffer in zip(self._names, buffers, strict=True):
            module = model.get_submodule(name)
            for own in list(module._parameters):
                loaded = self._own_experts(self._parameters[f"{name}.{own}"], buffer)
                delattr(module, own)
                setattr(module, own, loaded)
        if (self._files.folder / "generation_config.json").exists():
            settings = transformers.GenerationConfig.from_pretrained(self._files.folder)
            model.generation_config = settings
        return model

    def _all_but_experts(self) -> Any:
        state: dict[str, Any] = {
            stem: _Later(functools.partial(self._reader.other, stem))
            for stem in self._inventory.others
        }
        for target in self._parameters:  # each stands in for all experts, and takes no memory
            like = self._outline.get_parameter(target)
            state[target] = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        model, report = type(self._outline).from_pretrained(
            None, config=self._config, state_dict=state, dtype=self._dtype, output_loading_info=True
        )
        if lacking := sorted(report["missing_keys"]):
            raise Error(f"{self._files.folder} lacks {lacking[0]}; download all of the checkpoint")
        if unused := sorted(report["unexpected_keys"]):
            raise ValueError(
                f"{self._files.folder} has {unused[0]}, which transformers does not load; "
                "load a checkpoint without it"
            )
        return model

    def _own_experts(self, parameter: ExpertParameter, buffer: Buffer) -> nn.Parameter | Held:
        expert = functools.partial(self._reader.expert, parameter)
        stacked = _stacked(expert, buffer.local_experts, buffer.device)
        if stacked.scales is not None:
            return Held(stacked)
        values = stacked.values if parameter.is_matrix else stacked.values[:, 0]
        return nn.Parameter(values.mT.contiguous() if parameter.is_transposed else values)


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
            stack[place] = getattr(weights, name)[0]
    return dataclasses.replace(first, **stacks)
