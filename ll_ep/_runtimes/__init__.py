"""Runtimes compile the kernels for one kind of device, and launch them."""

import torch

from .base import Kernel, Program, Runtime, Values
from .cpu import CpuRuntime

__all__ = ["Kernel", "Program", "Runtime", "Values", "load", "require_cuda"]


def load(program: Program, device: torch.device) -> Runtime:
    if device.type == "cpu":
        return CpuRuntime(program, device)
    from .cuda import CudaRuntime  # needs the cuda extra

    return CudaRuntime(program, device)


def require_cuda() -> None:
    """Raises an error that says what to install, unless kernels can be compiled for a GPU."""
    from . import nvrtc

    nvrtc.version()
