"""The AMD back end, as far as it can be run without such a GPU. See amd/__init__.py."""

import ctypes
import dataclasses
import functools
import gc
import itertools
import os
import shutil
import subprocess

import amd
import numpy as np
import pytest
import torch
from batch_trips import assert_batch_trip
from helpers import (
    ALONE,
    IN_PLACE,
    QUANTS,
    RECIPES,
    RELAY,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    join,
    tokens,
)
from processes import check_ranks

import ll_ep
from ll_ep._abi.shape import Shape
from ll_ep._jit import hip_api
from ll_ep._jit.base import CSRC, Program
from ll_ep._testing.checks import Recipe
from ll_ep._transports import Site, gpus
from ll_ep.compat import deep_ep

pytestmark = amd.needs_tools
# More ranks and experts on one than a wave has lanes, every choice, and rows that end oddly.
WIDE = Shape(world_size=66, num_experts=150, hidden=1100, top_k=32, max_tokens=2, dtype=torch.half)
DEEP = Shape(world_size=2, num_experts=140, hidden=72, top_k=3, max_tokens=70, dtype=torch.float32)
WAYS = [*map(Recipe, QUANTS), Recipe("fp8", combine_quant="fp8"), *RECIPES]


def with_extremes(batch):
    x = batch.x.clone()
    x[:1, 3], x[1:2, 5], x[2:3] = torch.nan, -torch.inf, -0.0
    return batch._replace(x=x)


def emulated(group, arch, wave, shape, ways, seed):
    amd.pretend(arch, wave)
    rng, options = np.random.default_rng(seed), {"in_place": IN_PLACE, "unmapped": [1]}
    buffers = ll_ep.Buffer.local(**vars(shape), device="cpu", **options)
    for how in ways:
        assert_round_trip(buffers, batches(shape, rng), how)
    dense = Recipe("fp8", layout="dense")
    packed = Recipe(layout="packed", alignment=4, reduce="local")
    trips = [(packed, None), (dense, shape.max_tokens), (dense, None), (packed, shape.max_tokens)]
    for how, bound in trips[:2] if shape == WIDE else trips:  # 66 ranks take long to emulate
        most = bound or (1 if shape == WIDE else 2) * shape.max_tokens + 1
        counts = rng.permutation([most, *rng.integers(0, most + 1, shape.world_size - 1)])
        assert_batch_trip(buffers, batches(shape, rng, counts), how, bound)
    if shape != SMALL:
        return
    assert_round_trip(buffers, crowded(shape, rng, [3, 4, 5]))  # overflows rank 1's staging
    assert_round_trip(buffers, list(map(with_extremes, batches(shape, rng))), "fp8")
    x, ids, _ = batches(shape, rng, [1] * shape.world_size)[0]
    sent = [buffer.dispatch(x, ids, quant="fp8", async_op=True) for buffer in buffers]
    own, other = torch.float8_e4m3fnuz, torch.float8_e4m3fn
    own, other = (own, other) if arch == "gfx942" else (other, own)
    assert sent[0].wait().x.dtype == own
    with pytest.raises(TypeError, match=rf"x\[0\] has dtype {other}"):
        buffers[0].dispatch(ll_ep.reference.quantize(x, fp8=other), ids)


@pytest.mark.parametrize(
    ("arch", "wave", "shape", "ways"),
    [
        ("gfx942", 64, SMALL, WAYS),
        pytest.param("gfx950", 32, SMALL, WAYS, marks=pytest.mark.slow),
        pytest.param("gfx950", 64, WIDE, RECIPES[:1], marks=pytest.mark.slow),
        pytest.param("gfx950", 64, DEEP, RECIPES[2:], marks=pytest.mark.slow),
    ],
    ids=["gfx942", "waves of 32", "wide", "deep"],
)
def test_the_kernels_lane_by_lane(arch, wave, shape, ways, seed):
    check_ranks(1, emulated, arch, wave, shape, ways, seed, timeout=280)


def emulated_padding(group, seed):
    amd.pretend("gfx950")
    x, ids, weights = tokens(ALONE, 70, np.random.default_rng(seed))
    buffer = deep_ep.ElasticBuffer(None, 2**19, num_max_tokens_per_rank=70, device="cpu")
    options = {"expert_alignment": 16, "do_expand": True, "do_zero_padding": True}
    for buffer.allow_multiple_reduction in (False, True):
        rows, _, row_weights, handle, _ = buffer.dispatch(x, ids, weights, None, 4, **options)
        assert len(handle._batch.rounds) > 1 and len(rows) % 16 == 0
        used = int(handle.num_unaligned_recv_tokens_per_expert.sum())
        assert rows.any(1).sum() == row_weights.count_nonzero() == used
        assert_same_bits(buffer.combine(rows, handle)[0], x * (ids >= 0).sum(1, True) + 0)


@pytest.mark.slow
def test_zeroed_padding_and_unweighted_sums_lane_by_lane(seed):
    check_ranks(1, emulated_padding, seed)


