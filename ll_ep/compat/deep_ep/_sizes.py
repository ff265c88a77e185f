"""From a shape to a number of bytes, and from that number alone back to a heap.

The constructor is told no shape, and a heap's regions must never move. So each region is a fixed
multiple of one unit: about the bytes of one rank's tokens.
"""

import bisect
import dataclasses
import math
from typing import Any

from ..._abi.constants import LINE_BYTES, MAX_BATCH_TOKENS
from ..._abi.layout import HeapBudget, HeapLayout
from ..._abi.regions import RegionTable
from ..._abi.shape import LIMITS, Shape, ceil_div, round_up, whole_number
from ..._abi.topology import ALL_MAPPED, Topology
from ..._comm import CommSettings
from ..._errors import BadArgument

_OUTPUTS = 11  # units, which is DeepEP's largest top-k in low-latency mode
_NARROW = 12 * 6144  # the hint also covers any top-k up to this many channels over the hidden size
_MANIFESTS = 64  # in a unit
_GRAIN = _MANIFESTS * 128
_MOST_BYTES = 2**48
_ELASTIC_GRAIN = 2**21
_ANY_EXPERTS = 2**15  # bytes more for each manifest, where the number of experts comes later
# The largest heap for rounds, for up to so many ranks. At DeepSeek-V3's shape that is 512 tokens on
# 8 ranks, and with all staging under 1 GB on 64.
_ROUND_BYTES = {8: 240_000_000, 64: 512_000_000, LIMITS["world_size"]: 1_024_000_000}


def _budget(unit: int, local_experts: int = _OUTPUTS, outputs: int = _OUTPUTS) -> HeapBudget:
    manifest, pair_outputs = unit // _MANIFESTS, min(outputs, local_experts) * unit
    return HeapBudget(manifest, manifest, unit, outputs * unit, pair_outputs, LIMITS["top_k"])


def _bytes_for(unit: int, world_size: int, outputs: int = _OUTPUTS) -> int:
    """Those of the rows and manifests. The heap's few counters come on top."""
    budgets = (_budget(n, outputs=outputs) for n in (unit, 0))
    whole, counters = (budget.heap(world_size, ALL_MAPPED, False).nbytes for budget in budgets)
    return whole - counters


def bytes_needed(shape: Shape, outputs: int = _OUTPUTS) -> int:
    needs = HeapLayout(shape).needs
    unit = max(needs.tokens, needs.manifest * _MANIFESTS, ceil_div(needs.outputs, outputs))
    return _bytes_for(round_up(unit, _GRAIN), shape.world_size, outputs)


def _most_for_rounds(world_size: int) -> int:
    return next(nbytes for ranks, nbytes in _ROUND_BYTES.items() if world_size <= ranks)


def _hint_for_rounds(world_size: int, tokens: int, hidden: int, top_k: int) -> int:
    experts = min(world_size * top_k, LIMITS["num_experts"])
    shape = Shape(world_size, experts, hidden, top_k, min(tokens, LIMITS["max_tokens"]))
    return min(bytes_needed(shape, top_k), _most_for_rounds(shape.world_size))


def normal_hint(hidden_bytes: int, world_size: int) -> int:
    """Rounds of more than 1024 tokens would gain little."""
    hidden = ceil_div(whole_number("hidden_bytes", hidden_bytes, 1, 4 * LIMITS["hidden"]), 2)
    return _hint_for_rounds(world_size, 1024, min(hidden, LIMITS["hidden"]), _OUTPUTS)


def elastic_hint(world_size: int, max_tokens: int, hidden: int, top_k: int) -> int:
    """A top-k of 0 stands for one that is not known yet."""
    tokens = whole_number("num_max_tokens_per_rank", max_tokens, 1, MAX_BATCH_TOKENS)
    top_k = whole_number("num_topk", top_k, 0, LIMITS["top_k"]) or _OUTPUTS
    return round_up(_hint_for_rounds(world_size, tokens, hidden, top_k), _ELASTIC_GRAIN)


