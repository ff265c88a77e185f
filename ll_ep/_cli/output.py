"""What the commands print. Errors and progress go to stderr, which leaves stdout to the results.

Messages quote paths, variables and the contents of files, which must not steer the terminal.
"""

import os
import shlex
import string
import sys
from collections.abc import Callable

from rich.console import Console
from rich.progress import Progress

from .._errors import Error

_PLAIN = (string.ascii_letters + string.digits + " /._-").encode()


def as_text(message: str) -> str:
    """Spells out what is not printable. Further lines are indented, so none passes for a result."""
    spelt = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    return "".join(spelt).replace("\n", "\n    ")


def for_shell(path: os.PathLike[str]) -> str:
    """One word of a command that the user may paste."""
    if (text := os.fspath(path)).isprintable():
        return shlex.quote(text)
    spelt = (chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"$'{''.join(spelt)}'"


def say(*lines: str) -> None:
    print(*map(as_text, lines), sep="\n", flush=True)


def announce(message: str, speaker: str = "ll-ep") -> None:
    """Unlike a bar, this also shows in a log or through a launcher."""
    sys.stderr.write(f"{speaker}: {as_text(message)}\n")  # in one piece, as ranks share stderr


def guarded(action: Callable[[], int], speaker: str = "ll-ep") -> int:
    """The exit status of `action`, with its errors as messages."""
    try:
        return action()
    except (Error, ValueError, OSError, MemoryError) as error:
        announce(f"error: {error}", speaker)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130


def progress_bar(shown: bool) -> Progress:
    console = Console(stderr=True)
    # A refresh thread would disturb timings on the CPU.
    return Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not (shown and console.is_terminal),
    )
