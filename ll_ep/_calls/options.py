"""The options of a call: all that is neither an address nor a count. They are checked once."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from .._abi.constants import (
    LAYOUTS,
    MAX_ALIGNMENT,
    MAX_BATCH_TOKENS,
    MAX_BLOCKS,
    Merging,
    Payload,
    Purpose,
)
from .._abi.formats import FORMATS, FP8, Format, format_named
from .._abi.layout import HeapLayout
from .._abi.outputs import DATA_DTYPES, SCALE_DTYPES, Form, GivenScales
from .._abi.shape import whole_number
from .._abi.tree import COMBINE_QUANTS, merging_of

BATCH_LAYOUTS = ("packed", "dense")
REDUCTIONS = ("exact", "local", "node")
_ALIGNMENTS = [2**i for i in range(MAX_ALIGNMENT.bit_length())]


class DispatchOptions(NamedTuple):
    """The first three are `Buffer.dispatch`'s, as its caller gave them."""

    quant: str | None = None
    layout: str = "expert"
    alignment: int = 1
    is_batch: bool = False
    purpose: int = Purpose.PLAIN_CALL
    repeats: bool = False  # the routing of an earlier dispatch
    micro_batch: int = 0  # 1 or 2 if a layer overlaps them, which all ranks must agree on
    may_stay_in_place: bool = True  # the result may be a view of the heap
    send_sms: int = MAX_BLOCKS  # the most that the send occupies
    # A batch as DeepEP has it: ids are int64, the offsets of a dense one are aligned too, and the
    # combine of a packed one ignores the weights.
    like_deep_ep: bool = False
    scales_in_columns: bool | None = None  # for opaque ones. None is as the layout has others
    zeroes_padding: bool = False


class CombineOptions(NamedTuple):
    """The first two are `Buffer.combine`'s, as its caller gave them."""

    reduce: str = "exact"
    quant: str | None = None
    payload: int = Payload.OUTPUTS
    pitch: int = 0  # the bytes from one row of y to the next, if they lie apart
    send_sms: int = MAX_BLOCKS
    weighs_late: bool = False  # the weights come only with the combine, so nothing is summed early


class Pair(NamedTuple):
    """What tells the form of rows that are quantized already."""

    data_dtype: torch.dtype | None
    scale_dtype: torch.dtype | None
    scale_width: int | None

    @staticmethod
    def of(x: tuple[Any, ...]) -> "Pair | None":
        if len(x) != 2:
            return None
        data, scales = x
        is_matrix = isinstance(scales, torch.Tensor) and scales.ndim == 2 and not scales.is_nested
        width = scales.size(1) if is_matrix else None
        return Pair(getattr(data, "dtype", None), getattr(scales, "dtype", None), width)


def form_of(
    options: DispatchOptions, pair: Pair | None, heap: HeapLayout, compiled: Collection[Format]
) -> Form:
    """Checks a dispatch's options."""
    layout = options.layout
    if options.is_batch and layout not in BATCH_LAYOUTS:
        raise ValueError(f'layout={layout!r} is not for batches; pass "packed" or "dense"')
    if not options.is_batch and layout not in LAYOUTS:
        raise ValueError(f"layout={layout!r} is not supported; pass one of {list(LAYOUTS)}")
    check_alignment("alignment", options.alignment)
    if options.alignment != 1 and layout != "packed" and not options.like_deep_ep:
        raise ValueError(f'alignment={options.alignment} is for layout="packed"; leave it out')

    given = _given_scales(options, pair, heap)
    format_ = _carrier(given, heap, compiled) if given else _format_of(options.quant, pair)
    _require_compiled(format_, compiled)
    id_dtype = torch.int64 if options.like_deep_ep else torch.int32
    return Form(format_, layout, options.alignment, given, id_dtype)


def check_combine(options: CombineOptions, compiled: Collection[Format]) -> None:
    reduce, quant = options.reduce, options.quant
    if reduce not in REDUCTIONS:
        raise ValueError(f'reduce={reduce!r} is not supported; pass "exact", "local" or "node"')
    if quant not in COMBINE_QUANTS:
        raise ValueError(
            f'quant={quant!r} is not supported in combine; pass None, "fp8" or "block12"'
        )
    if quant == "block12" and reduce == "exact":
        raise ValueError(
            'quant="block12" rounds the sums of reduce="local" or "node"; pass one of those too'
        )
    if quant == "fp8":
        _require_compiled(FP8, compiled)


def merging_for(options: CombineOptions, heap: HeapLayout, by_rank: bool) -> Merging:
    merging = merging_of(heap.shape, heap.topology, by_rank, options.reduce, options.quant)
    return min(merging, Merging.AT_HOME) if options.weighs_late else merging


def check_alignment(name: str, alignment: Any) -> None:
    if type(alignment) is not int or alignment not in _ALIGNMENTS:
        raise ValueError(f"{name}={alignment!r} is not supported; pass one of {_ALIGNMENTS}")


def check_bound(bound: Any, name: str = "bound") -> int:
    return whole_number(name, bound, 0, MAX_BATCH_TOKENS)


def _format_of(quant: Any, pair: Pair | None) -> Format:
    """The one that `quant` names, or else that of a pair's dtypes."""
    if quant is not None or pair is None:
        return format_named(quant)
    for format_ in FORMATS.values():
        if pair.data_dtype in format_.data_dtypes and pair.scale_dtype in format_.scale_dtypes:
            return format_
    raise TypeError(
        f"x is a pair of {pair.data_dtype} and {pair.scale_dtype}, which is no known format; "
        "pass data and scales as ll_ep.reference.quantize returns them"
    )


def _given_scales(
    options: DispatchOptions, pair: Pair | None, heap: HeapLayout
) -> GivenScales | None:
    """None unless the scales are opaque, or there is one for each token."""
    has_groups = heap.shape.hidden > FP8.group
    per_token = options.quant is None and has_groups and pair == (heap.fp8, torch.float32, 1)
    if not per_token and not (isinstance(options.quant, str) and options.quant == "opaque"):
        return None
    if pair is None:
        raise TypeError("x is not a pair; with opaque scales pass (data, scales)")
    data_dtype, scale_dtype, words = pair
    if data_dtype not in DATA_DTYPES:
        raise TypeError(f"x[0] has dtype {data_dtype}; pass one of {DATA_DTYPES}")
    if scale_dtype not in SCALE_DTYPES:
        raise TypeError(f"x[1] has dtype {scale_dtype}; pass one of {SCALE_DTYPES}")
    most = FP8.scale_words(heap.shape.hidden)
    if words is None or not 1 <= words <= most:
        found = "no two dimensions" if words is None else f"{words} words for a token"
        raise ValueError(f"x[1] has {found}; pass [tokens, 1 to {most} words]")
    in_columns = options.scales_in_columns
    if in_columns is None:
        in_columns = options.layout in ("expert", "packed")
    return GivenScales(data_dtype, scale_dtype, words, in_columns, per_token)


def _carrier(given: GivenScales, heap: HeapLayout, compiled: Collection[Format]) -> Format:
    """The format with the shortest rows that have room for these scales."""
    narrow = FORMATS["fp8_ue8m0"]
    fits = given.words <= narrow.scale_words(heap.shape.hidden)
    return narrow if fits and narrow in compiled else FP8


def _require_compiled(format_: Format, compiled: Collection[Format]) -> None:
    if format_ not in compiled:
        raise ValueError(
            f"quant={format_.name!r} was not compiled; add it to LL_EP_FORMATS, or unset that"
        )
