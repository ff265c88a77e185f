"""Runtimes compile the kernels for one kind of device, and launch them."""

import torch

from .._devices import platform_of
from .base import Kernel, Program, Runtime
from .cpu import CpuRuntime
from .hip import HipRuntime

__all__ = ["Kernel", "Program", "Runtime", "load", "require_cuda"]


def load(program: Program, device: torch.device) -> Runtime:
    platform = platform_of(device)
    if platform != "cuda":
        return (HipRuntime if platform == "hip" else CpuRuntime)(program, device)
    from .cuda import CudaRuntime  # needs the cuda extra

    return CudaRuntime(program, device)


def require_cuda() -> None:
    """Raises an error that says what to install, unless kernels can be compiled for CUDA."""
    from . import nvrtc

    nvrtc.version()
