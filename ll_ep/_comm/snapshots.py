"""Copies of device memory that wait for no kernel."""

import functools
import threading
import time

import torch

from .._devices import lasting_copy

_PATIENCE_SECONDS = 0.05


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Snapshots:
    """A GPU copies beside its kernels, on a stream that has nothing else to do.

    Waiting for that stream, or just asking about it, would ruin another thread's graph capture. So
    a second copy sets a flag in host memory once the first has ended.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        if device.type != "cuda":
            return
        # All this is allocated now, since allocating may wait for the GPU.
        self._stream, self._lock = _stream_on(device), threading.Lock()
        self._landing = torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._has_landed = torch.ones(1, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._true = lasting_copy(self._has_landed, device)
        self._latest = self._landing.clone()

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        """On the CPU. If the driver queues the copy behind other work, this is the one before."""
        if not memory.is_cuda:
            return memory.clone()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with self._lock:
            if self._has_landed:
                self._latest = self._landing.clone()
                self._begin_copy(memory)
            while not self._has_landed and time.monotonic() < deadline:
                time.sleep(1e-4)
            if self._has_landed:
                self._latest = self._landing.clone()
            return self._latest

    def _begin_copy(self, memory: torch.Tensor) -> None:
        # A new thread's current GPU is the first, on which changing streams would make a context.
        with torch.cuda.device(memory.device), torch.cuda.stream(self._stream):
            if torch.cuda.is_current_stream_capturing():  # PyTorch has lent it to another too
                return
            self._has_landed.zero_()
            self._landing.copy_(memory, non_blocking=True)
            self._has_landed.copy_(self._true, non_blocking=True)
