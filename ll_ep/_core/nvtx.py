"""LL_EP_NVTX=1 gives each call a range in a profiler's timeline."""

import os

import torch


def is_wanted() -> bool:
    return os.environ.get("LL_EP_NVTX") == "1" and torch.cuda.is_available()


def add_ranges(owner: object, *methods: str) -> None:
    """Wraps some methods of one object. Without the variable nothing is wrapped, at no cost."""
    if is_wanted():
        for name in methods:
            setattr(owner, name, torch.cuda.nvtx.range(f"ll_ep.{name}")(getattr(owner, name)))
