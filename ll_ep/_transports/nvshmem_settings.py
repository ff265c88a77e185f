"""NVSHMEM's environment variables: what the user has set, and what suits this host."""

import os
import re

from .networks import Network

_SIZE_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def is_on(name: str) -> bool:
    """Read as NVSHMEM reads it."""
    return os.environ.get(name, "0")[:1].lower() not in ("0", "n", "f")


def has_nic(network: Network) -> bool:
    """Naming a transport vouches for its device. "none" rules out those that use a proxy."""
    chosen = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "").lower()
    if chosen == "none":
        return is_on("NVSHMEM_IB_ENABLE_IBGDA") and bool(network.drivers)
    return bool(chosen) or network.has_nic


def network_problem(network: Network) -> str | None:
    """Why NVSHMEM can reach no other host."""
    if has_nic(network) or (network.nvlink and not is_on("NVSHMEM_DISABLE_MNNVL")):
        return None
    if network.has_nic:
        return "NVSHMEM_REMOTE_TRANSPORT=none needs NVSHMEM_IB_ENABLE_IBGDA=1 to use the network"
    return "NVSHMEM_DISABLE_MNNVL is set" if network.nvlink else network.problem


def defaults(network: Network, one_host: bool, prefers_nics: bool) -> dict[str, str]:
    """`prefers_nics` keeps NVLink within each host, unless nothing else joins them."""
    settings = {
        # These three serve only calls that ll_ep never makes, and cost a core, memory and time.
        "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
        "NVSHMEM_DISABLE_NCCL": "1",
        "NVSHMEM_DISABLE_NVLS": "1",
        # With it, a NIC's writes may land in any order. A put's signal is an atomic, which waits
        # for them even then, but this way no result rests on that alone.
        "NVSHMEM_IB_ENABLE_RELAXED_ORDERING": "0",
    }
    # On a machine that has such NVLink but no IMEX channel for it, trying can fail the start.
    if not network.nvlink or (prefers_nics and has_nic(network)):
        settings["NVSHMEM_DISABLE_MNNVL"] = "1"
    if one_host:
        return settings | {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}
    if os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "libfabric").lower() != "libfabric":
        return settings
    if network.slingshot:
        settings |= _libfabric("cxi") | {"NVSHMEM_DISABLE_CUDA_VMM": "1"}
    elif network.efa:
        settings |= _libfabric("efa")
    return settings


def _libfabric(provider: str) -> dict[str, str]:
    return {"NVSHMEM_REMOTE_TRANSPORT": "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": provider}


def retry_seconds(version: str) -> float:
    """For how long a message to a dead peer is retried, before the proxy ends the process.

    Shorter settings count as the default: a live peer on a busy network needs time to answer.
    """

    def seconds(timeout: int, retries: int) -> float:
        return 4.096e-6 * 2 ** min(timeout, 31) * min(retries, 7)  # as InfiniBand encodes them

    def setting(name: str, default: int) -> int:
        is_read = tuple(map(int, version.split("."))) >= (3, 7, 2)
        text = os.environ.get(name, "")
        return int(text) if is_read and text.isdecimal() else default

    timeout = setting("NVSHMEM_IB_TIMEOUT", 20) or 31  # 0 means for ever
    return max(seconds(timeout, setting("NVSHMEM_IB_RETRY_CNT", 7)), seconds(20, 7))


def growth_step() -> int:
    """The heap grows by multiples of so many bytes. 0 if it was allocated whole at the start."""
    if is_on("NVSHMEM_DISABLE_CUDA_VMM"):
        return 0
    size = re.match(r"([\d.]+)([kmgt]?)", os.environ.get("NVSHMEM_CUMEM_GRANULARITY", "").lower())
    return int(float(size[1]) * _SIZE_UNITS[size[2]]) if size else 2**29
