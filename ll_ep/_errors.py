"""The library's exceptions. Their defaults let them be pickled from one process to another.

An error keeps its facts as fields. So a caller whose users cannot reach a buffer, such as an
engine's plug-in, can word advice that they can follow.
"""

from collections.abc import Sequence
from typing import Any, Self


class Explained(Exception):
    """`problem` says what is wrong. `fix` is advice that only a programmer can follow."""

    def __init__(self, problem: str = "", fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class Error(Explained, RuntimeError):
    """The base of all errors other than bad arguments."""


class PeerTimeout(Error):
    """The peers in `ranks` did not answer in time during `phase`: "dispatch" or "combine"."""

    seconds: float | None = None  # the timeout, unless the network gave up first

    def __init__(
        self, problem: str, ranks: Sequence[int] = (), phase: str = "", fix: str = ""
    ) -> None:
        super().__init__(problem, fix)
        self.ranks = list(ranks)
        self.phase = phase


class RoutingError(Error):
    """`token` was routed to `expert`, which does not exist."""

    def __init__(self, problem: str, token: int = -1, expert: int = -1) -> None:
        super().__init__(problem)
        self.token = token
        self.expert = expert


class ConfigMismatch(Error):
    """Ranks gave different values for the argument named by `field`."""

    def __init__(self, problem: str, field: str = "", fix: str = "") -> None:
        super().__init__(problem, fix)
        self.field = field


class PeerFailed(Error):
    """Another rank has raised during set-up."""


class HeapTooLarge(Error):
    @classmethod
    def of(cls, nbytes: int, device: object, cause: object) -> Self:
        problem = f"cannot allocate a heap of {nbytes / 1e6:.0f} MB on {device} ({cause})"
        return cls(problem, fix="free some memory or lower max_tokens")


class AboutArgument(Explained):
    """The argument `name` cannot be `value`. `reason` goes on from there: "is out of range"."""

    name: str
    value: Any
    reason: str

    @classmethod
    def of(cls, name: str, value: Any, reason: str, fix: str = "") -> Self:
        error = cls(f"{name}={value!r} {reason}", fix)
        error.name, error.value, error.reason = name, value, reason
        return error


class BadArgument(AboutArgument, ValueError):
    pass


class UnusableTransport(AboutArgument, Error):
    pass


class TooManyTokens(Explained, ValueError):
    """A call has `tokens`, which is more than the argument `name` allows."""

    tokens: int
    name: str
    limit: int

    @classmethod
    def of(
        cls, tokens: int, name: str, limit: int, otherwise: str = "or raise that on every rank"
    ) -> Self:
        problem = f"x has {tokens} tokens but {name}={limit}"
        error = cls(problem, fix=f"dispatch fewer at a time, {otherwise}")
        error.tokens, error.name, error.limit = tokens, name, limit
        return error


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
