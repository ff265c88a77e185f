"""Patches vLLM, whose DeepEP classes then drive ll_ep."""

import zlib
from typing import Any

from vllm import envs
from vllm.distributed.device_communicators import all2all
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.ray import ray_env
from vllm.utils import import_utils
from vllm.v1.worker import worker_base
from vllm.v1.worker.ubatching import dbo_enabled

from .._abi.shape import LIMITS
from .._errors import Error
from . import deep_ep
from .calls import AT_ONCE, ROUTER_WEIGHTS, TAG, telling
from .engine import VLLM
from .patching import around, replace

_LOW_LATENCY = deepep_ll.DeepEPLLPrepareAndFinalize
_STEPS = (_LOW_LATENCY, deepep_ht.DeepEPHTPrepareAndFinalize, deepep_v2.DeepEPV2PrepareAndFinalize)


def patch() -> None:
    _declare_installed()
    _require_deep_ep_flags()
    _lift_hidden_sizes()
    _describe_calls()
    _allow_batch_invariance()
    _raise_before_each_step()
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("LL_EP")  # which Ray's workers then inherit


def _declare_installed() -> None:
    """vLLM has looked for DeepEP before it loads plug-ins. For V2 it also checks NCCL."""
    import_utils._has_module.cache_clear()
    replace(import_utils, "deep_ep_v2_unavailable_reason", lambda: None)
    replace(all2all.DeepEPV2All2AllManager, "_check_gin_support", lambda self, group: None)
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE
    for steps in _STEPS:
        setattr(all2all_utils, steps.__name__, steps)

    @around(all2all.DeepEPV2All2AllManager, "_make_all2all_kwargs")
    def without_nccl(original: Any, manager: Any, **sizes: Any) -> Any:
        return original(manager, **sizes) | {"group": manager.cpu_group}


def _require_deep_ep_flags() -> None:
    @around(EngineArgs, "create_engine_config")
    def checked(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        parallel = config.parallel_config
        if not config.model_config.is_moe:
            raise VLLM.bypasses_ll_ep("this model has no experts")
        if not (parallel.enable_expert_parallel and parallel.use_all2all):
            raise VLLM.bypasses_ll_ep("its ranks would exchange no tokens")
        if not parallel.all2all_backend.startswith("deepep"):
            raise VLLM.bypasses_ll_ep(f"its all-to-all backend is {parallel.all2all_backend}")
        return config


def _lift_hidden_sizes() -> None:
    replace(_LOW_LATENCY, "SUPPORTED_HIDDEN_SIZES", range(1, LIMITS["hidden"] + 1))
    for steps in _STEPS:
        replace(steps, "maybe_roundup_layer_hidden_size", staticmethod(lambda size, *dtype: size))


def _describe_calls() -> None:
    @around(MoERunner, "_forward_impl")  # which lies inside an operator, and so is never traced
    def run_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with telling(TAG, zlib.crc32(layer.layer_name.encode())):
            return original(layer, *args, **kwargs)

    @around(_LOW_LATENCY, "prepare_async")
    def dispatch(original: Any, steps: Any, x: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        with telling(ROUTER_WEIGHTS, weights), telling(AT_ONCE, not dbo_enabled()):
            return original(steps, x, weights, *args, **kwargs)

    @around(modular_kernel.FusedMoEKernelModularImpl, "_finalize")
    def combine(original: Any, *args: Any, shared_experts: Any, **kwargs: Any) -> Any:
        with telling(AT_ONCE, shared_experts is None and not dbo_enabled()):
            return original(*args, shared_experts=shared_experts, **kwargs)


def _allow_batch_invariance() -> None:
    """vLLM knows no invariant experts for rows by expert. These are, as they tile each row alike
    whatever the batch. A scale for a whole tensor of activations would undo that."""
    BatchedTritonExperts._supports_batch_invariance = staticmethod(lambda: True)

    @around(_LOW_LATENCY, "post_init_setup")
    def checked(original: Any, steps: Any, experts: Any) -> None:
        is_vouched_for = isinstance(experts, BatchedTritonExperts)
        if envs.VLLM_BATCH_INVARIANT and is_vouched_for and experts.quant_dtype is not None:
            raise Error(
                "with --all2all-backend deepep_low_latency, only experts with unquantized "
                "activations are known to be invariant; unset VLLM_BATCH_INVARIANT"
            )
        original(steps, experts)


def _raise_before_each_step() -> None:
    @around(worker_base.WorkerWrapperBase, "execute_model")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        deep_ep.raise_reported()
        return original(*args, **kwargs)
