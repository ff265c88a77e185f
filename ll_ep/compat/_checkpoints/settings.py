"""What a checkpoint says about its quantization, in config.json and in files beside it."""

import inspect
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from ..._errors import Error
from .files import Files
from .known_settings import AUTO_ROUND_PACKINGS, METHODS, ByType, Each, Rules
from .matrices import Block

# The method of each, unless it names one. AutoRound writes the last for any method.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
_EMPTY: tuple[Any, ...] = (None, {}, [])


class Settings(NamedTuple):
    """What the tensors do not tell. Their shapes choose among all modules' bits and blocks."""

    bits: frozenset[int]
    blocks: frozenset[Block]
    packing: str | None  # of a qweight: "awq", "gptq" with its zeros less 1, or "gptq_v2"
    symmetric: bool | None  # of integers. None: it is not said, or not of all modules
    may_reorder: bool  # its channels


class _Source(NamedTuple):
    place: str
    method: Any
    settings: dict[str, Any]


def checked_settings(files: Files) -> Settings:
    """Refuses any setting that is neither understood nor known to be harmless."""
    sources = list(_sources(files))
    for place, method, settings in sources:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(
                f"{place} has quant_method={method!r}; load one of {', '.join(METHODS)}"
            )
        rules: Rules = {name: [_lower(value)] for name, value in _defaults(method).items()}
        _check(settings, rules | METHODS[method], f"{place} has quant_method={method!r} with ")
    schemes = [scheme for source in sources for scheme in _schemes(source.settings)]
    of_qweights = [source for source in sources if source.method in ("awq", "gptq", "auto-round")]
    symmetric = _symmetric(of_qweights, schemes)
    return Settings(
        bits=frozenset(_values(schemes, "bits", "w_bit", "num_bits") or [4]),
        blocks=_blocks(schemes),
        packing=_packing(of_qweights, symmetric) if of_qweights else None,
        symmetric=symmetric,
        may_reorder=any(_values(schemes, "desc_act")),
    )


def _defaults(method: str) -> dict[str, Any]:
    """Of transformers' settings for it. It saves them all, also those that it has just gained."""
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    parameters = inspect.signature(kind.__init__).parameters.values() if kind else []
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _sources(files: Files) -> Iterator[_Source]:
    if not (config := files.json("config.json")):
        raise Error(f"{files.folder} has no config.json; pass the folder of a transformers model")
    method = None
    for owner in (config, config.get("text_config") or {}):
        for name in ("quantization_config", "compression_config"):
            if settings := _dictionary(owner.get(name), f"{name} in config.json"):
                usual = "modelopt" if "quant_algo" in settings else None
                method = settings.get("quant_method", usual)
                yield _Source(str(files.folder / "config.json"), method, settings)
    # A script that dequantizes a checkpoint often copies these files along.
    if method is None and all(each.is_plain_float for each in files.headers.values()):
        return
    for name, usual in _SIDE_FILES.items():
        if settings := files.json(name):
            inner = _dictionary(settings.pop("quantization", None), f"quantization in {name}")
            settings |= inner
            default = method if method and usual != "modelopt" else usual
            yield _Source(str(files.folder / name), settings.get("quant_method", default), settings)


def _dictionary(value: Any, name: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"{name} is {value!r}; load a checkpoint in which it is a dictionary")
    return value or {}


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _check(settings: dict[str, Any], rules: Rules, path: str) -> None:
    for name, value in settings.items():
        rule = rules.get(name)
        if value in _EMPTY:
            continue
        if isinstance(rule, ByType) and isinstance(value, dict):
            rule = rule.integers if _lower(value.get("type")) == "int" else rule.floats
        if isinstance(rule, Each) and isinstance(value, dict):
            for key, own in value.items():
                if isinstance(own, dict):  # any other only selects modules
                    _check(own, rule.rules, f"{path}{name}.{key}.")
        elif isinstance(rule, dict) and isinstance(value, dict):
            _check(value, rule, f"{path}{name}.")
        elif isinstance(rule, list):
            if _lower(value) not in rule:
                raise ValueError(
                    f"{path}{name}={value!r}; load one with {' or '.join(map(repr, rule))}"
                )
        elif not (callable(rule) and rule(_lower(value))):
            raise ValueError(
                f"{path}{name}={reprlib.repr(value)}, which ll_ep does not apply; load a "
                "checkpoint without it, or delete it there if it has no bearing on the weights"
            )


def _agreed(sources: list[_Source], *names: str) -> Any:
    """The value of a setting that has several names or places, or None."""
    stated = {
        _lower(value): f"{name}={value!r} in {source.place}"
        for source in sources
        for name in names
        if (value := source.settings.get(name)) not in _EMPTY
    }
    if len(stated) > 1:
        raise ValueError(
            f"the checkpoint has {' but '.join(stated.values())}; correct the one that is wrong"
        )
    return next(iter(stated), None)


def _schemes(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings of all modules, and then those that some have for themselves."""
    yield settings
    for name in ("dynamic", "extra_config", "quantized_layers", "config_groups"):
        for own in dict(settings.get(name) or {}).values():
            if isinstance(own, dict):
                yield own.get("weights") or own


def _values(schemes: list[dict[str, Any]], *names: str) -> list[Any]:
    return [each[name] for each in schemes for name in names if each.get(name) not in _EMPTY]


def _blocks(schemes: list[dict[str, Any]]) -> frozenset[Block]:
    """Where none is stated, the one that transformers assumes."""
    sizes = _values(schemes, "group_size", "q_group_size", "weight_block_size", "block_structure")
    sizes = [map(int, size.split("x")) if isinstance(size, str) else size for size in sizes]
    groups = [(1, size) for size in sizes if isinstance(size, int)]
    blocks = [(rows, columns) for rows, columns in (s for s in sizes if not isinstance(s, int))]
    groups = groups or [(1, _defaults("gptq")["group_size"])]
    blocks = blocks or [_defaults("fp8")["weight_block_size"]]
    return frozenset(block for block in groups + blocks if block[1] > 0)


def _symmetric(of_qweights: list[_Source], schemes: list[dict[str, Any]]) -> bool | None:
    if not of_qweights:
        integers = [each for each in schemes if _lower(each.get("type")) == "int"]
        flags = {each.get("symmetric") is not False for each in integers}
    else:
        is_awq = of_qweights[0].method == "awq"
        flags = {
            _agreed(of_qweights, "zero_point") is False if is_awq else _agreed(of_qweights, "sym")
        }
        of_modules = [each for each in schemes if all(each is not s.settings for s in of_qweights)]
        flags.update(_values(of_modules, "sym"))
    return flags.pop() if len(flags) == 1 else None


def _packing(sources: list[_Source], symmetric: bool | None) -> str | None:
    method = _agreed(sources, "quant_method") or sources[0].method
    if method == "auto-round":
        return AUTO_ROUND_PACKINGS[_agreed(sources, "packing_format") or "auto_round:gptq"]
    if method == "awq" or symmetric:  # a symmetric zero is known without its format
        return method
    return _agreed(sources, "format", "checkpoint_format") or "gptq"
