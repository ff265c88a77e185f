"""Mock hosts: their devices in /sys and /dev, their GPUs, and an NVSHMEM that only pretends."""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import ll_ep
from ll_ep import _transports
from ll_ep._groups import Group
from ll_ep._transports import Site, gpus, mlx5, networks, nvshmem, rocshmem, symmetric

GPU = torch.device("cuda", 0)


def site(host, gpu):
    return Site(host, (f"boot of {host}", 1, 0), str(gpu))


ONE_HOST, TWO_HOSTS = [site("alpha", 0), site("alpha", 1)], [site("alpha", 0), site("beta", 7)]


class Nvml:
    """Knows the GPUs in `seen`, between which all of `abilities` work."""

    NVMLError, NVML_P2P_STATUS_OK = LookupError, 0
    NVML_P2P_CAPS_INDEX_WRITE, NVML_P2P_CAPS_INDEX_ATOMICS = "write", "atomics"

    def __init__(self, seen, *abilities):
        self.nvmlInit = lambda: None
        self.nvmlDeviceGetHandleByUUID = {f"GPU-{gpu}": gpu for gpu in seen}.__getitem__
        self.nvmlDeviceGetP2PStatus = lambda a, b, ability: 0 if ability in abilities else 5


class Host:
    """Rank 0's. It begins with two GPUs that lack peer access, and no network."""

    def __init__(self, root, monkeypatch):
        self.root, self.patch, self.running, self.starts = root, monkeypatch.setattr, False, True
        self._monkeypatch = monkeypatch
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("NVSHMEM", "ROCSHMEM"))}
        self.patch(os, "environ", kept)
        self.patch(networks, "ROOT", root)
        self.libraries = {"libibverbs.so.1", "libfabric.so.1", "libgdrapi.so.2"}
        self.patch(networks, "can_load", self.libraries.__contains__)
        self.add_file("dev/gdrdrv")
        self.patch(mlx5, "obstacle", lambda: mlx5.NO_NIC)
        self.patch(nvshmem.Nvshmem, "_ibgda", None)
        self.patch(gpus, "gpu_id", str)
        self.patch(torch.cuda, "can_device_access_peer", lambda *_: False)
        self.show_gpus(2, Nvml([]))
        self.patch(nvshmem, "bindings", self._nvshmem_bindings)
        self.patch(nvshmem, "_is_running", lambda: self.running)
        self.patch(nvshmem, "_POOL", symmetric.SymmetricPool("NVSHMEM"))
        self.patch(nvshmem.Nvshmem, "_in_context", lambda _: contextlib.nullcontext())
        self.patch(rocshmem, "bindings", lambda: SimpleNamespace(rocshmem_n_pes=lambda: -1))
        self.patch(rocshmem, "arch_of", str)
        self.patch(rocshmem.amdgpu, "rocshmem_bitcode", str)
        monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)

    def _nvshmem_bindings(self):
        def start(flags, attributes):
            self.running, self.settings = self.starts, dict(os.environ)

        return SimpleNamespace(
            uniqueid=lambda: SimpleNamespace(ptr=0),
            InitAttr=lambda: SimpleNamespace(ptr=0),
            get_uniqueid=lambda *_: None,
            set_attr_uniqueid_args=lambda *_: None,
            Flags=SimpleNamespace(INIT_WITH_UNIQUEID=1),
            hostlib_init_attr=start,
            align=lambda *_: pytest.fail("NVSHMEM would have ended the process"),
            free=None,
        )

    def show_gpus(self, visible, nvml):
        self.patch(torch.cuda, "device_count", lambda: visible)
        self._monkeypatch.setitem(sys.modules, "pynvml", nvml)

    def add_file(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def add_rdma(self, driver, state="4: ACTIVE", node=True):
        """A device without a driver is one in software."""
        self.add_file("sys/class/infiniband/nic0/ports/1/state", state)
        if driver:
            self.add_file(f"sys/bus/pci/drivers/{driver}/bind")
            (device := self.root / "sys/class/infiniband/nic0/device").mkdir()
            (device / "driver").symlink_to(self.root / "sys/bus/pci/drivers" / driver)
        if node:
            self.add_file("dev/infiniband/uverbs0")

    def add_nvlink(self):
        self.add_file("dev/nvidia-caps-imex-channels/channel0")

    def choose(self, sites, transport="auto", device=GPU, **options):
        group = Group(0, len(sites), lambda value: [value] * len(sites))
        return _transports.choose(transport, group, device, sites, **options)

    def refusal(self, *arguments, **options):
        with pytest.raises(ll_ep.Error) as info:
            self.choose(*arguments, **options)
        return str(info.value)

    def nvshmem_settings(self, sites, **options):
        """Those that NVSHMEM finds as it starts, without their prefix."""
        self.choose(sites, "nvshmem", **options)._initialise()
        return {k[8:]: v for k, v in self.settings.items() if k.startswith("NVSHMEM_")}
