"""The errors for what DeepEP has and the shim lacks."""

from typing import NoReturn


def lacking(name: str, advice: str) -> AttributeError:
    """Of this type, since callers probe for a fork's features with `hasattr`."""
    return AttributeError(f"ll_ep's shim for DeepEP has no {name}; {advice}")


class NotOffered:
    """Stands for an attribute of one of DeepEP's classes that belongs to `feature`."""

    def __init__(self, feature: str) -> None:
        self._feature = feature

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise lacking(f"{owner.__name__}.{self._name}", f"use DeepEP itself for {self._feature}")
