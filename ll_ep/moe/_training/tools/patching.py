"""Wraps functions of other libraries, without importing those for a program that only decodes."""

import contextlib
import functools
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_WAITING: dict[str, list[Callable[[ModuleType], None]]] = {}  # by the name of a module


def around(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper(original, ...)` in the place of a function or method, once it is imported."""
    when_imported(module, functools.partial(_patch, path, wrapper))


def when_imported(module: str, patch: Callable[[ModuleType], None]) -> None:
    if loaded := sys.modules.get(module):
        patch(loaded)
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _WAITING.setdefault(module, []).append(patch)


def _patch(path: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    *classes, name = path.split(".")
    try:
        owner = functools.reduce(getattr, classes, module)
        original = getattr(owner, name)
    except AttributeError:  # no error, since that would also stop a program that never calls it
        warnings.warn(
            f"this version of {module.__name__} has no {path}, so ll_ep cannot make it right "
            "for sharded experts; check what it saves, or install an earlier version",
            stacklevel=1,
        )
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


class _Finder:
    """Python has no other way to learn of an import."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name in _WAITING and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in _WAITING.get(module.__name__, ()):
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


@contextlib.contextmanager
def overridden(instance: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method for a while."""
    attributes = vars(instance)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)
