"""Builds a model from a checkpoint. transformers loads all but the experts, which are read here."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..._errors import Error
from ...moe import MoE, Weights
from ...moe._slots import UNUSED
from ...moe._weights.stored import StoredWeights
from .._models import experts_in, held_by, sizes_of
from .files import Files, folder_of
from .inventory import ExpertParameter, Inventory
from .outline import outline_of
from .reading import Reader
from .settings import checked_settings

# Of the options of `from_pretrained`, these find the files.
_OF_THE_HUB = ("revision", "subfolder", "token", "cache_dir", "force_download", "local_files_only")
# These would place, choose or convert the weights, each with what to do instead.
_REFUSED = {
    **dict.fromkeys(("device_map", "max_memory", "offload_folder"), "pass device"),
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), "pass a group"),
    **dict.fromkeys(("state_dict", "variant", "gguf_file"), "use from_pretrained and shard"),
    **dict.fromkeys(("adapter_kwargs", "fusion_config"), "use from_pretrained and shard"),
    "quantization_config": "leave it out, or pass dequantize=True",
    "torch_dtype": "pass dtype",
    "ignore_mismatched_sizes": "correct config.json",
    "output_loading_info": "leave it out, as any tensor that is missing or unused is an error",
    "proxies": "set HTTPS_PROXY",
}


class _Later:
    """transformers reads a tensor of a state dict by indexing it, and casts it at once."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


class Loading:
    """Making one checks what can be checked before the long read, the same on every rank."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        dtype: torch.dtype | None,
        dequantize: bool,
        options: dict[str, Any],
    ) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        if refused := next((name for name in options if name in _REFUSED), None):
            raise ValueError(f"load does not take transformers' {refused}; {_REFUSED[refused]}")
        of_hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
        with_code = options.get("trust_remote_code", False)
        self._files = files = Files(folder_of(checkpoint, with_code, **of_hub))
        settings = checked_settings(files)
        self._outline, self._options = outline_of(files.folder, dtype, options)
        self._dtype = self._outline.config.dtype
        self.sizes = [sizes_of(self._outline, module) for module in experts_in(self._outline)]
        self._inventory = Inventory(files, self._outline, options.get("key_mapping"))
        self._reader = Reader(files, self._inventory, settings, self._dtype, dequantize)
        self._reader.check()

    def model(self, layers: list[MoE]) -> nn.Module:
        """With each layer's own experts on its buffer's device, and all else on the CPU."""
        model = self._all_but_experts()
        layer_of = dict(zip(experts_in(model), layers, strict=True))
        for parameter in self._inventory.parameters.values():
            path, _, name = parameter.name.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, name)
            setattr(module, name, self._own_experts(parameter, layer_of[module]))
        folder = self._files.folder
        if (
            "generation_config" not in self._options
            and (folder / "generation_config.json").exists()
        ):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return model

    def _all_but_experts(self) -> Any:
        state: dict[str, Any] = {
            stem: _Later(functools.partial(self._reader.other, stem))
            for stem in self._inventory.others
        }
        for target in self._inventory.parameters:  # each stands in for all experts, in no memory
            like = self._outline.get_parameter(target)
            state[target] = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        model, report = type(self._outline).from_pretrained(
            None,
            config=self._outline.config,
            state_dict=state,
            dtype=self._dtype,
            output_loading_info=True,
            **self._options,
        )
        if lacking := sorted(report["missing_keys"]):
            raise Error(f"{self._files.folder} lacks {lacking[0]}; download all of the checkpoint")
        if unused := sorted(report["unexpected_keys"]):
            raise ValueError(
                f"{self._files.folder} has {unused[0]}, which transformers does not load; "
                "load a checkpoint without it"
            )
        return model

    def _own_experts(self, parameter: ExpertParameter, layer: MoE) -> nn.Parameter | StoredWeights:
        expert = functools.partial(self._reader.expert, parameter)
        stacked = _stacked(expert, held_by(layer), layer.buffer.device)
        if stacked.scales is not None:
            return StoredWeights(stacked)
        values = stacked.values if parameter.is_matrix else stacked.values[:, 0]
        return nn.Parameter(values.mT.contiguous() if parameter.is_transposed else values)


def _stacked(
    expert: Callable[[int], Weights], held: Sequence[int], device: torch.device
) -> Weights:
    """Only one expert at a time is held twice. A rank without any reads one for its form."""
    used = {row: number for row, number in enumerate(held) if number != UNUSED}
    first = expert(used.get(0, 0))
    stacks = {
        name: value.new_zeros((len(held), *value.shape[1:]), device=device)
        for name, value in vars(first).items()
        if isinstance(value, Tensor)
    }
    for row, number in used.items():
        weights = expert(number) if row else first
        for name, stack in stacks.items():
            stack[row] = getattr(weights, name)[0]
    return dataclasses.replace(first, **stacks)
