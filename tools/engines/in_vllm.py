"""vLLM's classes for DeepEP under the plug-in, with Blackwell's scales and fault tolerance."""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, Mock

import plugins
import torch
import torch.distributed as dist
import trials
import triton
from wheels import armed

from ll_ep._testing.tokens import Tokens

PACKAGE, VERSIONS = "vllm", ["0.35.0", "0.36.0"]
IMPORTS = {
    "msgspec": "msgspec",
    "regex": "regex",
    "zmq": "pyzmq",
    "prometheus_client": "prometheus_client",
}
UNUSED = ["cloudpickle"]
_MOE = "model_executor.layers.fused_moe"
REAL = [
    "config.model",
    "config.parallel",
    "engine.arg_utils",
    "envs",
    "ray.ray_env",
    "distributed",
    "distributed.*",
    "utils.import_utils",
    "utils.math_utils",
    "v1.metrics.prometheus",
    "v1.worker.ubatching",
    "v1.worker.worker_base",
    *(f"{_MOE}.{name}" for name in ("config", "modular_kernel", "topk_weight_and_reduce", "utils")),
    *(f"{_MOE}.{name}" for name in ("all2all_utils", "experts.fused_batched_moe")),
    f"{_MOE}.prepare_finalize.deepep_*",
    f"{_MOE}.runner.moe_runner",
    "model_executor.layers.quantization.utils.quant_utils",
]
_PARALLEL = SimpleNamespace(enable_fault_tolerance=False, all2all_timeout_seconds=77)
_ALL_RANKS = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor([trials.PREFILL]))
GIVEN = {
    "logger.init_logger": lambda name: Mock(),
    "config.get_current_vllm_config": lambda: SimpleNamespace(parallel_config=_PARALLEL),
    "config.get_current_vllm_config_or_none": lambda: None,
    "platforms.current_platform": Mock(
        simple_compile_backend="eager",
        is_cuda_alike=trials.has_gpu,
        logical_device_id_to_visible_device_id=int,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        **{f"is_{name}": bool for name in ("rocm", "xpu", "tpu", "cpu", "out_of_tree")},
    ),
    "forward_context.is_forward_context_available": lambda: True,
    "forward_context.get_forward_context": lambda: SimpleNamespace(dp_metadata=_ALL_RANKS),
    "utils.torch_utils.PIN_MEMORY": False,
    "utils.torch_utils.current_stream": torch.cuda.current_stream,
    "triton_utils.triton": triton,
    "triton_utils.tl": triton.language,
    "utils.system_utils.suppress_stdout": contextlib.nullcontext,
}


def _kernel(steps: Any, quant: str | None = None) -> Any:
    """The modular kernel with vLLM's own steps around the experts."""
    from vllm.model_executor.layers.fused_moe import config, modular_kernel, topk_weight_and_reduce

    scheme = (torch.float8_e4m3fn, False, False, [128, 128]) if quant else ()
    experts = Mock(quant_config=config.FusedMoEQuantConfig.make(*scheme))
    experts.expects_unquantized_inputs = False
    experts.moe_config.moe_parallel_config = None
    experts.supports_packed_ue8m0_act_scales = lambda: quant == "fp8_ue8m0"
    experts.finalize_weight_and_reduce_impl = topk_weight_and_reduce.TopKWeightAndReduceDelegate
    steps.post_init_setup(experts)
    return modular_kernel.FusedMoEKernelModularImpl(steps, experts)


