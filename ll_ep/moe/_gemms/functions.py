"""Grouped GEMMs: each row times the matrix of its expert."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch

from ..._abi.shape import ceil_div
from ..._calls import Received
from ..._calls.homes import require_no_homes, require_open_homes
from ..._devices import fp8_of, multiplies_fp8
from ..._errors import Error
from .._weights.forms import BLOCK, FLOATS, FP8, IntegerWeights, Weights, check_strided
from .._weights.stored import Parts
from . import launch_cache, plain
from .product import ACTIVATIONS, GPT_OSS, GemmOptions, Product
from .rows import Rows, SortedRows, check_rows

Input = torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]
_FLOAT32, _INT64 = (torch.float32,), (torch.int64,)


def up_gemm(
    x: Input,
    weights: Weights | torch.Tensor,
    rows: Rows,
    *,
    activation: str | None = "silu",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(x @ w.T + bias)`.

    Args:
        x: The rows, or a pair of FP8 rows and their scales, such as `(recv.x, recv.scales)`.
        weights: `Weights`, or their `values` alone.
        rows: Whose rows are which: what `dispatch` returned, int32 counts, or `SortedRows`.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2" or None.
        out: Where to put the result. Rows that belong to no expert are left as they are.
    """
    check_activation(activation, gated=False)
    return run_gemms((GemmOptions(activation),), x, [Parts.of(weights)], rows, None, out)


