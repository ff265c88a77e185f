from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import ParallelConfig
from vllm.distributed.eplb.eplb_state import EplbModelState
from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.ubatching import dbo_enabled

from .witness import SHARES_GPU, before, saw, watch_ll_ep


def register() -> None:
    # Given the class, vLLM starts no further process to inspect it.
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    if SHARES_GPU:
        ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
        type(current_platform).dist_backend = "gloo"  # NCCL refuses two ranks on one GPU
    if not hasattr(torch.Stream, "is_capturing"):  # PyTorch is older than vLLM asks for
        fused_batched_moe._is_capturing_or_compiling = torch.cuda.is_current_stream_capturing
    watch_ll_ep(dbo_enabled)

    @before(CudaGraphManager, "run_fullgraph")
    def _(manager: Any, batch: Any) -> None:
        saw("replay", batch.num_ubatches > 1 and "overlapped replay")

    @before(EplbModelState, "_commit_eplb_maps")
    def _(state: Any, new_physical_to_logical_map: torch.Tensor) -> None:
        old, new = state.physical_to_logical_map, new_physical_to_logical_map
        saw(not old.cpu().equal(new.cpu()) and "experts moved")
