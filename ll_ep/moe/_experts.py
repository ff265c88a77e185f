"""A rank's experts as a module."""

import dataclasses
from typing import Any

import torch
from torch import nn

from ._gemm import Input, as_weights, check_activation, down_gemm, gate_up_gemm, up_gemm
from ._rows import Rows
from ._weights import FLOATS, Weights


class _Held(nn.Module):
    """Weights whose tensors move and are saved with a module. Unquantized ones are parameters."""

    values: torch.Tensor

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._kind, self._fields = type(weights), [f.name for f in dataclasses.fields(weights)]
        for name in self._fields:
            value = getattr(weights, name)
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value) if weights.scales is None else nn.Buffer(value)
            setattr(self, name, value)

    def weights(self) -> Weights:
        return self._kind(*(getattr(self, name) for name in self._fields))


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
        self.up, self.down, self.activation = _Held(up), _Held(down), activation
        self._size = (experts, hidden)
        self._first: Any = up_gemm if up.shape[1] == inner else gate_up_gemm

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
        inner = self._first(x, self.up.weights(), rows, activation=self.activation)
        return down_gemm(inner, self.down.weights(), rows, out=out)
