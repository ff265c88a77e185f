"""NVSHMEM's environment variables: what the user has set, and what suits this host."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from .._errors import Error, name_ranks
from . import mlx5, networks
from .networks import Network

IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"
_SIZE_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def is_on(name: str) -> bool:
    """Read as NVSHMEM reads it."""
    return _means_on(os.environ.get(name, "0"))


def _means_on(value: str) -> bool:
    return value[:1].lower() not in ("0", "n", "f")


def has_nic(network: Network) -> bool:
    """Naming a transport vouches for its device. "none" rules out those that use a proxy."""
    chosen = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "").lower()
    if chosen == "none":
        return is_on(IBGDA) and bool(network.drivers)
    return (bool(chosen) or network.has_nic) and not _libfabric_problem(network)


def _libfabric_provider(network: Network) -> str | None:
    """None unless this host's network needs libfabric, and the user has named nothing else."""
    if os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "libfabric").lower() != "libfabric":
        return None
    return "cxi" if network.slingshot else "efa" if network.efa else None


def _libfabric_problem(network: Network) -> str | None:
    if not (provider := _libfabric_provider(network)):
        return None
    if not networks.can_load("libfabric.so.1"):
        return "its network needs libfabric.so.1; add that library's folder to LD_LIBRARY_PATH"
    if os.environ.get("NVSHMEM_LIBFABRIC_PROVIDER", provider) != "efa":
        return None
    if is_on("NVSHMEM_DISABLE_GDRCOPY"):
        return "EFA needs GDRCopy; unset NVSHMEM_DISABLE_GDRCOPY"
    if not (networks.has_gdrcopy() or is_on("NVSHMEM_GDRCOPY_USE_INTERNAL_DMABUF")):
        return "EFA needs GDRCopy; install libgdrapi.so.2, and give the container /dev/gdrdrv"
    return None


def network_problem(network: Network) -> str | None:
    """Why NVSHMEM can reach no other host."""
    if has_nic(network) or (network.nvlink and not is_on("NVSHMEM_DISABLE_MNNVL")):
        return None
    if network.has_nic:
        needs_ibgda = f"NVSHMEM_REMOTE_TRANSPORT=none needs {IBGDA}=1 to use the network"
        return _libfabric_problem(network) or needs_ibgda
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
    if provider := _libfabric_provider(network):
        settings["NVSHMEM_REMOTE_TRANSPORT"] = "libfabric"
        settings["NVSHMEM_LIBFABRIC_PROVIDER"] = provider
    if provider == "cxi":
        settings["NVSHMEM_DISABLE_CUDA_VMM"] = "1"
    return settings


class IbgdaVote(NamedTuple):
    """One rank's say on IBGDA, or all ranks' decision."""

    is_for: bool
    reason: str
    is_users: bool = False  # a variable has decided it


def vote_on_ibgda() -> IbgdaVote:
    """For once the other defaults are set. The GPU's context must be the current one."""
    if IBGDA in os.environ:
        return IbgdaVote(is_on(IBGDA), f"{IBGDA} is {os.environ[IBGDA]}", is_users=True)
    # IBGDA would take all puts away from the transport that has been chosen.
    if (chosen := os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "none")).lower() != "none":
        return IbgdaVote(False, f"NVSHMEM_REMOTE_TRANSPORT is {chosen}", is_users=True)
    obstacle = mlx5.obstacle()
    return IbgdaVote(not obstacle, obstacle or "every rank can use it")


def decide_on_ibgda(votes: Sequence[IbgdaVote]) -> IbgdaVote:
    """A variable on any rank decides for all, since ranks that differ hang as they start."""
    users = [vote for vote in votes if vote.is_users]
    decision = users[0] if users else min(votes, key=lambda vote: vote.is_for)
    ranks = name_ranks([rank for rank, vote in enumerate(votes) if vote == decision])
    if contrary := next((vote for vote in users if vote.is_for != decision.is_for), None):
        raise Error(
            f"{decision.reason} on {ranks}, but {contrary.reason} on rank {votes.index(contrary)}; "
            "give all ranks the same NVSHMEM_ variables"
        )
    if len(set(votes)) == 1:
        return decision
    return decision._replace(reason=f"on {ranks}, {decision.reason}")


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
