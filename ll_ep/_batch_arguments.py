"""Turns the arguments of `dispatch_any` and `dispatch_again` into requests, or refuses them."""

from typing import Any

import torch

from ._abi.batch_outputs import DATA_DTYPES, SCALE_DTYPES, BatchForm, GivenScales
from ._abi.constants import MAX_BATCH_TOKENS
from ._abi.formats import FORMATS, FP8, Format
from ._abi.shape import whole_number
from ._arguments import check_alignment, choices_in, format_of, global_scale_in, rows_in, weights_in
from ._core.choices import choices_of
from ._core.exchange import Exchange
from ._core.handle import BatchHandle
from ._core.requests import BatchRequest
from ._tensors import aligned, for_kernel, strides_of

BATCH_LAYOUTS = ("packed", "dense")

# The data, the scales, the format that carries them, and what the scales are if not its own.
SentRows = tuple[torch.Tensor, torch.Tensor | None, Format, GivenScales | None]


def check_batch_layout(layout: Any, alignment: Any) -> None:
    if layout not in BATCH_LAYOUTS:
        raise ValueError(f'layout={layout!r} is not for batches; pass "packed" or "dense"')
    check_alignment(layout, alignment)


def check_bound(bound: Any, name: str = "bound") -> int:
    return whole_number(name, bound, 0, MAX_BATCH_TOKENS)


def batch_request(
    exchange: Exchange,
    x: Any,
    topk_idx: Any,
    topk_weights: Any = None,
    quant: Any = None,
    global_scale: Any = None,
    layout: Any = "packed",
    alignment: Any = 1,
    bound: Any = None,
) -> BatchRequest:
    check_batch_layout(layout, alignment)
    data, scales, format_, given = _rows(exchange, x, quant, layout)
    return BatchRequest(
        BatchForm(format_, layout, alignment, given),
        *(data, *choices_in(exchange, len(data), topk_idx, topk_weights), scales),
        global_scale=global_scale_in(exchange, global_scale, format_),
        bound=None if bound is None else check_bound(bound),
        waits=bound is None,
    )


def repeated_request(
    exchange: Exchange,
    origin: BatchHandle,
    rows: SentRows,
    topk_weights: Any,
    global_scale: Any = None,
) -> BatchRequest:
    """Other rows, with the routing and the layout of an earlier batch."""
    data, scales, format_, given = rows
    if len(data) != origin.tokens:
        raise ValueError(
            f"x has {len(data)} tokens but the earlier dispatch had {origin.tokens}; "
            "pass a row for each of those"
        )
    ids, weights = choices_of(exchange, origin)
    if topk_weights is not None:
        weights = weights_in(exchange, len(data), topk_weights)  # type: ignore[assignment]
    return BatchRequest(
        origin.spec.form._replace(format=format_, scales=given),
        *(data, ids, weights, scales),
        global_scale=global_scale_in(exchange, global_scale, format_),
        bound=origin.bound,
        rows=origin.spec.rows[0],
        origin=origin,
        expert_table=exchange.identity_table,
    )


def again_request(
    exchange: Exchange,
    x: Any,
    origin: BatchHandle,
    topk_weights: Any = None,
    quant: Any = None,
    global_scale: Any = None,
) -> BatchRequest:
    rows = _rows(exchange, x, quant, origin.spec.layout)
    return repeated_request(exchange, origin, rows, topk_weights, global_scale)


def values_in(exchange: Exchange, name: str, values: Any, handle: BatchHandle) -> torch.Tensor:
    """What `combine_weights` is given."""
    size, meaning = handle.spec.labels, "the size of the weights that were received"
    return aligned(for_kernel(name, values, size, (torch.float32,), exchange.device, meaning))


def opaque_rows(exchange: Exchange, x: Any, in_columns: bool) -> SentRows:
    """A byte for each channel, with scale words that only pass through."""
    if not isinstance(x, tuple) or len(x) != 2:
        raise TypeError(f"x is a {type(x).__name__}; with opaque scales pass (data, scales)")
    device, hidden, layouts = exchange.device, exchange.shape.hidden, exchange.layout.row_layouts
    data = for_kernel("x[0]", x[0], (-1, hidden), DATA_DTYPES, device, "[tokens, hidden]")
    most, size = layouts[FP8].scale_words, list(getattr(x[1], "shape", ()))
    words = size[1] if len(size) == 2 and 1 <= size[1] <= most else most
    form = (
        (len(data), words),
        SCALE_DTYPES,
        device,
        f"[tokens, 1 to {most} words]",
        strides_of(x[1]),
    )
    scales = for_kernel("x[1]", x[1], *form)
    narrow = FORMATS["fp8_ue8m0"]
    fits = words <= layouts[narrow].scale_words and narrow in exchange.kernels.formats
    carrier, sent = narrow if fits else FP8, scales.view(torch.int32)
    if room := layouts[carrier].scale_words - words:
        sent = torch.nn.functional.pad(sent, (0, room))
    given = GivenScales(data.dtype, scales.dtype, words, in_columns)
    return aligned(data), sent.contiguous(), carrier, given


def _has_one_scale(exchange: Exchange, x: Any) -> bool:
    if not isinstance(x, tuple) or len(x) != 2 or not all(torch.is_tensor(part) for part in x):
        return False
    is_fp8 = x[0].dtype == exchange.layout.fp8 and x[1].dtype == torch.float32
    return is_fp8 and x[1].shape[1:] == (1,) and exchange.shape.hidden > FP8.group


def _rows(exchange: Exchange, x: Any, quant: Any, layout: str) -> SentRows:
    per_token = quant is None and _has_one_scale(exchange, x)
    if per_token or (isinstance(quant, str) and quant == "opaque"):
        data, scales, carrier, given = opaque_rows(exchange, x, in_columns=layout == "packed")
        return data, scales, carrier, given and given._replace(per_token=per_token)
    format_ = format_of(x, quant)
    return *rows_in(exchange, x, format_), format_, None
