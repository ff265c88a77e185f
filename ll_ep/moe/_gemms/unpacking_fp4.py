"""How the grouped GEMM decodes 4-bit floats in registers. `_weights/fp4.py` has their order.

With rows of 16 bits a GEMM's time follows the number of these instructions, and not its bytes.
"""

import triton
import triton.language as tl

# Looks eight magnitudes up in a table of bytes, and sets their signs.
_PTX_FOR_E5M2 = tl.constexpr("""{ .reg .b32 t;
    and.b32 t, $2, 0x77777777;
    prmt.b32 $0, $4, $5, t;
    shr.b32 t, t, 16;
    prmt.b32 $1, $4, $5, t;
    lop3.b32 $0, $3, 0x80808080, $0, 0xea;
    shl.b32 t, $3, 4;
    lop3.b32 $1, t, 0x80808080, $1, 0xea; }""")

# The same for bfloat16. A byte of this table under a sign is a number that is 2^128 times too
# small, and mostly denormal. Its product with a multiplier is exact. Each of two serves four.
_PTX_FOR_BF16 = tl.constexpr("""{ .reg .b32 t, sizes, signs, minus_zero;
    and.b32 t, $4, 0x77777777;
    prmt.b32 sizes, $6, 0xc0806040, t;
    and.b32 signs, $5, 0x80808080;
    prmt.b32 $0, sizes, signs, 0x5140;
    prmt.b32 $1, sizes, signs, 0x7362;
    shr.b32 t, t, 16;
    prmt.b32 sizes, $6, 0xc0806040, t;
    shl.b32 signs, $5, 4;
    and.b32 signs, signs, 0x80808080;
    prmt.b32 $2, sizes, signs, 0x5140;
    prmt.b32 $3, sizes, signs, 0x7362;
    mov.b32 minus_zero, 0x80008000;
    mov.b32 t, {$7, $7};
    fma.rn.bf16x2 $0, $0, t, minus_zero;
    fma.rn.bf16x2 $1, $1, t, minus_zero;
    mov.b32 t, {$8, $8};
    fma.rn.bf16x2 $2, $2, t, minus_zero;
    fma.rn.bf16x2 $3, $3, t, minus_zero; }""")
_TABLE_START = tl.constexpr(0x30201000)  # for 0, 0.5, 1 and 1.5

# A multiplier is 2^112 times its scale, since 2^128 times would overflow. So the weights come out
# this many times too small.
_BF16_SHRINKAGE = 2**16

# Two multipliers from bytes of E4M3, each of which stands for 2^120 times less in these bits.
_PTX_FOR_MULTIPLIERS = tl.constexpr("""{ .reg .b32 t, power, minus_zero;
    prmt.b32 t, $2, 0, 0x9180;
    shl.b32 t, t, 4;
    and.b32 t, t, 0x87f087f0;
    mov.b32 power, 0x79807980;
    mov.b32 minus_zero, 0x80008000;
    fma.rn.bf16x2 t, t, power, minus_zero;
    fma.rn.bf16x2 t, t, power, minus_zero;
    mov.b32 {$0, $1}, t; }""")


