"""What the kernels count in the heap, as `stats` and `traffic` return it."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from .._abi.layout import most_local_experts
from .._abi.regions import RegionTable
from .snapshots import Snapshots

NO_LOAD = -1  # in place of a tag, for rows that are no tokens


@dataclass(frozen=True)
class Stats:
    """Totals since the buffer was made or reset."""

    expert_tokens: dict[int, int]
    """Rows received by each of this rank's experts, by global id."""
    wait_seconds: list[float]
    """Time that this rank's kernels have spent waiting for each rank, also in a wait under way."""
    expert_tokens_by_tag: dict[int | None, dict[int, int]]
    """The same rows, for each tag that has had any. None has those of tags that found no room."""
    lost_ranks: list[int]
    """Those that have timed out or were masked."""


@dataclass(frozen=True)
class Traffic:
    """What a rank has sent to peers that are not mapped, since the buffer was made or reset."""

    messages: int
    """A put with its signal counts as two."""
    bytes: int
    """Without the network's own headers."""


class Totals:
    def __init__(self, regions: RegionTable, world_size: int, device: torch.device) -> None:
        self._regions = regions
        self._snapshots = Snapshots(device, regions.fixed_bytes)
        # Where the counters of some experts and a tag begin. Graphs hold these places, so they
        # outlast a reset. The first counters are for the tags that find no room.
        self._places: dict[tuple[range, int | None], int] = {}
        self._next_place = most_local_experts(world_size)
        self._experts: set[int] = set()

    def places_for(self, experts: range) -> "Places":
        self._experts = self._experts | {*experts}  # another thread may be reading the old set
        return Places(self, experts)

    def place_of(self, experts: range, tag: int) -> int:
        if (place := self._places.get((experts, tag))) is not None:
            return place
        (room,) = self._regions["expert_tokens"].dims
        if not experts or self._next_place + len(experts) > room:
            return self._places.setdefault((experts, None), 0)
        self._places[experts, tag] = place = self._next_place
        self._next_place += len(experts)
        return place

    def stats(self, heap: torch.Tensor, is_idle: bool) -> Stats:
        rows, waited, lost = self._read(heap, is_idle, "expert_tokens", "waited_ns", "lost")
        in_all = dict.fromkeys(sorted(self._experts), 0)
        by_tag: dict[int | None, dict[int, int]] = defaultdict(dict)
        # Shapes that share a heap also share the first counters, which must count only once.
        owners = {place: owner for owner, place in list(self._places.items()) if owner[0]}
        for place, (experts, tag) in owners.items():
            if tag != NO_LOAD and any(counts := rows[place : place + len(experts)]):
                for expert, count in zip(experts, counts, strict=True):
                    by_tag[tag][expert] = by_tag[tag].get(expert, 0) + count
                    in_all[expert] += count
        return Stats(
            expert_tokens=in_all,
            wait_seconds=[nanoseconds / 1e9 for nanoseconds in waited],
            expert_tokens_by_tag=dict(by_tag),
            lost_ranks=[rank for rank, is_lost in enumerate(lost) if is_lost],
        )

    def traffic(self, heap: torch.Tensor, is_idle: bool) -> Traffic:
        ((puts, put_bytes, words),) = self._read(heap, is_idle, "traffic")
        return Traffic(messages=puts + words, bytes=put_bytes + 8 * words)

    def _read(self, heap: torch.Tensor, is_idle: bool, *names: str) -> list[list[int]]:
        state = heap[: self._regions.fixed_bytes]
        copy = state.cpu() if is_idle else self._snapshots.of(state)
        return [self._regions[name].view(copy, torch.int64).tolist() for name in names]


class Places(dict[int, int]):
    """For each tag, the first of the counters to which a dispatch adds its experts' rows."""

    def __init__(self, totals: Totals, experts: range) -> None:
        self._totals = totals
        self._experts = experts

    def __missing__(self, tag: int) -> int:
        place = self._totals.place_of(self._experts, tag)
        if place:  # or this would grow for ever, where each call has a new tag
            self[tag] = place
        return place
