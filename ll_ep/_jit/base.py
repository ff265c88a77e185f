"""What all runtimes have in common: the program, and the way to run it."""

import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._abi.config import config_header
from .._abi.formats import PLAIN, Format, compiled_formats
from .._abi.layout import HeapLayout
from .._abi.structs import Rank
from .._errors import Error

_PACKAGE = Path(__file__).parent.parent
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# kernel(blocks, threads, stream, alone, arguments). `alone`: it may fill the whole device.
Kernel = Callable[[int, int, int, bool, Any], None]


@dataclass(frozen=True)
class Program:
    """The kernels for one layout, with the named file of csrc/transport to reach unmapped peers."""

    layout: HeapLayout
    puts: str = "copy"
    csrc: Path = CSRC
    formats: tuple[Format, ...] = field(default_factory=compiled_formats)

    def __post_init__(self) -> None:
        if not self.layout.quantizes:
            object.__setattr__(self, "formats", (PLAIN,))

    @property
    def library(self) -> str:
        """The transport that gets compiled in: none is needed if every peer is mapped."""
        return self.puts if self.layout.topology.has_put_peers else "copy"

    def config(self, platform: str) -> str:
        return config_header(self.layout, self.formats, platform, self.library)

    def sources(self) -> list[str]:
        return sources_in(self.csrc)


def sources_in(csrc: Path) -> list[str]:
    files = sorted([*csrc.rglob("*.h"), *csrc.rglob("*.cpp")])
    return [file.read_text("utf-8") for file in files]


def compile_with(compiler: list[str], program: Program, config: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.h").write_text(config)
        binary, source = Path(folder, "kernels"), program.csrc / "kernels.cpp"
        command = [*compiler, f"-I{folder}", f"-I{program.csrc}", str(source), "-o", str(binary)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise Error(f"{shlex.join(command)} failed:\n{result.stderr}")
        return binary.read_bytes()


class Runtime(ABC):
    """A loaded program. The defaults suit a device that runs each launch before returning."""

    processors = 1  # blocks that make progress at once
    wave = 32  # threads that run in step
    polls = False  # awaiting rows by their data is faster here than awaiting a counter
    module = 0  # the driver's handle of the loaded code

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def kernel(self, name: str, me: Rank) -> Kernel:
        """A launcher for one thread at a time. Each launch passes `me` before its own arguments."""

    def stream(self) -> int:
        return 0

    def using(self, stream: int) -> AbstractContextManager[Any]:
        """Makes a stream the current one."""
        return nullcontext()

    def capture(self, stream: int) -> int:
        """Identifies the graph capture that a stream is part of. 0 if there is none."""
        return 0

    def branch(self, stream: int, count: int, least: int) -> AbstractContextManager[int]:
        """In a capture, gives a stream whose launches take their place in `stream`. The graph may
        leave them out if the 32-bit count at that address is below `least`."""
        return nullcontext(stream)

    def new_event(self) -> Any:
        return 0

    def mark(self, event: Any, stream: int) -> None:  # noqa: B027
        """Lets `follow` wait for what `stream` now holds."""

    def follow(self, event: Any, stream: int) -> None:  # noqa: B027
        """Orders `stream` after the last `mark` of the same event."""

    def keep(self, tensors: Sequence[torch.Tensor | None], stream: int) -> None:  # noqa: B027
        """Keeps the memory of tensors from another stream until `stream` has used it."""

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """A test of whether the graph that `stream` is capturing can still be replayed."""
        return lambda: False

    def unload(self) -> None:  # noqa: B027
        pass
