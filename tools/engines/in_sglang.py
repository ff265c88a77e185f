"""SGLang's dispatchers under the plug-in, with Blackwell's formats and DeepSeek's schedules."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, Mock

import plugins
import torch
import torch.distributed as dist
import trials
from wheels import StandIn

from ll_ep import reference
from ll_ep._testing.tokens import Tokens

PACKAGE, VERSIONS = "sglang", ["1.0.1"]
IMPORTS = {"msgspec": "msgspec"}
UNUSED = ["meteorjson"]
REAL = [
    "kernels.ops.quantization.fp8_kernel",
    "srt.arg_groups.arg_utils",
    "srt.arg_groups.choices",
    "srt.arg_groups.field_order",
    "srt.arg_groups.fields*",
    "srt.arg_groups.model_override_base",
    "srt.configs.unlimited_ocr_v2",
    "srt.server_args",
    "srt.model_executor.model_runner",
    "srt.environ",
    "srt.runtime_context",
    "srt.batch_overlap.operations*",
    "srt.layers.dp_attention",
    "srt.layers.moe.utils",
    "srt.layers.moe.token_dispatcher.base",
    "srt.layers.moe.token_dispatcher.deepep*",
    "srt.model_executor.forward_context",
    "srt.model_executor.forward_mode",
]
_GEMM = SimpleNamespace(
    ENABLE_JIT_DEEPGEMM=True,
    DEEPGEMM_BLACKWELL=False,
    DEEPGEMM_SCALE_UE8M0=False,
    DEEPGEMM_NEED_TMA_ALIGNED_SCALES=True,
)
GIVEN: dict[str, Any] = {
    "srt.layers.deep_gemm_wrapper": _GEMM,
    "srt.arg_groups.validation_hook.check_server_args": lambda server_args: None,
    "srt.eplb.expert_distribution.get_global_expert_distribution_recorder": Mock,
    "srt.utils.nvtx_utils.operations_nvtx_range": lambda **label: contextlib.nullcontext(),
    **{
        f"srt.utils.is_{name}": lambda: False
        for name in ("hip", "sail", "blackwell", "flashinfer_available")
    },
}


class Experts:
    """The steps of a MoE block, as SGLang's overlap strategies name them."""

    def __init__(self, dispatchers: Sequence[Any], quant: str | None) -> None:
        self.dispatchers, self.quant = dispatchers, quant

    def __getattr__(self, name: str) -> Any:
        """All other steps, such as attention, pass their input on."""
        return self if name in ("mlp", "self_attn") else lambda state, **inputs: inputs

    def answer(self, received: Any) -> tuple[torch.Tensor, ...]:
        data, scales = received.hidden_states, received.hidden_states_scale
        if self.quant == "nvfp4":  # back from the order of its GEMM
            data, tiles = data.permute(2, 0, 1), scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3)
            scales = tiles.flatten(4).flatten(1, 3)[:, : data.shape[1]]
        return trials.experts(data, scales, self.quant), received.topk_ids, received.topk_weights

    def op_dispatch_a(self, state: Any, batch: Tokens, index: int, **rest: Any) -> None:
        state.update({"batch": batch, "index": index, "dispatcher": self.dispatchers[index]})
        state.dispatcher.dispatch_a(batch.x, _routing(batch))

    def op_dispatch_b(self, state: Any) -> None:
        state.received = state.dispatcher.dispatch_b()

    def op_combine_a(self, state: Any) -> None:
        state.dispatcher.combine_a(self.answer(state.pop("received")))

    def op_combine_b(self, state: Any) -> dict[str, Any]:
        out = state.pop("dispatcher").combine_b()
        return {"batch": state.pop("batch")._replace(x=out), "index": state.pop("index")}


def _routing(batch: Tokens) -> SimpleNamespace:
    return SimpleNamespace(topk_ids=batch.topk_idx.int(), topk_weights=batch.topk_weights)


