"""Dispatch, experts and combine as one module."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._abi.constants import MAX_BATCH_TOKENS, MAX_TAG, Purpose
from .._abi.shape import ceil_div, whole_number
from .._buffer import Buffer
from .._calls import Batch, Dispatch, DispatchOptions, Received, maps
from .._comm.expert_map import ExpertMap
from .._tensors import for_kernel, strides_of, unwrapped
from . import _compiled, _notes
from ._backward import Routed
from ._experts import Experts
from ._round_trips import AFTER_A_GEMM, AT_ONCE, DEFERRED, RoundTrips
from ._shards import declare_layer, declare_shard
from ._tags import next_tag
from ._weights.forms import FLOATS

_QUANTS = (None, "fp8", "fp8_pow2")
_FORWARD = Purpose.LAYER_FORWARD
_LEAST_CHUNKS = 4  # in a batch
LAYERS: "weakref.WeakSet[MoE]" = weakref.WeakSet()  # so that a move finds those that it would break


class Counted(NamedTuple):
    """What a layer's slots had received when its experts last moved."""

    resets: int  # of the buffer, each of which clears its counters
    rows: dict[int, int]


@functools.cache
def _options(quant: str | None, layout: str, micro_batch: int) -> DispatchOptions:
    return DispatchOptions(quant, layout, purpose=_FORWARD, micro_batch=micro_batch)


def _contiguous(
    name: str, given: Any, size: Any, dtypes: Any, device: torch.device, meaning: str
) -> Tensor:
    if type(given) is Tensor and given.layout is torch.strided and given.is_contiguous():
        return for_kernel(name, given, size, dtypes, device, meaning)
    tensor = unwrapped(name, given, differentiable=True)
    return for_kernel(name, tensor, size, dtypes, device, meaning, strides_of(tensor)).contiguous()


def _is_unobserved(experts: nn.Module) -> bool:
    """Whether nobody but the combine will look at their outputs."""
    has_hooks = experts._forward_hooks or nn.modules.module._global_forward_hooks
    return type(experts) is Experts and not has_hooks and "forward" not in vars(experts)