@triton.jit
def load_order(outputs: tl.tensor) -> tl.tensor:
    """The order in which to load outputs' words, so that none has to move to another thread.

    A load deals 8 outputs to each warp in turn, and a tensor core wants a warp to have 16.
    """
    return outputs.reshape(outputs.shape[0] // 16, 2, 8).permute(1, 0, 2).reshape(outputs.shape[0])


@triton.jit
def _in_order(matrix: tl.tensor) -> tl.tensor:
    halves = matrix.reshape(2, matrix.shape[0] // 16, 8, matrix.shape[1])
    return halves.permute(1, 0, 2, 3).reshape(matrix.shape)


@triton.jit
def _look_up(sizes: tl.tensor, signs: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Half of `_PTX_FOR_E5M2`, for other GPUs."""
    found = signs & ~0x7F7F7F7F
    for b in tl.static_range(4):
        size = sizes >> 4 * b & 7
        found |= (tl.where(size < 4, low, high) >> 8 * (size & 3) & 0xFF) << 8 * b
    return found


@triton.jit
def _e5m2(sizes: tl.tensor, signs: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """The bytes `[N, t, g, h, 2, 2]` for words `[N, t, g]`.

    E2M1 times a power of two is exact in E5M2, so each word's scale goes into its table.
    """
    low = scales * 0x01010100 + (2 << 24) - (4 << 8)  # times 0, 0.5, 1 and 1.5
    high = scales * 0x01010101 + 0x0A080604  # times 2, 3, 4 and 6
    if C.nvidia:
        first, second = tl.inline_asm_elementwise(
            _PTX_FOR_E5M2, "=&r,=&r,r,r,r,r", (sizes, signs, low, high), (tl.int32,) * 2, True, 1
        )
    else:
        first = _look_up(sizes, signs, low, high)
        second = _look_up(sizes >> 16, signs << 4, low, high)
    words = tl.join(first, second)
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    return tl.join(even, tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))


@triton.jit
def _words(rows_at: tl.tensor) -> tl.tensor:
    words = tl.load(rows_at + tl.arange(0, 16)[None, :], eviction_policy="evict_first")
    return words.reshape(rows_at.shape[0], 4, 4)


@triton.jit
def _exponents(scales: tl.tensor) -> tl.tensor:
    return scales[:, None, None] >> 8 * tl.arange(0, 4)[None, None, :] & 0xFF


@triton.jit
def as_fp8(rows_at: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """A step of MXFP4, exactly, but for the outputs' factors."""
    words = _words(rows_at)
    matrix = _e5m2(words, words, _exponents(scales), C).permute(0, 2, 3, 1, 4, 5)
    return _in_order(matrix.reshape(words.shape[0], 128)).to(tl.float8e5, bitcast=True)


@triton.jit
def _four_bytes(first: tl.tensor, second: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Those of the words' eight that the nibbles name, on NVIDIA's GPUs."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", (first, second, nibbles), tl.int32, True, 1)


@triton.jit
def _half() -> tl.tensor:
    """Which one each thread takes of a word."""
    return tl.arange(0, 4)[None, :, None] % 2


@triton.jit
def _in_pairs(rows_at: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Magnitudes and signs for a tensor core of 16 bits, which deals out channels two at a time.

    So a thread takes half of each of two others' words.
    """
    N: tl.constexpr = rows_at.shape[0]
    twice = _words(rows_at).reshape(N, 2, 2, 1, 4).broadcast_to(N, 2, 2, 2, 4)
    first, second = twice.reshape(N, 2, 4, 4).permute(0, 2, 3, 1).split()
    half = _half()
    if C.nvidia:
        sizes = _four_bytes(first, second, 0x6240 + 0x1111 * half)
        signs = _four_bytes(first, second, 0x5410 + 0x2222 * half)
    else:
        sizes = first >> 8 * half & 0x00FF00FF | second << 8 - 8 * half & ~0x00FF00FF
        signs = first >> 16 * half & 0xFFFF | second << 16 - 16 * half & ~0xFFFF
    return sizes, signs


@triton.jit
def _multipliers(scales: tl.tensor, C: tl.tuple) -> tl.tuple:
    """The bits of those for each word's first four weights, and for its last four."""
    g = tl.arange(0, 4)[None, None, :]
    if C.group == 32:  # powers of two, whose exponents are moved two at a time
        pairs = scales[:, None, None] >> 8 * (g % 2) << 5 & 0x0F800F80 | 0x70007000
        both = (pairs >> 16 * (g // 2)).to(tl.int16)
        return both, both
    else:
        codes = (scales[:, None, None] >> 16 * g).to(tl.int32)
        return tl.inline_asm_elementwise(
            _PTX_FOR_MULTIPLIERS, "=h,=h,r", (codes,), (tl.int16,) * 2, True, 1
        )


@triton.jit
def _bf16(sizes: tl.tensor, signs: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """The weights `[N, 128]`, times their scales, and shrunk."""
    # If the assembler knew this for a constant, it would load it again for each look-up.
    table = _four_bytes(_TABLE_START, _TABLE_START, 0x3210 + 0x4444 * _half())
    first, second = _multipliers(scales, C)
    operands = (sizes, signs, table, first, second)
    a, b, c, d = tl.inline_asm_elementwise(
        _PTX_FOR_BF16, "=&r,=&r,=&r,=&r,r,r,r,h,h", operands, (tl.int32,) * 4, True, 1
    )
    words = tl.join(tl.join(a, c), tl.join(b, d))
    matrix = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).permute(0, 2, 3, 4, 1, 5)
    return matrix.reshape(sizes.shape[0], 128).to(tl.bfloat16, bitcast=True)


@triton.jit
def _through_e5m2(sizes: tl.tensor, signs: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """The weights `[N, 128]`, times their scales. E5M2 is the upper byte of a float16."""
    N: tl.constexpr = sizes.shape[0]
    powers = _exponents(scales) if C.group == 32 else tl.full((1, 1, 1), 0x3C, tl.int32)  # 1
    matrix = _e5m2(sizes, signs, powers, C).permute(0, 2, 3, 4, 1, 5).reshape(N, 8, 16)
    matrix = (matrix.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(C.dtype)
    if C.group == 16:  # in these bits of a float16, an E4M3 byte stands for 256 times less
        codes = (scales[:, None, None] >> 8 * tl.arange(0, 8)[None, :, None]).to(tl.int8)
        small = (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        matrix *= (small * 256).to(C.dtype)
    return matrix.reshape(N, 128)


@triton.constexpr_function
def shrinkage(nvidia: bool, in_fp8: bool, dtype: tl.dtype) -> int:
    """By how much the sums must be multiplied, besides their outputs' factors."""
    return _BF16_SHRINKAGE if nvidia and not in_fp8 and dtype.is_bf16() else 1


@triton.jit
def widened(rows_at: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """A step of MXFP4 or NVFP4 in the result's dtype, which is exact too."""
    sizes, signs = _in_pairs(rows_at, C)
    if C.nvidia and C.dtype.is_bf16():
        return _in_order(_bf16(sizes, signs, scales, C))
    else:
        return _in_order(_through_e5m2(sizes, signs, scales, C))
