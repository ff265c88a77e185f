"""What becomes of the grouped GEMM's sums."""

import triton
import triton.language as tl


@triton.jit
def activate(y: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        y *= tl.sigmoid(y)
    elif NAME == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif NAME == "relu":
        y = tl.where(y < 0, 0, y)
    elif NAME == "relu2":
        y = tl.where(y < 0, 0, y * y)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "swiglu_oai":
        gate = tl.where(gate > 7, 7, gate)
        up = tl.clamp(up, -7, 7, tl.PropagateNan.ALL)
        return gate * tl.sigmoid(1.702 * gate) * (up + 1)
    else:
        return activate(gate, NAME) * up


@triton.jit
def quantize(y: tl.tensor, fp8: tl.constexpr) -> tl.tuple:
    """For rows of 128 channels, as `reference.quantize`: the values to store, and the scales."""
    most: tl.constexpr = 448.0 if fp8.is_fp8e4nv() else 240.0
    amax = tl.maximum(tl.max(tl.abs(y), 1), 1e-4)
    return y * (most / amax)[:, None], amax * (1 / most)
