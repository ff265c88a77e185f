"""Checks on the arguments of a call. They run before anything is sent."""

from typing import Any

import torch

from ._abi.formats import FORMATS, Format, format_named
from ._abi.layout import LAYOUTS, MAX_ALIGNMENT, HeapLayout
from ._abi.outputs import OutputSpec, TensorSpec
from ._abi.shape import Shape

_ALIGNMENT = 16
_ROW_ALIGNMENTS = [2**i for i in range(MAX_ALIGNMENT.bit_length())]
_FLOAT32 = (torch.float32,)


def check_tensor(
    name: str,
    tensor: Any,
    size: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    meaning: str,
    strides: tuple[int, ...] | None = None,
) -> None:
    """`meaning` names the dimensions. A size of -1 leaves the first one free."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor of shape {meaning}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it with .to({dtypes[0]})")
    actual = tensor.shape
    if actual != size and (size[:1] != (-1,) or actual[1:] != size[1:]):
        wanted = ", ".join("T" if length == -1 else str(length) for length in size)
        raise ValueError(f"{name} has shape {list(actual)}; pass {meaning} = [{wanted}]")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it with .to('{device}')")
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise ValueError(f"{name} is sparse or lazily negated; pass a plain dense tensor")
    if not tensor.is_contiguous() if strides is None else tensor.stride() != strides:
        fix = "a contiguous tensor" if strides is None else f"one with strides {list(strides)}"
        raise ValueError(f"{name} has strides {list(tensor.stride())}; pass {fix}")


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0


def require_aligned(name: str, tensor: torch.Tensor) -> None:
    if not is_aligned(tensor):
        raise ValueError(f"{name} starts at {tensor.data_ptr():#x}; pass a 16-byte aligned tensor")


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is a view that starts where wide accesses cannot."""
    if tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.view(torch.uint8).clone().view(tensor.dtype)


def check_weights(weights: Any, tokens: int, shape: Shape, device: torch.device) -> None:
    if weights is not None:
        size = (tokens, shape.top_k)
        check_tensor("topk_weights", weights, size, _FLOAT32, device, "[tokens, top_k]")


def format_of(x: Any, quant: Any) -> Format:
    """The one that `quant` names, or else that of a pair's dtypes."""
    if quant is not None or not isinstance(x, tuple) or len(x) != 2:
        return format_named(quant)
    dtypes = [getattr(part, "dtype", None) for part in x]
    for format_ in FORMATS.values():
        if dtypes[0] in format_.data_dtypes and dtypes[1] in format_.scale_dtypes:
            return format_
    raise TypeError(
        f"x is a pair of {dtypes[0]} and {dtypes[1]}, which is no known format; "
        "pass data and scales as ll_ep.reference.quantize returns them"
    )


def check_rows(
    x: Any, quant: Any, layout: HeapLayout, device: torch.device
) -> tuple[Format, torch.Tensor, torch.Tensor | None]:
    """The format in which `x` travels, its data, and its scales if it is quantized already."""
    format_, scales, shape = format_of(x, quant), None, layout.shape
    if isinstance(x, tuple) and len(x) == 2:
        x, scales = x
        size = (-1, format_.data_width(shape.hidden))
        dtypes = format_.data_dtypes_with(layout.fp8)
        check_tensor("x[0]", x, size, dtypes, device, f"{format_.name} data")
        size = (len(x), format_.scale_width(shape.hidden))
        check_tensor("x[1]", scales, size, format_.scale_dtypes, device, f"{format_.name} scales")
        scales = aligned(scales)
    else:
        check_tensor("x", x, (-1, shape.hidden), (shape.dtype,), device, "[tokens, hidden]")
    if x.shape[0] > shape.max_tokens:
        raise ValueError(
            f"x has {len(x)} tokens but max_tokens={shape.max_tokens}; "
            "dispatch fewer at a time, or make the buffer with a larger max_tokens"
        )
    return format_, aligned(x), scales


def check_global_scale(scale: Any, format_: Format, device: torch.device) -> None:
    if format_.name != "nvfp4":
        raise ValueError(f'global_scale is for quant="nvfp4", not {format_.name!r}; leave it out')
    size = () if getattr(scale, "ndim", 0) == 0 else (1,)
    if isinstance(scale, torch.Tensor) and scale.numel() != 1:
        raise ValueError(f"global_scale has shape {list(scale.shape)}; pass one value")
    check_tensor("global_scale", scale, size, _FLOAT32, device, "[1]")


def check_layout(layout: Any, alignment: Any) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout={layout!r} is not supported; pass one of {list(LAYOUTS)}")
    if type(alignment) is not int or alignment not in _ROW_ALIGNMENTS:
        raise ValueError(f"alignment={alignment!r} is not supported; pass one of {_ROW_ALIGNMENTS}")
    if alignment != 1 and layout != "packed":
        raise ValueError(f'alignment={alignment} is for layout="packed"; leave it out')


def _check_output(name: str, tensor: Any, spec: TensorSpec, device: torch.device) -> None:
    check_tensor(name, tensor, spec.size, (spec.dtype,), device, "a result's", spec.strides)
    require_aligned(name, tensor)
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if room < spec.size[0] * spec.strides[0]:
        raise ValueError(f"{name} lacks the padding of its last row; slice it from a wider tensor")


def check_outputs(
    out: Any, spec: OutputSpec, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The caller's tensors for the data and the scales of a result."""
    if spec.scales is None:
        _check_output("out", out, spec.x, device)
        return out, None
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; with quantized rows pass (data, scales)")
    _check_output("out[0]", out[0], spec.x, device)
    _check_output("out[1]", out[1], spec.scales, device)
    return out


def check_combine_options(
    reduce: Any, quant: Any, spec: OutputSpec, weights: torch.Tensor | None
) -> bool:
    """Returns whether each rank answers a token with one sum."""
    if reduce not in ("exact", "local"):
        raise ValueError(f'reduce={reduce!r} is not supported; pass "exact" or "local"')
    if quant not in (None, "fp8"):
        raise ValueError(f'quant={quant!r} is not supported in combine; pass None or "fp8"')
    by_token = reduce == "local" or spec.by_rank
    if by_token and weights is not None:
        option = 'layout="rank"' if spec.by_rank else 'reduce="local"'
        raise ValueError(
            f"topk_weights cannot be given to combine with {option}, which applies them on the "
            "experts' ranks; give them to dispatch"
        )
    return by_token