def _layers(quant: str | None, hooks: bool = True, mode: str = "low_latency") -> list[Experts]:
    from sglang.srt.layers.moe.token_dispatcher import deepep

    shape, _GEMM.DEEPGEMM_BLACKWELL = trials.shape(), quant == "fp8_ue8m0"
    scheme: dict[str, Any] = {"dispatcher_output_dtype": "fp8" if quant else "bf16"}
    if quant == "nvfp4":
        scheme["input_global_scale"] = torch.ones(1, device=trials.device())

    def dispatcher() -> Any:
        made = deepep.DeepEPDispatcher(
            dist.group.WORLD,
            router_topk=shape.top_k,
            num_experts=shape.num_experts,
            num_local_experts=shape.num_experts // shape.world_size,
            hidden_size=shape.hidden,
            params_dtype=shape.dtype,
            deepep_mode=deepep.DeepEPMode(mode),
            return_recv_hook=hooks,
        )
        made.set_quant_config(scheme)
        return made

    return [Experts([dispatcher(), dispatcher()], quant) for _ in range(trials.LAYERS)]


def _plain(layers: Sequence[Experts], batches: Sequence[Tokens]) -> list[torch.Tensor]:
    (batch,) = batches
    for layer in layers:
        received = layer.dispatchers[0].dispatch(batch.x, _routing(batch))
        batch = batch._replace(x=layer.dispatchers[0].combine(layer.answer(received)))
    return [batch.x]


def _beside_shared_experts(layers: Sequence[Experts]) -> Sequence[Experts]:
    """Single-batch overlap with `overlap=False`: combine is sent from a second stream."""
    for layer in layers:
        dispatcher, done = layer.dispatchers[0], torch.cuda.Event()
        side = Mock(overlap=False, stream=torch.cuda.Stream(), wait_event=done, signal=None)
        dispatcher.set_overlap_args(side, {"block_m": 64, "threshold": 0})
        dispatcher.register_pre_combine_hook(lambda _, rows, done=done: done.record())
    return layers


def _overlapped(strategy: Any, batches: Sequence[Tokens]) -> list[torch.Tensor]:
    from sglang.srt.batch_overlap import operations
    from sglang.srt.model_executor import forward_context as contexts

    inputs = [{"batch": b, "index": i, "forward_batch": MagicMock()} for i, b in enumerate(batches)]
    with contexts.forward_context(contexts.ForwardContext(attn_backend=None)):
        outputs = operations.execute_overlapped_operations(
            inputs, [strategy.operations] * 2, [0, strategy.tbo_delta_stages]
        )
    return [output["batch"].x for output in outputs]


def _values(received: Any) -> torch.Tensor:
    data, scales = received.hidden_states, received.hidden_states_scale
    return data if scales is None else reference.dequantize(data, scales, torch.bfloat16)


def _token_sums(received: Any) -> torch.Tensor:
    return trials.local_sums(_values(received), received.topk_ids, received.topk_weights)


def _through_v2(dispatcher: Any, batch: Tokens) -> torch.Tensor:
    from sglang.srt.layers.moe.token_dispatcher.deepep_v2 import DeepEPv2CombineInput

    for _ in range(trials.LAYERS):
        received = dispatcher.dispatch(batch.x, _routing(batch))
        answer = DeepEPv2CombineInput(_token_sums(received), received.topk_weights)
        batch = batch._replace(x=dispatcher.combine(answer))
    return batch.x


