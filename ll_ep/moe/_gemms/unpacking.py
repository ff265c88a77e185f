"""How the grouped GEMM loads a step of the weights, and unpacks it in registers."""

import triton
import triton.language as tl

from .unpacking_fp4 import as_fp8, load_order, widened


@triton.jit
def at(t: tl.tuple, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return t.data + expert.to(tl.int64) * t.expert + rows.to(tl.int64) * t.row + columns * t.column


@triton.jit
def e4m3_from_bytes(codes: tl.tensor) -> tl.tensor:
    """As float16, exactly. In these bits of one, a byte stands for 256 times less."""
    small = (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
    return tl.where((codes & 0x7F) == 0x7F, float("nan"), small * 256).to(tl.float16)


@triton.jit
def halves_in_fnuz(codes: tl.tensor) -> tl.tensor:
    """Half of each standard E4M3 byte, exactly, for gfx942's FP8 units.

    That is what the same byte means in their FNUZ, which has no -0, and its one NaN in that place.
    """
    is_nan = (codes & 0x7F) == 0x7F
    codes = tl.where(is_nan, -128, tl.where(codes == -128, 0, codes))
    return codes.to(tl.int8).to(tl.float8e4b8, bitcast=True)


@triton.constexpr_function
def _ptx_for_pairs(shift: int, bits: int, fp16: bool) -> str:
    """`(raised field + offset) * scale`, for two weights in each instruction."""
    pair, power, one = ("f16x2", 0x6400, 0x3C00) if fp16 else ("bf16x2", 0x4300, 0x3F80)
    mask, power, one, minus_zero = (half * 0x10001 for half in (2**bits - 1, power, one, 0x8000))
    return f"""{{ .reg .b32 t, c;
        shr.b32 t, $1, {shift};
        lop3.b32 t, t, {mask:#x}, {power:#x}, 0xea;
        mov.b32 c, {one:#x};
        fma.rn.{pair} t, t, c, $2;
        mov.b32 c, {minus_zero:#x};
        fma.rn.{pair} $0, t, $3, c; }}"""


@triton.jit
def _field(words: tl.tensor, pairs: tl.tensor, SHIFT: tl.constexpr, C: tl.tuple) -> tl.tensor:
    """In the mantissa of a large enough power of two, a field counts in ones with no conversion."""
    scales = pairs.to(tl.int16).to(C.dtype, bitcast=True)
    zeros = (pairs >> 16).to(tl.int16).to(C.dtype, bitcast=True).to(tl.float32)
    if C.nvidia and C.bits <= scales.dtype.fp_mantissa_width:
        offsets = (-(1 << scales.dtype.fp_mantissa_width) - zeros).to(C.dtype)
        operands = (words, offsets[:, None], scales[:, None])
        code: tl.constexpr = _ptx_for_pairs(SHIFT, C.bits, scales.dtype.is_fp16())
        return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, scales.dtype, True, 2)
    else:
        field = words.to(tl.int32) & ((0xFF if C.bits == 8 else 0xF) << SHIFT)
        raised = (field | ((150 - SHIFT) << 23)).to(tl.float32, bitcast=True)
        offsets = zeros + (1 << (23 - SHIFT))
        return ((raised - offsets[:, None]) * scales.to(tl.float32)[:, None]).to(C.dtype)


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _integers(
    words: tl.tensor, w: tl.tuple, expert: tl.tensor, outputs: tl.tensor, k: tl.tensor, C: tl.tuple
) -> tl.tensor:
    fields: tl.tuple = ()
    for i in tl.static_range(16 // C.bits):
        if i == 0 or C.group % C.step != 0:
            group = tl.minimum(k + i * words.shape[1], C.depth - 1) // C.group
            pairs = tl.load(at(w.scales, expert, outputs, group))
        fields += (_field(words, pairs, (8 if C.bits == 8 else 4) * i, C),)
    matrix = _side_by_side(fields[0], fields[1])
    if C.bits == 4:
        matrix = _side_by_side(matrix, _side_by_side(fields[2], fields[3]))
    return matrix


@triton.jit
def first_step(w: tl.tuple, expert: tl.tensor, outputs: tl.tensor, C: tl.tuple) -> tl.tensor:
    """Where `load_step` finds it. Each next one lies `w.step` further on."""
    if w.factors is not None:
        return at(w.items, expert, load_order(outputs)[:, None], 0)
    else:
        items = tl.arange(0, C.step * C.bits // 16 if C.bits else C.step)
        return at(w.items, expert, outputs[:, None], items[None, :])


@triton.jit
def load_step(
    w_at: tl.tensor,
    w: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    k: tl.tensor,
    inside: tl.tensor,
    C: tl.tuple,
) -> tl.tensor:
    """`[outputs, channels]` from channel k on. Packed weights are padded to whole steps."""
    if w.factors is not None:
        scales = tl.load(at(w.scales, expert, load_order(outputs), k // C.step))
        return as_fp8(w_at, scales, C) if C.in_fp8 else widened(w_at, scales, C)
    elif C.bits:
        return _integers(tl.load(w_at, eviction_policy="evict_first"), w, expert, outputs, k, C)
    else:
        return tl.load(w_at, inside[None, :], other=0.0, eviction_policy="evict_first")
