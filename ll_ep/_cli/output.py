"""Errors and progress go to stderr, which leaves stdout to the results."""

import sys
from collections.abc import Callable

from rich.console import Console
from rich.progress import Progress

from .._errors import Error


def guarded(action: Callable[[], int], speaker: str = "ll-ep") -> int:
    """The exit status of `action`, with its errors as messages."""
    try:
        return action()
    except (Error, ValueError, OSError, MemoryError) as error:
        sys.stderr.write(f"{speaker}: error: {error}\n")  # in one piece, as ranks share stderr
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130


def announce(step: str) -> None:
    """Unlike a bar, this also shows in a log or through a launcher."""
    sys.stderr.write(f"ll-ep: {step}\n")


def progress_bar(shown: bool) -> Progress:
    console = Console(stderr=True)
    # A refresh thread would disturb timings on the CPU.
    return Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not (shown and console.is_terminal),
    )
