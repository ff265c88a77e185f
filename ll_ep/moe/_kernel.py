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
def _dequantize(
    words: tl.tensor, w: tl.tuple, expert: tl.tensor, outputs: tl.tensor, k: tl.tensor, C: tl.tuple
) -> tl.tensor:
    fields: tl.tuple = ()
    for i in tl.static_range(16 // C.bits):
        if i == 0 or C.group % C.step != 0:
            group = tl.minimum(k + i * words.shape[1], C.depth - 1) // C.group
            pairs = tl.load(_at(w.scales, expert, outputs, group))
        fields += (_field(words, pairs, (8 if C.bits == 8 else 4) * i, C),)
    matrix = _side_by_side(fields[0], fields[1])
    if C.bits == 4:
        matrix = _side_by_side(matrix, _side_by_side(fields[2], fields[3]))
    return matrix


@triton.jit
def _sums(
    x: tl.tuple,
    w: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    outputs: tl.tensor,
    C: tl.tuple,
) -> tl.tensor:
    """`[outputs, rows]`. One chain of steps along D, whatever the batch, fixes every bit."""
    SCALED: tl.constexpr = x.scales is not None or (w.scales is not None and C.bits == 0)
    channels = tl.arange(0, C.step)
    items = tl.arange(0, C.step * C.bits // 16 if C.bits else C.step)
    x_at = _at(x.items, expert, rows[None, :], channels[:, None])
    w_at = _at(w.items, expert, outputs[:, None], items[None, :])
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    # Naming the stages here makes the compiler fetch the scales ahead too.
    for k in tl.range(0, C.depth, C.step, num_stages=C.stages):
        inside = k + channels < C.depth if C.depth % C.step else channels >= 0
        inputs = tl.load(x_at, inside[:, None] & valid[None, :], other=0.0)
        if C.bits:
            words = tl.load(w_at, eviction_policy="evict_first")
            matrix = _dequantize(words, w, expert, outputs, k, C)
        else:
            matrix = tl.load(w_at, inside[None, :], other=0.0, eviction_policy="evict_first")
        x_at += C.step * x.items.column
        w_at += w.step
        if matrix.dtype != inputs.dtype:
            matrix, inputs = matrix.to(tl.float32).to(C.dtype), inputs.to(tl.float32).to(C.dtype)
        if SCALED:  # FP8 tensor cores accumulate with fewer bits, so each step starts afresh
            part = tl.dot(matrix, inputs, input_precision="ieee")
            if x.scales is not None:
                part *= tl.load(_at(x.scales, expert, rows, k // 128), valid, other=0.0)[None, :]
            if w.scales is not None and C.bits == 0:
                part *= tl.load(_at(w.scales, expert, outputs // C.group, k // 128))[:, None]
            sums += part
        else:
            sums = tl.dot(matrix, inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def _multiply_tile(
    operands: tl.tuple,
    expert: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    valid: tl.tensor,
    C: tl.tuple,
) -> None:
    x, w, result = operands
    # A gated program takes its gates and their ups as one operand.
    COLUMNS: tl.constexpr = C.outputs // 2 if C.gated else C.outputs
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, C.outputs) % COLUMNS
    if C.width % COLUMNS != 0:
        outputs = tl.minimum(outputs, C.width - 1)
    outputs += tl.arange(0, C.outputs) // COLUMNS * C.width

    y = tl.zeros((targets.shape[0], COLUMNS), tl.float32)
    if (expert >= 0) & (expert < C.experts):
        sums = _sums(x, w, expert, sources, valid, outputs, C)
        if w.bias is not None:
            sums += tl.load(_at(w.bias, expert, outputs, 0)).to(tl.float32)[:, None]
        if C.gated:
            gate, up = sums.reshape(2, COLUMNS, targets.shape[0]).permute(2, 1, 0).split()
            y = _activate(gate, C.activation) * up
        else:
            y = _activate(sums.T, C.activation)
        if result.scales is not None:
            y *= tl.load(_at(result.scales, expert, targets, 0), valid)[:, None]
    out = _at(result.items, expert, targets[:, None], columns[None, :])
    tl.store(out, y, valid[:, None] & (columns < C.width)[None, :])


@triton.jit
def _find_tile(runs: tl.tuple, tile: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Its expert, or the first that does not exist; its first row; and the end of that expert's."""
    experts = tl.arange(0, triton.next_power_of_2(C.experts))
    counts = tl.maximum(tl.load(runs.counts + experts, experts < C.experts, other=0), 0)
    tiles = tl.cdiv(counts, C.rows)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    begin = 0
    if runs.ends is not None:
        begin = tl.load(runs.ends + expert - 1, (expert > 0) & (expert < C.experts), other=0)
    elif C.packed:
        begin = tl.sum(tl.where(before, counts, 0))
    first = begin + (tile - tl.sum(tl.where(before, tiles, 0))) * C.rows
    return expert, first, begin + tl.sum(tl.where(experts == expert, counts, 0))


@triton.jit(do_not_specialize=["capacity"])
def gemm_on_runs(operands: tl.tuple, runs: tl.tuple, capacity: tl.tensor, C: tl.tuple) -> None:
    """A program takes some outputs. The programs of the second axis take the tiles in turn."""
    tile = tl.program_id(1)
    expert, first, end = _find_tile(runs, tile, C)
    while expert < C.experts:
        end = tl.minimum(end, capacity)
        if end - first <= C.rows // 2:
            few = first + tl.arange(0, C.rows // 2)
            _multiply_tile(operands, expert, few, few, few < end, C)
        else:
            rows = first + tl.arange(0, C.rows)
            _multiply_tile(operands, expert, rows, rows, rows < end, C)
        tile += tl.num_programs(1)
        expert, first, end = _find_tile(runs, tile, C)


@triton.jit(do_not_specialize=["capacity"])
def gemm_on_sorted(operands: tl.tuple, order: tl.tuple, capacity: tl.tensor, C: tl.tuple) -> None:
    first = tl.program_id(1) * C.rows
    while first < tl.minimum(tl.load(order.length), order.room):
        expert = tl.load(order.experts + first // order.block)
        ids = tl.load(order.ids + first + tl.arange(0, C.rows))
        _multiply_tile(
            operands, expert, ids // order.fan_out, ids, (ids >= 0) & (ids < capacity), C
        )
        first += tl.num_programs(1) * C.rows
