"""The record of a dispatch in normal mode.

DeepEP's is a tuple of six tensors. Trainers unpack it into `save_for_backward`, and with activation
checkpointing or offloading they get other tensors back. So ours unpacks into tensors whose values
alone are enough to make it again.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._abi.formats import PLAIN
from ..._abi.outputs import Form, OutputSpec
from ..._calls import Exchange, Handle
from ..._calls.traced import outside_graph
from ..._tensors import aligned, for_kernel
from . import _batches
from ._lending import lend, require_unedited

_PARTS = 6
_HEADER, _PLAN, _ROUNDS = 1, 2, 5  # the places where DeepEP describes its channels


class NormalHandle(Sequence[Tensor]):
    """The other three places are as in DeepEP:

    0   int32 `[R, R]`, on the host. Down this rank's column, the running total of the tokens from
        each rank. What this rank does not know is -1.
    3   int32: each row's index on its source rank.
    4   `is_token_in_rank`, as it was given to the dispatch.
    """

    _parts: tuple[Tensor, ...] = ()  # until they are asked for

    def __init__(self, batch: Handle, rank: int, is_token_in_rank: Any = None) -> None:
        self._batch = batch
        self._rank = rank
        self._is_token_in_rank = is_token_in_rank

    def __len__(self) -> int:
        return _PARTS

    @outside_graph
    def __getitem__(self, index: Any) -> Any:
        self._parts = self._parts or self._unpack()
        return self._parts[index]

    def _tensors(self) -> list[Any]:
        return self._batch.tensors()

    def _unpack(self) -> tuple[Tensor, ...]:
        """Launches nothing, since the dispatch may still be running on another stream."""
        batch = self._batch
        assert batch.sources is not None
        world = batch.spec.shape.world_size
        totals = torch.full((world, world), -1, dtype=torch.int32, device="cpu")
        if batch.host_summary is not None:
            totals[:, self._rank] = totals.new_tensor(_batches.tokens_up_to_each_rank(batch))
        facts = json.dumps([batch.owner, batch.tokens, batch.bound, batch.spec.rows[0]])
        header = torch.tensor(list(facts.encode()), dtype=torch.uint8, device="cpu")
        in_rank = self._is_token_in_rank
        if not isinstance(in_rank, Tensor):
            in_rank = torch.empty((0, world), dtype=torch.bool, device="cpu")
        rounds = batch.plan[:0] if batch.plans is None else batch.plans
        return totals, lend(header), lend(batch.plan), batch.sources[1], in_rank, lend(rounds)

    @classmethod
    def of(cls, handle: Any, exchanges: Mapping[Any, Exchange]) -> Self:
        """From what a caller passes. `exchanges` has the buffer's, by their keys."""
        parts = handle._parts if isinstance(handle, cls) else handle
        if parts is handle and not _is_unpacked(handle):
            raise _foreign(handle)
        for place in (_HEADER, _PLAN, _ROUNDS) if parts else ():
            require_unedited(f"handle[{place}]", parts[place])
        if isinstance(handle, cls):
            return handle
        try:
            owner, tokens, bound, rows = json.loads(bytes(parts[_HEADER].tolist()))
        except (TypeError, ValueError):
            raise _foreign(handle) from None
        exchange = _batches.exchange_named(owner, exchanges)
        return cls(_restored(exchange, parts, tokens, bound, rows), exchange.comm.rank)


def _is_unpacked(handle: Any) -> bool:
    is_sequence = isinstance(handle, tuple | list) and len(handle) == _PARTS
    return is_sequence and all(isinstance(part, Tensor) for part in handle)


def _foreign(handle: Any) -> TypeError:
    return TypeError(
        f"handle is a {type(handle).__name__} that no dispatch returned; pass what dispatch "
        "returned, or all its tensors in their order"
    )


def _restored(
    exchange: Exchange, parts: Sequence[Tensor], tokens: int, bound: int, rows: int
) -> Handle:
    heap, device = exchange.layout, exchange.device

    def checked(place: int, *size: int) -> Tensor:
        form = (size, (torch.uint8,), device, "what dispatch returned")
        return aligned(for_kernel(f"handle[{place}]", parts[place], *form))

    has_summary = parts[_ROUNDS].ndim == 2
    plan = checked(_PLAN, heap.plan.fixed_bytes if has_summary else heap.round_plan_bytes)
    spec = OutputSpec(heap, device, len(exchange.experts), Form(PLAIN, "dense"), rows)
    batch = Handle(exchange.key, spec, tokens, plan)
    batch.bound, batch.rounds = bound, heap.rounds(bound)
    if has_summary or batch.rounds > 1:
        batch.plans = checked(_ROUNDS, batch.rounds, heap.round_plan_bytes)
    return batch
