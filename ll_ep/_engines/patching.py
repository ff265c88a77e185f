"""Replaces parts of an engine, of whatever version, after checking that each is there.

A path names a part as "module:attribute", or "module:Class.attribute".
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._errors import Error
from .engine import Engine

_EVERYTHING = ""  # the feature that all others need


class Missing(Exception):
    """Its message names what the engine lacks."""


class Patches:
    """A part that is missing rules out the feature that needs it, such as one backend."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.gaps: dict[str, list[str]] = {}  # by feature

    def apply(self, *steps: Callable[[], None], feature: str = _EVERYTHING) -> None:
        for step in steps:
            try:
                step()
            except Missing as part:
                self.gaps.setdefault(feature, []).append(str(part))

    def require(self, feature: str) -> None:
        if feature in self.gaps:
            self._refuse([feature], f" for {feature}" if feature else "")

    def require_one_of(self, backends: Collection[str]) -> None:
        self.require(_EVERYTHING)
        if self.gaps.keys() >= set(backends):
            self._refuse(backends, "")

    def _refuse(self, features: Collection[str], purpose: str) -> None:
        engine = self._engine
        parts = dict.fromkeys(part for feature in features for part in self.gaps[feature])
        raise Error(
            f"ll_ep cannot patch {engine.title} {engine.version()}{purpose}, as that lacks "
            f"{', and '.join(parts)}; install {engine.title} {engine.tested}, or unset LL_EP and "
            "try PYTHONPATH=$(ll-ep shim), which patches nothing"
        )


def find(path: str) -> Any:
    try:
        pkgutil.resolve_name(f"{path.partition(':')[0]}:")
    except (ImportError, AttributeError) as error:  # such as for a name that the shim lacks
        raise Missing(f"{_dotted(path)} ({error})") from None
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        raise Missing(_dotted(path)) from None


def require_fields(path: str, *names: str) -> None:
    """For what a patch reads from the instances of a class, which do not exist yet."""
    kind = find(path)
    known = {*dir(kind), *_names_in(kind)}
    if absent := [f"{_dotted(path)}.{name}" for name in names if name not in known]:
        raise Missing(", ".join(absent))


def replace(path: str, value: Any) -> None:
    find(path)
    setattr(*_place_of(path), value)


def around(path: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that is called in the original's place.

    Its first argument makes the original call. It gets the others from that call by their names,
    so an engine is free to add parameters, to move them, and to pass them by keyword.
    """
    original, (owner, name) = find(path), _place_of(path)
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)

    def install(wrapper: Callable[..., Any]) -> None:
        _, *names = inspect.signature(wrapper).parameters
        pickers = [_picker(path, original, each) for each in names]

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            picked = [pick(args, kwargs) for pick in pickers]
            return wrapper(functools.partial(original, *args, **kwargs), *picked)

        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)

    return install


def _picker(path: str, function: Any, name: str) -> Callable[[Any, Any], Any]:
    """Finds one argument of a call. `Signature.bind` would take microseconds in each layer."""
    parameters = inspect.signature(function).parameters
    if (wanted := parameters.get(name)) is None:
        raise Missing(f"the parameter {name} of {_dotted(path)}")
    if wanted.kind is wanted.KEYWORD_ONLY:
        return lambda args, kwargs: kwargs.get(name, wanted.default)
    place = list(parameters).index(name)
    return lambda args, kwargs: (
        args[place] if place < len(args) else kwargs.get(name, wanted.default)
    )


def _names_in(kind: type) -> Iterator[str]:
    """The fields that a class declares, and the attributes that its methods mention."""
    for base in kind.__mro__:
        yield from inspect.get_annotations(base)
        for method in filter(inspect.isfunction, vars(base).values()):
            yield from inspect.unwrap(method).__code__.co_names


def _place_of(path: str) -> tuple[Any, str]:
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    return find(f"{module}:{owner}"), name


def _dotted(path: str) -> str:
    return path.replace(":", ".").rstrip(".")
