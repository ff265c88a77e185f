from typing import Any

import torch
from sglang.srt import platforms
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.utils import is_tbo_enabled

from ll_ep._engines.patching import replace

from .witness import SHARES_GPU, around, before, saw, watch_ll_ep


def register() -> None:
    if SHARES_GPU:
        _share_gpu()
    watch_ll_ep(is_tbo_enabled)

    @before(torch.cuda.CUDAGraph, "replay")
    def _(graph: Any) -> None:
        saw("replay")


def _share_gpu() -> None:
    """NCCL refuses two ranks on one GPU."""
    for path in (
        "sglang.srt.entrypoints.engine:compute_local_gpu_id",
        "sglang.srt.managers.data_parallel_controller:local_worker_gpu_id",
    ):
        replace(path, lambda *args, **kwargs: 0)
    type(platforms.current_platform).get_torch_distributed_backend_str = lambda _: "gloo"

    @around(parallel_state.GroupCoordinator, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"use_pynccl": False})
