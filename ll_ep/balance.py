"""Plans which slot holds which expert, so that a layer waits less for its busiest rank.

Time is counted in rows. An expert that gets any row reads all of its weights, which takes as long
as `break_even` rows. So a replica costs another read, and pays only for an expert with more rows.

Ranks that plan separately must get the same result. So sorts are stable, and the arithmetic keeps
to operations that round alike on every CPU.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ._abi.constants import MAX_BATCH_TOKENS
from ._abi.shape import LIMITS, experts_of, whole_number
from ._comm.expert_map import MAX_REPLICAS

__all__ = ["Plan", "first_plan", "plan"]

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

MAX_EXPERTS, MAX_RANKS = LIMITS["num_experts"], LIMITS["world_size"]
# A replica is added while each has over so many times `break_even` rows. From 2 on it adds no work.
# Below that it adds some, but smaller parts may pack better, so each of these is tried.
_SPLITS = (math.inf, 2.0, 1.5, 1.0)
# How much faster a plan must be, to be worth moving weights, and then to be worth parting groups.
_GAIN_TO_MOVE = 1.02
_GAIN_TO_PART_GROUPS = 1.05
_STEPS = 512  # that are simulated. With one token on each rank, that errs by about 1%


@dataclass(frozen=True)
class Plan:
    """A placement of experts. Its tensors begin with a dimension of layers if the loads do."""

    expert_map: torch.Tensor
    """`[experts, replicas]`, for a `Buffer` whose `num_experts` is `slots`."""
    experts: torch.Tensor
    """`[slots]`: the expert whose weights each slot must hold, or -1 if it stays unused."""
    speedup: torch.Tensor
    """How many times as fast the busiest rank's experts are estimated to be, as with no map."""


class _Placement(NamedTuple):
    experts: Integers  # [layers, slots]
    time: Floats  # [layers], of the busiest rank


