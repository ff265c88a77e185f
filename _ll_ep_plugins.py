"""What vLLM and SGLang load in each of their processes, whether or not ll_ep is wanted.

It lies outside the package, since importing that takes long.
"""

import os


class StartUpFailure(BaseException):
    """SGLang only logs a plug-in's `Exception`, and would go on with DeepEP."""


def _take_over(package: str) -> None:
    if os.environ.get("LL_EP", "") not in ("", "0"):
        from ll_ep import _engines

        _engines.take_over(package)


def vllm() -> None:
    _take_over("vllm")


def sglang() -> None:
    try:
        _take_over("sglang")
    except Exception as error:
        raise StartUpFailure(f"ll_ep cannot take over: {error}") from error