def gate_up_gemm(
    x: Input,
    weights: Weights | torch.Tensor,
    rows: Rows,
    *,
    activation: str | None = "silu",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(gate) * up`, the first and second half of `x @ w.T + bias`. See `up_gemm`.

    `activation` may also be gpt-oss's "swiglu_oai", whose gates and ups are interleaved.
    """
    check_activation(activation, gated=True)
    return run_gemms(
        (GemmOptions(activation, gated=True),), x, [Parts.of(weights)], rows, None, out
    )


def down_gemm(
    x: Input,
    weights: Weights | torch.Tensor,
    rows: Rows,
    *,
    row_weights: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    homes: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(x @ w.T + bias) * row_weights`, which are float32, one for each row. See `up_gemm`.

    After `row_weights=recv.row_weights`, give `combine` weights of 1. With
    `homes=buffer.combine_homes(out, recv)`, each row is stored at its home.
    """
    options = (GemmOptions(is_first=False),)
    return run_gemms(options, x, [Parts.of(weights)], rows, row_weights, out, homes)


def as_weights(weights: Any) -> Weights:
    return weights if isinstance(weights, Weights) else Weights(weights)


def check_activation(activation: Any, gated: bool) -> None:
    known = [*ACTIVATIONS, GPT_OSS] if gated else list(ACTIVATIONS)
    if not isinstance(activation, str | None) or activation not in known:
        problem = "needs a gate" if activation == GPT_OSS else "is unknown"
        raise ValueError(f"activation={activation!r} {problem}; pass one of {known}")


def _check_input(x: Any, weights: Weights) -> tuple[torch.Tensor, torch.Tensor | None]:
    x, scales = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
    depth, leading = weights.shape[2], getattr(x, "shape", ())[:-1]
    if scales is None and getattr(x, "dtype", None) in FP8:
        raise TypeError(f"x has dtype {x.dtype} but no scales; pass (recv.x, recv.scales)")
    if scales is not None and getattr(scales, "dtype", None) != torch.float32:
        raise TypeError(
            f"x[1] is {getattr(scales, 'dtype', type(scales))}; the GEMMs take float32 scales, "
            'so dispatch with quant="fp8" or "fp8_pow2"'
        )
    dtypes = FLOATS if scales is None else FP8
    check_strided("x", x, (*leading, depth), dtypes, weights.values, "[..., D] of the weights")
    if scales is not None:
        scales = scales[..., None] if scales.shape == leading else scales
        size = (*leading, 1 if scales.shape[-1:] == (1,) else ceil_div(depth, BLOCK))
        check_strided("x[1]", scales, size, _FLOAT32, x, "a scale for each row or 128 channels")
    return x, scales


def _result_dtype(
    x: torch.Tensor, weights: Weights, rows: Any, out: Any, default: torch.dtype | None
) -> torch.dtype:
    """All that are not FP8 agree on it."""
    own = weights.scales if isinstance(weights, IntegerWeights) else weights.values
    parts = {"x": x, "weights": own, "out": out}
    found = {name: t.dtype for name, t in parts.items() if getattr(t, "dtype", None) in FLOATS}
    if len(set(found.values())) > 1:
        raise TypeError(f"the dtypes are {found}; convert them to one")
    if default is None:
        default = rows._handle.spec.shape.dtype if isinstance(rows, Received) else torch.bfloat16
    return next(iter(found.values()), default)


def run_gemms(
    options: tuple[GemmOptions, ...],
    x: Any,
    weights: Sequence[Parts],
    rows: Any,
    row_weights: Any,
    out: Any,
    homes: Any = None,
) -> torch.Tensor:
    """Each takes the result of the one before. The last three arguments are the last one's."""
    if homes is not None:
        _check_homes(homes, rows, out)
        require_open_homes(rows._handle, out, homes)
    elif isinstance(out, torch.Tensor):
        require_no_homes(out)
    call = launch_cache.describe(options, x, weights, rows, row_weights, out, homes)
    if call and (result := launch_cache.launch_again(call, out)) is not None:
        return result

    launches, dtype = [], None
    for number, (own, matrices) in enumerate(zip(options, weights, strict=True), start=1):
        factors, target = (row_weights, out) if number == len(options) else (None, None)
        product, needs_gradient = _checked(own, x, matrices, rows, factors, target, dtype)
        if homes is not None and number == len(options):
            if needs_gradient:
                raise ValueError("rows at their homes have no gradient; use torch.no_grad()")
            product = product._replace(homes=homes if homes.ndim == out.ndim else homes[..., None])
        if needs_gradient or not (product.x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
            plain.multiply(product)
        elif product.weights.shape[0] and product.out.numel():
            launches.append(_kernel_launcher()(product))
        x, dtype = product.quantized or product.out, product.dtype
    if call and len(launches) == len(options) and launches[0][0].kernel:
        launch_cache.keep(call, itertools.chain(*launches))
    return product.out


def _checked(
    options: GemmOptions,
    x: Any,
    parts: Parts,
    rows: Any,
    row_weights: Any,
    out: Any,
    dtype: torch.dtype | None,  # of the result, where the arguments do not tell
) -> tuple[Product, bool]:
    """Also allocates the result, and says whether that needs a gradient."""
    activation, gated, first, quantizes = options
    check_activation(activation, gated)
    weights = parts.weights()
    x, scales = _check_input(x, weights)
    experts, width, _ = weights.shape
    if gated and width % 2:
        raise ValueError(f"weights has {width} outputs; pass a gate and an up half of equal size")
    groups, dtype = check_rows(rows, x, experts), _result_dtype(x, weights, rows, out, dtype)
    fan_out = rows.top_k if first and isinstance(rows, SortedRows) else 1
    size = (*x.shape[:-2], x.shape[-2] * fan_out, width // 2 if gated else width)
    if row_weights is not None:
        check_strided("row_weights", row_weights, size[:-1], _FLOAT32, x, "one for each row")
    if out is not None:
        check_strided("out", out, size, (dtype,), x, "the result's")

    inputs = (x, weights.values, weights.bias, row_weights)
    traced = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    pair = None
    if quantizes and not traced and multiplies_fp8(x.device):
        # Float16 would overflow at values that FP8 and a scale can hold.
        out = x.new_empty(size, dtype=torch.bfloat16)
        pair = _fp8_like(out)
    elif out is None:  # a gradient must not pass through what an unused row happens to hold
        out = (x.new_zeros if traced else x.new_empty)(size, dtype=dtype)
    operands = (x, scales, weights, groups, fan_out)
    return Product(*operands, gated, activation, row_weights, dtype, out, pair, None), traced


def _fp8_like(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    *experts, count, width = rows.shape
    # A step of the next GEMM reads one scale of each row, so those lie side by side.
    scales = rows.new_empty((*experts, ceil_div(width, BLOCK), count), dtype=torch.float32).mT
    return rows.new_empty(rows.shape, dtype=fp8_of(rows.device)), scales


def _check_homes(homes: Any, rows: Any, out: Any) -> None:
    if not isinstance(rows, Received) or not isinstance(out, torch.Tensor) or out.ndim == 0:
        raise ValueError("homes belongs to a dispatch; pass its recv as rows, and its y as out")
    size, shape = out.shape[:-1], rows._handle.spec.shape
    if (out.shape[-1], out.dtype) != (shape.hidden, shape.dtype):
        raise ValueError(
            f"the result has {out.shape[-1]} channels of {out.dtype}, and homes have room for "
            f"{shape.hidden} of {shape.dtype}; leave homes out"
        )
    has_copies = getattr(homes, "shape", None) == (*size, 2)  # as the benchmark's wire has
    check_strided("homes", homes, (*size, *[2] * has_copies), _INT64, out, "combine_homes's")


def _kernel_launcher() -> Any:
    try:
        from .launch import multiply
    except ModuleNotFoundError as error:
        raise Error(f"the GEMMs need Triton on a GPU ({error}); pip install triton") from error
    return multiply
