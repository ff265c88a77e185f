"""A rank's experts as a module."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ._gemm import Input, as_weights, check_activation, run_gemm
from ._repeats import Repeat, repeatable
from ._rows import Rows
from ._weights import FLOATS, IntegerWeights, Weights

_REPEATS: dict[Any, Repeat] = {}  # all layers of a model share them


class Held(nn.Module):
    """Weights whose tensors move and are saved with a module. Unquantized ones are parameters."""

    values: torch.Tensor
    scales: torch.Tensor | None

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._kind, self._fields = type(weights), [f.name for f in dataclasses.fields(weights)]
        for name in self._fields:
            value = getattr(weights, name)
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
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

    def fields(self) -> list[Any]:
        return [getattr(self, name) for name in self._fields]

    def weights(self) -> Weights:
        return self._kind(*self.fields())


class Experts(nn.Module):
    """Two GEMMs for each of this rank's experts.

    Args:
        up: `[L, 2I, H]`, the gates and then the ups. Or `[L, I, H]`, for experts without a gate.
        down: `[L, H, I]`.
        activation: As for `up_gemm`.
    """

    def __init__(
        self,
        up: Weights | torch.Tensor,
        down: Weights | torch.Tensor,
        *,
        activation: str | None = "silu",
    ) -> None:
        super().__init__()
        check_activation(activation)
        up, down = as_weights(up), as_weights(down)
        experts, hidden, inner = down.shape
        if up.shape not in ((experts, inner, hidden), (experts, 2 * inner, hidden)):
            raise ValueError(
                f"up has shape {list(up.shape)} and down {list(down.shape)}; "
                "pass [L, 2I, H] or [L, I, H], and [L, H, I]"
            )
        self.up, self.down, self.activation = Held(up), Held(down), activation
        self._size = (experts, hidden)
        self._gated = up.shape[1] != inner

    def _require_fit(self, own: range, x: torch.Tensor) -> None:
        """For a layer, which must not find that out between its dispatch and its combine."""
        if self._size != (len(own), x.shape[1]):
            raise ValueError(
                "experts holds {} experts of {} channels; ".format(*self._size)
                + f"pass those of {own}, with {x.shape[1]}"
            )
        for tensor in (held.values for held in (self.up, self.down)):
            if tensor.device != x.device or (tensor.dtype in FLOATS and tensor.dtype != x.dtype):
                raise ValueError(
                    f"experts holds {tensor.dtype} on {tensor.device}; "
                    f"move the layer with .to('{x.device}', {x.dtype})"
                )

    def forward(self, x: Input, rows: Rows, out: torch.Tensor | None = None) -> torch.Tensor:
        """The outputs for `x`, unweighted. The arguments are those of the GEMMs."""
        up, down = self.up, self.down
        call = repeatable(x, rows, out, up.fields(), down.fields(), self.activation)
        if call and (repeat := _REPEATS.get(call.form)):
            return repeat(call)
        launches: list[Any] = []
        first: Any = {"activation": self.activation, "gated": self._gated}
        inner = run_gemm(x, up.weights(), rows, None, **first, launches=launches)
        out = run_gemm(inner, down.weights(), rows, out, first=False, launches=launches)
        if call and len(launches) == 2 and launches[0].kernel:
            _REPEATS[call.form] = Repeat(*launches)
        return out
