"""The record of a dispatch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch

from .._abi.batch_outputs import BatchSpec
from .._abi.outputs import OutputSpec


@dataclass(slots=True, eq=False)
class Handle:
    """All that a combine needs to know of its dispatch. It stays with the dispatch's result."""

    owner: str  # the key of the exchange that made it
    spec: OutputSpec
    tokens: int  # that this rank sent
    plan: torch.Tensor  # where each output goes, as the kernels wrote it; see HeapLayout
    stream: int = 0  # on which the plan was allocated
    scaled: bool = False  # the plan holds a global scale

    # The rest is for results that use room in the heap.
    rows_slot: int | None = None  # if its rows are read in place
    input_slot: int | None = None  # if it has been given a combine input
    input: torch.Tensor | None = None
    # The capture in which its receive waited for the readers of how many combines.
    readers_awaited: tuple[int, int] = (0, 0)
    # A bit for each slot of rows and then of inputs: those that it holds, and of those the ones
    # that a kernel has marked. See csrc/sync/held_slots.h.
    held_slots: int = 0
    marked_slots: int = 0
    views: tuple[torch.Tensor, ...] = ()  # of those slots, as the caller has them
    resets: int = 0  # when it took a slot
    spent: bool = False  # it has been combined, which gave its slots back

    @property
    def in_place(self) -> bool:
        return self.rows_slot is not None or self.input_slot is not None

    def __deepcopy__(self, memo: Any) -> Self:
        """Two records of one dispatch could give its slots back twice."""
        return self


@dataclass(slots=True, eq=False, kw_only=True)
class BatchHandle(Handle):
    """The record of a dispatch in rounds. Its own plan is the summary of them all."""

    bound: int  # on the tokens of any rank
    rounds: list[Handle]
    plans: torch.Tensor  # a row for each round
    sources: torch.Tensor  # int32 [3, rows]: each row's rank, its token, and its choices as bits
    host_summary: torch.Tensor | None  # if the host has waited for it

    if TYPE_CHECKING:
        spec: BatchSpec = field(kw_only=False)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.plan, self.plans, self.sources]
