"""The engines that ll_ep can patch, and what their users call things."""

import importlib.metadata
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from .._errors import Error


@dataclass(frozen=True)
class Engine:
    title: str
    package: str
    tested: str  # the versions that the tests patch. Any other that has the same parts will do
    allowed_plugins: str  # the variable that limits which plug-ins it loads
    admits_ll_ep: Callable[[str], bool]  # given a value of that variable
    flags: str  # that choose DeepEP
    token_limit: str  # what sets the most tokens of a low-latency call
    fewer_tokens: str  # how to stay within that
    memory_share: str  # the flag for how much of a GPU it takes
    invariance: str  # the variable that asks for a request's bits not to depend on its batch

    def wants_invariance(self) -> bool:
        return os.environ.get(self.invariance, "").lower() not in ("", "0", "false", "no", "n")

    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            raise Error(f"{self.title} is not installed") from None

    def require_loadable(self) -> None:
        """That it is installed, and would load the plug-in."""
        self.version()
        allowed = os.environ.get(self.allowed_plugins)
        if allowed is not None and not self.admits_ll_ep(allowed):
            names = [name for name in map(str.strip, allowed.split(",")) if name]
            effect = "keeps the plug-in out" if names else "lets no plug-in load"
            fixed = ",".join(dict.fromkeys([*names, "ll_ep"]))
            raise Error(
                f"{self.allowed_plugins}={shlex.quote(allowed)} {effect}; "
                f"unset it, or set {self.allowed_plugins}={shlex.quote(fixed)}"
            )

    def bypasses_ll_ep(self, reason: str) -> Error:
        return Error(
            f"LL_EP=1 is set, but {self.title} would not use ll_ep, as {reason}; serve an MoE "
            f"model with {self.flags}, or unset LL_EP"
        )


VLLM = Engine(
    title="vLLM",
    package="vllm",
    tested="0.35 or 0.36",
    allowed_plugins="VLLM_PLUGINS",
    # To vLLM an empty value is an empty list, and a space is part of a name.
    admits_ll_ep=lambda value: "ll_ep" in value.split(","),
    flags="--data-parallel-size 2 or more, --enable-expert-parallel and --all2all-backend "
    "deepep_low_latency, deepep_high_throughput or deepep_v2",
    token_limit="--max-num-batched-tokens",
    fewer_tokens="lower --max-num-batched-tokens, or pass --all2all-backend deepep_v2",
    memory_share="--gpu-memory-utilization",
    invariance="VLLM_BATCH_INVARIANT",
)
SGLANG = Engine(
    title="SGLang",
    package="sglang",
    tested="1.0",
    allowed_plugins="SGLANG_PLUGINS",
    admits_ll_ep=lambda value: not value or "ll_ep" in map(str.strip, value.split(",")),
    flags="--tp-size 2 or more and --moe-a2a-backend deepep or deepep_v2",
    token_limit="SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK",
    fewer_tokens="raise that, or lower --max-running-requests. For prefill, pass --deepep-mode "
    "auto or lower --chunked-prefill-size",
    memory_share="--mem-fraction-static",
    invariance="SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
)
ENGINES = {engine.package: engine for engine in (VLLM, SGLANG)}
