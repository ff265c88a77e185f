"""The code objects for AMD's GPUs, run in the interpreter and compared with the reference.

To add a case, write a function like `in_halves`, and list it in `SETUPS`.
"""

import dataclasses
import re
import subprocess
import time

import amd
import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip, assert_received, return_batches
from chunks import LateChunks
from helpers import (
    ALONE,
    IN_PLACE,
    QUANTS,
    RECIPES,
    RELAY,
    ROOMY,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    expected,
    return_all,
    round_trip,
    send_all,
    tokens,
    tune,
    unguarded,
    wait_all,
    with_nans_as_sentinels,
    with_sentinels,
    without,
)
from homes import go_home
from polling import polled_sources, warmed_up
from processes import check_ranks

import ll_ep
from ll_ep._abi import structs
from ll_ep._abi.constants import COMBINE, DISPATCH
from ll_ep._abi.shape import Shape
from ll_ep._jit import amdgpu
from ll_ep._testing import clock
from ll_ep._testing.checks import Arrivals, Recipe, distinct, identity
from ll_ep.compat import deep_ep

pytestmark = [pytest.mark.amd, amd.needs_tools]
# More ranks and experts on one than a wave has lanes, every choice, and rows that end oddly.
WIDE = Shape(world_size=66, num_experts=150, hidden=1100, top_k=32, max_tokens=2, dtype=torch.half)
DEEP = Shape(world_size=2, num_experts=140, hidden=72, top_k=3, max_tokens=70, dtype=torch.float32)
# Its ranks are subtrees, which SMALL's are not. Rows end within a block, and within a wave's piece.
TREE = Shape(world_size=8, num_experts=48, hidden=2604, top_k=8, max_tokens=4)
DEEPSEEK = Shape(world_size=8, num_experts=256, hidden=7168, top_k=8, max_tokens=4)
WAYS = [
    *map(Recipe, QUANTS),
    *RECIPES,
    Recipe(layout="rank"),
    Recipe("fp8", combine_quant="fp8", reduce="local"),
    Recipe(layout="rank", combine_quant="block12", reduce="local"),
]


def tune_all(buffers, **values):
    for buffer in buffers:
        tune(buffer, **values)


def in_halves(buffers, shape, rng):
    for number, how in enumerate(WAYS):
        tune_all(buffers, few_tokens=number % 2 * shape.max_tokens)  # each has its own kernel
        assert_round_trip(buffers, batches(shape, rng), how)


def once(buffers, shape, rng):
    """For shapes that take long."""
    assert_round_trip(buffers, batches(shape, rng), Recipe("fp8", combine_quant="fp8"))
    counts = rng.permutation([shape.max_tokens + 1, *rng.integers(0, 2, shape.world_size - 1)])
    assert_batch_trip(buffers, batches(shape, rng, counts), Recipe(layout="packed", reduce="local"))


def one_synchronous(buffers, rank, everyones, how):
    """A launch ends before the next begins, so only the rank that comes last can be synchronous."""
    own, others = buffers[rank], buffers[:rank] + buffers[rank + 1 :]
    sent = send_all(others, everyones, how)
    recv = own.dispatch(**how.dispatch_arguments(everyones[rank], own.device))
    assert list(Arrivals(own, recv).faults(everyones, how)) == []
    returning = return_all(others, wait_all(sent), how)
    y = with_nans_as_sentinels(answer(own, recv))
    y = own.combine_input(recv).copy_(y) if how.combine_input else y
    outputs = [own.combine(y, recv, **how.combine_arguments()), *wait_all(returning)]
    for buffer, out in zip([own, *others], outputs, strict=True):
        assert_same_bits(out, how.expected(buffer, everyones[buffer.rank], distinct))


def fused(buffers, shape, rng):
    for number, how in enumerate(WAYS):
        tune_all(buffers, few_tokens=number % 2 * shape.max_tokens)
        one_synchronous(buffers, number % len(buffers), batches(shape, rng), how)


def with_extremes(buffers, shape, rng):
    for quant in (None, "fp8", "mxfp8", "nvfp4"):
        everyones = batches(shape, rng)
        for x, *_ in everyones:
            x[:1, 3], x[1:2, 5], x[2:3] = torch.nan, -torch.inf, -0.0
            x[3:4] *= 1e-38
        assert_round_trip(buffers, everyones, quant)


def polled(buffers, shape, rng):
    """Every other call has words that must travel as escapes."""
    warmed_up(buffers, shape, rng, count=4)
    ways = [
        Recipe(),
        Recipe(),
        Recipe("fp8", layout="packed"),
        Recipe("nvfp4"),
        Recipe("mxfp8", True, layout="rank"),
    ]
    for number, how in enumerate(ways):
        everyones = batches(shape, rng, [4, 0, 1, 3] if number > 1 else [4] * 4)
        if number % 2 == 0:
            everyones = [
                batch._replace(x=with_sentinels(batch.x, rng, 0.005)) for batch in everyones
            ]
        one_synchronous(buffers, number % 4, everyones, how)
        assert (
            polled_sources(buffers[0], DISPATCH)
            == polled_sources(buffers[0], COMBINE)
            == [0, 1, 2, 3]
        )
        if number > 0:
            warmed_up(buffers, shape, rng, count=4)
    assert_round_trip(buffers, batches(shape, rng, [shape.max_tokens // 2, 1, 1, 1]))


def in_batches(buffers, shape, rng):
    packed = Recipe(layout="packed", alignment=4, reduce="local")
    for how in (packed, Recipe("fp8", layout="dense"), Recipe(layout="packed")):
        for bound in (None, shape.max_tokens):
            most = bound or 2 * shape.max_tokens + 1
            counts = rng.permutation([most, *rng.integers(0, most + 1, shape.world_size - 1)])
            assert_batch_trip(buffers, batches(shape, rng, counts), how, bound)


def dispatched_again(buffers, shape, rng):
    everyones, how = batches(shape, rng), Recipe(layout="packed")
    received = assert_batch_trip(buffers, everyones, how, shape.max_tokens)
    others = [batch._replace(x=batch.x.flip(1)) for batch in everyones]
    sent = [b.dispatch_again(others[b.rank].x, received[b.rank], async_op=True) for b in buffers]
    repeated = wait_all(sent)
    for buffer, recv in zip(buffers, repeated, strict=True):
        assert_received(buffer, recv, others, how)
    wait_all(return_batches(buffers, repeated))


def stored_at_home(buffers, shape, rng):
    everyones = batches(shape, rng)
    received = wait_all(send_all(buffers, everyones))
    ys = [go_home(buffers, buffer, received[buffer.rank])[0] for buffer in buffers]
    sent = [b.combine(ys[b.rank], received[b.rank], async_op=True) for b in buffers]
    for out, batch in zip(wait_all(sent), everyones, strict=True):
        assert_same_bits(out, expected(batch))


def in_the_chips_fp8(buffers, shape, rng):
    own, other = torch.float8_e4m3fnuz, torch.float8_e4m3fn
    if "gfx950" in torch.cuda.get_device_properties(0).gcnArchName:
        own, other = other, own
    everyones = batches(shape, rng, [1] * shape.world_size)
    received = wait_all(send_all(buffers, everyones, "fp8"))
    assert received[0].x.dtype == own
    wait_all(return_all(buffers, received))
    x, ids, _ = everyones[0]
    with pytest.raises(TypeError, match=rf"x\[0\] has dtype {other}"):
        buffers[0].dispatch(ll_ep.reference.quantize(x, fp8=other), ids)


def by_the_clock(buffers, shape, rng):
    before, after = torch.zeros(2, dtype=torch.int64)
    start = time.monotonic_ns()
    clock.read_clock(buffers[0], before)
    clock.delay(buffers[0], torch.tensor(20_000_000, dtype=torch.int32))
    clock.read_clock(buffers[0], after)
    assert 20_000_000 <= after - before <= time.monotonic_ns() - start


def overflowing_staging(buffers, shape, rng):
    assert_round_trip(buffers, crowded(shape, rng, list(shape.experts_of(1))))


def flushed_and_reset(buffers, shape, rng):
    tune_all(buffers, flushes=True, streamed_tokens=(1, 1))
    assert_round_trip(buffers, batches(shape, rng))
    send_all(buffers, batches(shape, rng))
    for buffer in buffers:
        buffer.reset()
    assert_round_trip(buffers, batches(shape, rng))


def streamed(buffers, shape, rng):
    """It must come last. Rank 0's blocks meet chunks that are late."""
    tune_all(buffers, streamed_tokens=(1, 1), flushes=False)
    for how in (None, Recipe(reduce="node")):
        assert_round_trip(buffers, batches(shape, rng), how)
    late = LateChunks(buffers, shape, rng, source=buffers[0]._comm.topology.node_ranks)
    outputs = wait_all(return_all(buffers, late.received((2, 1, 3), pause=0.3)))
    for out, batch in zip(outputs, late.everyones, strict=True):
        assert_same_bits(out, expected(batch))


def summed_by_node(buffers, shape, rng):
    for quant in (None, "block12", "fp8"):
        assert_round_trip(buffers, batches(shape, rng), Recipe(reduce="node", combine_quant=quant))
    assert_round_trip(buffers, batches(shape, rng), Recipe(reduce="node", layout="rank"))
    counts = rng.permutation([2 * shape.max_tokens + 1, *rng.integers(0, 4, shape.world_size - 1)])
    assert_batch_trip(buffers, batches(shape, rng, counts), Recipe(reduce="node"))


def summed_in_small_grids(buffers, shape, rng):
    """A lane then takes several blocks of a row."""
    tune_all(buffers, budget=1, streamed_tokens=(1, 1))
    for how in (Recipe(reduce="local"), Recipe(reduce="node", combine_quant="block12")):
        everyones = batches(shape, rng, [shape.max_tokens] * shape.world_size)
        for x, *_ in everyones:
            x[0, 3], x[1, -1], x[2] = torch.nan, -torch.inf, x[2] * 1e-30
        assert_round_trip(buffers, everyones, how)


def kept_apart(buffers, shape, rng):
    """It must come last. The first rank of each node loses patience with the others."""
    for buffer in unguarded(buffers):
        tune(buffer, patience_ns=(1000, 1000))
    assert_round_trip(buffers, batches(shape, rng), Recipe(reduce="node"))


def with_a_silent_rank(buffers, shape, rng):
    """It must come last, since the rank stays masked."""
    alive, everyones = [b for b in unguarded(buffers) if b.rank != 2], batches(shape, rng)
    for buffer in alive:
        buffer._comm.status.timeout = 0.3
        buffer._comm.status.limit_waits(0.3)
    for buffer, out in zip(alive, round_trip(alive, everyones, "fp8"), strict=True):
        assert_same_bits(out, expected(without(everyones[buffer.rank], shape, [2]), "fp8"))


@dataclasses.dataclass
class Setup:
    """One program, which takes seconds to compile for each chip."""

    shape: Shape
    options: dict
    cases: list
    kernels: tuple = ()  # that the cases must have run
    usual_arch: str | None = None  # for which plain `make test-amd` runs it


COMMON = [
    in_halves,
    with_extremes,
    in_batches,
    dispatched_again,
    stored_at_home,
    in_the_chips_fp8,
    by_the_clock,
]
SUMS = ("combine_send_sums", "combine_receive_sums")
HALVES = tuple(name for name in (*structs.KERNELS, *structs.FP8_KERNELS) if name not in SUMS)
SETUPS = {
    "mapped": Setup(
        SMALL, {}, [*COMMON, fused], (*HALVES, *structs.WHOLE_KERNELS), usual_arch="gfx942"
    ),
    "polled": Setup(ROOMY, {"in_place": ()}, [polled], tuple(structs.SMALL_KERNELS), "gfx942"),
    "puts and masks": Setup(
        SMALL,
        {"unmapped": [1], "on_timeout": "mask"},
        [*COMMON, overflowing_staging, flushed_and_reset, with_a_silent_rank],
        (*HALVES, "flush_arrivals", "finish_puts"),
        usual_arch="gfx950",
    ),
    "relays": Setup(  # nodes of three are no subtrees, so "tree" has the relays' sums
        SMALL,
        RELAY,
        [in_halves, in_batches, summed_by_node, flushed_and_reset, streamed],
        ("dispatch_fetch", "dispatch_relay", "dispatch_receive_chunks"),
        "gfx942",
    ),
    "tree": Setup(
        TREE,
        {"ranks_per_node": 4, "route": "relay"},
        [summed_by_node, summed_in_small_grids, kept_apart],
        (*SUMS, "combine_relay"),
        usual_arch="gfx950",
    ),
    "deep": Setup(DEEP, {"unmapped": [1]}, [in_halves, in_batches]),
    "wide": Setup(WIDE, {"unmapped": [1]}, [once]),
    "deepseek": Setup(DEEPSEEK, {}, [once, fused]),
}


def buffers_of(setup):
    options = {"in_place": IN_PLACE, "timeout": 60, **setup.options}
    return ll_ep.Buffer.local(**vars(setup.shape), device="cpu", **options)


def interpreted(group, arch, name, seed):
    amd.pretend(arch)
    setup, rng = SETUPS[name], np.random.default_rng(seed)
    buffers = buffers_of(setup)
    for case in setup.cases:
        case(buffers, setup.shape, rng)
    assert set(setup.kernels) <= amd.kernels_run(), set(setup.kernels) - amd.kernels_run()


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=[pytest.mark.exhaustive] * (arch != setup.usual_arch))
        for name, setup in SETUPS.items()
        for arch in amdgpu.ARCHS
    ],
)
def test_the_kernels_match_the_reference(arch, name, seed):
    check_ranks(1, interpreted, arch, name, seed, timeout=280)


def padded(group, arch, seed):
    amd.pretend(arch)
    # With one rank, all its waves load that rank's tag before they ask whose turn it is.
    amd.trust_barriers_of("dispatch_totals_receive")
    x, ids, weights = tokens(ALONE, 70, np.random.default_rng(seed))
    buffer = deep_ep.ElasticBuffer(None, 2**19, num_max_tokens_per_rank=70, device="cpu")
    options = {"expert_alignment": 16, "do_expand": True, "do_zero_padding": True}
    for buffer.allow_multiple_reduction in (False, True):
        rows, _, row_weights, handle, _ = buffer.dispatch(x, ids, weights, None, 4, **options)
        assert handle._batch.rounds > 1 and len(rows) % 16 == 0
        used = int(handle.num_unaligned_recv_tokens_per_expert.sum())
        assert rows.any(1).sum() == row_weights.count_nonzero() == used
        how = {"reduce": "node" if buffer.allow_multiple_reduction else "exact", "num_experts": 4}
        right = ll_ep.reference.round_trip(x, ids, None, identity, **how)
        assert_same_bits(buffer.combine(rows, handle)[0], right)


@pytest.mark.parametrize("arch", [pytest.param("gfx942", marks=pytest.mark.exhaustive), "gfx950"])
def test_zeroed_padding_and_unweighted_sums(arch, seed):
    check_ranks(1, padded, arch, seed)