def emulated_relays(group, seed):
    amd.pretend("gfx942")
    rng, buffers = (
        np.random.default_rng(seed),
        ll_ep.Buffer.local(**vars(SMALL), device="cpu", **RELAY),
    )
    for how in ("fp8", Recipe(reduce="node"), Recipe(reduce="node", combine_quant="fp8")):
        assert_round_trip(buffers, batches(SMALL, rng), how)
    assert_batch_trip(buffers, batches(SMALL, rng, [20, 0, 9, 3]), Recipe(reduce="node"))


@pytest.mark.slow
def test_relays_lane_by_lane(seed):
    check_ranks(1, emulated_relays, seed, timeout=280)


def with_a_wave_of_32_in_mind(group, folder, seed):
    csrc = shutil.copytree(CSRC, folder / "csrc")
    text = (csrc / "rows/gpu.h").read_text()
    (csrc / "rows/gpu.h").write_text(text.replace("lane() ^ step", "lane() % 32 ^ step"))
    ll_ep._comm.programs.Program = functools.partial(Program, csrc=csrc)
    with pytest.raises(AssertionError, match="dispatch on rank"):
        emulated(
            group, "gfx950", 64, dataclasses.replace(SMALL, hidden=1024), [Recipe("fp8")], seed
        )


def test_a_planted_fault_shows(tmp_path, seed):
    check_ranks(1, with_a_wave_of_32_in_mind, tmp_path, seed)


def in_order(calls):
    return [name for name, _ in itertools.groupby(calls)]


def over_ipc(group, seed):
    calls = amd.pretend("gfx942")
    with join(group, SMALL, "cpu", in_place=IN_PLACE, unmapped=[1]) as buffer:
        assert buffer.transport == "ipc"
        setting_up = in_order(calls())
        assert_round_trip([buffer], batches(SMALL, np.random.default_rng(seed)), "fp8")
        runtime, start = buffer._exchange.runtime, len(calls())
        assert [runtime.capture(stream) for stream in (0, 5, 7)] == [0, 0, 42]
        runtime.follow(runtime.new_event(), 5)
        group.barrier().wait()
    gc.collect()
    assert setting_up == [
        "hipGetLastError",  # uncached memory is tried first
        *("hipExtMallocWithFlags", "hipIpcGetMemHandle", "hipIpcOpenMemHandle"),
        *("hipDeviceGetAttribute", "hipModuleLoadData", "hipModuleGetFunction"),
    ]
    assert in_order(calls()[start:]) == [
        *("hipStreamGetCaptureInfo", "hipEventCreateWithFlags", "hipStreamWaitEvent"),
        *("hipIpcCloseMemHandle", "hipFree", "hipEventDestroy", "hipModuleUnload"),
    ]
    gpus._visible_index = lambda site: site.gpu
    place = (torch.device("cuda", 0), 0, [Site("alpha", ("boot", 1, 0), gpu) for gpu in range(3)])
    assert gpus.with_atomics(*place, [True] * 3) == [True, True, False]


def test_ipc_and_the_order_of_its_calls(seed):
    check_ranks(4, over_ipc, seed)


def over_rocshmem(group, folder, seed):
    amd.pretend("gfx942")
    rng, options = np.random.default_rng(seed), {"transport": "rocshmem"}
    with pytest.raises(ll_ep.Error, match="rocshmem4py is missing"):
        join(group, SMALL, "cpu", **options)
    library, os.environ["ROCSHMEM_LIB_DIR"] = amd.Rocshmem(folder), str(folder)
    gpus.unreachable_peer = lambda *place, **doubt: "no peer access"  # so that "auto" goes on
    for turn in range(2):
        with join(group, SMALL, "cpu") as buffer:
            assert buffer.transport == "rocshmem" and sum(buffer._comm.mapped) == 1
            for how in WAYS[:2] * 2:
                assert_round_trip([buffer], batches(SMALL, rng), how)
            group.barrier().wait()
        gc.collect()
        start = [] if turn else ["get_uniqueid"] * (group.rank() == 0) + ["init_attr"]
        probe = ["synchronize", *["free"] * turn, "align"]
        heap = ["synchronize", "free", "align", "hipmodule_init", "synchronize"]
        assert library.log == start + probe + heap
        library.log.clear()
    with pytest.raises(ll_ep.Error, match="ROCSHMEM_HEAP_SIZE"):
        join(group, dataclasses.replace(SMALL, max_tokens=4096), "cpu", **options)


def test_rocshmem_and_the_order_of_its_calls(tmp_path, seed):
    (tmp_path / "librocshmem_device_gfx942.bc").touch()
    check_ranks(4, over_rocshmem, tmp_path, seed)


def test_signatures_and_constants_are_those_of_hips_header():
    lines = [
        "#include <hip/hip_runtime_api.h>",
        "template <int... BYTES> struct Sizes {};",
        "template <class... T> Sizes<sizeof(T)...> sizes(hipError_t (*)(T...));",
        *(f"static_assert({name} == {value});" for name, value in hip_api.CONSTANTS.items()),
    ]
    for name, arguments in hip_api.SIGNATURES.items():
        sizes = ", ".join(str(ctypes.sizeof(argument)) for argument in arguments)
        lines.append(f"Sizes<{sizes}> {name}_has = sizes({name});")
    command = [amd.CLANG, "-std=c++17", "-fsyntax-only", *amd.HIP_FLAGS, "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
