"""The arguments of a call once they are checked."""

from dataclasses import dataclass

import torch

from .._abi.outputs import OutputSpec


@dataclass(slots=True)
class Handle:
    """It stays with its result, for `combine`."""

    owner: object
    spec: OutputSpec
    tokens: int
    plan: torch.Tensor
    stream: int = 0  # on which the plan was allocated
    scaled: bool = False  # the plan holds a global scale
    rows_slot: int | None = None  # if its rows are read in place
    input_slot: int | None = None  # if it has been given a combine input
    input: torch.Tensor | None = None
    # The capture in which its receive waited for the readers of how many combines.
    readers_awaited: tuple[int, int] = (0, 0)
    resets: int = 0
    spent: bool = False  # it was in place, and has been combined

    @property
    def signature(self) -> int:
        """The bytes of csrc's Signature."""
        return self.spec.signature | (0 if self.rows_slot is None else 1 + self.rows_slot) << 16

    @property
    def in_place(self) -> bool:
        return self.rows_slot is not None or self.input_slot is not None


@dataclass(slots=True)
class Combine:
    dispatch: Handle
    by_token: bool
    fp8: bool
    pulled: bool  # peers read y in place
    releases: bool  # the dispatch's slots

    @property
    def mode(self) -> int:
        """The bytes of csrc's CombineMode."""
        slot = self.dispatch.input_slot
        input_ = 1 + slot if self.pulled and slot is not None else 0
        return self.by_token | self.dispatch.spec.by_rank << 8 | self.fp8 << 16 | input_ << 24
