"""Counts what each expert of some layers gets, and moves the experts to a new plan."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._abi.constants import MAX_TAG
from .._errors import ConfigMismatch, Error, name_ranks
from ..balance import Plan
from . import _transfers
from ._layer import LAYERS, Counted, MoE
from ._round_trips import RoundTrips
from ._shards import follow_maps, tensors_by_slot
from ._slots import UNUSED, experts_of_slots
from ._training.split import shards_in
from ._training.tensor import local

Plans = Plan | Tensor | Sequence[Plan | Tensor]
_MOVE_TAG = MAX_TAG  # so that a rank which runs a layer meanwhile is out of step


class _Loads(NamedTuple):
    """A rank's, of one layer."""

    tag: int
    experts: int
    rows: list[tuple[int, int]]  # for each slot in use, its expert and its count


class _Intent(NamedTuple):
    """What a rank tells the others about a layer, before anything moves."""

    tag: int
    experts: int
    forms: list[tuple[torch.dtype, list[int]]]  # of one expert's tensors
    plan: bytes  # a digest
    held: tuple[int, ...]  # the expert in each of its slots


def expert_loads(layers: MoE | Sequence[MoE]) -> Tensor:
    """Collective: the rows that each expert has had on all ranks, for `ll_ep.balance.plan`.

    The result is int64 `[layers, experts]` on the CPU, or `[experts]` for a lone layer. It counts
    from the layer's last move, or the buffer's last reset.
    """
    listed = _listed(layers)
    by_rank = listed[0].buffer._group.share(lambda: _own_loads(listed))
    _require_same("layers", [[(each.tag, each.experts) for each in own] for own in by_rank])
    if len(sizes := {each.experts for each in by_rank[0]}) > 1:
        raise ValueError(f"layers have {sorted(sizes)} experts; pass layers of one size at a time")
    loads = [[0] * by_rank[0][0].experts for _ in listed]
    for own in by_rank:
        for totals, counted in zip(loads, own, strict=True):
            for expert, rows in counted.rows:
                totals[expert] += rows
    return torch.tensor(loads[0] if isinstance(layers, MoE) else loads, device="cpu")


def move_experts(layers: MoE | Sequence[MoE], plan: Plans) -> None:
    """Collective: brings the experts' weights to the slots that `plan` has, and sets the maps.

    Both change in place and in stream order, so graphs stay valid. A layer at a time is moved, and
    meanwhile each rank holds a second copy of the experts that it gets.

    Args:
        layers: They need an `expert_map` of their own. Nothing may run them meanwhile.
        plan: The same on all ranks: what `ll_ep.balance.plan` returns, or only an expert map.
            For several layers it begins with a dimension of layers, or is a list.
    """
    listed, maps = _listed(layers), []

    def intents() -> list[_Intent]:
        maps.extend(_maps_in(plan, listed))
        for buffer in dict.fromkeys(layer.buffer for layer in listed):
            buffer.check()  # or an earlier call's error would stop this rank alone, halfway
        _require_unshared(listed)
        return list(map(_intent, listed, maps))

    by_rank = listed[0].buffer._group.share(intents)
    _require_same("layers", [[(each.tag, each.forms) for each in own] for own in by_rank])
    _require_same("plan", [[each.plan for each in own] for own in by_rank])
    placements = list(map(_placement_of, zip(*by_rank, strict=True)))
    for arguments in zip(listed, placements, maps, _counts_of(listed), strict=True):
        _move(*arguments)


def _placement_of(intents: Sequence[_Intent]) -> list[int]:
    """Each slot's expert, as the slot's own rank knows it."""
    placement = [expert for each in intents for expert in each.held]
    if missing := sorted(set(range(intents[0].experts)) - set(placement)):
        raise Error(
            f"by the ranks' present maps, none holds expert {missing[0]} of the layer with "
            f"tag={intents[0].tag}; set the same map on all ranks, and load the weights for it"
        )
    return placement


@torch.inference_mode()  # which may write to tensors that were made in any mode
def _move(layer: Any, old: Sequence[int], expert_map: Tensor, counts: dict[int, int]) -> None:
    new = experts_of_slots(layer.expert_map._table_for(expert_map))
    tensors = [local(each) for each in _weights_of(layer)]
    with RoundTrips(layer.buffer, _MOVE_TAG) as trips:
        transfers = _transfers.transfers_between(old, new, trips.exchange.shape)
        _transfers.store(tensors, _transfers.fetch(trips, tensors, transfers))
        layer.expert_map.set(expert_map)
        layer._moves += 1
        layer._counted = Counted(layer.buffer._comm.order.resets, counts)
        follow_maps(layer.experts)


def _listed(layers: Any) -> list[MoE]:
    """With these errors there is no group through which the other ranks could be told."""
    is_list = isinstance(layers, Sequence | torch.nn.ModuleList)
    listed = list(layers) if is_list else [layers]
    if not listed:
        raise ValueError("layers is empty; pass an ll_ep.moe.MoE, or a list of them")
    for layer in listed:
        if not isinstance(layer, MoE):
            raise TypeError(f"layers has a {type(layer).__name__}; pass an ll_ep.moe.MoE or a list")
    group = listed[0].buffer._group
    for buffer in dict.fromkeys(layer.buffer for layer in listed):
        if (buffer.rank, buffer.world_size) != (group.rank, group.size):
            raise ValueError("layers has buffers of different groups; pass one group's at a time")
        if buffer._open().comm.capturing():
            raise Error("a graph cannot count or move experts; do that between replays")
        if buffer._exchange.layout.masking and (masked := buffer.masked_ranks()):
            raise Error(
                f"counting and moving need all ranks, but the mask has {name_ranks(masked)}",
                fix="reset() the buffer with all ranks first",
            )
    return listed