class MoE(nn.Module):
    """An expert-parallel layer. All ranks call it together, each with its own tokens.

    Args:
        buffer: Layers may share one. If it has room in place, the experts write there.
        experts: This rank's: `Experts`, or any module that is called the same way.
        shared: A module for all of this rank's tokens, which runs while they travel.
        quant: Of the dispatch: None, "fp8" or "fp8_pow2".
        overlap: Go in two micro-batches, so that one travels while the other computes.
        tag: The same on all ranks, and another for each layer. None counts the buffer's layers.
        expert_map: In place of the buffer's. Of a plain tensor the layer keeps a copy.
    """

    def __init__(
        self,
        buffer: Buffer,
        experts: nn.Module,
        *,
        shared: nn.Module | None = None,
        quant: str | None = None,
        overlap: bool = False,
        tag: int | None = None,
        expert_map: ExpertMap | Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(buffer, Buffer):
            raise TypeError(f"buffer is a {type(buffer).__name__}; pass an ll_ep.Buffer")
        if not isinstance(experts, nn.Module):
            raise TypeError(f"experts is a {type(experts).__name__}; pass an ll_ep.moe.Experts")
        if quant not in _QUANTS:
            raise ValueError(f"quant={quant!r} is not for a layer; pass one of {list(_QUANTS)}")
        if isinstance(expert_map, ExpertMap):
            maps.table_for_call(buffer._exchange, expert_map)  # which refuses another buffer's
        elif expert_map is not None:
            expert_map = buffer.new_expert_map(expert_map)
        self._expert_map = expert_map
        self.buffer, self.experts, self.shared = buffer, experts, shared
        self.quant, self.overlap = quant, overlap
        self.tag = next_tag(buffer) if tag is None else whole_number("tag", tag, 0, MAX_TAG)
        rooms = buffer._exchange.layout.in_place
        self._layout = "expert" if "expert" in rooms and "packed" not in rooms else "packed"
        self._in_place, self._key = self._layout in rooms, _compiled.key_for(self, buffer)
        self._moves = 0
        self._counted = Counted(resets=0, rows={})
        declare_layer(self, buffer)
        if isinstance(experts, Experts):
            declare_shard(experts, buffer, ("up", "down"), expert_map)
        LAYERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._key = _compiled.key_for(self, self.buffer)  # a copy is another layer
        self.tag = next_tag(self.buffer, self.tag)
        self._counted = Counted(resets=0, rows={})  # as nothing has had the new tag
        LAYERS.add(self)

    @property
    def expert_map(self) -> ExpertMap | None:
        """The layer's own, if it has one. Graphs point to it, so it is never replaced."""
        return self._expert_map

    @property
    def _expert_table(self) -> Tensor | None:
        own = self._expert_map
        return self.buffer._exchange.expert_table if own is None else own._table

    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *, chunks: int | None = None
    ) -> Tensor:
        """The weighted sum of each token's experts, plus the shared one: `[T, H]`.

        Args:
            x: `[T, H]`, with any T on each rank.
            topk_idx: `[T, K]`. A negative id chooses no expert.
            topk_weights: `[T, K]`.
            chunks: How many batches of `max_tokens` to go in, the same on all ranks. With None
                the ranks agree on it, for which the host waits for the device. In a graph capture,
                None means as many as this rank needs.
        """
        batch = (x, topk_idx, topk_weights)
        if not torch.compiler.is_compiling():
            return self._eagerly(x, topk_idx, topk_weights, chunks, self.shared)
        is_ours = type(self.experts) is Experts  # others may need the host, or autocast
        is_cast = not is_ours and torch.is_autocast_enabled(self.buffer.device.type)
        if is_cast or not _compiled.can_trace(self, *batch):
            return torch.compiler.disable(self._eagerly)(*batch, chunks, self.shared)
        can_replay = is_ours and (chunks is not None or self.buffer.world_size == 1)
        out = _compiled.routed(
            self._key, self.buffer.device, batch, self.experts, chunks, can_replay
        )
        return out if self.shared is None else out.add_(self.shared(x))

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, chunks: int | None) -> Tensor:
        return self._eagerly(x, ids, weights, chunks, None)

    def _eagerly(
        self, x: Tensor, ids: Tensor, weights: Tensor, chunks: int | None, module: nn.Module | None
    ) -> Tensor:
        """`module` is the shared expert."""
        batch = self._checked(x, ids, weights)
        needed = max(1, ceil_div(x.shape[0], self.buffer.max_tokens))
        if chunks is not None:
            needed = whole_number("chunks", chunks, needed, 2**31)
        is_alone = needed == 1 and self.buffer.world_size == 1  # with nothing to agree on
        is_fixed = chunks is not None or is_alone or self.buffer._comm.capturing()

        if torch.is_grad_enabled():
            inputs = (*batch, *(p for p in self.experts.parameters() if p.requires_grad))
            out = Routed.apply(self, lambda: self._route(batch, needed, is_fixed), *inputs)
            return out if module is None else out + module(batch[0])
        shared: list[Tensor] = []
        beside = None if module is None else lambda: shared.append(module(batch[0]))
        out, _ = self._route(batch, needed, is_fixed, beside)
        return out.add_(*shared) if shared else out

    def _checked(self, x: Tensor, ids: Tensor, weights: Tensor) -> Sequence[Tensor]:
        """All chunks at once, so that none is sent before a later one is refused."""
        buffer = self.buffer
        shape, device = buffer._open().shape, buffer.device
        x = _contiguous("x", x, (-1, shape.hidden), (shape.dtype,), device, "[tokens, hidden]")
        size, meaning = (x.shape[0], shape.top_k), "[tokens, top_k]"
        ids = _contiguous("topk_idx", ids, size, (torch.int64, torch.int32), device, meaning)
        weights = _contiguous("topk_weights", weights, size, FLOATS[::-1], device, meaning)
        if isinstance(experts := self._modules["experts"], Experts):
            experts._require_fit(buffer.local_experts, x)
        return x, ids, weights if weights.dtype is torch.float32 else weights.float()

    def _route(
        self,
        batch: Sequence[Tensor],
        needed: int,
        is_fixed: bool,  # the number of chunks, so that the ranks need not agree on it
        beside: Callable[[], None] | None = None,
    ) -> tuple[Tensor, int]:
        """The routed sum, and the number of chunks that it took."""
        exchange = self.buffer._exchange
        out, size = exchange.new_rows(batch[0].shape[0]), exchange.shape.max_tokens
        # Other experts may rely on the size of a chunk's result, or give bits that depend on it.
        takes_batches = not (is_fixed or self.overlap) and self._layout == "packed"
        takes_batches = takes_batches and type(self.experts) is Experts
        with RoundTrips(self.buffer, self.tag) as trips:
            for done in itertools.count(1):
                first = (done - 1) * size
                chunk = [*batch, out]
                if first > 0 or needed > 1:
                    chunk = [tensor[first : first + size] for tensor in chunk]
                note = _notes.Note(done < needed, is_fixed, takes_batches)
                recv = self._round_trip(trips, chunk, first, note, beside if done == 1 else None)
                sequel = note if is_fixed else _notes.agree(trips, recv)
                trips.raise_fatal()
                if not sequel.more:
                    break
                if sequel.takes_batches:
                    done += self._in_batches(trips, (*batch, out), done * size)
                    break
        return out, done

    def _in_batches(self, trips: RoundTrips, tensors: Sequence[Tensor], first: int) -> int:
        """Runs the tokens from `first` on, and returns how many chunks they come to.

        A chunk's result has room for all ranks' tokens. With even routing, a batch of as many
        chunks as there are ranks takes no more.
        """
        size, chunks = self.buffer.max_tokens, 0
        most = size * min(max(self.buffer.world_size, _LEAST_CHUNKS), MAX_BATCH_TOKENS // size)
        options = DispatchOptions(self.quant, "packed", is_batch=True, purpose=_FORWARD)
        for start in itertools.count(first, most):
            x, ids, weights, out = (tensor[start : start + most] for tensor in tensors)
            batch = Batch(
                trips.exchange,
                options,
                x,
                ids,
                weights,
                tag=self.tag,
                expert_table=self._expert_table,
                bound=None,
            )
            batch.first_token = start
            recv = trips.result_of(batch)
            trips.combine(recv, trips.attempt(self._expert_outputs, recv), out=out).outcome()
            trips.raise_fatal()
            chunks += ceil_div(recv._handle.bound, size)
            if recv._handle.bound < most:  # on every rank
                break
        return chunks

    def _round_trip(
        self,
        trips: RoundTrips,
        chunk: Sequence[Tensor],
        first_token: int,
        note: _notes.Note,
        beside: Callable[[], None] | None,
    ) -> Received:
        """Every send goes ahead of the work that does not depend on it."""
        schedule = DEFERRED if self.overlap or beside else AT_ONCE
        micro_batches, dispatches = {0: chunk}, []
        if self.overlap:
            halves = zip(*(tensor.tensor_split(2) for tensor in chunk), strict=True)
            micro_batches = dict(enumerate(halves, start=1))
        for number, (x, ids, weights, out) in micro_batches.items():
            options = _options(self.quant, self._layout, number)
            call = Dispatch(
                trips.exchange,
                options,
                x,
                ids,
                weights,
                tag=self.tag,
                expert_table=self._expert_table,
                is_checked=True,
            )
            call.first_token, call.note = first_token, note.word()
            call.start(schedule)
            dispatches.append((call, out))
            first_token += x.shape[0]
        if beside:
            trips.attempt(beside)

        combines = []
        if not schedule.deferred and type(self._modules["experts"]) is Experts:
            schedule = AFTER_A_GEMM
        for call, out in dispatches:
            recv = call.wait() if schedule.deferred else call.result
            y = trips.attempt(self._expert_outputs, recv)
            combines.append(trips.combine(recv, y, out=out, schedule=schedule))
        for combine in combines if schedule.deferred else ():
            combine.wait()
        return dispatches[0][0].result

    def _expert_outputs(self, recv: Received) -> Tensor:
        buffer, handle = self.buffer, recv._handle
        experts: Any = self._modules["experts"]  # which is quicker than the attribute
        is_whole = not handle.spec.is_batch
        out = buffer.combine_input(recv) if is_whole and self._in_place else None
        is_large = handle.tokens > buffer._exchange.kernels.homeless_tokens
        if is_large and is_whole and out is None and _is_unobserved(experts):
            y = handle.spec.y.allocate(buffer.device)
            return experts((recv.x, recv.scales), recv, y, buffer.combine_homes(y, recv))
        return experts((recv.x, recv.scales), recv, out)
