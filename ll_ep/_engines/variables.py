"""The environment variables that stand in for a buffer's arguments inside an engine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .._calls.options import REDUCTIONS
from .._comm.settings import MAX_TIMEOUT, ROUTES
from .._transports import TRANSPORTS

_TRANSPORTS = ["auto", *dict.fromkeys(name for names in TRANSPORTS.values() for name in names)]


@dataclass(frozen=True)
class Variables:
    """None leaves the choice to the engine's flags."""

    transport: str
    timeout: float
    route: str | None
    reduce: str | None

    @classmethod
    def read(cls) -> Self:
        _choice("LL_EP", ["0", "1"])
        route, reduce = _choice("LL_EP_ROUTE", ROUTES), _choice("LL_EP_REDUCE", REDUCTIONS)
        if reduce == "node" and route == "direct":
            raise ValueError(
                "LL_EP_REDUCE=node needs relays, which LL_EP_ROUTE=direct rules out; unset "
                "LL_EP_ROUTE, or set LL_EP_REDUCE=local"
            )
        transport = _choice("LL_EP_TRANSPORT", _TRANSPORTS) or "auto"
        return cls(transport, _timeout(), "relay" if reduce == "node" else route, reduce)


def _choice(name: str, choices: Sequence[str]) -> str | None:
    if (value := os.environ.get(name)) and value not in choices:
        raise ValueError(f"{name}={value} is not supported; set one of {', '.join(choices)}")
    return value or None


def _timeout() -> float:
    text = os.environ.get("LL_EP_TIMEOUT") or "100"
    problem = ValueError(f"LL_EP_TIMEOUT={text} is not supported; set seconds above 0, such as 100")
    try:
        seconds = float(text)
    except ValueError:
        raise problem from None
    if not 0 < seconds <= MAX_TIMEOUT:
        raise problem
    return seconds
