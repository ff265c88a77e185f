from typing import Any

import torch
from vllm import ModelRegistry
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import ParallelConfig
from vllm.distributed.eplb.eplb_state import EplbModelState
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.ubatching import dbo_enabled

from . import older_pytorch
from .timing import TIMES_STEPS, time_step
from .witness import SHARES_GPU, before, saw, watch_ll_ep

_TIMED_TOKENS = 8  # on each rank, to which a step of six requests is padded


def register() -> None:
    # Given the class, vLLM starts no further process to inspect it.
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    if SHARES_GPU:
        ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
        type(current_platform).dist_backend = "gloo"  # NCCL refuses two ranks on one GPU
    older_pytorch.install()
    watch_ll_ep(dbo_enabled)

    @before(CudaGraphManager, "run_fullgraph")
    def _(manager: Any, batch: Any) -> None:
        saw("replay", batch.num_ubatches > 1 and "overlapped replay")
        if TIMES_STEPS and batch.num_tokens == _TIMED_TOKENS:
            time_step(manager.graphs[batch])

    @before(CudaGraphManager, "run_pw_graph")
    def _(manager: Any, *args: Any, **kwargs: Any) -> None:
        saw(not manager.use_breakable_cg and "compiled pieces")

    @before(BreakableCUDAGraphCapture, "replay")
    def _(capture: Any) -> None:
        saw(capture.num_eager_breaks > 0 and "broken graph")

    @before(EplbModelState, "_commit_eplb_maps")
    def _(state: Any, new_physical_to_logical_map: torch.Tensor) -> None:
        old, new = state.physical_to_logical_map, new_physical_to_logical_map
        saw(not old.cpu().equal(new.cpu()) and "experts moved")