def _require_same(argument: str, by_rank: Sequence[Any]) -> None:
    for rank, value in enumerate(by_rank):
        if value != by_rank[0]:
            problem = f"ranks 0 and {rank} differ in {argument}"
            raise ConfigMismatch(problem, argument, fix=f"pass the same {argument} on all ranks")


def _counts_of(layers: Sequence[MoE]) -> list[dict[int, int]]:
    """For each layer, the rows that this rank's slots have had since the buffer's last reset."""
    buffers = {layer.buffer for layer in layers}
    by_tag = {buffer: buffer.stats().expert_tokens_by_tag for buffer in buffers}
    return [by_tag[layer.buffer].get(layer.tag, {}) for layer in layers]


def _own_loads(layers: Sequence[MoE]) -> list[_Loads]:
    loads = []
    for layer, counts in zip(layers, _counts_of(layers), strict=True):
        buffer, table = layer.buffer, layer._expert_table
        if buffer.local_experts and not buffer._exchange.load_places[layer.tag]:
            raise Error(
                f"the buffer has no room to count the layer with tag={layer.tag} by itself; "
                "use fewer different tags on one buffer"
            )
        placement = range(buffer.num_experts) if table is None else experts_of_slots(table)
        resets, earlier = layer._counted
        earlier = earlier if resets == buffer._comm.order.resets else {}
        rows = [
            (placement[slot], count - earlier.get(slot, 0))
            for slot, count in counts.items()
            if placement[slot] != UNUSED
        ]
        loads.append(_Loads(layer.tag, max(placement) + 1, rows))
    return loads


def _maps_in(plan: Any, layers: Sequence[MoE]) -> list[Tensor]:
    """One for each layer."""
    maps: list[Tensor] = []
    for part in plan if isinstance(plan, list | tuple) else [plan]:
        given = part.expert_map if isinstance(part, Plan) else part
        if not isinstance(given, Tensor):
            raise TypeError(
                f"plan is a {type(given).__name__}; pass what ll_ep.balance.plan returns, or an "
                "expert map"
            )
        own = list(given) if given.ndim == 3 else [given]
        for layer in layers[len(maps) :][: len(own)] if isinstance(part, Plan) else ():
            if (slots := part.experts.shape[-1]) != (right := layer.buffer.num_experts):
                raise ValueError(f"plan is for {slots} slots; make it with slots={right}")
        maps += own
    if len(maps) != len(layers):
        raise ValueError(f"plan is for {len(maps)} layers; pass one for {len(layers)}")
    return maps


def _intent(layer: MoE, expert_map: Tensor) -> _Intent:
    if layer.expert_map is None:
        raise Error(
            "a layer has no expert map of its own, so its experts cannot move",
            fix="pass expert_map= to MoE, or spare_slots= to shard or load, if only 0",
        )
    old = experts_of_slots(layer.expert_map._table)
    new = experts_of_slots(layer.expert_map._table_for(expert_map))
    if max(new) != max(old):
        raise ValueError(f"plan is for {max(new) + 1} experts; pass one for {max(old) + 1}")
    tensors, own = _weights_of(layer), layer.buffer.local_experts
    for tensor in tensors:
        _require_movable(tensor, layer)
    forms = [(tensor.dtype, list(tensor.shape[1:])) for tensor in tensors]
    digest = hashlib.sha256(repr(new).encode()).digest()
    return _Intent(layer.tag, max(new) + 1, forms, digest, old[own.start : own.stop])


def _weights_of(layer: MoE) -> list[Tensor]:
    modules = (module for _, module, _ in shards_in(layer.experts))
    return [each for module in modules for each in tensors_by_slot(module).values()]


def _require_movable(tensor: Tensor, layer: MoE) -> None:
    buffer, size = layer.buffer, list(tensor.shape)
    if len(tensor) != len(buffer.local_experts) or tensor.device != buffer.device:
        raise ValueError(
            f"experts holds a tensor {size} on {tensor.device}; pass an entry for each of the "
            f"slots {buffer.local_experts}, on {buffer.device}"
        )
    if any(step == 0 and length > 1 for step, length in zip(tensor.stride(), size, strict=True)):
        raise ValueError(
            f"experts holds an expanded tensor {size}, which cannot be written; "
            "make the experts of its contiguous()"
        )
    if tensor.grad is not None:
        raise Error(
            "the experts have gradients, which would stay behind in their slots",
            fix="call zero_grad() first",
        )


def _require_unshared(layers: Sequence[MoE]) -> None:
    """A layer that has only the map or only the weights of one that moves would go wrong."""
    maps = [layer.expert_map for layer in layers if layer.expert_map is not None]
    if len(set(maps)) < len(maps):
        raise ValueError(
            "layers has two with the same ExpertMap; give each its own, and list it once"
        )
    alive = [each for each in list(LAYERS) if each.buffer._comm.access.open]
    addresses = {each: {t.data_ptr() for t in _weights_of(each)} - {0} for each in alive}
    for layer in filter(lambda each: each.expert_map is not None, layers):
        if not any(shards_in(layer.experts)):
            raise TypeError(
                f"experts is a {type(layer.experts).__name__}, of which it is not known which "
                "tensors belong to a slot; use ll_ep.moe.Experts, or move them yourself"
            )
        for other in alive:
            shares_map = other.expert_map is layer.expert_map
            shares_weights = other.experts is layer.experts or addresses[other] & addresses[layer]
            if shares_map != bool(shares_weights):
                shared = "ExpertMap" if shares_map else "weights"
                raise Error(
                    f"the layers with tags {layer.tag} and {other.tag} share only their {shared}, "
                    "so a move would leave the second wrong; give each layer its own"
                )
