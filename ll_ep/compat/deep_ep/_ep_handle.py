"""DeepEP V2's record of a dispatch. What takes any work is made only when it is first read."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ... import reference
from ..._abi.constants import Listing
from ..._calls import Exchange, Received
from ..._calls.choices import choices_of, share_a_row
from ..._calls.traced import outside_graph
from ..._tensors import for_kernel, strides_of
from . import _batches, _metadata
from ._events import EventHandle
from ._lacking import NotOffered
from ._lending import lend, require_unedited

_METADATA = "recv_src_metadata"


class EPHandle:
    """Its tensors are valid once the dispatch's results are. Later calls follow changes to
    `num_sms` and `recv_src_metadata`, and refuse those to anything else that steers DeepEP's."""

    # DeepEP has these only between nodes, and callers are told of one; see the logical domain.
    token_metadata_at_forward = channel_linked_list = None
    deterministic_sort = NotOffered("sorting, though ll_ep's rows are in that order already")

    _ready: EventHandle | None = None  # the end of an asynchronous dispatch
    _assigned_metadata: Any = None

    def __init__(
        self,
        exchange: Exchange,
        recv: Received,
        topk_idx: Tensor,
        copies_ids: bool,
        cap: int,
        num_sms: int,
    ) -> None:
        self._exchange = exchange
        self._batch = recv._handle
        self._row_experts = recv._ids if not self._batch.spec.by_rank else None
        self._given_ids = None if copies_ids else topk_idx
        self._id_dtype = topk_idx.dtype
        self._cap = cap
        self._made: dict[str, Tensor] = {}  # by name. A `copy.copy` of the handle shares them
        self.num_sms = num_sms
        self.num_recv_tokens_per_expert_list = _batches.aligned_counts(self._batch)

    @property
    def do_expand(self) -> bool:
        return not self._batch.spec.by_rank

    @property
    def num_experts(self) -> int:
        return self._batch.spec.shape.num_experts

    @property
    def expert_alignment(self) -> int:
        return self._batch.spec.form.alignment

    @property
    def num_max_tokens_per_rank(self) -> int:
        return self._cap

    @property
    def num_recv_tokens(self) -> int:
        """Without a CPU sync, the most that there can be."""
        batch = self._batch
        if batch.host_summary is None:
            return batch.spec.shape.world_size * batch.bound
        return _batches.tokens_up_to_each_rank(batch)[-1]

    @property
    def num_expanded_tokens(self) -> int:
        """The rows of an expanded result with their padding, also if this one is not."""
        batch = self._batch
        if batch.host_summary is None:
            packed = batch.spec.form._replace(layout="packed")
            return packed.batch_rows(self._exchange.layout, batch.bound)
        return sum(_batches.aligned_counts(batch))

    @property
    @outside_graph
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """The running total of the tokens from each rank."""
        name = "psum_num_recv_tokens_per_scaleup_rank"
        if name not in self._made:
            world = self._batch.spec.shape.world_size
            starts = self._batch.planned("starts", len(Listing), world + 1)
            self._made[name] = lend(starts[Listing.BY_TOKEN, 1:])
        return self._made[name]

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """If expanded, where each expert's rows end. Otherwise the total of the aligned counts."""
        return self._by_expert("ends" if self.do_expand else "offsets")

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._by_expert("counts")

    @property
    def topk_idx(self) -> Tensor:
        """The plan has a copy of the ids, so `do_handle_copy` needs none of its own."""
        if self._given_ids is not None:
            return self._given_ids
        return self._computed("topk_idx", lambda: self._ids().to(self._id_dtype, copy=True))

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32 `[T, K]`: this rank * token cap + the token's place among those for the same rank.
        Only the last of a token's choices on each rank has one, and the others are -1."""
        return self._computed("dst_buffer_slot_idx", self._slots)

    @property
    def recv_src_metadata(self) -> Tensor:
        """See _metadata.py."""
        if self._assigned_metadata is not None:
            return self._assigned_metadata
        return self._computed(_METADATA, lambda: self._original_metadata().clone())

    @recv_src_metadata.setter
    def recv_src_metadata(self, table: Tensor) -> None:
        if not isinstance(table, Tensor):
            raise TypeError(f"recv_src_metadata is a {type(table).__name__}; assign a tensor")
        self._assigned_metadata = table

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin.recv_src_metadata = self.recv_src_metadata.clone()
        return twin

    @outside_graph
    def _by_expert(self, name: str) -> Tensor:
        return self._batch.planned(name, self._batch.spec.experts)

    @outside_graph
    def _computed(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        if name not in self._made:
            if self._ready:  # a caller may take a field before it waits, and use it afterwards
                self._ready.current_stream_wait()
            self._made[name] = lend(compute())
        return self._made[name]

    def _ids(self) -> Tensor:
        return choices_of(self._exchange, self._batch)[0]

    def _slots(self) -> Tensor:
        world, rank = self._exchange.shape.world_size, self._exchange.comm.rank
        ranks = reference.ranks_of(self._ids().long(), self.num_experts, world)
        is_last = (ranks >= 0) & ~share_a_row(ranks).triu(1).any(2)
        places = _batches.marked(ranks, world).cumsum(0).gather(1, ranks.clamp(min=0)) - 1
        return (rank * self._stride() + places).where(is_last, -1).int()

    def _stride(self) -> int:
        """Between ranks' indices of tokens. With a CPU sync the shim needs no cap."""
        return self._cap or self._batch.bound

    def _original_metadata(self) -> Tensor:
        return self._computed("original metadata", self._describe)

    def _describe(self) -> Tensor:
        batch, lines = self._batch, self.num_recv_tokens
        sources, top_k = batch.sources, batch.spec.shape.top_k
        assert sources is not None
        if self._row_experts is not None:
            return _metadata.describe(sources, self._row_experts >= 0, lines, self._stride(), top_k)
        rows = torch.arange(lines, device=sources.device)
        is_used = rows < self.psum_num_recv_tokens_per_scaleup_rank[-1]
        table = _metadata.describe(sources, is_used, lines, self._stride(), top_k)
        table[:, 2:].fill_(-1)
        return table

    # The rest is for the buffer.
    def _tensors(self) -> list[Any]:
        own = [self._row_experts, self._assigned_metadata, *self._made.values()]
        return [*self._batch.tensors(), *own]

    def _has_lent_metadata(self) -> bool:
        return self._assigned_metadata is not None or _METADATA in self._made

    def _edited_metadata(self) -> Tensor | None:
        """Checks all that the caller has had. None if that does not include the metadata."""
        for name, tensor in self._made.items():
            if name != _METADATA:
                require_unedited(f"handle.{name}", tensor)
        if not self._has_lent_metadata():
            return None
        original, table = self._original_metadata(), self.recv_src_metadata
        form = ((-1, original.shape[1]), (torch.int32,), original.device, "[tokens, 2 + top_k]")
        table = for_kernel(f"handle.{_METADATA}", table, *form, strides_of(table))
        # Callers cut the unused lines off.
        return torch.nn.functional.pad(table, (0, 0, 0, len(original) - len(table)), value=-1)

    def _require_original_routing(self) -> None:
        """For a dispatch that repeats this one. DeepEP's would put rows where the metadata says."""
        if (edited := self._edited_metadata()) is None or not self.do_expand:
            return
        original = self._original_metadata()
        if self._exchange.comm.capturing() or (edited != original)[original[:, 0] >= 0].any():
            raise ValueError(
                "handle.recv_src_metadata has been rewritten, or in a graph may have been, and a "
                "dispatch cannot follow that; pass a handle whose metadata is left alone"
            )

    def _for_plan(self, x: Any, weights: Any) -> tuple[Any, Any]:
        """A combine's rows and weights, from where the metadata says to where the plan does."""
        if (edited := self._edited_metadata()) is None:
            return x, weights
        exchange, spec, tables = (
            self._exchange,
            self._batch.spec,
            (self._original_metadata(), edited),
        )
        if not self.do_expand:
            form = (spec.y.size, exchange.dtypes, exchange.device, "a row for each of recv_x")
            is_lost = _metadata.is_redirected(*tables)[:, None]
            return for_kernel("x", x, *form).masked_fill(is_lost, torch.nan), weights
        if weights is not None:
            size = getattr(x, "shape", ())[:1]
            form = (size, (torch.float32,), exchange.device, "a value for each row of x")
            weights = for_kernel("topk_weights", weights, *form)
            weights = _metadata.weights_for_plan(weights, *tables, spec.rows[0])
        x = for_kernel(
            "x", x, (-1, spec.shape.hidden), exchange.dtypes, exchange.device, "[rows, hidden]"
        )
        return _metadata.rows_for_plan(x, *tables, spec.rows[0]), weights
