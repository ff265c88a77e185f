"""What kind of processor a torch device is. PyTorch for ROCm calls AMD's GPUs "cuda" too."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

E4M3, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
Size = tuple[int, ...]  # and no subclass, such as torch.Size
Allocator = Callable[[Size, Size, torch.dtype], torch.Tensor]  # given the size and the strides
_IDLE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = {}


def platform_of(device: torch.device) -> str:
    """The file in csrc/platform: "cpu", "cuda" or "hip"."""
    return "hip" if device.type == "cuda" and torch.version.hip else device.type


def arch_of(device: torch.device) -> str:
    if platform_of(device) == "hip":
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def fp8_on(arch: str) -> torch.dtype:
    return E4M3_FNUZ if arch == "gfx942" else E4M3


def fp8_of(device: torch.device) -> torch.dtype:
    """The E4M3 that the device's own instructions have."""
    return fp8_on(arch_of(device)) if platform_of(device) == "hip" else E4M3


def multiplies_fp8(device: torch.device) -> bool:
    return platform_of(device) != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def allocator_on(device: torch.device) -> Allocator:
    """`torch.empty_strided` in half the time, as the code that PyTorch compiles has it."""
    allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    index = device.index

    def on_the_gpu(size: Size, strides: Size, dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() == index:
            return allocate(size, strides, dtype)
        with torch.cuda.device(index):
            return allocate(size, strides, dtype)

    return on_the_gpu if device.type == "cuda" else allocate


def outside_pools(device: torch.device, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
    """For a tensor that kernels point to for good. An engine makes its buffer while a memory pool
    is active, which it unmaps to sleep. Pools capture only their own thread's allocations."""
    if device.type != "cuda":
        return allocate()
    stream = torch.cuda.current_stream(device)

    def on_the_callers_stream() -> torch.Tensor:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return allocate()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_the_callers_stream).result()


def lasting_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return outside_pools(device, lambda: tensor.to(device, copy=True))


class StreamLease:
    """A stream of high priority, which is lent again once this object is gone.

    PyTorch caches memory for each stream apart, and hands out 32 streams in turn. Buffers that
    each took a new one would leave 32 such caches behind.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _IDLE_STREAMS.setdefault(device, [])
        try:
            self.stream = idle.pop()
        except IndexError:
            self.stream = torch.cuda.Stream(device, priority=-1)
        weakref.finalize(self, idle.append, self.stream)


def check_device(device: Any) -> torch.device:
    try:
        default = "cuda" if device is None and torch.cuda.is_available() else "cpu"
        chosen = torch.device(default if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device={device!r} is not a device; pass "cpu" or "cuda:N"') from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if chosen.type != "cuda" or (chosen.index or 0) >= count:
        raise ValueError(
            f'device={device!r} is not available, as PyTorch sees {count} GPUs; pass "cpu" or '
            "one of them (`ll-ep doctor` says more)"
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen
