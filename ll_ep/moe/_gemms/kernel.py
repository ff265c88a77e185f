"""The grouped GEMM in Triton. `launch.py` names the fields of its tuples.

The weights are the left operand, as they fill a tensor core's long side where a few rows cannot.
"""

import triton
import triton.language as tl

from .epilogue import activate, gated, quantize
from .unpacking import at, e4m3_from_bytes, first_step, halves_in_fnuz, load_step
from .unpacking_fp4 import shrinkage

# Triton 3.6's interpreter takes a `tl.condition` for true, and would loop for ever.
_condition = (lambda holds, **_: holds) if triton.knobs.runtime.interpret else tl.condition


@triton.jit
def _widened(operand: tl.tensor, C: tl.tuple) -> tl.tensor:
    if operand.dtype.is_int8():
        operand = e4m3_from_bytes(operand).to(C.dtype)
    return operand.to(tl.float32).to(C.dtype) if operand.dtype.is_fp8() else operand


@triton.jit
def _row_scales(scales_at: tl.tensor, valid: tl.tensor, C: tl.tuple) -> tl.tensor:
    """As `[outputs, rows]`.

    Each thread loads one copy of one. The compiler would repeat a smaller load in every thread that
    needs its values, which takes dozens of registers.
    """
    ROWS: tl.constexpr = scales_at.shape[0]
    COPIES: tl.constexpr = max(1, 32 * C.warps // ROWS)
    copies = tl.load(scales_at[None, :].broadcast_to(COPIES, ROWS), valid[None, :], other=0.0)
    spread = copies[None, :, :].broadcast_to(C.outputs // COPIES, COPIES, ROWS)
    return spread.reshape(C.outputs, ROWS)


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
    SHRINKAGE: tl.constexpr = 1 if w.factors is None else shrinkage(C.nvidia, C.in_fp8, C.dtype)
    HALVED: tl.constexpr = C.in_fp8 and w.items.data.dtype.element_ty.is_int8()
    if w.factors is not None and not C.in_fp8:
        # Widening FP4 leaves no registers for the rows' masks, so spare rows repeat the last.
        rows = tl.where(valid, rows, tl.max(tl.where(valid, rows, 0)))
        valid = tl.full(valid.shape, True, tl.int1)
    channels = tl.arange(0, C.step)
    x_at = at(x.items, expert, rows[None, :], channels[:, None])
    w_at = first_step(w, expert, outputs, C)
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    # Naming the stages here makes the compiler fetch the scales ahead too.
    for k in tl.range(0, C.depth, C.step, num_stages=C.stages):
        inside = k + channels < C.depth if C.depth % C.step else channels >= 0
        inputs = tl.load(x_at, inside[:, None] & valid[None, :], other=0.0)
        matrix = load_step(w_at, w, expert, outputs, k, inside, C)
        x_at += C.step * x.items.column
        w_at += w.step
        if HALVED:
            matrix = halves_in_fnuz(matrix)
        elif not C.in_fp8:
            matrix, inputs = _widened(matrix, C), _widened(inputs, C)
        if SCALED:  # FP8 tensor cores accumulate with fewer bits, so each step starts afresh
            part = tl.dot(matrix, inputs, input_precision="ieee")
            if x.scales is not None:
                part *= _row_scales(at(x.scales, expert, rows, k // 128), valid, C) * SHRINKAGE
            if w.scales is not None and C.bits == 0:
                part *= tl.load(at(w.scales, expert, outputs // C.group, k // 128))[:, None]
            sums += part
        elif SHRINKAGE > 1:  # chained instead, the products would each wait for the one before
            sums += tl.dot(matrix, inputs) * SHRINKAGE
        else:
            sums = tl.dot(matrix, inputs, sums, input_precision="ieee")
    if HALVED:
        sums *= 2
    if w.factors is not None:
        sums *= tl.load(at(w.factors, expert, outputs, 0))[:, None]
    if w.bias is not None:
        sums += tl.load(at(w.bias, expert, outputs, 0)).to(tl.float32)[:, None]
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
    is_up = tl.arange(0, C.outputs) // COLUMNS
    outputs = 2 * outputs + is_up if C.activation == "swiglu_oai" else outputs + is_up * C.width

    y = tl.zeros((targets.shape[0], COLUMNS), tl.float32)
    if (expert >= 0) & (expert < C.experts):
        sums = _sums(x, w, expert, sources, valid, outputs, C)
        if C.gated:
            gate, up = sums.reshape(2, COLUMNS, targets.shape[0]).permute(2, 1, 0).split()
            y = gated(gate, up, C.activation)
        else:
            y = activate(sums.T, C.activation)
        if result.row_weights is not None:
            y *= tl.load(at(result.row_weights, expert, targets, 0), valid)[:, None]
    if C.homes == 0:
        out = at(result.items, expert, targets[:, None], columns[None, :])
        tl.store(out, y, valid[:, None] & (columns < C.width)[None, :])
    for copy in tl.static_range(C.homes):
        homes = tl.load(at(result.homes, expert, targets, copy), valid, other=0)
        rows = homes.to(tl.pointer_type(C.dtype))
        if C.width % 8 == 0:  # so that the stores are wide
            rows = tl.multiple_of(rows, 16)
        inside = (homes != 0)[:, None] & (columns < C.width)[None, :]
        tl.store(rows[:, None] + columns[None, :], y, inside)


@triton.jit
def _quantize_tile(
    operands: tl.tuple, expert: tl.tensor, rows: tl.tensor, valid: tl.tensor, C: tl.tuple
) -> None:
    x, _, result = operands
    columns = tl.program_id(0) * C.outputs + tl.arange(0, C.outputs)[None, :]
    inside = valid[:, None] & (columns < C.width)
    y = tl.load(at(x.items, expert, rows[:, None], columns), inside, other=0.0)
    y, scales = quantize(y.to(tl.float32), result.items.data.dtype.element_ty)
    tl.store(at(result.items, expert, rows[:, None], columns), y, inside)
    tl.store(at(result.scales, expert, rows, tl.program_id(0)), scales, valid)


@triton.jit
def _run_tile(
    operands: tl.tuple,
    expert: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    valid: tl.tensor,
    C: tl.tuple,
) -> None:
    """A launch that writes scales has no weights: it quantizes the results of the one before."""
    if operands[2].scales is not None:
        _quantize_tile(operands, expert, targets, valid, C)
    else:
        _multiply_tile(operands, expert, sources, targets, valid, C)


@triton.jit
def _follow_earlier_kernel(C: tl.tuple) -> None:
    """A kernel that starts early hides its launch, but must wait before it reads or writes."""
    if C.starts_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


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
        # Loading them all need not wait for the counts.
        ends = tl.load(runs.ends + experts, experts < C.experts, other=0)
        begin = tl.sum(tl.where(experts == expert - 1, ends, 0))
    elif C.packed:
        begin = tl.sum(tl.where(before, counts, 0))
    first = begin + (tile - tl.sum(tl.where(before, tiles, 0))) * C.rows
    return expert, first, begin + tl.sum(tl.where(experts == expert, counts, 0))


@triton.jit(do_not_specialize=["capacity"])
def gemm_on_runs(operands: tl.tuple, runs: tl.tuple, capacity: tl.tensor, C: tl.tuple) -> None:
    """A program takes some outputs. The programs of the second axis take the tiles in turn."""
    _follow_earlier_kernel(C)
    tile = tl.program_id(1)
    expert, first, end = _find_tile(runs, tile, C)
    # What the compiler would hoist out of this loop stays in registers through the GEMM's.
    while _condition(expert < C.experts, disable_licm=True):
        end = tl.minimum(end, capacity)
        # AMD would use another instruction for so few rows, whose bits may differ.
        if C.nvidia and end - first <= C.rows // 4:
            fewest = first + tl.arange(0, C.rows // 4)
            _run_tile(operands, expert, fewest, fewest, fewest < end, C)
        elif end - first <= C.rows // 2:
            few = first + tl.arange(0, C.rows // 2)
            _run_tile(operands, expert, few, few, few < end, C)
        else:
            rows = first + tl.arange(0, C.rows)
            _run_tile(operands, expert, rows, rows, rows < end, C)
        tile += tl.num_programs(1)
        expert, first, end = _find_tile(runs, tile, C)


@triton.jit(do_not_specialize=["capacity"])
def gemm_on_sorted(operands: tl.tuple, order: tl.tuple, capacity: tl.tensor, C: tl.tuple) -> None:
    _follow_earlier_kernel(C)
    first = tl.program_id(1) * C.rows
    while first < tl.minimum(tl.load(order.length), order.room):
        expert = tl.load(order.experts + first // order.block)
        ids = tl.load(order.ids + first + tl.arange(0, C.rows))
        _run_tile(operands, expert, ids // order.fan_out, ids, (ids >= 0) & (ids < capacity), C)
        first += tl.num_programs(1) * C.rows
