"""Logs what ll_ep is asked to do, and which of its kernels run."""

import functools
import os
from collections.abc import Callable
from typing import Any

from ll_ep._abi.constants import Merging
from ll_ep._calls import Batch, Combine, Dispatch
from ll_ep._calls.kernels import Kernels

SHARES_GPU = "SERVERS_ONE_GPU" in os.environ


def saw(*sightings: str | bool) -> None:
    print(" ".join(f"SAW {each};" for each in sightings if each), flush=True)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that takes the original method, and then its arguments."""
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def before(owner: type, name: str) -> Callable[[Callable[..., None]], None]:
    """Decorates a function that gets the method's arguments."""

    def install(observer: Callable[..., None]) -> None:
        @around(owner, name)
        def observed(original: Any, *args: Any, **kwargs: Any) -> Any:
            observer(*args, **kwargs)
            return original(*args, **kwargs)

    return install


def watch_ll_ep(is_overlapping: Callable[[], bool]) -> None:
    @before(Dispatch, "send")
    def _(call: Any, schedule: Any) -> None:
        form = call.prepared.form
        is_fp8 = form.scales or form.format.name == "fp8"
        saw(f"hidden {call.exchange.shape.hidden}", "fp8 rows" if is_fp8 else "plain rows")

    @before(Batch, "start")
    def _(batch: Any, *schedule: Any) -> None:
        saw("batch", batch.tokens > batch.exchange.shape.max_tokens and "several rounds")

    @before(Combine, "send")
    def _(call: Any, schedule: Any) -> None:
        sums_rows = call.prepared.merging > Merging.AT_HOME
        saw(sums_rows and f"{call.prepared.options.reduce} sums", is_overlapping() and "overlap")

    @around(Kernels, "__init__")
    def _(original: Any, own: Any, *args: Any) -> None:
        def logged(name: str, launch: Any) -> Any:
            return lambda *arguments: saw(name) or launch(*arguments)

        original(own, *args)
        own.by_name = [{n: logged(n, k) for n, k in each.items()} for each in own.by_name]
