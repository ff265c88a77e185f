"""The CPU runtime: the system's C++ compiler, and ctypes."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
from pathlib import Path
from typing import Any

import torch

from .._errors import Error
from . import cache, dump
from .base import Kernel, Program, Runtime, compile_with

# Symbols are hidden because the loader would merge the static data of two shapes' libraries.
# -O2 would take a third longer to compile, and only the tree's sums would run faster for it.
_FLAGS = (
    "-std=c++17 -O1 -ftree-vectorize -march=native -fPIC -shared -pthread -fno-strict-aliasing "
    "-fvisibility=hidden -ffp-contract=off -fno-trapping-math"
)


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise Error(
        f"the CPU kernels need a C++ compiler, and {chosen[0] if chosen else 'c++'} was not found; "
        "install one (apt-get install g++) or name it in CXX"
    )


@functools.cache
def _processor() -> str:
    """What -march=native depends on: hosts that share a cache may differ in it."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {features} {platform.libc_ver()}"


def build(program: Program, directory: Path | None = None) -> Path:
    config = program.config("cpu")

    def compile_(*flags: str) -> bytes:
        return compile_with([*compiler(), *_FLAGS.split(), *flags], program, config)

    dump.write("cpu", config, lambda: {"kernels.s": compile_("-S")})
    inputs = [_processor(), os.environ.get("CXX", ""), _FLAGS, config, *program.sources()]
    return cache.fetch(inputs, ".cpu.so", compile_, directory)


class CpuRuntime(Runtime):
    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(device)
        # The kernels release the interpreter lock themselves, and retake it to notice Ctrl-C.
        self.library = ctypes.PyDLL(str(build(program)))

    def kernel(self, name: str, me: Any) -> Kernel:
        function: Any = self.library[name]
        function.restype = None

        def launch(blocks: int, threads: int, stream: int, alone: bool, arguments: Any) -> None:
            function(ctypes.byref(me), ctypes.byref(arguments), blocks)

        return launch
