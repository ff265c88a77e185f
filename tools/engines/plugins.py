"""Applies a plug-in to an engine's real modules."""

import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch.distributed as dist
import trials
from wheels import is_real

import ll_ep
from ll_ep import _engines
from ll_ep._calls import Combine, Dispatch


def take_over(package: str) -> None:
    """A stand-in has any name, so each part that the plug-in finds must be the engine's own."""
    resolve, found = pkgutil.resolve_name, set()

    def checked(path: str) -> Any:
        part = resolve(path)
        if not is_real(resolve(path.partition(":")[0]), part):
            raise SystemExit(f"the plug-in has patched a stand-in for {path}; add it to REAL")
        if not path.endswith(":"):  # a whole module
            found.add(path)
        return part

    with mock.patch.object(pkgutil, "resolve_name", checked):
        if gaps := _engines.take_over(package):
            raise SystemExit(f"the plug-in misses {gaps}")
    trials.report(f"the plug-in finds all {len(found)} parts that it needs")


def require_error(name: str, words: str, step: Callable[[], Any]) -> None:
    try:
        step()
    except ll_ep.Error as error:
        if words not in str(error):
            raise
    else:
        raise SystemExit(f"{name}: rank {dist.get_rank()} has raised no error")
    trials.report(f"{name}: refused")


def require_halves(name: str, wanted: tuple[bool, bool], step: Callable[[], Any]) -> None:
    """`wanted` says whether the step's dispatches, and its combines, leave their receives."""
    with (
        mock.patch.object(Dispatch, "send", autospec=True, side_effect=Dispatch.send) as dispatch,
        mock.patch.object(Combine, "send", autospec=True, side_effect=Combine.send) as combine,
    ):
        step()
    seen = [{call.args[1].deferred for call in send.call_args_list} for send in (dispatch, combine)]
    if seen != [{each} for each in wanted]:
        raise SystemExit(f"{name}: the calls are in halves {seen}, and not {wanted}")
