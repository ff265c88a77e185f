"""The start of a test's processes, and what they know of each other."""

import os
import random
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist


@dataclass
class _Process:
    local_rank: int = 0
    global_seed: int = 0


_PROCESS = _Process()


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, Any]:
    """Returns the rank, the number of ranks and their group. New tensors are then bfloat16 and on
    this rank's GPU. Unlike under torchrun, WORLD_SIZE and RANK count hosts."""
    hosts, host = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    rank, size = host * num_local_ranks + local_rank, hosts * num_local_ranks
    address, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", 8361)
    torch.cuda.set_device(device := torch.device("cuda", local_rank))
    dist.init_process_group(
        "nccl", f"tcp://{address}:{port}", rank=rank, world_size=size, device_id=device
    )
    torch.set_default_device(device)
    torch.set_default_dtype(torch.bfloat16)
    _PROCESS.local_rank = local_rank
    init_seed(seed)
    return rank, size, dist.group.WORLD


def init_seed(global_seed: int) -> None:
    """Seeds PyTorch and Python, differently on each rank."""
    _PROCESS.global_seed = global_seed
    torch.manual_seed(get_local_seed())
    random.seed(get_local_seed())


def get_global_seed() -> int:
    return _PROCESS.global_seed


def get_local_seed() -> int:
    return _PROCESS.global_seed + dist.get_rank()


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """Collective."""
    if not (once_in_node and _PROCESS.local_rank):
        print(s, flush=True)
    dist.barrier()


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """As `ElasticBuffer`'s method."""
    return 1, group.size()


def get_physical_domain_size(group: Any) -> NoReturn:
    raise NotImplementedError(
        "get_physical_domain_size(group) is not offered, since ll_ep finds the nodes only as it "
        "connects them; call an ElasticBuffer's get_physical_domain_size()"
    )
