"""Writes config.h, through which the kernels know everything in this package."""

import ctypes
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .._devices import E4M3
from . import constants, structs, symbols
from .bits import WORDS
from .formats import FORMATS, FP8, Format
from .layout import HeapLayout
from .shape import DTYPES, LIMITS
from .tree import block_bits, block_stride


def kernels_of(layout: HeapLayout, formats: Collection[Format]) -> dict[str, Any]:
    """The kernels that get compiled, and the struct that each takes."""
    kernels = structs.KERNELS | (structs.FP8_KERNELS if FP8 in formats else {})
    kernels |= structs.WHOLE_KERNELS if layout.has_whole_calls else {}
    kernels |= structs.SMALL_KERNELS if layout.has_small_calls else {}
    kernels |= structs.PUT_KERNELS if layout.topology.has_put_peers else {}
    return kernels | (structs.RELAY_KERNELS if layout.topology.relays else {})


def symbols_of(layout: HeapLayout, formats: Collection[Format]) -> dict[str, str]:
    naming = symbols.deep_ep_symbols if layout.is_deep_ep else symbols.own_symbols
    return naming(kernels_of(layout, formats))


def config_header(
    layout: HeapLayout, formats: Collection[Format], platform: str, transport: str
) -> str:
    """`platform` and `transport` name files in csrc. The token cap must leave no trace here."""
    lines = [
        "// Generated from ll_ep/_abi.",
        "#pragma once",
        '#include "platform/base.h"',
        f'#define LL_EP_PLATFORM "platform/{platform}.h"',
        f'#define LL_EP_PLATFORM_DATA "platform/{platform}_data.h"',
        f'#define LL_EP_ROWS "rows/{"cpu" if platform == "cpu" else "gpu"}.h"',
        f'#define LL_EP_TRANSPORT "transport/{transport}.h"',
        f"#define LL_EP_HAS_PUT_PEERS {int(layout.topology.has_put_peers)}",
        f"#define LL_EP_RELAYS {int(layout.topology.relays)}",
        f"#define LL_EP_HAS_WHOLE_CALLS {int(layout.has_whole_calls)}",
        f"#define LL_EP_HAS_SMALL_CALLS {int(layout.has_small_calls)}",
        f"#define LL_EP_HAS_FP8 {int(FP8 in formats)}",
        *(f"#define LL_EP_SYMBOL_{k} {s}" for k, s in symbols_of(layout, formats).items()),
        "namespace ll_ep {",
        *_enums(),
        *_constants(layout, formats, platform),
        *_bit_fields(),
        *(line for struct in structs.STRUCTS for line in _struct(struct)),
        *_arguments(kernels_of(layout, formats)),
        *_row_layouts(layout),
        *_fixed_regions(layout),
        "}  // namespace ll_ep",
    ]
    return "\n".join(lines) + "\n"


def _namespace(name: str, lines: list[str]) -> list[str]:
    return [f"namespace {name} {{", *(f"  {line}" for line in lines), "}"]


def _integers(values: Mapping[str, int]) -> list[str]:
    return [f"constexpr int {name.upper()} = {int(value)};" for name, value in values.items()]


def _enums() -> Iterator[str]:
    enums = {enum.__name__: {m.name: m.value for m in enum} for enum in constants.ENUMS}
    enums["Dtype"] = {name: code for code, name in enumerate(DTYPES)}
    enums["Format"] = {name or "plain": format_.code for name, format_ in FORMATS.items()}
    for name, members in enums.items():
        yield f"enum {name} {{ {', '.join(f'{m.upper()} = {v}' for m, v in members.items())} }};"


