"""Rewords errors for an engine's user, who has flags and variables but cannot call a buffer."""

import re

from .engine import Engine

_RESTART = "restart the server, and report this if it happens again"


def _rewordings(engine: Engine) -> list[tuple[str, str]]:
    """Each pattern that is found is replaced, in this order."""
    limit, fewer = engine.token_limit, engine.fewer_tokens
    return [
        (
            r"\(timeout=(\S+) s\)(.*) If all ranks are alive.*",
            r"(LL_EP_TIMEOUT=\1)\2 Look for the cause in the other ranks' logs, and restart the "
            "server. If a rank was only slow, for instance compiling, raise LL_EP_TIMEOUT",
        ),
        (r"num_max_dispatch_tokens_per_rank=(\d+);.*", rf"{limit} is \1; {fewer}"),
        (r"^max_tokens=(\d+) is out of range; pass", rf"{limit}=\1 is out of range; set"),
        (r"free some memory.*", f"lower {engine.memory_share}"),
        (
            r"do not fit num_rdma_bytes=\d+;.*",
            "do not fit the heap that the engine has asked for; unset LL_EP_ROUTE and "
            "LL_EP_REDUCE, or choose the deepep_v2 backend",
        ),
        (r"^transport is ", "LL_EP_TRANSPORT is "),
        (r"^route is ", "The route, which LL_EP_ROUTE and LL_EP_REDUCE set, is "),
        (r"^transport='(\w+)'", r"LL_EP_TRANSPORT=\1"),
        (r"; Buffer\.local\(.*", ""),
        (
            r'^route="relay" cannot go on without a rank(.*);.*',
            r"Relays cannot go on without a rank\1; unset LL_EP_ROUTE and LL_EP_REDUCE, or drop "
            "--enable-fault-tolerance",
        ),
        (
            r'^route="relay" (needs nodes.*);.*',
            r"The relay route \1; give each host as many ranks, or set LL_EP_ROUTE=direct",
        ),
        (r"(different reduce, .*); pass the same value", r"\1; set the same LL_EP_REDUCE"),
        (
            r"; pass the group that started it, or another transport",
            "; set another LL_EP_TRANSPORT",
        ),
        # What is left of advice for programmers means that the engine has misused the buffer.
        (r";[^;\n]*(\w\(\)|make the buffer).*", f"; {_RESTART}"),
    ]


def reword(error: Exception, engine: Engine) -> None:
    """In place, so that its type and its traceback stay."""
    if len(error.args) == 1 and isinstance(message := error.args[0], str):
        for pattern, replacement in _rewordings(engine):
            message = re.sub(pattern, replacement, message)
        error.args = (message,)
