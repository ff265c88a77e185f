"""Patches SGLang, whose DeepEP dispatchers then drive ll_ep."""

import itertools
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

from . import deep_ep
from .calls import AT_ONCE, ROUTER_WEIGHTS, TAG, telling
from .engine import SGLANG
from .patching import around, replace


def patch() -> None:
    _declare_installed()
    _require_deep_ep_flags()
    _tag_layers()
    _describe_calls()
    _raise_before_each_step()


def _declare_installed() -> None:
    """A worker has imported the dispatchers, with DeepEP or without, before it loads plug-ins."""
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    deepep.Buffer, deepep.Config = deep_ep.Buffer, deep_ep.Config
    deepep_v2.ElasticBuffer = deep_ep.ElasticBuffer
    replace(deepep, "use_deepep", True)
    replace(deepep_v2, "use_deepep_v2", True)
    for module in (deepep, deepep_v2):
        module.sglang_per_token_group_quant_fp8 = sglang_per_token_group_quant_fp8
    # ll_ep's direct route takes any link.
    replace(deepep_v2, "_validate_direct_mode_nvlink_domain", lambda group: None)


def _require_deep_ep_flags() -> None:
    @around(ServerArgs, "check_server_args")
    def checked(original: Any, server_args: Any) -> None:
        original(server_args)
        if not (backend := resolved_view(server_args).moe_a2a_backend).startswith("deepep"):
            raise SGLANG.bypasses_ll_ep(f"its all-to-all backend is {backend}")


def _tag_layers() -> None:
    """Each layer has dispatchers of its own, which all ranks make in the same order."""
    numbers = itertools.count(1)

    def make(original: Any, dispatcher: Any, *args: Any, **kwargs: Any) -> None:
        original(dispatcher, *args, **kwargs)
        dispatcher._ll_ep_tag = next(numbers)

    def send(original: Any, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
        with telling(TAG, dispatcher._ll_ep_tag):
            return original(dispatcher, *args, **kwargs)

    for kind, method in (
        (deepep._DeepEPDispatcherImplNormal, "_dispatch_core"),
        (deepep._DeepEPDispatcherImplLowLatency, "_dispatch_core"),
        (deepep_v2._DeepEPv2Impl, "dispatch"),
    ):
        around(kind, "__init__")(make)
        around(kind, method)(send)


def _describe_calls() -> None:
    """With two-batch overlap SGLang calls the halves itself, and not these two methods."""

    @around(deepep._DeepEPDispatcherImplLowLatency, "_dispatch_core")
    def send(original: Any, dispatcher: Any, x: Any, ids: Any, weights: Any) -> Any:
        with telling(ROUTER_WEIGHTS, weights):
            return original(dispatcher, x, ids, weights)

    @around(deepep.DeepEPDispatcher, "dispatch")
    def dispatch(original: Any, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
        with telling(AT_ONCE, not dispatcher._deepep_dispatch_hooks.hook_dict):
            return original(dispatcher, *args, **kwargs)

    @around(deepep.DeepEPDispatcher, "combine")
    def combine(original: Any, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
        with telling(AT_ONCE, dispatcher.overlap_args is None):
            return original(dispatcher, *args, **kwargs)


def _raise_before_each_step() -> None:
    @around(ModelRunner, "forward")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        deep_ep.raise_reported()
        return original(*args, **kwargs)
