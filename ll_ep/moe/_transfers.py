"""Brings experts' weights to other slots, as rows of the layer's own buffer.

So they take the same links as tokens, on any kind of group, and every wait is bounded.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._abi.constants import Purpose
from .._abi.shape import Shape, ceil_div, round_up
from .._calls import Batch, DispatchOptions, Exchange
from .._errors import Error, name_ranks
from ._round_trips import RoundTrips
from ._slots import UNUSED

_WEIGHTS = DispatchOptions(layout="packed", is_batch=True)
_ALIGNMENT = 8  # bytes, which suits any dtype
_COMPLETE = 1  # a rank's note. That of a lost rank is 0


class Transfer(NamedTuple):
    source: int  # both are slots
    target: int


def transfers_between(old: Sequence[int], new: Sequence[int], shape: Shape) -> list[list[Transfer]]:
    """What each rank sends. `old` and `new` have each slot's expert."""
    rank_of = [rank for rank in range(shape.world_size) for _ in shape.experts_of(rank)]
    holders = defaultdict(list)
    for slot, expert in enumerate(old):
        holders[expert].append(slot)
    by_rank: list[list[Transfer]] = [[] for _ in range(shape.world_size)]
    for target, expert in enumerate(new):
        if expert not in (UNUSED, old[target]):
            # A copy within the rank if there is one, and otherwise from the least busy holder.
            near = [slot for slot in holders[expert] if rank_of[slot] == rank_of[target]]
            source = min(near or holders[expert], key=lambda slot: len(by_rank[rank_of[slot]]))
            by_rank[rank_of[source]].append(Transfer(source, target))
    return by_rank


def fetch(
    trips: RoundTrips, tensors: Sequence[Tensor], by_rank: list[list[Transfer]]
) -> dict[int, Tensor]:
    """Collective: the bytes for each row of `tensors` that gets another expert.

    It returns only if every rank has all of its own, and changes nothing.
    """
    exchange = trips.exchange
    own, shape = exchange.experts, exchange.shape
    arrived: dict[int, Tensor] = {}
    # An expert's rows. They lie one expert after another in a result, and each must be aligned.
    count = round_up(ceil_div(sum(map(_bytes_of_one, tensors)), shape.row_bytes), _ALIGNMENT)
    # In a step each rank sends one expert, which bounds the memory for copies that are leaving.
    for step in itertools.zip_longest(*by_rank):
        rows = _send(trips, tensors, step[exchange.comm.rank], count)
        targets = sorted(each.target - own.start for each in step if each and each.target in own)
        if targets and len(rows) == count * len(targets):
            data = rows.reshape(len(targets), -1).view(torch.uint8)
            arrived.update(zip(targets, data, strict=True))
    expected = sum(each.target in own for each in itertools.chain(*by_rank))
    _require_all_complete(trips, len(arrived) == expected)
    return arrived


def store(tensors: Sequence[Tensor], arrived: dict[int, Tensor]) -> None:
    """In place, with any strides."""
    for row, data in arrived.items():
        for tensor, part in zip(tensors, _parts_of(data, tensors), strict=True):
            tensor[row] = part


def _bytes_of_one(tensor: Tensor) -> int:
    """Of one expert, with the padding that aligns the next tensor."""
    return round_up(tensor.shape[1:].numel() * tensor.itemsize, _ALIGNMENT)


def _parts_of(data: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of one expert's bytes, as its entry in each tensor."""
    starts = itertools.accumulate(map(_bytes_of_one, tensors), initial=0)
    return [
        data[start:][: like.shape[1:].numel() * like.itemsize].view(like.dtype).view(like.shape[1:])
        for start, like in zip(starts, tensors, strict=False)
    ]


def _send(
    trips: RoundTrips, tensors: Sequence[Tensor], transfer: Transfer | None, count: int
) -> Tensor:
    """Collective: the rows that this rank gets. One that cannot pack its expert sends nothing."""
    exchange = trips.exchange
    packed = trips.attempt(_pack, exchange, tensors, transfer, count) if transfer else None
    no_ids = torch.full((0, exchange.shape.top_k), -1, device=exchange.device)
    x, ids = packed or (exchange.new_rows(0), no_ids)
    table = exchange.identity_table  # the ids are slots already
    batch = Batch(exchange, _WEIGHTS, x, ids, tag=trips.tag, expert_table=table, bound=None)
    batch.is_load = False
    rows = trips.result_of(batch).x
    trips.raise_fatal()
    return rows


def _pack(
    exchange: Exchange, tensors: Sequence[Tensor], transfer: Transfer, count: int
) -> tuple[Tensor, Tensor]:
    """One expert as tokens, and their ids."""
    x, row = exchange.new_rows(count), transfer.source - exchange.experts.start
    for tensor, part in zip(tensors, _parts_of(x.view(-1).view(torch.uint8), tensors), strict=True):
        part.copy_(tensor[row])
    ids = torch.full((count, exchange.shape.top_k), -1, device=x.device)
    ids[:, 0] = transfer.target
    return x, ids


def _require_all_complete(trips: RoundTrips, is_complete: bool) -> None:
    notes = trips.announce(_COMPLETE * is_complete, Purpose.LAYER_AGREEMENT)._handle.notes()
    trips.raise_fatal()
    trips.raise_held()
    if failed := [rank for rank, note in enumerate(notes) if note != _COMPLETE]:
        raise Error(
            f"the weights for {name_ranks(failed)} did not all arrive, so this layer and those "
            "after it keep their plan; see the other ranks' errors, and move again"
        )
