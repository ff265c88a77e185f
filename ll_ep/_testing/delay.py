"""A kernel that holds a stream up."""

import torch

from .._abi.constants import DISPATCH
from .._abi.structs import Delay
from .._buffer import Buffer


def delay(buffer: Buffer, nanoseconds: torch.Tensor) -> None:
    """Holds the current stream up for the int32 that the tensor holds when that runs."""
    kernels = buffer._open().kernels
    launch = kernels.launchers[DISPATCH]["delay"]
    launch(1, 1, kernels.runtime.stream(), False, Delay(nanoseconds.data_ptr()))
