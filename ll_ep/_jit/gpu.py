"""What the GPU runtimes take from PyTorch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .base import Runtime


def torch_stream(device: torch.device, stream: int) -> torch.cuda.Stream:
    if stream == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(stream, device)


class GpuRuntime(Runtime):
    polls = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._index = device.index

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def using(self, stream: int) -> AbstractContextManager[Any]:
        if stream == self.stream():
            return nullcontext()
        return torch.cuda.stream(torch_stream(self.device, stream))

    def keep(self, tensors: Sequence[torch.Tensor | None], stream: int) -> None:
        user = torch_stream(self.device, stream)
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(user)