def _as_layer(number: int, work: Any) -> Any:
    """Runs `work` where vLLM's runner of that layer would run its experts."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    runner = MagicMock(layer_name=f"layers.{number}", gate=None, _shared_experts=None)
    runner._maybe_dispatch = lambda x, logits: (x, logits, None)
    runner._apply_quant_method = lambda **inputs: (None, work())
    runner._maybe_combine = lambda shared, out: out
    return MoERunner._forward_impl(runner, None, None, None)


def _finalize(kernel: Any, y: Any, batch: Tokens, ids: Any, weights: Any, shared: Any) -> Any:
    x = batch.x
    beside = {"shared_experts": shared, "shared_experts_input": x}
    return kernel._finalize(torch.empty_like(x), y, x, weights, ids, False, **beside)


def _prepare(kernel: Any, batch: Tokens) -> Any:
    x, ids, weights = batch
    return kernel._prepare(x, weights, ids, trials.shape().num_experts, None, False)


def _by_expert(quant: str | None, shared: Any, kernel: Any, batch: Tokens) -> torch.Tensor:
    data, scales, _, *routing = _prepare(kernel, batch)
    return _finalize(kernel, trials.experts(data, scales, quant), batch, *routing, shared)


def _by_token(kernel: Any, batch: Tokens) -> torch.Tensor:
    """Expanded rows count as tokens of one choice each."""
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

    kernel.fused_experts.finalize_weight_and_reduce_impl = TopKWeightAndReduceNoOP
    rows, _, _, ids, weights = _prepare(kernel, batch)
    return _finalize(kernel, trials.sums(rows, ids, weights), batch, ids, weights, None)


def _forward(layer: Any, kernels: Sequence[Any], batch: Tokens) -> torch.Tensor:
    for number, kernel in enumerate(kernels):
        batch = batch._replace(x=_as_layer(number, functools.partial(layer, kernel, batch)))
    return batch.x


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


def _low_latency(buffer: Any, quant: str | None) -> list[Any]:
    from vllm.model_executor.layers.fused_moe import all2all_utils

    shape = trials.shape()
    arguments = (buffer, shape.max_tokens, shape.world_size, quant is not None)
    steps = [all2all_utils.DeepEPLLPrepareAndFinalize(*arguments) for _ in range(trials.LAYERS)]
    return [_kernel(each, quant) for each in steps]


def _try(buffer: Any, quant: str | None, label: str = "", shared: Any = None) -> None:
    layer = functools.partial(_by_expert, quant, shared)
    forward = functools.partial(_forward, layer, _low_latency(buffer, quant))
    with armed():
        trials.run(f"one batch{label}", lambda batches: [forward(*batches)], 1, quant)
        step = functools.partial(forward, trials.some_tokens())
        plugins.require_halves(f"one batch{label}", (False, shared is not None), step)
        if trials.has_gpu():
            overlapped = functools.partial(_overlapped, forward)
            trials.run(f"dual-batch overlap{label}", overlapped, 2, quant)


def _fault_tolerance(group: Any) -> None:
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
    _PARALLEL.enable_fault_tolerance = False


def _batches(name: str, make_steps: Any, by_rank: bool = True) -> None:
    kernels = [_kernel(make_steps()) for _ in range(trials.LAYERS)]
    with armed():
        trials.run_eagerly(name, functools.partial(_forward, _by_token, kernels), None, by_rank)


def _place() -> tuple[int, int, int]:
    shape = trials.shape()
    return shape.world_size, shape.world_size, shape.experts_of(dist.get_rank()).start


def _high_throughput(group: Any) -> None:
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import all2all_utils

    manager = all2all.DeepEPHTAll2AllManager(group)
    steps = all2all_utils.DeepEPHTPrepareAndFinalize
    _batches("high throughput", functools.partial(steps, manager.get_handle({}), *_place()))
    manager.destroy()


def _v2(group: Any) -> None:
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import all2all_utils

    shape, manager = trials.shape(), all2all.DeepEPV2All2AllManager(group, device_group="NCCL's")
    sizes = {"num_max_tokens_per_rank": trials.PREFILL, "hidden": shape.hidden}
    buffer = manager.get_handle(sizes | {"num_topk": shape.top_k, "use_fp8_dispatch": False})
    arguments = (buffer, *_place(), shape.num_experts, shape.top_k)
    steps = functools.partial(all2all_utils.DeepEPV2PrepareAndFinalize, *arguments)
    _batches("V2", steps)
    if "do_expand" in inspect.signature(steps).parameters:  # from 0.36 on
        for waits in (False, True):
            expanded = functools.partial(
                steps, do_expand=True, do_cpu_sync=waits, expert_alignment=128
            )
            _batches(f"V2, expanded{' with a CPU sync' * waits}", expanded, by_rank=False)
        if (seconds := buffer._comm.status.timeout) != _PARALLEL.all2all_timeout_seconds:
            raise SystemExit(f"the timeout is {seconds}, and not that of --all2all-timeout-seconds")
    manager.destroy()


def _flags(engine_args: Any) -> None:
    def start(backend: str) -> None:
        parallel = Mock(all2all_backend=backend)
        engine_args.create_engine_config(Mock(parallel_config=parallel))

    start("deepep_v2")
    plugins.require_error("flags without DeepEP", "backend is mori", lambda: start("mori"))


def _out_of_step(group: Any) -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    kernel, _ = _low_latency(_manager_and_buffer(group)[1], None)
    _as_layer(dist.get_rank(), lambda: _prepare(kernel, trials.some_tokens()))
    trials.synchronize()
    step = functools.partial(WorkerWrapperBase.execute_model, Mock(), None)
    plugins.require_error("ranks in different layers", "in different layers", step)


def _metrics() -> None:
    """After one step, the registry that the server shows has every rank's waits."""
    from vllm.v1.metrics.prometheus import get_prometheus_registry
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    WorkerWrapperBase.execute_model(Mock(), None)
    deadline = time.monotonic() + 30
    for rank in range(dist.get_world_size()):
        sample = ("ll_ep_wait_seconds_total", {"rank": str(rank), "peer": "0"})
        while get_prometheus_registry().get_sample_value(*sample) is None:
            if time.monotonic() > deadline:
                raise SystemExit(f"the metrics lack rank {rank}")
            time.sleep(0.05)
    trials.report("every rank is among the Prometheus metrics")


def run() -> None:
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe import all2all_utils  # noqa: F401
    from vllm.utils import import_utils

    import_utils.has_deep_ep()  # vLLM looks for it before it loads plug-ins
    if not trials.has_gpu():
        torch.cuda.is_current_stream_capturing = lambda: False
    # The real one would need all of vLLM. This one is given the configuration that it returns.
    EngineArgs.create_engine_config = functools.wraps(EngineArgs.create_engine_config)(lambda c: c)
    plugins.take_over(PACKAGE)
    _flags(EngineArgs)

    ranks, device = (
        [list(range(dist.get_world_size()))],
        trials.has_gpu() and torch.cuda.current_device(),
    )
    group = parallel_state.GroupCoordinator(ranks, int(device), "gloo", False)
    parallel_state._DP = parallel_state._TP = group
    manager, buffer = _manager_and_buffer(group.cpu_group)
    _try(buffer, "fp8_ue8m0")
    _try(buffer, None, " with shared experts", shared=Mock())
    _metrics()
    manager.destroy()
    if trials.has_gpu():
        _fault_tolerance(group)
    _high_throughput(group.cpu_group)
    _v2(group.cpu_group)
    _out_of_step(group.cpu_group)
