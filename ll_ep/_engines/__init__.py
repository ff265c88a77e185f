"""The plug-ins through which LL_EP=1 makes an engine use ll_ep under DeepEP's flags."""

import importlib

from .engine import ENGINES, Engine

__all__ = ["ENGINES", "Engine", "take_over"]


def take_over(package: str) -> dict[str, list[str]]:
    """Returns the features that this engine cannot be used with, and what it lacks for each."""
    engine = ENGINES[package]
    engine.require_loadable()
    importlib.import_module(f"{__name__}.deep_ep").serve(engine)
    return importlib.import_module(f"{__name__}.{package}").patch().gaps
