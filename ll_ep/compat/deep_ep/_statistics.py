"""DeepEP's statistics arguments, which are added to after a receive."""

from typing import Any, Self

import torch

from ..._calls import Call, Exchange
from ..._tensors import for_kernel


def checked_totals(exchange: Exchange, totals: Any) -> torch.Tensor:
    name, size = "cumulative_local_expert_recv_stats", (len(exchange.experts),)
    return for_kernel(name, totals, size, (torch.int32,), exchange.device, "[local experts]")


class Statistics:
    """`costs` gets the cycles spent waiting for each rank, and `totals` each expert's rows."""

    def __init__(self, exchange: Exchange, call: str, costs: Any, totals: Any) -> None:
        if costs is not None:
            name, size = f"{call}_wait_recv_cost_stats", (exchange.shape.world_size,)
            costs = for_kernel(name, costs, size, (torch.int64,), exchange.device, "[num_ranks]")
        self._exchange = exchange
        self._costs = costs
        self._totals = None if totals is None else checked_totals(exchange, totals)

    @classmethod
    def of(cls, exchange: Exchange, call: str, costs: Any, totals: Any = None) -> Self | None:
        return None if costs is None and totals is None else cls(exchange, call, costs, totals)

    def wait(self, call: Call[Any]) -> None:
        """Receives on the call's own stream, and counts it once."""
        exchange, costs, totals = self._exchange, self._costs, self._totals
        waited = exchange.comm.region("waited_ns")
        exchange.runtime.keep([costs, totals], call.stream)
        with exchange.runtime.using(call.stream):
            before = None if costs is None else waited.clone()
            result = call.wait()
            if before is not None:
                costs.add_(((waited - before).double() * _cycles_per_ns(exchange.device)).long())
            if totals is not None:
                totals.add_(result.counts)
        self._costs = self._totals = None


def _cycles_per_ns(device: torch.device) -> float:
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "clock_rate", 1e6) / 1e6