def size_hint(max_tokens: int, hidden: int, world_size: int, num_experts: int) -> int:
    hidden = whole_number("hidden", hidden, 1, LIMITS["hidden"])
    top_k = min(max(_OUTPUTS, _NARROW // hidden), LIMITS["top_k"])
    return bytes_needed(Shape(world_size, num_experts, hidden, top_k, max_tokens))


class HeapSettings(CommSettings):
    orders_all_launches = True  # as DeepEP's own stream does
    has_check = False

    size_name, hint_name = "num_rdma_bytes", "Buffer.get_low_latency_rdma_size_hint"

    def __init__(
        self, world_size: int, nbytes: int, local_experts: Any, outputs: int = _OUTPUTS, **comm: Any
    ) -> None:
        super().__init__(world_size, **comm)
        least = _bytes_for(_GRAIN, world_size, outputs)
        self.nbytes = whole_number(self.size_name, nbytes, 0, _MOST_BYTES)
        if nbytes < least:
            raise ValueError(
                f"{self.size_name}={nbytes} holds no token; pass what {self.hint_name} returns"
            )
        if isinstance(local_experts, float) and math.isfinite(local_experts):
            local_experts = math.ceil(local_experts)  # callers divide the experts by the ranks
        self.local_experts = whole_number("num_qps_per_rank", local_experts, 1, 2**31)
        self.budget = _budget(nbytes // least * _GRAIN, self.local_experts, outputs)

    def shared_fields(self) -> dict[str, Any]:
        own = {self.size_name: self.nbytes, "num_qps_per_rank": self.local_experts}
        return super().shared_fields() | own

    def budget_on(self, topology: Topology) -> HeapBudget:
        """A hint is given before the nodes are known. So the room that relays need comes on top,
        and any shape that fits one route fits the other."""
        if not topology.relays:
            return self.budget
        # Its manifests have a second header and second bitmaps, which are smaller than the rest.
        manifest = 2 * self.budget.manifest
        # An entry has 4 bytes, and its output at least a line.
        entries = round_up(4 * self.budget.outputs // LINE_BYTES, LINE_BYTES)
        message = topology.node_ranks * manifest + entries
        return self.budget._replace(manifest=manifest, message_manifests=message)

    def heap(self, topology: Topology) -> RegionTable:
        table = self.budget_on(topology).heap(self.world_size, topology, self.masking)
        table.nbytes = max(table.nbytes, self.nbytes)
        return table

    def layout(self, shape: Shape, topology: Topology) -> HeapLayout:
        if (needed := bytes_needed(shape)) > self.nbytes:
            reason = (
                f"is too small for {shape.max_tokens} tokens of {shape.hidden} {shape.dtype} "
                f"channels with top-{shape.top_k}"
            )
            fix = f"make the buffer with at least {needed}"
            raise BadArgument.of("num_rdma_bytes", self.nbytes, reason, fix)
        budget = self.budget_on(topology)
        layout = HeapLayout(
            shape, topology, self.masking, budget=budget, fp8=self.fp8, is_deep_ep=True
        )
        has_pairs = topology.has_put_peers or self.masking  # room for each pair of ranks
        if has_pairs and layout.needs.pair_outputs > self.budget.pair_outputs:
            reason = f"is too few for num_experts={shape.num_experts}"
            fix = f"make the buffer with at least {layout.local_experts}"
            raise BadArgument.of("num_qps_per_rank", self.local_experts, reason, fix)
        return layout

    def layout_for_rounds(self, shape: Shape, topology: Topology) -> HeapLayout:
        """With as many tokens in a round as the heap holds."""
        budget = self.budget_on(topology)

        def layout(tokens: int) -> HeapLayout:
            sized = dataclasses.replace(shape, max_tokens=tokens)
            return HeapLayout(sized, topology, self.masking, budget=budget, fp8=self.fp8)

        sizes = range(1, LIMITS["max_tokens"] + 1)
        if not (most := bisect.bisect(sizes, False, key=lambda n: not layout(n).fits_budget())):
            raise ValueError(
                f"one token of {shape.hidden} {shape.dtype} channels with top-{shape.top_k} of "
                f"{shape.num_experts} experts does not fit {self.size_name}={self.nbytes}; "
                f"pass what {self.hint_name} returns"
            )
        return layout(most)


class _RoundSettings(HeapSettings):
    """A heap for batches alone. Bytes beyond what rounds can use are not allocated."""

    def __init__(self, world_size: int, nbytes: int, outputs: int, **comm: Any) -> None:
        nbytes = min(
            whole_number(self.size_name, nbytes, 0, _MOST_BYTES), _most_for_rounds(world_size)
        )
        super().__init__(world_size, nbytes, LIMITS["top_k"], outputs, **comm)
        manifest = self.budget.manifest + _ANY_EXPERTS
        self.budget = self.budget._replace(manifest=manifest, message_manifests=manifest)

    def shared_fields(self) -> dict[str, Any]:
        return super().shared_fields() | {"num_topk": self.budget.outputs // self.budget.tokens}


class NormalSettings(_RoundSettings):
    size_name, hint_name = "num_nvl_bytes", "Config.get_nvl_buffer_size_hint"

    def __init__(self, world_size: int, nvl_bytes: int, rdma_bytes: int, **comm: Any) -> None:
        nvl_bytes = whole_number("num_nvl_bytes", nvl_bytes, 0, _MOST_BYTES)
        rdma_bytes = whole_number("num_rdma_bytes", rdma_bytes, 0, _MOST_BYTES)
        super().__init__(world_size, max(nvl_bytes, rdma_bytes), _OUTPUTS, **comm)


class ElasticSettings(_RoundSettings):
    size_name, hint_name = "num_bytes", "ElasticBuffer.get_buffer_size_hint"

    def __init__(
        self,
        world_size: int,
        nbytes: int | None,
        max_tokens: int,
        hidden: int,
        top_k: int,
        **comm: Any,
    ) -> None:
        if nbytes is None:
            nbytes = elastic_hint(world_size, max_tokens, hidden, top_k)
        self.max_tokens = whole_number("num_max_tokens_per_rank", max_tokens, 0, MAX_BATCH_TOKENS)
        outputs = whole_number("num_topk", top_k, 0, LIMITS["top_k"]) or _OUTPUTS
        self.given_bytes = nbytes
        super().__init__(world_size, nbytes, outputs, **comm)
