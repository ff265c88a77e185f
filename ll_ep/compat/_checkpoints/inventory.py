"""Where each stored tensor goes in the model. One that has no place and may matter is refused."""

import collections
import dataclasses
import re
from typing import Any

from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from .files import Files

_STACKING = (conversion.MergeModulelist, conversion.Concatenate)
# `.weight_scale` of a Linear, or `_scales` of a tensor that holds all experts.
_PART = re.compile(r"(.*)\.(weight\w*|qweight|qzeros|scales|g_idx)|(.*_proj)_(\w+)")
# With the first a runtime may round activations. Each shape is checked against config.json anyway.
_BESIDE_MATRIX = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$|\.weight_shape$"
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


@dataclasses.dataclass
class Sources:
    """The stored matrices that make up one parameter of an experts module."""

    fused: str | None = None  # it holds all experts
    separate: dict[int, dict[int, str]] = dataclasses.field(default_factory=dict)  # gate first


class Inventory:
    """A stem is the name that a matrix would have if it were stored unquantized.

    Attributes:
        parts: For each stem that is used, the keys of its tensors by the endings of their names.
        experts: By the parameters of the experts modules.
        others: The stems that transformers loads, and for each a like tensor of the model, unless
            it is rearranged on the way.
        must_be_zero: Keys that are harmless only then.
    """

    def __init__(self, files: Files, outline: Any, of_experts: list[str]) -> None:
        mapping = get_model_conversion_mapping(outline)
        self._renamings = [each for each in mapping if isinstance(each, conversion.WeightRenaming)]
        self._converters = [e for e in mapping if isinstance(e, conversion.WeightConverter)]
        self._prefix, self._state = outline.base_model_prefix, outline.state_dict()
        self._folder, self._model = files.folder, type(outline).__name__
        self._harmless = _harmless_names(files, outline)
        self._stem_of: dict[Any, str] = {}  # for each place in the model that is taken

        self.parts: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.experts = {target: Sources() for target in of_experts}
        self.others: dict[str, Any] = {}
        self.must_be_zero: list[str] = []
        for key in files.headers:
            stem, part = (key, "weight") if key in self._state else _split(key)
            self.parts[stem][part] = key
        for stem, keys in list(self.parts.items()):
            if self._place(stem):
                self._set_extras_aside(keys)
            else:
                self._leave_out(stem, keys)
        self.parts = {stem: self.parts[stem] for stem in self._stem_of.values()}

    def _target(self, stem: str) -> tuple[str, str | None]:
        """Its name in the model, and the pattern of the conversion that leads there."""
        if stem in self.experts:  # saved under the model's own names
            return stem, None
        rules = (self._renamings, self._converters, self._prefix, self._state)
        target, pattern = conversion.rename_source_key(stem, *rules)
        return (
            (stem, None) if target not in self._state and stem in self._state else (target, pattern)
        )

    def _place(self, stem: str) -> bool:
        """Notes where it goes, if the model has a place for it."""
        target, pattern = self._target(stem)
        if target not in self._state:
            return False
        if target not in self.experts:
            self._take(stem, stem if pattern else target)  # a conversion may join several
            self.others[stem] = None if pattern else self._state[target]
        elif pattern is None:
            self._take(stem, target)
            self.experts[target].fused = stem
        else:
            self._place_expert(stem, target, pattern)
        return True

    def _place_expert(self, stem: str, target: str, pattern: str) -> None:
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        if "*" not in pattern or not all(isinstance(op, _STACKING) for op in converter.operations):
            raise ValueError(
                f"{stem} is rearranged as it is loaded; pass the model of from_pretrained to shard"
            )
        expert, count = int(re.findall(r"\.(\d+)(?=\.)", stem)[-1]), len(self._state[target])
        if expert >= count:
            raise ValueError(
                f"{self._folder} has {stem}, but config.json says {count} experts; correct that"
            )
        piece = converter.source_patterns.index(pattern)
        self._take(stem, (target, expert, piece))
        self.experts[target].separate.setdefault(expert, {})[piece] = stem

    def _take(self, stem: str, place: Any) -> None:
        if (other := self._stem_of.setdefault(place, stem)) != stem:
            raise ValueError(
                f"{self._folder} has both {other} and {stem} for one weight; keep the right one"
            )

    def _set_extras_aside(self, keys: dict[str, str]) -> None:
        """What remains in `keys` is the matrix's format's to use or refuse."""
        for part, key in list(keys.items()):
            if part == "weight_zero_point":
                self.must_be_zero.append(keys.pop(part))
            elif part != "weight" and _BESIDE_MATRIX.search(key):
                del keys[part]

    def _leave_out(self, stem: str, keys: dict[str, str]) -> None:
        if self._harmless.search(self._target(stem)[0]):
            return
        for key in keys.values():
            if self._harmless.search(key):
                continue
            if not key.endswith(".bias"):
                raise ValueError(
                    f"{self._folder} has {key}, for which the {self._model} of its config.json has "
                    "no place; load a checkpoint without it, or correct config.json"
                )
            self.must_be_zero.append(key)  # AutoGPTQ gave every matrix a bias


def _split(key: str) -> tuple[str, str]:
    """Its stem, and which part of that it is."""
    found = _PART.fullmatch(key)
    if not found or found[4] == "bias":
        return key, "weight"
    return (f"{found[1]}.weight", found[2]) if found[1] else (found[3], f"weight_{found[4]}")


def _harmless_names(files: Files, outline: Any) -> re.Pattern[str]:
    """Of tensors that have no place in the model."""
    patterns = [*_HARMLESS, *(outline._keys_to_ignore_on_load_unexpected or [])]
    config = files.json("config.json")
    if layers := config.get("num_hidden_layers"):  # those that draft follow the model's own
        drafting = max(config.get(name) or 0 for name in _DRAFT_LAYER_COUNTS)
        patterns += [rf"(^|\.)layers\.{layers + number}\." for number in range(drafting)]
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
