"""Tries whether this process could start NVSHMEM's IBGDA transport, with the GPU at the doorbells.

NVSHMEM cannot be asked: a rank on which that transport fails goes on without it, and the others
then hang as they connect. So this takes the steps that can fail, with the same libraries.
"""

import contextlib
import ctypes
import os
from ctypes import POINTER, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

from . import networks

NO_NIC = "no mlx5 NIC is active"

_QUERY_CAPABILITIES, _GENERAL, _ATOMIC = 0x100, 0, 3
_HEADER_BYTES, _CAPABILITY_BYTES = 16, 4096
_BLUE_FLAME, _DEDICATED = 0, 1 << 31  # kinds of doorbell
_DOORBELL_BYTES = 256
_AS_IO_MEMORY = 1 | 2 | 4  # cuMemHostRegister's PORTABLE, DEVICEMAP and IOMEMORY


class _Need(NamedTuple):
    """Bits that must be set in a field of the firmware's capabilities, which are big-endian."""

    table: int
    first_bit: int
    width: int
    bits: int
    name: str


_NEEDS = [
    _Need(_GENERAL, 0x21A, 1, 1, "dynamic connections"),
    _Need(_ATOMIC, 0x90, 16, 0xF, "masked atomics"),
    _Need(_ATOMIC, 0xB0, 16, 4 | 8, "atomics of 4 and 8 bytes"),
    _Need(_ATOMIC, 0xD0, 16, 4 | 8, "atomics of 4 and 8 bytes"),
]


def obstacle() -> str | None:
    """Why IBGDA is not to be used here. The GPU's context must be the current one."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return NO_NIC
    verbs.ibv_get_device_list.restype = POINTER(c_void_p)
    verbs.ibv_get_device_name.restype = c_char_p
    verbs.ibv_open_device.restype = c_void_p
    verbs.ibv_fork_init()  # NVSHMEM calls this too, and it can fail once a device has been opened
    with contextlib.ExitStack() as opened:
        count, contexts = ctypes.c_int(), {}
        if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
            opened.callback(verbs.ibv_free_device_list, devices)
        for device in (c_void_p(devices[i]) for i in range(count.value)):
            name = verbs.ibv_get_device_name(device).decode()
            if _may_be_chosen(name) and (context := c_void_p(verbs.ibv_open_device(device))):
                opened.callback(verbs.ibv_close_device, context)
                contexts[name] = context
        return _obstacle_among(contexts)


def _may_be_chosen(name: str) -> bool:
    """Whether NVSHMEM considers a device. Its lists look like "mlx5_0:1,mlx5_1" or "^mlx5_2"."""
    listed = os.environ.get("NVSHMEM_HCA_LIST") or os.environ.get("NVSHMEM_HCA_PE_MAPPING", "")
    is_named = name in (entry.split(":")[0] for entry in listed.lstrip("^").split(","))
    return (not listed or is_named != listed.startswith("^")) and not networks.is_down(name)


def _obstacle_among(contexts: dict[str, c_void_p]) -> str | None:
    """Every device must do. IBGDA would pass over one that does not, for one on another network."""
    prefix = os.environ.get("NVSHMEM_HCA_PREFIX", "mlx5")
    if others := [name for name in contexts if prefix not in name]:
        return (
            f"{others[0]} is not named like an mlx5 NIC; if it is one, set NVSHMEM_HCA_PREFIX, "
            "or else leave it out of NVSHMEM_HCA_LIST"
        )
    if not contexts:
        return NO_NIC
    try:
        library = ctypes.CDLL("libmlx5.so.1")
        library.mlx5dv_devx_umem_reg_ex  # noqa: B018 (the newest function that IBGDA links to)
    except (OSError, AttributeError):
        return "libmlx5 is missing or too old; install a current rdma-core"
    for name, context in contexts.items():
        if problem := _lacking(library, context) or _unmapped_doorbell(library, context):
            return f"{name} {problem}"
    return None


def _lacking(library: Any, context: c_void_p) -> str | None:
    for need in _NEEDS:
        command = bytearray(_HEADER_BYTES)
        command[:2] = _QUERY_CAPABILITIES.to_bytes(2)
        command[7] = need.table << 1 | 1  # as they are now, not at most
        answer = ctypes.create_string_buffer(_HEADER_BYTES + _CAPABILITY_BYTES)
        sizes = c_size_t(len(command)), c_size_t(len(answer))
        if library.mlx5dv_devx_general_cmd(context, bytes(command), sizes[0], answer, sizes[1]):
            return "does not give this process direct access (DEVX)"
        table = int.from_bytes(answer.raw[_HEADER_BYTES:])
        field = table >> (8 * _CAPABILITY_BYTES - need.first_bit - need.width)
        if field & need.bits != need.bits:
            return f"lacks {need.name}"
    return None


def _unmapped_doorbell(library: Any, context: c_void_p) -> str | None:
    """Without that mapping NVSHMEM has a CPU thread ring, and then nothing is gained."""
    allocate = library.mlx5dv_devx_alloc_uar
    allocate.restype = POINTER(c_void_p)  # its first member is the doorbell's address
    page = allocate(context, c_uint32(_DEDICATED)) or allocate(context, c_uint32(_BLUE_FLAME))
    if not page:
        return "has no doorbell for this process"
    is_mapped = _gpu_can_map(c_void_p(page[0]))
    library.mlx5dv_devx_free_uar(page)
    if is_mapped:
        return None
    return (
        "has doorbells that the GPU may not map; load the nvidia module with "
        'NVreg_RegistryDwords="PeerMappingOverride=1;"'
    )


def _gpu_can_map(doorbell: c_void_p) -> bool:
    cuda = ctypes.CDLL("libcuda.so.1")
    if cuda.cuMemHostRegister_v2(doorbell, c_size_t(_DOORBELL_BYTES), _AS_IO_MEMORY):
        return False
    cuda.cuMemHostUnregister(doorbell)
    return True
