"""What a checkpoint says about its quantization, in config.json and in files beside it."""

import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._errors import Error
from .files import Files
from .known_settings import METHODS, Each, Rules

# The method of each, unless it names one. AutoRound writes the last for any method.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}


class Integers(NamedTuple):
    """What the tensors of AWQ and GPTQ do not tell. Those of other methods tell everything."""

    method: str
    group_sizes: frozenset[int]  # of any module; -1 stands for all channels
    symmetric: bool | None  # None: it is not said, or not of all modules
    zeros_less_one: bool  # GPTQ's first format stores them so
    may_reorder: bool  # its channels


class _Source(NamedTuple):
    place: str
    method: Any
    settings: dict[str, Any]


def checked_settings(files: Files) -> Integers | None:
    """Refuses any setting that is neither understood nor known to be harmless."""
    sources = list(_sources(files))
    for place, method, settings in sources:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(
                f"{place} has quant_method={method!r}; load one of {', '.join(METHODS)}"
            )
        _check(settings, METHODS[method], f"{place} has quant_method={method!r} with ")
    integers = [source for source in sources if source.method in ("awq", "gptq")]
    return _integers(integers) if integers else None


def _sources(files: Files) -> Iterator[_Source]:
    if not (config := files.json("config.json")):
        raise Error(f"{files.folder} has no config.json; pass the folder of a transformers model")
    method = None
    for owner in (config, config.get("text_config") or {}):
        for name in ("quantization_config", "compression_config"):
            if settings := _dictionary(owner.get(name), f"{name} in config.json"):
                method = settings.get("quant_method")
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
        if value in (None, {}, []):
            continue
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
        if (value := source.settings.get(name)) not in (None, {}, [])
    }
    if len(stated) > 1:
        raise ValueError(
            f"the checkpoint has {' but '.join(stated.values())}; correct the one that is wrong"
        )
    return next(iter(stated), None)


def _integers(sources: list[_Source]) -> Integers:
    method = _agreed(sources, "quant_method") or sources[0].method
    of_modules = [
        own
        for source in sources
        for own in dict(source.settings.get("dynamic") or {}).values()
        if isinstance(own, dict)
    ]
    everything = [source.settings for source in sources] + of_modules
    sizes = (each.get(name) for each in everything for name in ("group_size", "q_group_size"))
    if method == "gptq":
        symmetric = _agreed(sources, "sym")
    else:
        symmetric = _agreed(sources, "zero_point") is False
    if any(own.get("sym", symmetric) != symmetric for own in of_modules):
        symmetric = None
    # A symmetric zero is known without its format.
    layout = None if symmetric else _agreed(sources, "format", "checkpoint_format")
    return Integers(
        method=method,
        group_sizes=frozenset(filter(None, sizes)),
        symmetric=symmetric,
        zeros_less_one=method == "gptq" and layout != "gptq_v2",
        may_reorder=any(each.get("desc_act") for each in everything),
    )
