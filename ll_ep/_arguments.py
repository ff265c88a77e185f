"""Turns the arguments of `Buffer`'s calls into requests, or refuses them."""

from typing import Any

import torch

from ._abi.constants import LAYOUTS, MAX_ALIGNMENT, MAX_TAG
from ._abi.formats import FORMATS, Format, format_named
from ._abi.outputs import OutputSpec, TensorSpec
from ._abi.shape import whole_number
from ._abi.topology import DIRECT
from ._core.exchange import Exchange
from ._core.handle import Handle
from ._core.requests import CombineRequest, DispatchRequest, Identity
from ._tensors import aligned, for_kernel, require_aligned

REDUCTIONS = ("exact", "local", "node")
_ROW_ALIGNMENTS = [2**i for i in range(MAX_ALIGNMENT.bit_length())]
_FLOAT32, _IDS = (torch.float32,), (torch.int64, torch.int32)


def dispatch_request(
    exchange: Exchange,
    x: Any,
    topk_idx: Any,
    topk_weights: Any = None,
    quant: Any = None,
    global_scale: Any = None,
    layout: Any = "expert",
    alignment: Any = 1,
    out: Any = None,
) -> DispatchRequest:
    format_, most = format_of(x, quant), exchange.shape.max_tokens
    data, scales = rows_in(exchange, x, format_)
    if (tokens := data.shape[0]) > most:
        raise ValueError(
            f"x has {tokens} tokens but max_tokens={most}; dispatch fewer at a time, make the "
            "buffer with a larger max_tokens, or call dispatch_any"
        )
    ids, weights = choices_in(exchange, tokens, topk_idx, topk_weights)
    if global_scale is not None:
        global_scale = global_scale_in(exchange, global_scale, format_)
    check_layout(layout, alignment)
    spec = exchange.spec(format_, layout, alignment)
    outputs = None if out is None else _outputs(out, spec, exchange.device)
    return DispatchRequest(spec, data, ids, weights, scales, global_scale, outputs)


def identity_for(tag: Any) -> Identity:
    return Identity(whole_number("tag", tag, 0, MAX_TAG))


def combine_request(
    exchange: Exchange,
    handle: Handle,
    y: Any,
    topk_weights: Any = None,
    reduce: Any = "exact",
    quant: Any = None,
    out: Any = None,
    name: str = "y",  # as the caller knows it
) -> CombineRequest:
    shape, device, spec = exchange.shape, exchange.device, handle.spec
    exchange.in_place.require_unspent(handle)  # which would otherwise show as a strange y
    y = for_kernel(name, y, spec.y.size, (shape.dtype,), device, "a row for each of recv.x")
    weights = weights_in(exchange, handle.tokens, topk_weights)
    _check_reduce(reduce, exchange)
    if quant not in (None, "fp8"):
        raise ValueError(f'quant={quant!r} is not supported in combine; pass None or "fp8"')
    by_token = reduce != "exact" or spec.by_rank
    if by_token and weights is not None:
        option = f'layout="{spec.layout}"' if spec.by_rank else f'reduce="{reduce}"'
        raise ValueError(
            f"topk_weights cannot be given to combine with {option}, which applies them on the "
            "experts' ranks; give them to dispatch"
        )
    if out is not None:
        size = (handle.tokens, shape.hidden)
        out = for_kernel("out", out, size, (shape.dtype,), device, "[tokens, hidden]")
    by_node = reduce == "node" and exchange.layout.topology.relays
    return CombineRequest(
        handle, aligned(y), weights, by_token, quant is not None, out, by_node=by_node
    )


def _check_reduce(reduce: Any, exchange: Exchange) -> None:
    if reduce not in REDUCTIONS:
        raise ValueError(f'reduce={reduce!r} is not supported; pass "exact", "local" or "node"')
    if reduce == "node" and exchange.layout.topology == DIRECT:
        raise ValueError(
            'reduce="node" needs relays between nodes; make the buffer with route="relay", '
            'or pass reduce="local"'
        )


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


def check_layout(layout: Any, alignment: Any) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout={layout!r} is not supported; pass one of {list(LAYOUTS)}")
    check_alignment(layout, alignment)


def check_alignment(layout: str, alignment: Any, name: str = "alignment") -> None:
    if type(alignment) is not int or alignment not in _ROW_ALIGNMENTS:
        raise ValueError(f"{name}={alignment!r} is not supported; pass one of {_ROW_ALIGNMENTS}")
    if alignment != 1 and layout != "packed":
        raise ValueError(f'alignment={alignment} is for layout="packed"; leave it out')


def rows_in(
    exchange: Exchange, x: Any, format_: Format
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data of `x`, and its scales if it is quantized already."""
    shape, device, scales = exchange.shape, exchange.device, None
    if isinstance(x, tuple) and len(x) == 2:
        size = (-1, format_.data_width(shape.hidden))
        dtypes = format_.data_dtypes_with(exchange.layout.fp8)
        data = for_kernel("x[0]", x[0], size, dtypes, device, f"{format_.name} data")
        size, meaning = (len(data), format_.scale_width(shape.hidden)), f"{format_.name} scales"
        scales = aligned(for_kernel("x[1]", x[1], size, format_.scale_dtypes, device, meaning))
    else:
        data = for_kernel("x", x, (-1, shape.hidden), (shape.dtype,), device, "[tokens, hidden]")
    return aligned(data), scales


def choices_in(
    exchange: Exchange, tokens: int, ids: Any, weights: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    size = (tokens, exchange.shape.top_k)
    ids = for_kernel("topk_idx", ids, size, _IDS, exchange.device, "[tokens, top_k]")
    return ids, weights_in(exchange, tokens, weights)


def weights_in(exchange: Exchange, tokens: int, weights: Any) -> torch.Tensor | None:
    if weights is None:
        return None
    size = (tokens, exchange.shape.top_k)
    return for_kernel("topk_weights", weights, size, _FLOAT32, exchange.device, "[tokens, top_k]")


def global_scale_in(exchange: Exchange, scale: Any, format_: Format) -> torch.Tensor | None:
    if scale is None:
        return None
    if format_.name != "nvfp4":
        raise ValueError(f'global_scale is for quant="nvfp4", not {format_.name!r}; leave it out')
    size = () if getattr(scale, "ndim", 0) == 0 else (1,)
    if isinstance(scale, torch.Tensor) and scale.numel() != 1:
        raise ValueError(f"global_scale has shape {list(scale.shape)}; pass one value")
    return for_kernel("global_scale", scale, size, _FLOAT32, exchange.device, "[1]")


def _output(name: str, given: Any, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    tensor = for_kernel(name, given, spec.size, (spec.dtype,), device, "a result's", spec.strides)
    require_aligned(name, tensor)
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if room < spec.size[0] * spec.strides[0]:
        raise ValueError(f"{name} lacks the padding of its last row; slice it from a wider tensor")
    return tensor


def _outputs(
    out: Any, spec: OutputSpec, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The caller's tensors for the data and the scales of a result."""
    if spec.scales is None:
        return _output("out", out, spec.x, device), None
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; with quantized rows pass (data, scales)")
    return _output("out[0]", out[0], spec.x, device), _output("out[1]", out[1], spec.scales, device)
