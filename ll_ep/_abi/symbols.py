"""The names that kernels are linked under, which are those that a profiler shows."""

import re
from collections.abc import Iterable


def own_symbols(kernels: Iterable[str]) -> dict[str, str]:
    return {kernel: f"ll_ep_{kernel}" for kernel in kernels}


def deep_ep_symbols(kernels: Iterable[str]) -> dict[str, str]:
    """DeepEP has one kernel for each kind of call, and its scripts allow a profile no other name
    with "dispatch" or "combine" in it. So all halves of a kind show as `ll_ep::dispatch` or
    `ll_ep::combine`: their C++ symbols differ only in a discriminator, which demangling drops."""
    symbols = {}
    for number, kernel in enumerate(kernels, 10):  # the mangling of smaller ones is different
        if half := re.match("(dispatch|combine)_(send|receive|whole)", kernel):
            symbols[kernel] = f"_ZZ5ll_epE{len(half[1])}{half[1]}__{number}_"
        else:
            plain = kernel.replace("dispatch", "tokens").replace("combine", "outputs")
            symbols[kernel] = f"ll_ep_{plain}"
    return symbols
