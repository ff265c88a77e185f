"""The environment variables that set a buffer up for a user who cannot edit its caller."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..._calls.options import REDUCTIONS
from ..._comm.settings import MAX_TIMEOUT, ROUTES
from ..._errors import AboutArgument, ConfigMismatch, Explained
from ..._transports import TRANSPORTS

ROUTE_VARIABLES = "LL_EP_ROUTE and LL_EP_REDUCE"
_BY_FIELD = {"transport": "LL_EP_TRANSPORT", "route": ROUTE_VARIABLES, "reduce": "LL_EP_REDUCE"}
_TRANSPORTS = ["auto", *dict.fromkeys(name for names in TRANSPORTS.values() for name in names)]


@dataclass(frozen=True)
class Variables:
    """None leaves the choice to DeepEP's arguments."""

    transport: str
    timeout: float | None
    route: str | None
    reduce: str | None

    @classmethod
    def read(cls) -> Self:
        route, reduce = choice("LL_EP_ROUTE", ROUTES), choice("LL_EP_REDUCE", REDUCTIONS)
        transport = choice("LL_EP_TRANSPORT", _TRANSPORTS) or "auto"
        return cls(transport, _timeout(), route, reduce)


def choice(name: str, choices: Sequence[str]) -> str | None:
    if (value := os.environ.get(name)) and value not in choices:
        raise ValueError(f"{name}={value} is not supported; set one of {', '.join(choices)}")
    return value or None


def _timeout() -> float | None:
    if not (text := os.environ.get("LL_EP_TIMEOUT")):
        return None
    problem = ValueError(f"LL_EP_TIMEOUT={text} is not supported; set seconds above 0, such as 100")
    try:
        seconds = float(text)
    except ValueError:
        raise problem from None
    if not 0 < seconds <= MAX_TIMEOUT:
        raise problem
    return seconds


def in_their_terms(error: Explained) -> str | None:
    """The message of an error that a variable can put right. None for any other."""
    match error:
        case ConfigMismatch(field=field) if field in _BY_FIELD:
            return f"{error.problem}; set the same {_BY_FIELD[field]} on every rank"
        case AboutArgument(name="transport"):
            return f"LL_EP_TRANSPORT={error.value} {error.reason}; set another, or unset it"
        case AboutArgument(name="on_timeout"):
            return f"enable_shrink=True {error.reason}; unset {ROUTE_VARIABLES}"
        case AboutArgument(name="route"):
            return (
                f"the {error.value} route {error.reason}; give each host as many ranks, or set "
                "LL_EP_ROUTE=direct"
            )
    return None
