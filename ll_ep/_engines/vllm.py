"""Patches vLLM, whose DeepEP classes then drive ll_ep."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any

from .._abi.shape import LIMITS
from .._errors import Error
from . import deep_ep
from .calls import AT_ONCE, ROUTER_WEIGHTS, TAG, telling
from .engine import VLLM
from .patching import Patches, around, find, replace, require_fields

Original = Callable[[], Any]

_MOE = "vllm.model_executor.layers.fused_moe"
_LOW_LATENCY = f"{_MOE}.prepare_finalize.deepep_ll:DeepEPLLPrepareAndFinalize"
_STEP = "vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model"
_BACKENDS = {  # and the class that makes each one's calls
    "deepep_low_latency": _LOW_LATENCY,
    "deepep_high_throughput": f"{_MOE}.prepare_finalize.deepep_ht:DeepEPHTPrepareAndFinalize",
    "deepep_v2": f"{_MOE}.prepare_finalize.deepep_v2:DeepEPV2PrepareAndFinalize",
}


def patch() -> Patches:
    patches = Patches(VLLM)
    patches.apply(_forget_search, _tag_layers, _raise_before_each_step)
    patches.apply(functools.partial(_check_flags, patches))
    for backend, steps in _BACKENDS.items():
        patches.apply(functools.partial(_declare_installed, steps), feature=backend)
    patches.apply(_lift_low_latency_limits, _describe_calls, feature="deepep_low_latency")
    patches.apply(_do_without_nccl, feature="deepep_v2")
    patches.apply(_allow_batch_invariance, feature="VLLM_BATCH_INVARIANT")
    patches.apply(_pass_variables_to_ray, feature="Ray")
    patches.apply(_export_metrics, feature="Prometheus metrics")
    patches.require_one_of(_BACKENDS)
    return patches


def _forget_search() -> None:
    """vLLM has looked for DeepEP before it loads plug-ins."""
    find("vllm.utils.import_utils:_has_module.cache_clear")()


def _declare_installed(steps: str) -> None:
    """Without DeepEP, vLLM has not imported the class. ll_ep also needs no padding of rows."""
    setattr(find(f"{_MOE}.all2all_utils:"), steps.partition(":")[2], find(steps))

    @around(f"{steps}.maybe_roundup_layer_hidden_size")
    def unpadded(original: Original, hidden_size: int) -> int:
        return hidden_size


def _lift_low_latency_limits() -> None:
    block_shape = find(f"{_MOE}.prepare_finalize.deepep_ll:DEEPEP_QUANT_BLOCK_SHAPE")
    find(f"{_MOE}.all2all_utils:").DEEPEP_QUANT_BLOCK_SHAPE = block_shape
    replace(f"{_LOW_LATENCY}.SUPPORTED_HIDDEN_SIZES", range(1, LIMITS["hidden"] + 1))


def _do_without_nccl() -> None:
    manager = "vllm.distributed.device_communicators.all2all:DeepEPV2All2AllManager"
    require_fields(manager, "cpu_group")
    replace("vllm.utils.import_utils:deep_ep_v2_unavailable_reason", lambda *_, **__: None)
    replace(f"{manager}._check_gin_support", lambda *_, **__: None)

    @around(f"{manager}._make_all2all_kwargs")
    def on_the_cpu_group(original: Original, self: Any) -> Any:
        return original() | {"group": self.cpu_group}


def _check_flags(patches: Patches) -> None:
    fields = ("enable_expert_parallel", "use_all2all", "all2all_backend")
    require_fields("vllm.config.parallel:ParallelConfig", *fields)
    require_fields("vllm.config.model:ModelConfig", "is_moe")
    envs = find("vllm.envs:")

    @around("vllm.engine.arg_utils:EngineArgs.create_engine_config")
    def checked(original: Original) -> Any:
        config = original()
        parallel = config.parallel_config
        if not config.model_config.is_moe:
            raise VLLM.bypasses_ll_ep("this model has no experts")
        if not (parallel.enable_expert_parallel and parallel.use_all2all):
            raise VLLM.bypasses_ll_ep("its ranks would exchange no tokens")
        if parallel.all2all_backend not in _BACKENDS:
            raise VLLM.bypasses_ll_ep(f"its all-to-all backend is {parallel.all2all_backend}")
        patches.require(parallel.all2all_backend)
        if getattr(envs, "VLLM_BATCH_INVARIANT", False):
            patches.require("VLLM_BATCH_INVARIANT")
        launchers = ("distributed_executor_backend", "data_parallel_backend")
        if any(getattr(parallel, name, None) == "ray" for name in launchers):
            patches.require("Ray")
        return config


def _tag_layers() -> None:
    runner = f"{_MOE}.runner.moe_runner:MoERunner"
    require_fields(runner, "layer_name")

    @around(f"{runner}._forward_impl")  # which lies inside an operator, and so is never traced
    def run_layer(original: Original, self: Any) -> Any:
        with telling(TAG, zlib.crc32(self.layer_name.encode())):
            return original()


def _describe_calls() -> None:
    dbo_enabled = find("vllm.v1.worker.ubatching:dbo_enabled")

    @around(f"{_LOW_LATENCY}.prepare_async")
    def dispatch(original: Original, topk_weights: Any) -> Any:
        with telling(ROUTER_WEIGHTS, topk_weights), telling(AT_ONCE, not dbo_enabled()):
            return original()

    # Shared experts run between the halves of a combine, while its rows travel.
    @around(f"{_MOE}.modular_kernel:FusedMoEKernelModularImpl._finalize")
    def combine(original: Original, shared_experts: Any) -> Any:
        with telling(AT_ONCE, shared_experts is None and not dbo_enabled()):
            return original()


def _allow_batch_invariance() -> None:
    """vLLM knows no invariant experts for rows by expert. These are, as they tile each row alike
    whatever the batch. A scale for a whole tensor of activations would undo that."""
    experts = f"{_MOE}.experts.fused_batched_moe:BatchedTritonExperts"
    vouched_for, envs = find(experts), find("vllm.envs:")
    find("vllm.envs:VLLM_BATCH_INVARIANT")
    require_fields(experts, "quant_dtype")

    @around(f"{_LOW_LATENCY}.post_init_setup")
    def checked(original: Original, fused_experts: Any) -> None:
        is_vouched_for = isinstance(fused_experts, vouched_for)
        if envs.VLLM_BATCH_INVARIANT and is_vouched_for and fused_experts.quant_dtype is not None:
            raise Error(
                "with --all2all-backend deepep_low_latency, only experts with unquantized "
                "activations are known to be invariant; unset VLLM_BATCH_INVARIANT"
            )
        original()

    replace(f"{experts}._supports_batch_invariance", staticmethod(lambda *_, **__: True))


def _pass_variables_to_ray() -> None:
    find("vllm.ray.ray_env:DEFAULT_ENV_VAR_PREFIXES.add")("LL_EP")


def _export_metrics() -> None:
    getter = "vllm.v1.metrics.prometheus:get_prometheus_registry"
    metrics = find("ll_ep._engines.metrics:")  # which needs vLLM's prometheus_client
    metrics.folder()  # before any worker starts
    collector = metrics.OfAllWorkers()

    @around(getter)
    def with_ours(original: Original) -> Any:
        registry = original()
        with contextlib.suppress(ValueError):  # it has been registered before
            registry.register(collector)
        return registry

    # The route may have imported it by name. Importing the route here would slow down workers.
    if route := sys.modules.get("vllm.entrypoints.serve.instrumentator.metrics"):
        route.get_prometheus_registry = find(getter)  # type: ignore[attr-defined]

    @around(_STEP)
    def step(original: Original) -> Any:
        metrics.keep_writing(deep_ep.open_buffers)  # by now vLLM has captured its graphs
        return original()


def _raise_before_each_step() -> None:
    @around(_STEP)
    def step(original: Original) -> Any:
        deep_ep.raise_reported()
        return original()
