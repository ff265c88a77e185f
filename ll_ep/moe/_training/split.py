"""How a layer's experts are spread over the ranks, and which modules hold them."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn

from ..._buffer import Buffer
from ..._comm.expert_map import ExpertMap
from ..._errors import Error
from ..._groups import Group, wrap
from .._slots import UNUSED

# In a state dict: the first expert that it holds, and one past the last. If the layer has a map of
# its own, it is a matrix of one row instead, with the expert of each slot.
LABEL = "local_experts"


@dataclasses.dataclass(frozen=True)
class Split:
    """The part of a layer's experts that this rank holds."""

    own: range  # its slots
    experts: int  # of the whole layer
    ranks: int
    placement: tuple[int, ...] | None = None  # each slot's expert, if the layer has its own map
    # Both are None once it has been pickled. A state dict must not keep a buffer open.
    _group: Group | None = None
    _buffer: "weakref.ref[Buffer] | None" = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        sizes = (buffer.local_experts, buffer.num_experts, buffer.world_size)
        return cls(*sizes, None, buffer._group, weakref.ref(buffer))

    def with_placement(self, placement: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, experts=max(placement) + 1, placement=placement)

    @property
    def group(self) -> Group | None:
        """The buffer's present one, since it gets another when a rank is replaced."""
        buffer = self._buffer and self._buffer()
        return buffer._group if buffer else self._group

    @property
    def held(self) -> Sequence[int]:
        """The expert in each of this rank's slots."""
        if self.placement is None:
            return self.own
        return self.placement[self.own.start : self.own.stop]

    @property
    def is_whole(self) -> bool:
        """Whether this rank has each expert once and in order, as if nothing were sharded."""
        return self.ranks == 1 and self.placement is None

    @property
    def label(self) -> tuple[Any, ...]:
        return (self.own.start, self.own.stop) if self.placement is None else (self.held,)

    def __str__(self) -> str:
        return self._naming(self.held)

    def _naming(self, held: Sequence[int]) -> str:
        if isinstance(held, range):
            return f"experts {held.start} to {held.stop - 1} of {self.experts}"
        return f"experts {[each for each in held if each != UNUSED]} of {self.experts}"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.own, self.experts, self.ranks, self.placement)

    def all_gather(self, purpose: str, value: Any) -> list[Any]:
        """Collective: each rank's `value`, if all came for the same purpose."""
        if (group := self.group) is None:
            raise Error(f"{self} came from another process; use to_local() for {purpose}")
        answers = group.all_gather((purpose, value))
        for rank, answer in enumerate(answers):
            if not isinstance(answer, tuple) or answer[0] != purpose:
                raise Error(
                    f"{purpose} needs all ranks' experts, but rank {rank} made another call; "
                    "make it on all ranks, or on to_local() for this rank's experts alone"
                )
        return [each for _, each in answers]

    def first_slots(self, purpose: str) -> list[int]:
        """Collective: for each expert, the one slot that stands for it in the whole."""
        # A rank's map need not list the other ranks' replicas, so each speaks for its own slots.
        placement = [each for held in self.all_gather(purpose, self.held) for each in held]
        return [placement.index(expert) for expert in range(self.experts)]

    def is_replicated_in(self, group: "dist.ProcessGroup | None", device: torch.device) -> bool:
        """Collective over `group`: whether all its ranks hold the same experts."""
        size = dist.get_world_size(group)
        if size <= 1 or self.is_whole:
            return True
        if size * self.ranks > dist.get_world_size():  # too few ranks for so many copies
            return False
        slots, experts = zip(*wrap(group, device).all_gather((self.own, self.held)), strict=True)
        if len(set(slots)) == 1 and len(set(experts)) > 1:
            raise Error(
                f"this rank holds {self}, and another copy of the layer has other experts in the "
                "same slots; give all copies the same expert map"
            )
        return len(set(slots)) == 1

    def rows_in(self, held: Sequence[int], where: str) -> list[int] | None:
        """For each own slot, its row in a saved state that has the experts `held`.

        None means that the rows are in place already. A state that lacks any is refused.
        """
        if tuple(held) == tuple(self.held):
            return None
        is_by_rank = self.placement is None and isinstance(held, range)
        if is_by_rank or not held or not {*self.held} <= {*held, UNUSED}:
            raise Error(
                f"state_dict has {self._naming(held)} in {where}, "
                f"but this rank holds {self}; load each rank's own state, or the whole model's"
            )
        return [0 if expert == UNUSED else held.index(expert) for expert in self.held]


def experts_in_label(label: Any) -> Sequence[int]:
    """`label` is a `Split.label`, or that as a tensor."""
    values = torch.as_tensor(label, dtype=torch.int64, device="cpu")
    return range(*values.tolist()) if values.ndim == 1 else tuple(values[0].tolist())


class Shard(NamedTuple):
    """What a module knows of the experts that it holds."""

    split: Split
    names: tuple[str, ...]  # of the tensors that have an entry for each own slot
    expert_map: ExpertMap | None = None  # its layer's own


def shards_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, Shard]]:
    """With each module's prefix in a state dict."""
    for name, module in model.named_modules():
        if shard := vars(module).get("_ll_ep_shard"):
            yield name and f"{name}.", module, shard
