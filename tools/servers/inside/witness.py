"""Logs what ll_ep is asked to do, and which of its kernels run."""

import os
from collections.abc import Callable
from typing import Any

from ll_ep._core import batches, exchange, kernels, shortcuts
from ll_ep._engines.patching import around

SHARES_GPU = "SERVERS_ONE_GPU" in os.environ


def saw(*sightings: str | bool) -> None:
    print(" ".join(f"SAW {each};" for each in sightings if each), flush=True)


def before(owner: type, name: str) -> Callable[[Callable[..., None]], None]:
    """Decorates a function that gets the method's arguments."""

    def install(observer: Callable[..., None]) -> None:
        @around(owner, name)
        def observed(original: Any, *args: Any, **kwargs: Any) -> Any:
            observer(*args, **kwargs)
            return original(*args, **kwargs)

    return install


def _saw_rows(shape: Any, is_fp8: bool) -> None:
    saw(f"hidden {shape.hidden}", "fp8 rows" if is_fp8 else "plain rows")


def watch_ll_ep(is_overlapping: Callable[[], bool]) -> None:
    @before(exchange.Exchange, "dispatch")
    def _(own: Any, request: Any, *schedule: Any) -> None:
        _saw_rows(own.shape, request.spec.format.name == "fp8")

    @before(shortcuts.Shortcuts, "_dispatch")
    def _(own: Any, spec: Any, *rest: Any) -> None:
        _saw_rows(own._shape, spec.format.name == "fp8")

    @before(batches.Batches, "dispatch")
    def _(own: Any, request: Any, *schedule: Any) -> None:
        _saw_rows(own.exchange.shape, request.scales is not None)
        saw("batch", len(request.x) > own.exchange.shape.max_tokens and "several rounds")

    @before(exchange.Exchange, "start_combine")
    def _(own: Any, request: Any, schedule: Any) -> None:
        sums = "node sums" if request.by_node else "local sums"
        saw(request.sums_rows and sums, is_overlapping() and "overlap")

    @around(kernels.Kernels, "__init__")
    def _(original: Any, own: Any, *args: Any) -> None:
        def logged(name: str, launch: Any) -> Any:
            return lambda *arguments: saw(name) or launch(*arguments)

        original(own, *args)
        own.launchers = [{n: logged(n, k) for n, k in each.items()} for each in own.launchers]
