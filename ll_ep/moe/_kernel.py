"""The grouped GEMM in Triton. `_launch.py` names the fields of its tuples.

The weights are the left operand, as they fill a tensor core's long side where a few rows cannot.
"""

import triton
import triton.language as tl


@triton.jit
def _at(t: tl.tuple, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return t.data + expert.to(tl.int64) * t.expert + rows.to(tl.int64) * t.row + columns * t.column


@triton.jit
def _activate(y: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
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
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    NVIDIA: tl.constexpr,
) -> tl.tensor:
    """In the mantissa of a large enough power of two, a field counts in ones with no conversion."""
    DTYPE: tl.constexpr = scales.dtype
    if NVIDIA and DTYPE.fp_mantissa_width >= BITS:
        offsets = -(zeros.to(tl.float32) + (1 << DTYPE.fp_mantissa_width)).to(DTYPE)
        operands = (words, offsets[:, None], scales[:, None])
        code: tl.constexpr = _ptx_for_pairs(SHIFT, BITS, DTYPE.is_fp16())
        return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, scales.dtype, True, 2)
    else:
        field = words.to(tl.int32) & (((1 << BITS) - 1) << SHIFT)
        raised = (field | ((150 - SHIFT) << 23)).to(tl.float32, bitcast=True)
        offsets = zeros.to(tl.float32) + (1 << (23 - SHIFT))
        return ((raised - offsets[:, None]) * scales.to(tl.float32)[:, None]).to(DTYPE)


@triton.jit
def _group(
    w: tl.tuple, expert: tl.tensor, outputs: tl.tensor, group: tl.tensor, BITS: tl.constexpr
) -> tl.tuple:
    if w.zeros is None:
        zeros = tl.full(outputs.shape, 1 << (BITS - 1), tl.uint8)
    else:
        zeros = tl.load(_at(w.zeros, expert, outputs, group))
    return tl.load(_at(w.scales, expert, outputs, group)), zeros


@triton.jit
def _load_run(
    pointers: tl.tensor, mask: tl.tensor, ks: tl.tensor, D: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    if D % STEP != 0:
        mask &= ks < D
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _sums(
    x: tl.tuple,
    w: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    outputs: tl.tensor,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    DTYPE: tl.constexpr,
    NVIDIA: tl.constexpr,
) -> tl.tensor:
    """`[outputs, rows]`. One chain of steps along D, whatever the batch, fixes every bit."""
    FIELDS: tl.constexpr = 16 // BITS if BITS else 1
    STEP: tl.constexpr = FIELDS * RUN
    SCALED: tl.constexpr = x.scales is not None or (w.scales is not None and BITS == 0)
    run = tl.arange(0, RUN)
    x_at = _at(x.items, expert, rows[None, :], run[:, None])
    w_at = _at(w.items, expert, outputs[:, None], run[None, :])
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    if BITS:
        scales, zeros = _group(w, expert, outputs, 0, BITS)
    for step in range((D + STEP - 1) // STEP):
        # FP8 tensor cores accumulate with fewer bits, so each step starts afresh.
        part = tl.zeros_like(sums) if SCALED else sums
        if BITS or D % STEP == 0:
            words = tl.load(w_at, eviction_policy="evict_first")
        else:
            words = tl.load(w_at, step * STEP + run[None, :] < D, other=0.0)
        for field in tl.static_range(FIELDS):
            k = step * STEP + field * RUN
            inputs = _load_run(x_at, valid[None, :], k + run[:, None], D, STEP).to(DTYPE)
            x_at += RUN * x.items.column
            if BITS:
                # The compiler does not fetch anything this small ahead.
                if GROUP % STEP != 0 or field == 0:
                    ahead = tl.minimum(k + (RUN if GROUP % STEP else STEP), D - 1)
                    next_scales, next_zeros = _group(w, expert, outputs, ahead // GROUP, BITS)
                matrix = _dequantize(words, scales, zeros, field * BITS, BITS, NVIDIA)
                if GROUP % STEP != 0 or field == FIELDS - 1:
                    scales, zeros = next_scales, next_zeros
            else:
                matrix = words if words.dtype == DTYPE else words.to(tl.float32).to(DTYPE)
            part = tl.dot(matrix, inputs, part, input_precision="ieee")
        w_at += w.step
        if SCALED:
            block = step * STEP // 128
            if x.scales is not None:
                part *= tl.load(_at(x.scales, expert, rows, block), valid, other=0.0)[None, :]
            if w.scales is not None and BITS == 0:
                part *= tl.load(_at(w.scales, expert, outputs // GROUP, block))[:, None]
            sums += part
        else:
            sums = part
    return sums


@triton.jit
def _tile_of_runs(
    runs: tl.tuple, tile: tl.tensor, EXPERTS: tl.constexpr, PACKED: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The expert, the first row and the end of that expert's rows; and how many tiles there are."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.maximum(tl.load(runs.counts + experts, experts < EXPERTS, other=0), 0)
    tiles = tl.cdiv(counts, ROWS)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    begin = 0
    if runs.ends is not None:
        begin = tl.load(runs.ends + expert - 1, expert > 0, other=0)
    elif PACKED:
        begin = tl.sum(tl.where(before, counts, 0))
    first = begin + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    return expert, first, begin + tl.sum(tl.where(experts == expert, counts, 0)), tl.sum(tiles)


@triton.jit(do_not_specialize=["capacity"])
def grouped_gemm(
    x: tl.tuple,
    w: tl.tuple,
    result: tl.tuple,
    runs: tl.tuple,
    order: tl.tuple,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    PACKED: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    NVIDIA: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program takes some outputs, of every so-manyth tile of rows."""
    # A gated program takes its gates and their ups as one operand.
    COLUMNS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    place = tl.arange(0, OUTPUTS)
    outputs = tl.program_id(0) * COLUMNS + place % COLUMNS
    if N % COLUMNS != 0:
        outputs = tl.minimum(outputs, N - 1)
    outputs += place // COLUMNS * N

    if order is None:
        tiles = _tile_of_runs(runs, 0, EXPERTS, PACKED, ROWS)[3]
    else:
        tiles = tl.minimum(tl.load(order.length), order.room) // ROWS
    tile = tl.program_id(1)
    while tile < tiles:
        if order is None:
            expert, first, end, _ = _tile_of_runs(runs, tile, EXPERTS, PACKED, ROWS)
            targets = first + tl.arange(0, ROWS)
            sources, valid = targets, targets < tl.minimum(end, capacity)
        else:
            expert = tl.load(order.experts + tile * ROWS // order.block)
            targets = tl.load(order.ids + tile * ROWS + tl.arange(0, ROWS))
            sources, valid = targets // order.fan_out, (targets >= 0) & (targets < capacity)

        y = tl.zeros((ROWS, COLUMNS), tl.float32)
        if (expert >= 0) & (expert < EXPERTS):
            sums = _sums(x, w, expert, sources, valid, outputs, D, GROUP, BITS, RUN, DTYPE, NVIDIA)
            if w.bias is not None:
                sums += tl.load(_at(w.bias, expert, outputs, 0)).to(tl.float32)[:, None]
            if GATED:
                gate, up = sums.reshape(2, COLUMNS, ROWS).permute(2, 1, 0).split()
                y = _activate(gate, ACTIVATION) * up
            else:
                y = _activate(sums.T, ACTIVATION)
            if result.scales is not None:
                y *= tl.load(_at(result.scales, expert, targets, 0), valid)[:, None]
        out = _at(result.items, expert, targets[:, None], columns[None, :])
        tl.store(out, y, valid[:, None] & (columns < N)[None, :])
        tile += tl.num_programs(1)
