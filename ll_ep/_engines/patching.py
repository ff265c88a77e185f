"""Replaces parts of an engine, and fails if one is not where this version should have it."""

import functools
from collections.abc import Callable
from typing import Any

from .._errors import Error


def replace(owner: Any, name: str, value: Any) -> None:
    _original(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that takes the original, and then the original's arguments."""
    original = _original(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Error(
            f"this build of the engine has no {owner.__name__}.{name} for ll_ep to patch; install "
            "a release, or unset LL_EP and try PYTHONPATH=$(ll-ep shim), which patches nothing"
        )
    return getattr(owner, name)
