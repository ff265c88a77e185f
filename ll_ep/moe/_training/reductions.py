"""Sums, norms and extremes over the experts of all ranks. Every rank gets the same bits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import Error
from .split import Split

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_MERGES: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "nansum": torch.sum,
    "count_nonzero": torch.sum,
    "max": torch.amax,
    "amax": torch.amax,
    "min": torch.amin,
    "amin": torch.amin,
    "any": torch.any,
    "all": torch.all,
}
NAMES = frozenset((*_NORMS, *_MERGES, "mean"))


class Reduction(NamedTuple):
    """A call of one of `NAMES`, with the arguments that follow its tensor."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def _argument(self, place: int, *names: str) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def spans_experts(self, tensor: Tensor) -> bool:
        dims = self._argument(1 if self.name in _NORMS else 0, "dim", "axis")
        if isinstance(dims, Tensor):  # max and min of two tensors are elementwise
            return False
        dims = [dims] if isinstance(dims, int) else dims
        return not dims or any(dim % tensor.ndim == 0 for dim in dims)

    def over_ranks(self, local: Tensor, split: Split) -> Tensor:
        """Collective."""
        purpose = f"{self.name} of {local.dtype} {list(local.shape[1:])}"
        if split.placement is not None:
            local = self._each_expert_once(local, split, purpose)
        rows = len(local)
        if not rows:  # nothing has no maximum, so a row of zeros gives a result that is left out
            local = torch.cat([local, local.new_zeros(1, *local.shape[1:])])
        partial = self.function(local, *self.args, **self.kwargs)
        order = self._argument(0, "p", "ord") if self.name in _NORMS else None
        is_of_matrix = self.name == "linalg_norm" and local.ndim > 1 and order not in (None, "fro")
        is_written = self.kwargs.get("out") is not None
        if not isinstance(partial, Tensor) or is_of_matrix or order == "nuc" or is_written:
            raise not_over_ranks(f"this form of {self.name}", split)
        partials, counts = _Stacked.apply(partial, rows, split, purpose)
        if self.name == "mean":
            total = (partials.double().movedim(0, -1) * counts).sum(-1)
            return (total / counts.sum()).to(partial.dtype)
        partials = partials[counts > 0]
        if self.name in _MERGES or order == 0:  # the norm of order 0 is a count
            return _MERGES.get(self.name, torch.sum)(partials, 0)
        return torch.linalg.vector_norm(partials, 2 if order in (None, "fro") else order, 0)

    def _each_expert_once(self, local: Tensor, split: Split, purpose: str) -> Tensor:
        """Collective: without the rows of unused slots and of further replicas."""
        if len(split.placement or ()) == split.experts:
            return local
        slots, fits = split.first_slots(purpose), len(local) == len(split.own)
        if not all(split.all_gather(purpose, fits)):
            raise not_over_ranks(f"with spare slots, {self.name} of flattened experts", split)
        return local[[slot - split.own.start for slot in slots if slot in split.own]]


def not_over_ranks(what: str, split: Split) -> Error:
    return Error(
        f"{what} would see only {split}, since the rest are on other ranks; "
        "use to_local() for this rank's experts, or full_tensor() on all ranks for the whole"
    )


class _Stacked(torch.autograd.Function):
    """All ranks' partial results, and how many rows each stands for."""

    @staticmethod
    def forward(
        ctx: Any, partial: Tensor, rows: int, split: Split, purpose: str
    ) -> tuple[Tensor, Tensor]:
        ctx.split, ctx.purpose = split, purpose
        partials, counts = zip(*split.all_gather(purpose, (partial.cpu(), rows)), strict=True)
        return torch.stack(partials).to(partial.device), torch.tensor(counts, device=partial.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """As in a layer, an expert's gradient is that of the sum of all ranks' losses."""
        grads = ctx.split.all_gather(f"the gradient of {ctx.purpose}", grad.cpu())
        own = torch.stack(grads)[:, ctx.split.group.rank]
        return own.sum(0).to(grad.device), None, None, None
