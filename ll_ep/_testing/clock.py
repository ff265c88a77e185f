"""Kernels that use the device's clock: to hold a stream up, and to note the time."""

from typing import Any

import torch

from .._abi.constants import DISPATCH
from .._abi.structs import Delay, ReadClock
from .._buffer import Buffer


def _launch(buffer: Buffer, name: str, arguments: Any) -> None:
    kernels = buffer._open().kernels
    kernels.by_name[DISPATCH][name](1, 1, kernels.runtime.stream(), False, arguments)


def delay(buffer: Buffer, nanoseconds: torch.Tensor) -> None:
    """Holds the current stream up for the int32 that the tensor holds when that runs."""
    _launch(buffer, "delay", Delay(nanoseconds.data_ptr()))


def read_clock(buffer: Buffer, nanoseconds: torch.Tensor) -> None:
    """Stores the time in an int64, once the current stream has come this far."""
    _launch(buffer, "read_clock", ReadClock(nanoseconds.data_ptr()))
