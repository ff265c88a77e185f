"""How a layer's experts are spread over the ranks, and which modules hold them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn

from ..._errors import Error
from ..._groups import Group, wrap

LABEL = "local_experts"  # in a state dict: the first expert that it holds, and one past the last


@dataclasses.dataclass(frozen=True)
class Split:
    """The part of a layer's experts that this rank holds."""

    own: range
    experts: int  # of the whole layer
    ranks: int
    group: Group | None  # None once it has been pickled

    def __str__(self) -> str:
        return f"experts {self.own.start} to {self.own.stop - 1} of {self.experts}"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.own, self.experts, self.ranks, None)

    def all_gather(self, purpose: str, value: Any) -> list[Any]:
        """Collective: each rank's `value`, if all came for the same purpose."""
        if self.group is None:
            raise Error(f"{self} came from another process; use to_local() for {purpose}")
        answers = self.group.all_gather((purpose, value))
        for rank, answer in enumerate(answers):
            if not isinstance(answer, tuple) or answer[0] != purpose:
                raise Error(
                    f"{purpose} needs all ranks' experts, but rank {rank} made another call; "
                    "make it on all ranks, or on to_local() for this rank's experts alone"
                )
        return [each for _, each in answers]

    def is_replicated_in(self, group: "dist.ProcessGroup | None", device: torch.device) -> bool:
        """Collective over `group`: whether all its ranks hold the same experts."""
        size = dist.get_world_size(group)
        if size <= 1 or self.ranks == 1:
            return True
        if size * self.ranks > dist.get_world_size():  # too few ranks for so many copies
            return False
        return len(set(wrap(group, device).all_gather(self.own))) == 1

    def require_own(self, held: range, where: str) -> None:
        """For a saved state that says which experts it has."""
        if held != self.own:
            raise Error(
                f"state_dict has {dataclasses.replace(self, own=held)} in {where}, "
                f"but this rank holds {self}; load each rank's own state, or the whole model's"
            )


class Shard(NamedTuple):
    """What a module knows of the experts that it holds."""

    split: Split
    names: tuple[str, ...]  # of the tensors that have an entry for each own expert


def shards_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, Shard]]:
    """With each module's prefix in a state dict."""
    for name, module in model.named_modules():
        if shard := vars(module).get("_ll_ep_shard"):
            yield name and f"{name}.", module, shard
