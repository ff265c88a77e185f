"""DeepEP V1's normal mode, which takes any number of tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from ... import reference
from ..._abi.constants import MAX_BATCH_TOKENS
from ..._abi.shape import LIMITS, ceil_div, whole_number
from ..._calls import AT_ONCE, Batch, CombineOptions, Handle, dispatch_again
from ..._tensors import for_kernel, strides_of
from . import _batches, _sizes
from ._events import EventOverlap
from ._heap import SharedHeap, require_rows


@dataclass
class Config:
    """DeepEP's tuning, which has no effect here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """One heap serves both kinds of link, so the two hints are the same."""
        return _sizes.normal_hint(hidden_bytes, num_ranks)

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class NormalHandle(tuple[Handle]):
    """DeepEP's is a tuple too, which callers only pass back."""

    @property
    def _batch(self) -> Handle:
        return self[0]


def _marked(index: torch.Tensor, size: int) -> torch.Tensor:
    """Bool `[T, size]`: which values each row names. Those outside the range name none."""
    marks = index.new_zeros((len(index), size + 1), dtype=torch.bool)
    return marks.scatter_(1, index.where(index >= 0, size).clamp(max=size), True)[:, :size]


def _rows_naming(index: torch.Tensor, size: int) -> torch.Tensor:
    """int32 `[size]`: how many rows name each value, once or more. Negative ones name none.

    Summing `_marked` would take memory for each row and value, and `bincount` waits for the GPU.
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
            in_rank = _marked(ranks, comm.world_size).contiguous()
            if comm.topology.has_put_peers:
                size = comm.topology.node_ranks if comm.topology.relays else sum(comm.mapped)
                by_node = _rows_naming(ranks // size, ceil_div(comm.world_size, size))
            by_rank = _rows_naming(ranks, comm.world_size)
            return by_rank, by_node, _rows_naming(ids, experts), in_rank

        layout, event = self._enqueue(count, topk_idx, previous_event, async_finish)
        return *layout, event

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

        def repeat() -> tuple[Any, ...]:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError(
                    "handle brings its own routing; leave topk_idx and topk_weights out"
                )
            exchange = self._exchange_of(handle, NormalHandle)
            again = dispatch_again(exchange, _batches.options_for(x), x, handle._batch)
            return _batches.received_x(again.start().outcome()), None, None, None, None

        def route() -> tuple[Any, ...]:
            if not isinstance(num_tokens_per_expert, torch.Tensor):
                raise TypeError(
                    f"num_tokens_per_expert is {num_tokens_per_expert!r}; pass it as "
                    "get_dispatch_layout returned it, or pass a handle"
                )
            exchange = self._exchange_for(x, topk_idx, len(num_tokens_per_expert))
            options = _batches.options_for(x, "dense", expert_alignment)
            arguments = (exchange, options, x, topk_idx, topk_weights, None, self._tag())
            world = self._comm.world_size
            rows = whole_number("num_worst_tokens", num_worst_tokens, 0, MAX_BATCH_TOKENS * world)
            if rows:
                name = "num_worst_tokens // ranks"
                batch = Batch(*arguments, bound=rows // world, rows=rows, bound_name=name)
            else:
                batch = Batch(*arguments, bound=None)
            recv = batch.start().outcome()
            weights = None if topk_weights is None else recv.topk_weights
            counts, ours = _batches.aligned_counts(recv._handle), NormalHandle([recv._handle])
            return _batches.received_x(recv), recv.topk_idx, weights, counts, ours

        work, inputs = route if handle is None else repeat, (x, handle, topk_idx, topk_weights)
        results, event = self._enqueue(work, inputs, previous_event, async_finish)
        return *results, event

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
        exchange, tensors = self._exchange_of(handle, NormalHandle), (x, topk_weights, bias)
        options = CombineOptions(self._reduce("node"))

        def work() -> _batches.Combined:
            return _batches.begin_combine(
                exchange, handle._batch, *tensors, options, AT_ONCE, sums_weights=True
            )()

        results, event = self._enqueue(work, (tensors, handle), previous_event, async_finish)
        return *results, event
