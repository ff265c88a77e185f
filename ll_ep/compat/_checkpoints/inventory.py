"""Where each stored tensor goes in the model. One that has no place and may matter is refused."""

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from .._models import MATRICES, experts_in
from .files import Files

# `.weight_scale` of a Linear, or `_scales` of a tensor that holds all experts.
_PART = re.compile(
    r"(.*)\.(weight\w*|qweight|qzeros|scales?|qscale_weight|g_idx)|(.*_proj)_(?:weight_)?(\w+)"
)
# Quantizers make a Linear of each expert's matrices, also where transformers expects one tensor.
_LINEAR_OF_EXPERT = re.compile(r"(.*)\.\d+\.(gate|up|down)_proj\.(weight|bias)")
# With the first a runtime may round activations. Each shape is checked against config.json anyway.
_BESIDE_MATRIX = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$|\.qscale_act$|\.weight_shape$"
)
_HARMLESS = [
    _BESIDE_MATRIX.pattern,
    # With these a runtime may round attention and the KV cache.
    r"\.(q|k|v|kv|prob)_(scale|zero_point)$|\.k_proj\.k_bias$|\.v_proj\.v_bias$",
    # The model computes these from its config.
    r"rotary_emb\.inv_freq$|(^|\.)position_ids$",
    # Multi-token prediction only drafts tokens for the model.
    r"(^|\.)mtp(_layers)?\.",
]
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


class ExpertParameter(NamedTuple):
    """One of a model's, which holds a matrix or a bias of each expert in a layer."""

    name: str
    experts: int
    shape: tuple[int, ...]  # of one expert's: [N, D], or [N]
    is_matrix: bool
    is_transposed: bool  # the model keeps [D, N]
    is_interleaved: bool  # gates and ups take turns


class Source(NamedTuple):
    """A stored matrix of gates, of ups, or of all outputs."""

    stem: str
    is_transposed: bool  # it is stored as [D, N]


