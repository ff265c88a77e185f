"""DeepEP V1's normal mode, which takes any number of tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from ... import reference
from ..._abi.constants import MAX_BATCH_TOKENS
from ..._abi.shape import LIMITS, experts_of, round_up, whole_number
from ..._calls import AT_ONCE, Batch, CombineOptions, dispatch_again
from ..._calls.traced import outside_graph
from ..._tensors import for_kernel, strides_of
from . import _batches, _sizes
from ._events import EventOverlap
from ._heap import SharedHeap, require_rows
from ._normal_handle import NormalHandle
from ._normal_rows import NormalRows


@dataclass
class Config:
    """DeepEP's tuning, which has no effect here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    @outside_graph
    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """One heap serves both kinds of link, so the two hints are the same."""
        return _sizes.normal_hint(hidden_bytes, num_ranks)

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


def _rows_naming(index: torch.Tensor, size: int) -> torch.Tensor:
    """int32 `[size]`: how many rows name each value, once or more. Negative ones name none.

    Summing `marked` would take memory for each row and value, and `bincount` waits for the GPU.
    """
    ordered = index.sort(1).values
    is_first = ordered >= 0
    is_first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    counts = index.new_zeros(size, dtype=torch.int32)
    return counts.index_add_(0, ordered.clamp(min=0).flatten(), is_first.flatten().int())


class NormalMode(SharedHeap):
    num_sms = 20

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """It is kept for callers that read it back, and limits nothing."""
        if new_num_sms % 2:
            raise ValueError(f"new_num_sms={new_num_sms} is odd; pass an even number")
        NormalMode.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(NormalMode.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(NormalMode.num_sms)

    @outside_graph
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns this rank's tokens for each rank, node and expert, `is_token_in_rank` and an
        event. Of all that, `dispatch` needs only the number of experts."""
        comm = self._comm
        experts = whole_number("num_experts", num_experts, 1, LIMITS["num_experts"])
        require_rows("topk_idx", topk_idx)
        form = (topk_idx.shape, (torch.int64, torch.int32), comm.device, "[tokens, top_k]")
        given = for_kernel("topk_idx", topk_idx, *form, strides_of(topk_idx))

        def count() -> tuple[Any, ...]:
            ids, by_node = given.long(), None
            ids = ids.where(ids < experts, -1)
            ranks = reference.ranks_of(ids, experts, comm.world_size)
            in_rank = _batches.marked(ranks, comm.world_size).contiguous()
            if comm.topology.has_put_peers:
                nodes, size = self._nodes()
                by_node = _rows_naming(ranks // size, nodes)
            by_rank = _rows_naming(ranks, comm.world_size)
            return by_rank, by_node, _rows_naming(ids, experts), in_rank

        layout, event = self._enqueue(count, topk_idx, previous_event, async_finish)
        return *layout, event

    @outside_graph
    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns `(recv_x, recv_topk_idx, recv_topk_weights, counts, handle, event)`."""
        rows = NormalRows.of(x)
        if handle is not None:
            handle = NormalHandle.of(handle, self._for_batches)

        def repeat() -> tuple[Any, ...]:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError(
                    "handle brings its own routing; leave topk_idx and topk_weights out"
                )
            exchange = _batches.exchange_named(handle._batch.owner, self._for_batches)
            again = dispatch_again(exchange, rows.options(), rows.for_core(), handle._batch)
            return rows.received(again.start().outcome()), None, None, None, None

        def route() -> tuple[Any, ...]:
            if not isinstance(num_tokens_per_expert, torch.Tensor):
                raise TypeError(
                    f"num_tokens_per_expert is {num_tokens_per_expert!r}; pass it as "
                    "get_dispatch_layout returned it, or pass a handle"
                )
            ids, experts = topk_idx, len(num_tokens_per_expert)
            if ids is None:
                ids = self._ids_for_layout(is_token_in_rank, experts, topk_weights)
            exchange = self._exchange_for(x, ids, experts, rows.packing)
            options = rows.options(expert_alignment)
            arguments = (exchange, options, rows.for_core(), ids, topk_weights, None, self._tag())
            world = self._comm.world_size
            worst = whole_number("num_worst_tokens", num_worst_tokens, 0, MAX_BATCH_TOKENS * world)
            if worst:
                name = "num_worst_tokens // ranks"
                batch = Batch(*arguments, bound=worst // world, rows=worst, bound_name=name)
            else:
                batch = Batch(*arguments, bound=None)
            recv = batch.start().outcome()
            ours = NormalHandle(recv._handle, self._comm.rank, is_token_in_rank)
            if topk_idx is None:
                counts = [] if worst else self._own_counts(num_tokens_per_expert, expert_alignment)
                return rows.received(recv), None, None, counts, ours
            weights = None if topk_weights is None else recv.topk_weights
            counts = _batches.aligned_counts(recv._handle)
            return rows.received(recv), recv.topk_idx, weights, counts, ours

        work = route if handle is None else repeat
        layout = (is_token_in_rank, num_tokens_per_expert) if topk_idx is None else ()
        inputs = (x, handle, topk_idx, topk_weights, layout)
        results, event = self._enqueue(work, inputs, previous_event, async_finish)
        return *results, event

    def _ids_for_layout(self, is_token_in_rank: Any, experts: int, weights: Any) -> torch.Tensor:
        """Ids that take each token to the ranks that it is marked for, by their first experts."""
        if is_token_in_rank is None or weights is not None:
            raise TypeError(
                "topk_idx is None; pass it, or pass is_token_in_rank without topk_weights"
            )
        world, device = self._comm.world_size, self._comm.device
        form = ((-1, world), (torch.bool,), device, "[tokens, ranks]", strides_of(is_token_in_rank))
        marks = for_kernel("is_token_in_rank", is_token_in_rank, *form)
        if world > (most := LIMITS["top_k"]) and (marks.sum(1) > most).any():
            raise ValueError(f"is_token_in_rank sends a token to over {most} ranks; mark fewer")
        run, long_runs = divmod(experts, world)
        ranks = torch.arange(world, device=device)
        firsts = ranks * run + ranks.clamp(max=long_runs)
        return firsts.where(marks, -1).topk(min(world, most)).values

    def _own_counts(self, num_tokens_per_expert: torch.Tensor, alignment: int) -> list[int]:
        """Rows that travel without ids say nothing of the experts, so the hosts add the counts."""
        own = experts_of(self._comm.rank, self._comm.world_size, len(num_tokens_per_expert))
        everyones = self._ranks.all_gather(num_tokens_per_expert.tolist())
        return [round_up(sum(counts[expert] for counts in everyones), alignment) for expert in own]

    @outside_graph
    def combine(
        self,
        x: torch.Tensor,
        handle: Any,
        topk_weights: torch.Tensor | None = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns the unweighted sums over the ranks of `x` and of `topk_weights`, and an event."""
        handle, tensors = NormalHandle.of(handle, self._for_batches), (x, topk_weights, bias)
        exchange = _batches.exchange_named(handle._batch.owner, self._for_batches)
        options = CombineOptions(self._variables.reduce or "node")

        def work() -> _batches.Combined:
            return _batches.begin_combine(
                exchange, handle._batch, *tensors, options, AT_ONCE, sums_weights=True
            )()

        results, event = self._enqueue(work, (tensors, handle), previous_event, async_finish)
        return *results, event