def replaced(path, kernel, pattern, encoding):
    """A code object with another instruction where a kernel's listing first ends in `pattern`."""
    command = ["llvm-objdump-22", f"--disassemble-symbols=ll_ep_{kernel}", "--headers", "-p", path]
    listing = subprocess.check_output(command, text=True)
    offset, start = re.search(r"off +(\w+) vaddr (\w+) .*\n.* r-x", listing).groups()
    address = re.search(rf"\t{pattern} +// (\w+):", listing)[1]
    place = int(address, 16) - int(start, 16) + int(offset, 16)
    image = bytearray(path.read_bytes())
    image[place : place + 4] = encoding.to_bytes(4, "little")
    return image


def planted(group, folder, change, message, seed):
    amd.pretend("gfx942")
    build, changed = amdgpu.build, folder / "changed.hsaco"
    amdgpu.build = lambda *given: changed.write_bytes(replaced(build(*given), *change)) and changed
    with pytest.raises((ll_ep.Error, AssertionError), match=message):
        in_halves(buffers_of(SETUPS["mapped"]), SMALL, np.random.default_rng(seed))


NOP, SET_PRIORITY = 0xBF800000, 0xBF8F0001
# Only rows have several wide loads in flight at once.
WIDE_LOAD, NO_WAIT = r"global_load_dwordx4.*\n", r"(?:(?!\ts_waitcnt vm).*\n)*?\t"
WAIT_FOR_A_ROW = rf"{WIDE_LOAD}{NO_WAIT}{WIDE_LOAD}{NO_WAIT}s_waitcnt vmcnt\(\d+\)"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("dispatch_send", "s_barrier", NOP), "dispatch_send: .* no barrier lies between"),
        (("combine_receive", WAIT_FOR_A_ROW, NOP), "combine_receive: .* no wait for a load"),
        (("combine_send", r"s_waitcnt lgkmcnt\(0\)", NOP), "combine_send: .* no wait for a load"),
        (
            ("dispatch_receive", "s_barrier", SET_PRIORITY),
            "`s_setprio 1`, the instruction is unknown",
        ),
        (("combine_receive", r"v_lshlrev_b32_e32 v\d+, 16, v\d+", NOP), "combine on rank"),
    ],
    ids=["barrier", "vector wait", "scalar wait", "unknown instruction", "arithmetic"],
)
def test_a_planted_fault_shows(tmp_path, change, message, seed):
    check_ranks(1, planted, tmp_path, change, message, seed)
