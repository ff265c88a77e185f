"""The library's exceptions. Their defaults let them be pickled from one process to another."""

from collections.abc import Sequence


class Error(RuntimeError):
    """The base of all errors other than bad arguments."""


class PeerTimeout(Error):
    """The peers in `ranks` did not answer in time during `phase`: "dispatch" or "combine"."""

    def __init__(self, message: str, ranks: Sequence[int] = (), phase: str = "") -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.phase = phase


class RoutingError(Error):
    """`token` was routed to `expert`, which does not exist."""

    def __init__(self, message: str, token: int = -1, expert: int = -1) -> None:
        super().__init__(message)
        self.token = token
        self.expert = expert


class ConfigMismatch(Error):
    """Ranks gave different values for the argument named by `field`."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def heap_does_not_fit(nbytes: int, device: object, cause: object) -> Error:
    return Error(
        f"cannot allocate a heap of {nbytes / 1e6:.0f} MB on {device} ({cause}); "
        "free some memory or lower max_tokens"
    )