def _v2_as_on_blackwell() -> None:
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    shape, group = trials.shape(), dist.group.WORLD
    sizes = {"router_topk": shape.top_k, "num_experts": shape.num_experts}
    sizes |= {"num_local_experts": shape.num_experts // shape.world_size}
    sizes |= {"hidden_size": shape.hidden, "params_dtype": shape.dtype}
    os.environ["SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(trials.PREFILL)
    deepep_v2._get_allow_hybrid_mode = lambda: True
    dp_attention.set_is_extend_in_batch(True)
    for quant in (None, "fp8"):
        elastic = deepep_v2.DeepEPv2Dispatcher(group, **sizes, use_fp8_dispatch=bool(quant))
        elastic._impl._prefill_expand_enabled = False
        forward = functools.partial(_through_v2, elastic)
        trials.run_eagerly("V2, prefill, not expanded", forward, quant)


def _prefill(layers: Sequence[Experts], batch: Tokens) -> torch.Tensor:
    for dispatcher in (layer.dispatchers[0] for layer in layers):
        received = dispatcher.dispatch(batch.x, _routing(batch))
        answer = (_token_sums(received), received.topk_ids, received.topk_weights)
        batch = batch._replace(x=dispatcher.combine(answer))
    return batch.x


def _auto() -> None:
    """Prefill and decode take turns on one buffer, which later dispatchers share."""
    from sglang.srt.layers import dp_attention

    layers = _layers("fp8", mode="auto")
    for _ in range(2):
        dp_attention.set_is_extend_in_batch(True)
        trials.run_eagerly("auto, prefill", functools.partial(_prefill, layers), "fp8")
        dp_attention.set_is_extend_in_batch(False)
        trials.run("auto, decode", functools.partial(_plain, layers), 1, "fp8")


def _low_latency(strategies: Any) -> None:
    for quant in (None, "fp8_ue8m0", "nvfp4"):
        trials.run("one batch", functools.partial(_plain, _layers(quant)), 1, quant)
    step = functools.partial(_plain, _layers(None), [trials.some_tokens()])
    plugins.require_halves("one batch", (False, False), step)
    trials.run("async_finish", functools.partial(_plain, _layers("fp8", hooks=False)), 1, "fp8")
    if trials.has_gpu():
        layers = _beside_shared_experts(_layers("fp8"))
        trials.run("combine on a second stream", functools.partial(_plain, layers), 1, "fp8")
    for phase in ("decode", "prefill"):
        strategy_of = getattr(strategies, f"_compute_moe_deepseek_blog_{phase}")
        strategy = strategies.OperationsStrategy.concat(list(map(strategy_of, _layers("fp8"))))
        forward = functools.partial(_overlapped, strategy)
        trials.run(f"two-batch overlap in the {phase} order", forward, 2, "fp8")


def _flags() -> None:
    from sglang.srt.server_args import ServerArgs

    ServerArgs.check_server_args(SimpleNamespace(moe_a2a_backend="deepep"))
    check = functools.partial(ServerArgs.check_server_args, SimpleNamespace(moe_a2a_backend="none"))
    plugins.require_error("flags without DeepEP", "backend is none", check)


def _out_of_step() -> None:
    """It leaves the buffer unusable."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    layers, batch = _layers(None), trials.some_tokens()
    layers[dist.get_rank() % 2].dispatchers[0].dispatch(batch.x, _routing(batch))
    trials.synchronize()
    step = functools.partial(ModelRunner.forward, None, None)
    plugins.require_error("ranks in different layers", "in different layers", step)


def run() -> None:
    logging.Logger.info_once = logging.Logger.info
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2  # noqa: F401

    GIVEN["srt.layers.moe.token_dispatcher.DeepEPConfig"] = deepep.DeepEPConfig
    from sglang.srt.batch_overlap import operations_strategy as strategies

    fp8_kernel.sglang_per_token_group_quant_fp8 = lambda x, *_, **__: reference.quantize(x)
    if not trials.has_gpu():  # SGLang asks for the number of SMs
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=40)
    plugins.take_over(PACKAGE)
    runtime_context._CONTEXT._server_args = ()  # no flags were given
    StandIn.armed = True
    _flags()
    _auto()
    _low_latency(strategies)
    _v2_as_on_blackwell()
    _out_of_step()
