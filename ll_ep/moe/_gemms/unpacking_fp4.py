"""How the grouped GEMM decodes 4-bit floats in registers. `_weights/fp4.py` has their order."""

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

# Extends each byte's sign, moves the rest to its place in a bfloat16, and corrects the bias.
_PTX_FOR_BF16 = tl.constexpr("""{ .reg .b32 bias, minus_zero;
    mov.b32 bias, 0x77807780;
    mov.b32 minus_zero, 0x80008000;
    prmt.b32 $0, $2, 0, 0x9180;
    prmt.b32 $1, $2, 0, 0xb3a2;
    shl.b32 $0, $0, 5;
    shl.b32 $1, $1, 5;
    and.b32 $0, $0, 0x8fe08fe0;
    and.b32 $1, $1, 0x8fe08fe0;
    fma.rn.bf16x2 $0, $0, bias, minus_zero;
    fma.rn.bf16x2 $1, $1, bias, minus_zero; }""")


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
def _words(words_at: tl.tensor) -> tl.tensor:
    return tl.load(words_at, eviction_policy="evict_first").reshape(words_at.shape[0], 4, 4)


@triton.jit
def _exponents(scales: tl.tensor) -> tl.tensor:
    return scales[:, None, None] >> 8 * tl.arange(0, 4)[None, None, :] & 0xFF


@triton.jit
def as_fp8(rows_at: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """A step of MXFP4, exactly, but for the outputs' factors."""
    words = _words(rows_at + tl.arange(0, 16)[None, :])
    matrix = _e5m2(words, words, _exponents(scales), C).permute(0, 2, 3, 1, 4, 5)
    return _in_order(matrix.reshape(words.shape[0], 128)).to(tl.float8e5, bitcast=True)


@triton.jit
def _in_pairs(rows_at: tl.tensor) -> tl.tuple:
    """Magnitudes and signs for a tensor core of 16 bits, which deals out channels two at a time.

    So a thread takes half of each of two others' words.
    """
    items = tl.arange(0, 16)[None, :]
    items = tl.max_contiguous(tl.multiple_of(items // 8 * 4 + items % 4, (1, 4)), (1, 4))
    first, second = _words(rows_at + items), _words(rows_at + items + 8)
    half = tl.arange(0, 4)[None, :, None] % 2
    sizes = first >> 8 * half & 0x00FF00FF | second << 8 - 8 * half & ~0x00FF00FF
    return sizes, first >> 16 * half & 0xFFFF | second << 16 - 16 * half & ~0xFFFF


@triton.jit
def widened(rows_at: tl.tensor, scales: tl.tensor, C: tl.tuple) -> tl.tensor:
    """A step of MXFP4 or NVFP4 in the result's dtype, which is exact too."""
    N: tl.constexpr = rows_at.shape[0]
    sizes, signs = _in_pairs(rows_at)
    powers = _exponents(scales) if C.group == 32 else tl.full((1, 1, 1), 0x3C, tl.int32)  # 1
    matrix = _e5m2(sizes, signs, powers, C).permute(0, 2, 3, 4, 1, 5).reshape(N, 8, 16)
    if C.nvidia and C.dtype.is_bf16():
        matrix = tl.inline_asm_elementwise(
            _PTX_FOR_BF16, "=&r,=&r,r", (matrix,), tl.bfloat16, True, 4
        )
    else:
        matrix = (matrix.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(C.dtype)
    if C.group == 16:  # in these bits of a float16, an E4M3 byte stands for 256 times less
        codes = (scales[:, None, None] >> 8 * tl.arange(0, 8)[None, :, None]).to(tl.int8)
        small = (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        matrix *= (small * 256).to(C.dtype)
    return _in_order(matrix.reshape(N, 128))
