"""Words errors for an engine's user, who has flags and variables but cannot call a buffer."""

from .._errors import (
    AboutArgument,
    Explained,
    HeapTooLarge,
    PeerFailed,
    PeerTimeout,
    TooManyTokens,
)
from ..compat.deep_ep._variables import ROUTE_VARIABLES, in_their_terms
from .engine import Engine


def advise(error: Explained, engine: Engine) -> None:
    """In place, so that its type and its traceback stay."""
    error.args = (_message(error, engine),)


def _message(error: Explained, engine: Engine) -> str:
    match error:
        case PeerTimeout(seconds=float(seconds)):
            return (
                f"{error.problem}; look for the cause in the other ranks' logs, and restart the "
                "server. If a rank was only slow, for instance compiling, raise LL_EP_TIMEOUT from "
                f"{seconds:g}"
            )
        case TooManyTokens(name="num_max_dispatch_tokens_per_rank", tokens=tokens, limit=limit):
            return (
                f"x has {tokens} tokens but {engine.token_limit} is {limit}; {engine.fewer_tokens}"
            )
        case HeapTooLarge():
            return f"{error.problem}; lower {engine.memory_share}"
        case PeerFailed():
            return f"{error.problem}; see the error on that rank"
        case AboutArgument() if message := _about_argument(error, engine):
            return message
        case Explained() if message := in_their_terms(error):
            return message
        case Explained(fix=fix) if fix:  # the engine has misused the buffer
            return f"{error.problem}; restart the server, and report this if it happens again"
    return error.problem


def _about_argument(error: AboutArgument, engine: Engine) -> str | None:
    match error.name:
        case "max_tokens":
            return f"{engine.token_limit}={error.value} {error.reason}; lower it"
        case "num_rdma_bytes":
            return (
                f"the heap that the engine has asked for {error.reason}; unset {ROUTE_VARIABLES}, "
                "or choose the deepep_v2 backend"
            )
        case "on_timeout":
            return f"--enable-fault-tolerance {error.reason}; drop it, or unset {ROUTE_VARIABLES}"
    return None
