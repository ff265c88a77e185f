"""The plug-ins through which LL_EP=1 makes an engine use ll_ep under DeepEP's flags."""

import importlib

from .engine import ENGINES, Engine

__all__ = ["ENGINES", "Engine", "take_over"]


def take_over(package: str) -> None:
    """The other modules here import the engine, so each is loaded only when it is needed."""
    engine = ENGINES[package]
    engine.require_known()
    importlib.import_module(f"{__name__}.deep_ep").serve(engine)
    importlib.import_module(f"{__name__}.{package}").patch()
