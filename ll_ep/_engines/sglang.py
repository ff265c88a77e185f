"""Patches SGLang, whose DeepEP dispatchers then drive ll_ep."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from . import deep_ep
from .calls import AT_ONCE, ROUTER_WEIGHTS, TAG, telling
from .engine import SGLANG
from .patching import Patches, around, find, replace, require_fields

Original = Callable[[], Any]

_V1 = "sglang.srt.layers.moe.token_dispatcher.deepep"
_V2 = "sglang.srt.layers.moe.token_dispatcher.deepep_v2"
_QUANTIZER = "sglang.kernels.ops.quantization.fp8_kernel:sglang_per_token_group_quant_fp8"
_BACKENDS = ("deepep", "deepep_v2")
_TAGS = itertools.count(1)


def patch() -> Patches:
    patches = Patches(SGLANG)
    patches.apply(functools.partial(_check_flags, patches), _raise_before_each_step)
    patches.apply(_serve_v1, _describe_calls, feature="deepep")
    patches.apply(_serve_v2, feature="deepep_v2")
    patches.require_one_of(_BACKENDS)
    return patches


def _serve_v1() -> None:
    """A worker has imported the dispatchers, with DeepEP or without, before it loads plug-ins."""
    module = find(f"{_V1}:")
    module.Buffer, module.Config = deep_ep.Buffer, deep_ep.Config
    module.sglang_per_token_group_quant_fp8 = find(_QUANTIZER)
    replace(f"{_V1}:use_deepep", True)
    for mode in ("Normal", "LowLatency"):
        _tag_layers(f"{_V1}:_DeepEPDispatcherImpl{mode}", "_dispatch_core")


def _serve_v2() -> None:
    module = find(f"{_V2}:")
    module.ElasticBuffer = deep_ep.ElasticBuffer
    module.sglang_per_token_group_quant_fp8 = find(_QUANTIZER)
    replace(f"{_V2}:use_deepep_v2", True)
    # ll_ep's direct route takes any link.
    replace(f"{_V2}:_validate_direct_mode_nvlink_domain", lambda *_, **__: None)
    _tag_layers(f"{_V2}:_DeepEPv2Impl", "dispatch")


def _check_flags(patches: Patches) -> None:
    resolved_view = find("sglang.srt.arg_groups.model_override_base:resolved_view")
    require_fields("sglang.srt.server_args:ServerArgs", "moe_a2a_backend")

    @around("sglang.srt.server_args:ServerArgs.check_server_args")
    def checked(original: Original, self: Any) -> None:
        original()
        if (backend := resolved_view(self).moe_a2a_backend) not in _BACKENDS:
            raise SGLANG.bypasses_ll_ep(f"its all-to-all backend is {backend}")
        patches.require(backend)


def _tag_layers(dispatcher: str, method: str) -> None:
    """Each layer has dispatchers of its own, which all ranks make in the same order."""

    @around(f"{dispatcher}.__init__")
    def make(original: Original, self: Any) -> None:
        original()
        self._ll_ep_tag = next(_TAGS)

    @around(f"{dispatcher}.{method}")
    def send(original: Original, self: Any) -> Any:
        with telling(TAG, self._ll_ep_tag):
            return original()


def _describe_calls() -> None:
    """With two-batch overlap SGLang calls the halves itself, and not these two methods."""
    require_fields(f"{_V1}:DeepEPDispatcher", "_deepep_dispatch_hooks", "overlap_args")
    require_fields(f"{_V1}:DeepEPPDispatchHooks", "hook_dict")

    @around(f"{_V1}:_DeepEPDispatcherImplLowLatency._dispatch_core")
    def send(original: Original, topk_weights: Any) -> Any:
        with telling(ROUTER_WEIGHTS, topk_weights):
            return original()

    @around(f"{_V1}:DeepEPDispatcher.dispatch")
    def dispatch(original: Original, self: Any) -> Any:
        with telling(AT_ONCE, not self._deepep_dispatch_hooks.hook_dict):
            return original()

    @around(f"{_V1}:DeepEPDispatcher.combine")
    def combine(original: Original, self: Any) -> Any:
        with telling(AT_ONCE, self.overlap_args is None):
            return original()


def _raise_before_each_step() -> None:
    @around("sglang.srt.model_executor.model_runner:ModelRunner.forward")
    def step(original: Original) -> Any:
        deep_ep.raise_reported()
        return original()
