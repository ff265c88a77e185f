"""vLLM's low-latency classes on the shim, with Blackwell's scales and with fault tolerance."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist
import trials
import triton
from wheels import StandIn

from ll_ep._testing.tokens import Tokens

PACKAGE, VERSION = "vllm", "0.35.0"
_MOE = "model_executor.layers.fused_moe"
REAL = [
    "envs",
    "distributed",
    "distributed.*",
    "utils.import_utils",
    "utils.math_utils",
    "v1.worker.ubatching",
    *(f"{_MOE}.{name}" for name in ("config", "modular_kernel", "topk_weight_and_reduce", "utils")),
    f"{_MOE}.prepare_finalize.deepep_ll",
    "model_executor.layers.quantization.utils.quant_utils",
]
_PARALLEL = SimpleNamespace(enable_fault_tolerance=False)
GIVEN = {
    "logger.init_logger": lambda name: Mock(),
    "config.get_current_vllm_config": lambda: SimpleNamespace(parallel_config=_PARALLEL),
    "config.get_current_vllm_config_or_none": lambda: None,
    "platforms.current_platform": Mock(
        simple_compile_backend="eager",
        logical_device_id_to_visible_device_id=int,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        **{f"is_{name}": bool for name in ("rocm", "xpu", "tpu", "cpu", "out_of_tree")},
    ),
    "utils.torch_utils.PIN_MEMORY": False,
    "utils.torch_utils.current_stream": torch.cuda.current_stream,
    "triton_utils.triton": triton,
    "triton_utils.tl": triton.language,
    "utils.system_utils.suppress_stdout": contextlib.nullcontext,
}


def _layer(buffer: Any, quant: str | None) -> Any:
    """The modular kernel with vLLM's own steps around the experts."""
    from vllm.model_executor.layers.fused_moe import config, modular_kernel, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ll

    shape, fp8 = trials.shape(), quant is not None
    scheme = (torch.float8_e4m3fn, False, False, [128, 128]) if fp8 else ()
    experts = Mock(quant_config=config.FusedMoEQuantConfig.make(*scheme))
    experts.expects_unquantized_inputs = False
    experts.moe_config.moe_parallel_config = None
    experts.supports_packed_ue8m0_act_scales = lambda: quant == "fp8_ue8m0"
    experts.finalize_weight_and_reduce_impl = topk_weight_and_reduce.TopKWeightAndReduceDelegate
    steps = deepep_ll.DeepEPLLPrepareAndFinalize(buffer, shape.max_tokens, shape.world_size, fp8)
    steps.post_init_setup(experts)
    return modular_kernel.FusedMoEKernelModularImpl(steps, experts)


def _forward(layers: Sequence[Any], quant: str | None, batch: Tokens) -> torch.Tensor:
    (x, ids, weights), experts = batch, trials.shape().num_experts
    for layer in layers:
        data, scales, *_ = layer._prepare(x, weights, ids, experts, None, False)
        y = trials.experts(data, scales, quant)
        x = layer._finalize(torch.empty_like(x), y, x, weights, ids, False, None, None)
    return x


def _overlapped(forward: Any, batches: Sequence[Tokens]) -> list[torch.Tensor]:
    """A thread for each batch, as vLLM's model runner starts them."""
    from vllm.v1.worker import ubatching

    streams, ready = (torch.cuda.current_stream(), torch.cuda.Stream()), threading.Barrier(3)
    contexts = ubatching.make_ubatch_contexts(2, *streams, [object(), object()], ready)
    device = torch.cuda.current_device()

    @torch.inference_mode()
    def thread(context: Any, batch: Tokens) -> torch.Tensor:
        torch.cuda.set_device(device)
        with context:
            return forward(batch)

    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(thread, contexts, batches)
        ready.wait()
        contexts[0].cpu_wait_event.set()
        return list(outputs)


def _manager_and_buffer(group: Any) -> tuple[Any, Any]:
    from vllm.distributed.device_communicators import all2all

    shape, manager = trials.shape(), all2all.DeepEPLLAll2AllManager(group)
    sizes = {
        "max_num_tokens_per_dp_rank": shape.max_tokens,
        "token_hidden_size": shape.hidden,
        "num_ep_ranks": shape.world_size,
        "num_global_experts": shape.num_experts,
        "num_local_experts": shape.num_experts // shape.world_size,
    }
    return manager, manager.get_handle(sizes)


def _try(buffer: Any, quant: str | None, label: str = "") -> None:
    forward = functools.partial(
        _forward, [_layer(buffer, quant) for _ in range(trials.LAYERS)], quant
    )
    StandIn.armed = True
    trials.run(f"one batch{label}", lambda batches: [forward(*batches)], 1, quant)
    trials.run(f"dual-batch overlap{label}", functools.partial(_overlapped, forward), 2, quant)
    StandIn.armed = False


def run() -> None:
    if not trials.has_gpu():
        trials.report("left out, as it needs a GPU")
        return
    from vllm.distributed import parallel_state

    ranks = [list(range(dist.get_world_size()))]
    group = parallel_state.GroupCoordinator(ranks, torch.cuda.current_device(), "gloo", False)
    parallel_state._DP = parallel_state._TP = group
    manager, buffer = _manager_and_buffer(group.cpu_group)
    _try(buffer, "fp8_ue8m0")
    manager.destroy()

    _PARALLEL.enable_fault_tolerance = True
    manager, buffer = _manager_and_buffer(group.cpu_group)
    _try(buffer, "fp8", " with fault tolerance")
    other = (group.rank + 1) % group.world_size
    manager.update_mask(other)
    if manager.query_active_mask().nonzero().flatten().tolist() != [other]:
        raise SystemExit(f"rank {group.rank} did not mask rank {other}")
    dist.barrier()
    manager.clean_buffers()
    dist.barrier()
    _try(buffer, "fp8", " after recovery")
    manager.destroy()