def _constants(layout: HeapLayout, formats: Collection[Format], platform: str) -> list[str]:
    shape, topology = layout.shape, layout.topology
    values = {
        "WORLD": shape.world_size,
        "EXPERTS": shape.num_experts,
        "LOCAL_EXPERTS": layout.local_experts,
        "HIDDEN": shape.hidden,
        "TOP_K": shape.top_k,
        "ROWS_PER_TOKEN": layout.rows_per_token,
        "ELEMENT_BYTES": shape.dtype.itemsize,
        "ROW_BYTES": shape.row_bytes,
        "HAS_PUT_PEERS": topology.has_put_peers,
        "RELAYS": topology.relays,
        "NODE_RANKS": topology.node_ranks,
        "RELAYED_SOURCES": topology.relayed_sources(shape.world_size),
        "STAGED_SHARES": constants.STAGED_SHARES,
        "CHUNKS": constants.CHUNKS,
        "POLLS": layout.polls,
        "BLANK": constants.BLANK,
        "ESCAPE": constants.ESCAPE,
        "MAX_SMALL_LINES": constants.MAX_SMALL_LINES,
        "SMALL_MANIFEST_BYTES": constants.small_manifest_bytes(shape.world_size),
        "MASKING": layout.masking,
        "IN_PLACE": bool(layout.in_place),
        "SHARED_HEAP": layout.shares_heap,
        "REVISES_IDS": layout.is_deep_ep,
        "REPLICAS": layout.replicas,
        "FNUZ": layout.fp8 != E4M3,
        "FORMAT_COUNT": len(FORMATS),
        "COMPILED_FORMATS": sum(1 << format_.code for format_ in formats),
        "SLOTS": constants.SLOTS,
        "EPOCH_TICKS": constants.EPOCH_TICKS,
        "LINE_BYTES": constants.LINE_BYTES,
        "MAX_BATCH_TOKENS": constants.MAX_BATCH_TOKENS,
        "MAX_BLOCKS": constants.MAX_BLOCKS,
        "MIN_THREADS": 1 if platform == "cpu" else constants.BLOCK_SIZES[0],
        "MAX_THREADS": constants.BLOCK_SIZES[-1],
        "ROUTING_BLOCKS": constants.routing_blocks(shape.world_size),
        "SUM_WIDTH": constants.sum_width(shape.top_k),
        "NARROW_SUM_WIDTH": constants.NARROW_SUM_WIDTH,
        "BLOCK_CHANNELS": constants.BLOCK_CHANNELS,
        "WIDE_BITS": block_bits(shape.dtype, None),
        "WIDE_STRIDE": block_stride(shape, None),
        "NARROW_BITS": constants.NARROW_BITS,
        "NARROW_STRIDE": block_stride(shape, "block12"),
        "TREE_THREADS": constants.TREE_THREADS,
    }
    dtype = next(name for name, dtype in DTYPES.items() if dtype == shape.dtype)
    return [
        f"constexpr Dtype DTYPE = {dtype.upper()};",
        f"constexpr Peers PEERS = {topology.peers.name};",
        *_integers(values),
        *_namespace("limit", _integers(LIMITS)),
    ]


def _bit_fields() -> Iterator[str]:
    for word, fields in WORDS.items():
        lines = []
        for name, (shift, width, largest) in fields.items():
            lines += [
                f"constexpr BitField {name}{{{shift}, {width}}};",
                f'static_assert({name}.holds({largest}), "{word}::{name} cannot hold {largest}");',
            ]
        yield from _namespace(word, lines)


def _struct(struct: Any) -> Iterator[str]:
    name = struct.__name__
    yield f"// {struct.__doc__}"
    yield f"struct {f'alignas({struct.alignment}) ' if struct.alignment else ''}{name} {{"
    for field, cpp_type in struct.cpp_types.items():
        yield f"  {cpp_type} {field};"
    yield "};"
    # NVRTC has no offsetof. Members of the same sizes and alignments have the same offsets.
    for field, ctype in struct._fields_:
        size, alignment = ctypes.sizeof(ctype), ctypes.alignment(ctype)
        yield f"static_assert(is_laid_out<decltype({name}::{field})>({size}, {alignment}));"
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"


def _arguments(kernels: dict[str, Any]) -> list[str]:
    aliases = [f"using {name} = {struct.__name__};" for name, struct in kernels.items()]
    return _namespace("arguments", aliases)


def _row_layouts(layout: HeapLayout) -> Iterator[str]:
    yield "constexpr RowLayout row_layout(Format format) {"
    yield "  const RowLayout all[] = {"
    row: Any
    for row in layout.row_layouts.values():
        yield f"      {{{', '.join(str(getattr(row, field)) for field in row.cpp_types)}}},"
    yield from ("  };", "  return all[format];", "}")


def _fixed_regions(layout: HeapLayout) -> Iterator[str]:
    for memory in ("heap", "manifest", "plan", "status"):
        lines = []
        for name, region in getattr(layout, memory).fixed.items():
            numbers = ", ".join(map(str, [region.offset, *region.strides]))
            lines += [f"constexpr Region {name.upper()}{{{numbers}}};"]
        yield from _namespace(memory, lines)