class Inventory:
    """A stem is the name that a matrix would have if it were stored unquantized.

    Attributes:
        parts: For each stem that is used, the keys of its tensors by the endings of their names.
        parameters: Those of the experts modules, by their names.
        sources: For each of those names and each expert, its gates at 0 and its ups at 1, or its
            whole matrix. The expert None stands for tensors that hold all.
        others: The stems that transformers loads, and for each the model's tensor that it leads to.
        rearranged: Those of them that transformers splits or joins on the way.
        must_be_zero: Keys that are harmless only then.
    """

    def __init__(self, files: Files, outline: Any, key_mapping: dict[str, str] | None) -> None:
        mapping = get_model_conversion_mapping(outline, key_mapping)
        self._renamings = [each for each in mapping if isinstance(each, conversion.WeightRenaming)]
        self._converters = [e for e in mapping if isinstance(e, conversion.WeightConverter)]
        self._prefix, self._state = outline.base_model_prefix, outline.state_dict()
        self._files, self._model = files, type(outline).__name__
        self._harmless = _harmless_names(files, outline)
        self._stem_of: dict[Any, str] = {}  # for each place in the model that is taken

        self.parts = dict(self._stems())
        self.parameters = {each.name: each for each in _expert_parameters(outline)}
        self.sources: dict[str, dict[int | None, dict[int, Source]]] = {
            name: collections.defaultdict(dict) for name in self.parameters
        }
        self.others: dict[str, Any] = {}
        self.rearranged: set[str] = set()
        self.must_be_zero: list[str] = []
        for stem, keys in self.parts.items():
            if self._place(stem) or self._place_linear(stem):
                self._set_extras_aside(keys)
            else:
                self._leave_out(stem, keys)
        self.parts = {stem: self.parts[stem] for stem in self._stem_of.values()}

    def _stems(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Only quantized values have parts. Any other `.scale`, say, may be a weight of its own."""
        found: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key in self._files.headers:
            stem, part = (key, "weight") if key in self._state else _split(key)
            if found[stem].setdefault(part, key) != key:
                raise self._twice(found[stem][part], key)
        for stem, keys in found.items():
            if all(self._files.headers[key].is_plain_float for key in keys.values()):
                yield from ((key, {"weight": key}) for key in keys.values())
            else:
                yield stem, keys

    def _target(self, stem: str) -> tuple[str, str | None]:
        """Its name in the model, and the pattern of the conversion that leads there."""
        rules = (self._renamings, self._converters, self._prefix, self._state)
        target, pattern = conversion.rename_source_key(stem, *rules)
        return (
            (stem, None) if target not in self._state and stem in self._state else (target, pattern)
        )

    def _place(self, stem: str) -> bool:
        """Notes where it goes, if transformers has a place for it."""
        target, pattern = self._target(stem)
        if target in self.parameters:
            self._place_converted(stem, self.parameters[target], pattern)
        elif target in self._state:
            self._take(stem, stem if pattern else target)  # a conversion may join several
            self.others[stem] = self._state[target]
            if pattern:
                self.rearranged.add(stem)
        return target in self._state

    def _place_converted(self, stem: str, parameter: ExpertParameter, pattern: str | None) -> None:
        """Follows transformers' conversion, which itself would need all experts at once."""
        values = self.parts[stem].get("weight")  # packed ones of other names are never transposed
        is_transposed, expert, piece = parameter.is_transposed, None, 0
        converter: Any = next((c for c in self._converters if pattern in c.source_patterns), None)
        for step in converter.operations if converter else ():
            if isinstance(step, conversion.MergeModulelist) and step.dim == 0:
                expert = int(re.findall(r"\.(\d+)(?=\.)", stem)[-1])
            elif isinstance(step, conversion.Concatenate) and step.dim == 1 and not is_transposed:
                piece = converter.source_patterns.index(pattern)
            elif isinstance(step, conversion.Transpose) and {step.dim0, step.dim1} == {1, 2}:
                stored = self._files.headers[values].shape if values else ()
                fits = stored[:2] == self._state[parameter.name].shape[:2]
                is_transposed ^= not (step.check_dims and fits)
            else:
                raise ValueError(
                    f"transformers applies {type(step).__name__} to {stem} as it loads it, which "
                    "ll_ep does not; pass the model of from_pretrained to shard"
                )
        self._add(parameter, expert, piece, Source(stem, is_transposed and bool(values)))

    def _place_linear(self, stem: str) -> bool:
        if not (found := _LINEAR_OF_EXPERT.fullmatch(stem)):
            return False
        module, matrix, ending = found[1], found[2], "_bias" if found[3] == "bias" else ""
        for whole in ("down",) if matrix == "down" else ("gate_up", matrix):
            target, _ = self._target(f"{module}.{whole}_proj{ending}")
            if target in self.parameters:
                expert, piece = int(stem.split(".")[-3]), int(matrix == "up")
                self._add(self.parameters[target], expert, piece, Source(stem, False))
                return True
        return False

    def _add(
        self, parameter: ExpertParameter, expert: int | None, piece: int, source: Source
    ) -> None:
        if expert is not None and expert >= parameter.experts:
            raise ValueError(
                f"{self._files.folder} has {source.stem}, but config.json says "
                f"{parameter.experts} experts; correct that"
            )
        self._take(source.stem, (parameter.name, expert, piece))
        self.sources[parameter.name][expert][piece] = source

    def _take(self, stem: str, place: Any) -> None:
        if (other := self._stem_of.setdefault(place, stem)) != stem:
            raise self._twice(other, stem)

    def _twice(self, first: str, second: str) -> ValueError:
        return ValueError(
            f"{self._files.folder} has both {first} and {second} for one weight; keep the right one"
        )

    def _set_extras_aside(self, keys: dict[str, str]) -> None:
        """What remains in `keys` is the matrix's format's to use or refuse."""
        values = self._files.headers.get(keys.get("weight_packed") or keys.get("weight", ""))
        takes_zeros = values and values.dtype in (torch.int8, torch.int32)
        for part, key in list(keys.items()):
            if part == "weight_zero_point" and not takes_zeros:
                self.must_be_zero.append(keys.pop(part))
            elif part != "weight" and _BESIDE_MATRIX.search(key):
                del keys[part]

    def _leave_out(self, stem: str, keys: dict[str, str]) -> None:
        if self._harmless.search(self._target(stem)[0]):
            return
        for key in keys.values():
            if self._harmless.search(key):
                continue
            if not key.endswith((".bias", ".weight_zero_point")):
                raise ValueError(
                    f"{self._files.folder} has {key}, for which the {self._model} of its "
                    "config.json has no place; load a checkpoint without it, or correct config.json"
                )
            self.must_be_zero.append(key)  # AutoGPTQ gave every matrix a bias


def _expert_parameters(outline: Any) -> Iterator[ExpertParameter]:
    names = {module: name for name, module in outline.named_modules()}
    for module in experts_in(outline):
        for own, like in module.named_parameters(recurse=False):
            is_transposed = own in MATRICES and module.is_transposed
            experts, *shape = (like.mT if is_transposed else like).shape
            yield ExpertParameter(
                name=f"{names[module]}.{own}",
                experts=experts,
                shape=tuple(shape),
                is_matrix=own in MATRICES,
                is_transposed=is_transposed,
                is_interleaved=not module.is_concatenated,
            )


def _split(key: str) -> tuple[str, str]:
    """Its stem, and which part of that it is."""
    found = _PART.fullmatch(key)
    if not found or found[4] in ("bias", "weight"):
        return key, "weight"
    return (f"{found[1]}.weight", found[2]) if found[1] else (found[3], f"weight_{found[4]}")


def _harmless_names(files: Files, outline: Any) -> re.Pattern[str]:
    """Of tensors that have no place in the model."""
    patterns = [*_HARMLESS, *(outline._keys_to_ignore_on_load_unexpected or [])]
    config = files.json("config.json")
    config = config.get("text_config") or config
    if layers := config.get("num_hidden_layers"):  # those that draft follow the model's own
        drafting = max(config.get(name) or 0 for name in _DRAFT_LAYER_COUNTS)
        patterns += [rf"(^|\.)layers\.{layers + number}\." for number in range(drafting)]
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