def plan(
    loads: Any,
    *,
    world_size: int,
    slots: int,
    tokens: int,
    top_k: int = 8,
    groups: int = 1,
    ranks_per_node: int = 8,
    break_even: int = 200,
) -> Plan:
    """Places experts in `slots` slots in all, for steps with `tokens` tokens on each rank.

    `loads` is `[experts]` or `[layers, experts]`: the rows that each has had, on any scale.
    `groups` is the router's number of groups of consecutive experts.
    """
    given = _checked(loads)
    num_experts = given.shape[-1]
    world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
    slots = whole_number("slots", slots, num_experts, MAX_EXPERTS)
    tokens = whole_number("tokens", tokens, 1, MAX_BATCH_TOKENS)
    top_k = whole_number("top_k", top_k, 1, num_experts)
    groups = whole_number("groups", groups, 1, num_experts)
    ranks_per_node = whole_number("ranks_per_node", ranks_per_node, 1, MAX_RANKS)
    break_even = whole_number("break_even", break_even, 1, MAX_BATCH_TOKENS)
    if num_experts % groups:
        raise ValueError(f"groups={groups} does not divide {num_experts} experts; pass a divisor")

    rows = _shares(given.reshape(-1, num_experts)) * (world_size * tokens * top_k)

    def timed(experts: Integers) -> _Placement:
        return _Placement(experts, _simulate(experts, rows, world_size, break_even))

    unmapped = timed(_in_order(num_experts, world_size, slots).repeat(len(rows), 0))
    best = timed(_anywhere(rows, world_size, slots, break_even))
    is_regular = world_size % ranks_per_node == 0 and slots % world_size == 0
    if is_regular and (parts := math.gcd(groups, world_size // ranks_per_node)) > 1:
        by_group = timed(_by_group(rows, world_size, slots, break_even, groups, parts))
        best = _faster(_faster(unmapped, by_group, _GAIN_TO_MOVE), best, _GAIN_TO_PART_GROUPS)
    best = _faster(unmapped, best, _GAIN_TO_MOVE)

    expert_map = _map_of(best.experts, num_experts, world_size)
    speedup = np.divide(unmapped.time, best.time, out=np.ones(len(rows)), where=best.time > 0)
    results = map(torch.from_numpy, (expert_map, best.experts, speedup))
    return Plan(*(result if given.ndim == 2 else result[0] for result in results))


def first_plan(num_experts: int, *, world_size: int, slots: int) -> Plan:
    """The plan to start from: each expert on the rank that has it without a map.

    Its map has the shape of those that `plan` returns.
    """
    num_experts = whole_number("num_experts", num_experts, 1, MAX_EXPERTS)
    world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
    slots = whole_number("slots", slots, num_experts, MAX_EXPERTS)
    experts = _in_order(num_experts, world_size, slots)
    results = (_map_of(experts, num_experts, world_size), experts, np.ones(1))
    return Plan(*(torch.from_numpy(result)[0] for result in results))


def _checked(loads: Any) -> Floats:
    advice = "pass the rows of each expert, as [experts] or [layers, experts]"
    try:
        values = torch.as_tensor(loads, dtype=torch.float64, device="cpu").detach().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"loads is a {type(loads).__name__} ({error}); {advice}") from None
    if values.ndim not in (1, 2) or not values.size or values.shape[-1] > MAX_EXPERTS:
        raise ValueError(f"loads has shape {list(values.shape)}; {advice}, up to {MAX_EXPERTS}")
    if len(faulty := np.argwhere(~np.isfinite(values) | (values < 0))):
        place = faulty[0].tolist()
        raise ValueError(f"loads{place} is {values[*place]}; pass finite counts of 0 or more")
    return values


def _shares(loads: Floats) -> Floats:
    """Each layer's add up to 1, or to 0 if it has had no rows."""
    tiny = np.finfo(np.float64).smallest_subnormal
    scaled = loads / np.maximum(loads.max(1, keepdims=True), tiny)  # so that no sum overflows
    return scaled / np.maximum(scaled.sum(1, keepdims=True), 1)


def _busy_steps(rows: Floats) -> Floats:
    """The share of steps in which a slot gets any row, if it gets so many on average."""
    return 1 - 1 / (1 + rows * (1 + rows / 2 * (1 + rows / 3 * (1 + rows / 4))))  # 1 - exp(-rows)


def _mean_time(rows: Floats, break_even: int) -> Floats:
    return np.maximum(break_even * _busy_steps(rows), rows)


def _simulate(experts: Integers, rows: Floats, world_size: int, break_even: int) -> Floats:
    """Each layer's mean time over random steps, which are the same for every placement.

    With few tokens, chance decides which rank is the busiest, so the ranks' means would mislead.
    """
    num_experts = rows.shape[1]
    draws = np.random.PCG64(0).random_raw((2, num_experts, _STEPS)) / 2.0**64
    chance, spread = draws[0], (draws[1] - 0.5) * math.sqrt(12)  # which has a variance of 1
    ranks = [experts_of(rank, world_size, experts.shape[1]) for rank in range(world_size)]
    first_slots = [own.start for own in ranks if own]

    def layer_time(held: Integers, of_experts: Floats) -> float:
        replicas = np.bincount(held[held >= 0], minlength=num_experts)
        mean = np.where(held >= 0, (of_experts / replicas)[held], 0)[:, None]
        time = np.maximum(break_even, mean + np.sqrt(mean) * spread[held])
        return np.add.reduceat(time * (chance[held] < _busy_steps(mean)), first_slots).max(0).mean()

    return np.array(list(map(layer_time, experts, rows)))


def _faster(usual: _Placement, other: _Placement, gain: float) -> _Placement:
    """For each layer, the other if it is more than `gain` times as fast."""
    wins = other.time * gain < usual.time
    experts = np.where(wins[:, None], other.experts, usual.experts)
    return _Placement(experts, np.where(wins, other.time, usual.time))


def _in_order(num_experts: int, world_size: int, slots: int) -> Integers:
    """One layer, with each expert on the rank that has it without a map."""
    experts = np.full((1, slots), -1)
    for rank in range(world_size):
        own = experts_of(rank, world_size, num_experts)
        experts[:, experts_of(rank, world_size, slots)[: len(own)]] = own
    return experts


def _anywhere(rows: Floats, world_size: int, slots: int, break_even: int) -> Integers:
    """The fastest of several placements. One with more replicas has to be clearly faster."""

    def with_replicas(split: float) -> _Placement:
        counts = _replicas(rows, slots, min(world_size, MAX_REPLICAS), split * break_even)
        return _pack(_mean_time(rows / counts, break_even), counts, world_size, slots)

    faster = functools.partial(_faster, gain=_GAIN_TO_MOVE)
    return functools.reduce(faster, map(with_replicas, _SPLITS)).experts


def _by_group(
    rows: Floats, world_size: int, slots: int, break_even: int, groups: int, parts: int
) -> Integers:
    """Deals whole groups to `parts` equal sets of nodes, and plans each set like a layer."""
    layers, num_experts = rows.shape
    times = _mean_time(rows, break_even).reshape(layers, groups, -1).sum(2)
    order = _pack(times, np.ones(times.shape, np.int64), parts, groups).experts
    members = np.arange(num_experts).reshape(groups, -1)[order].reshape(layers, num_experts)
    own_rows = np.take_along_axis(rows, members, 1).reshape(layers * parts, -1)
    within = _anywhere(own_rows, world_size // parts, slots // parts, break_even)
    experts = np.take_along_axis(members.reshape(own_rows.shape), within, 1)
    return np.where(within >= 0, experts, -1).reshape(layers, slots)


def _replicas(rows: Floats, slots: int, most: int, least_rows: float) -> Integers:
    """Gives each spare slot to the expert with the most rows for a replica, if that is enough."""
    layers, counts = np.arange(len(rows)), np.ones(rows.shape, np.int64)
    for _ in range(slots - rows.shape[1]):
        each = np.where(counts < most, rows / counts, 0)
        hottest = each.argmax(1)
        if not (is_enough := each[layers, hottest] > least_rows).any():
            break
        counts[layers, hottest] += is_enough
    return counts


def _pack(times: Floats, counts: Integers, world_size: int, slots: int) -> _Placement:
    """The slowest replica first, each on the least busy rank that has room. All layers at once."""
    layers = len(times)
    queue = np.full((layers, counts.sum(1).max()), -1)
    for row, order, count in zip(queue, np.argsort(-times, kind="stable"), counts, strict=True):
        replicas = order.repeat(count[order])
        row[: len(replicas)] = replicas

    own_slots = [experts_of(rank, world_size, slots) for rank in range(world_size)]
    ends = np.array([own.stop for own in own_slots])
    next_slot = np.tile([own.start for own in own_slots], (layers, 1))
    latest = np.full((layers, world_size), -1)  # an expert's replicas follow each other
    busy, experts = np.zeros((layers, world_size)), np.full((layers, slots), -1)
    for column in queue.T:
        # A second replica on one rank would spread nothing, so that is the last resort.
        cost = np.where(latest == column[:, None], np.finfo(np.float64).max, busy)
        (layer,) = np.nonzero(column >= 0)
        expert, rank = column[layer], np.where(next_slot < ends, cost, np.inf).argmin(1)[layer]
        experts[layer, next_slot[layer, rank]] = latest[layer, rank] = expert
        next_slot[layer, rank] += 1
        busy[layer, rank] += times[layer, expert]
    return _Placement(experts, busy.max(1))


def _map_of(experts: Integers, num_experts: int, world_size: int) -> Integers:
    # The width does not follow the loads, since a buffer has room only for maps of one width.
    width = min(experts.shape[1] - num_experts + 1, world_size, MAX_REPLICAS)
    expert_map = np.full((len(experts), num_experts, width), -1)
    counts = np.zeros((len(experts), num_experts), np.int64)
    for slot, column in enumerate(experts.T):
        (layer,) = np.nonzero(column >= 0)
        expert = column[layer]
        expert_map[layer, expert, counts[layer, expert]] = slot
        counts[layer, expert] += 1
    return expert_map
