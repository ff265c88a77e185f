"""What a run is made of, for its report."""

import dataclasses
import platform
from collections.abc import Sequence
from typing import Any

import torch

from .._abi.shape import Shape
from .._buffer import Buffer
from .._version import __version__
from .job import Job


def setting_of(job: Job, shape: Shape, buffers: Sequence[Buffer]) -> dict[str, Any]:
    """Collective."""
    on_gpu = job.device.type == "cuda"
    unmapped = sum(buffer._comm.mapped.count(False) for buffer in buffers)
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(job.device) if on_gpu else f"{platform.machine()} CPU",
        "transport": buffers[0].transport,
        "unmapped_pairs": sum(job.group.all_gather(unmapped)) // 2,
        "ranks_per_node": job.group.all_gather(buffers[0]._comm.mapped.count(True))[0],
        "route": buffers[0].route,
        **dataclasses.asdict(shape),
        "dtype": str(shape.dtype).removeprefix("torch."),
    }


def describe(setting: dict[str, Any]) -> str:
    ranks = setting["world_size"]
    pairs = f", {setting['unmapped_pairs']} of {ranks * (ranks - 1) // 2} pairs by puts"
    pairs += ", relayed" * (setting["route"] == "relay")
    return (
        f"{ranks} rank{'s' * (ranks > 1)} on {setting['device']} over {setting['transport']}"
        f"{pairs * (ranks > 1)}\n"
        "{num_experts} experts, top-{top_k}, hidden {hidden}, {dtype}".format(**setting)
    )
