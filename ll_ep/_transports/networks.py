"""What this host offers for reaching the GPUs of others."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_RDMA = "sys/class/infiniband"


@dataclass(frozen=True)
class Network:
    drivers: frozenset[str]  # of the RDMA devices that this process can use
    slingshot: bool
    nvlink: bool  # between hosts
    problem: str  # why `drivers` is empty, if it is

    @property
    def efa(self) -> bool:
        """Amazon's device is listed like InfiniBand, but lacks its reliable connections."""
        return "efa" in self.drivers

    @property
    def has_nic(self) -> bool:
        return bool(self.drivers) or self.slingshot

    def describe(self) -> str:
        parts = [f"RDMA through {driver}" for driver in sorted(self.drivers)]
        parts += ["Slingshot"] * self.slingshot + ["NVLink between hosts"] * self.nvlink
        return ", ".join(parts) or self.problem


def find() -> Network:
    drivers, problem = _rdma_drivers()
    slingshot, nvlink = map(_exists, ("dev/cxi*", "dev/nvidia-caps-imex-channels/*"))
    return Network(frozenset(drivers), slingshot, nvlink, problem)


def has_data_direct() -> bool:
    """Whether a ConnectX-8 or later has a second PCI function, through which it reaches a GPU."""
    return _exists("sys/bus/pci/drivers/mlx5_ib/*:*")


def has_gdrcopy() -> bool:
    return _exists("dev/gdrdrv") and can_load("libgdrapi.so.2")


def is_down(name: str) -> bool:
    """Whether an RDMA device is known to have no active port."""
    device = ROOT / _RDMA / name
    return device.exists() and not _is_active(device)


def _exists(pattern: str) -> bool:
    return any(ROOT.glob(pattern))


def _rdma_drivers() -> tuple[set[str], str]:
    # Software devices, such as Soft-RoCE, have no hardware behind them and cannot reach a GPU.
    devices = [link.parent.parent for link in sorted(ROOT.glob(f"{_RDMA}/*/device/driver"))]
    if not devices:
        return set(), "this host has no RDMA device"
    names = ", ".join(device.name for device in devices)
    if not (active := list(filter(_is_active, devices))):
        return set(), f"no port of {names} is active (see `ibstat`)"
    if not _exists("dev/infiniband/uverbs*"):
        return set(), f"{names} cannot be opened; give the container /dev/infiniband"
    if not can_load("libibverbs.so.1"):
        return set(), f"{names} cannot be used without libibverbs; install rdma-core"
    return {(device / "device/driver").resolve().stem for device in active}, ""


def _is_active(device: Path) -> bool:
    return any("ACTIVE" in state.read_text() for state in device.glob("ports/*/state"))


def can_load(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False
