"""A rank's experts as a module."""

from typing import Any

import torch
from torch import nn

from ._gemms.functions import Input, as_weights, check_activation, run_gemms
from ._gemms.product import GemmOptions
from ._gemms.rows import Rows
from ._weights.forms import FLOATS, Weights, in_steps
from ._weights.stored import Parts, StoredWeights

_SECOND = GemmOptions(is_first=False)


class Experts(nn.Module):
    """Two GEMMs for each of this rank's experts.

    Args:
        up: `[L, 2I, H]`, the gates and then the ups. Or `[L, I, H]`, for experts without a gate.
        down: `[L, H, I]`.
        activation: As for `gate_up_gemm` or `up_gemm`.
        quant: "fp8" quantizes the rows between the two, which speeds up FP8 and MXFP4 weights.
            It also repacks a copy of FP8 weights.
    """

    def __init__(
        self,
        up: Weights | torch.Tensor,
        down: Weights | torch.Tensor,
        *,
        activation: str | None = "silu",
        quant: str | None = None,
    ) -> None:
        super().__init__()
        if quant not in (None, "fp8"):
            raise ValueError(f"quant={quant!r} is not for experts; pass None or 'fp8'")
        up, down = as_weights(up), as_weights(down)
        experts, hidden, inner = down.shape
        if up.shape not in ((experts, inner, hidden), (experts, 2 * inner, hidden)):
            raise ValueError(
                f"up has shape {list(up.shape)} and down {list(down.shape)}; "
                "pass [L, 2I, H] or [L, I, H], and [L, H, I]"
            )
        if quant:
            up, down = in_steps(up), in_steps(down)
        self.up, self.down, self.activation = StoredWeights(up), StoredWeights(down), activation
        self.quant, self._size, self._gated = quant, (experts, hidden), up.shape[1] != inner
        check_activation(activation, self._gated)

    def _require_fit(self, own: range, x: torch.Tensor) -> None:
        """For a layer, which must not find that out between its dispatch and its combine."""
        if self._size != (len(own), x.shape[1]):
            raise ValueError(
                "experts holds {} experts of {} channels; ".format(*self._size)
                + f"pass those of {own}, with {x.shape[1]}"
            )
        up, down = self._matrices()
        for tensor in (up.tensor("values"), down.tensor("values")):
            if tensor.device != x.device or (tensor.dtype in FLOATS and tensor.dtype != x.dtype):
                raise ValueError(
                    f"experts holds {tensor.dtype} on {tensor.device}; "
                    f"move the layer with .to('{x.device}', {x.dtype})"
                )

    def forward(
        self,
        x: Input,
        rows: Rows,
        out: torch.Tensor | None = None,
        homes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The outputs for `x`, unweighted. The arguments are those of the GEMMs."""
        first = GemmOptions(self.activation, self._gated, quantizes=self.quant is not None)
        up, down = self._matrices()
        return run_experts(x, rows, out, up.parts(), down.parts(), first, homes)

    def _matrices(self) -> tuple[Any, Any]:
        """A module's own way to find its children takes a microsecond for each."""
        return self._modules["up"], self._modules["down"]


def run_experts(
    x: Input,
    rows: Rows,
    out: torch.Tensor | None,
    up: Parts,
    down: Parts,
    first: GemmOptions,
    homes: torch.Tensor | None = None,
) -> torch.Tensor:
    return run_gemms((first, _SECOND), x, (up, down), rows, None, out, homes)
