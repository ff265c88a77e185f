"""DeepEP's statistics arguments, which are added to after a receive."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._core.exchange import Exchange
from ..._core.handle import Handle
from ..._jit.gpu import torch_stream
from ..._tensors import for_kernel


def _cycles_per_ns(device: torch.device) -> float:
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "clock_rate", 1e6) / 1e6


def observer_for(exchange: Exchange, call: str, costs: Any, totals: Any = None) -> Any:
    """`costs` gets the cycles spent waiting for each rank, and `totals` each expert's rows."""
    if costs is None and totals is None:
        return None
    device, experts = exchange.device, len(exchange.experts)
    if costs is not None:
        name, size = f"{call}_wait_recv_cost_stats", (exchange.shape.world_size,)
        costs = for_kernel(name, costs, size, (torch.int64,), device, "[num_ranks]")
    if totals is not None:
        name = "cumulative_local_expert_recv_stats"
        totals = for_kernel(name, totals, (experts,), (torch.int32,), device, "[local experts]")

    @contextlib.contextmanager
    def observe(handle: Handle, stream: int) -> Iterator[None]:
        exchange.runtime.keep([costs, totals], stream)
        waited = exchange.comm.region("waited_ns")
        with torch.cuda.stream(torch_stream(device, stream) if device.type == "cuda" else None):
            before = None if costs is None else waited.clone()
            yield
            if before is not None:
                costs.add_(((waited - before).double() * _cycles_per_ns(device)).long())
            if totals is not None:
                totals.add_(handle.spec.plan["counts"].view(handle.plan, torch.int32)[:experts])

    return observe
