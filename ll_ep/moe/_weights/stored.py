"""Weights inside a module."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from .._training.tensor import local
from .forms import BLOCK, FLOATS, FP8, IntegerWeights, SteppedWeights, Weights
from .packing import by_step
from .requantizing import requantized


class Parts(NamedTuple):
    """`Weights` taken apart, which spares their checks until they are needed."""

    kind: type[Weights]
    tensors: dict[str, Any]  # values, scales, bias and any factors, each of which may be None
    numbers: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(weights: Any) -> "Parts":
        """Of `Weights`, or of their values alone."""
        if not isinstance(weights, Weights):
            return Parts(Weights, {"values": weights})
        fields = vars(weights).items()
        tensors = {name: each for name, each in fields if not isinstance(each, int)}
        numbers = tuple((name, each) for name, each in fields if name not in tensors)
        return Parts(type(weights), tensors, numbers)

    def weights(self) -> Weights:
        return self.kind(**self.tensors, **dict(self.numbers))  # type: ignore[arg-type]


class StoredWeights(nn.Module):
    """Weights whose tensors move and are saved with a module. Unquantized ones are parameters."""

    values: torch.Tensor
    scales: torch.Tensor | None

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._kind, tensors, self._numbers = Parts.of(weights)
        self._names = list(tensors)
        for name, value in tensors.items():
            if value is not None and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value) if weights.scales is None else nn.Buffer(value)
            setattr(self, name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A model's `.to(dtype)` must leave quantized values and their exact scales as they are."""
        if self.scales is None or self._kind is IntegerWeights:  # whose scales follow the rows
            return super()._apply(fn, recurse)

        def keeping_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            like = fn(tensor.new_empty(0))
            is_kept = like.dtype != tensor.dtype and tensor is not self.bias
            return tensor.to(like.device) if is_kept else fn(tensor)

        return super()._apply(keeping_dtypes, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Brings plain matrices, as a trainer has them, into this form. `state` is a copy."""
        given = state.get(prefix + "values")
        own = None if self.scales is None else self.weights()
        # PyTorch reports any other shape.
        if own is not None and isinstance(given, torch.Tensor) and given.shape == own.shape:
            if given.dtype in FLOATS:
                state |= {prefix + name: each for name, each in requantized(given, own).items()}
            elif given.dtype in FP8 and self._kind is SteppedWeights:
                state[prefix + "values"] = by_step(given, BLOCK)
        super()._load_from_state_dict(state, prefix, *others)

    def tensor(self, name: str) -> Any:
        """One of the weights' fields, as the GEMMs take it."""
        # A module's own way to find a parameter or a buffer is slow.
        if name in self._parameters:
            return local(self._parameters[name])
        return self._buffers[name] if name in self._buffers else getattr(self, name)

    def parts(self) -> Parts:
        tensors = {name: self.tensor(name) for name in self._names}
        return Parts(self._kind, tensors, self._numbers)

    def weights(self) -> Weights:
        return self.parts().weights()
