"""The start of a benchmark's processes."""

import os
import random
from typing import Any

import torch
import torch.distributed as dist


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
    torch.manual_seed(seed + rank)
    random.seed(seed + rank)
    return rank, size, dist.group.WORLD
