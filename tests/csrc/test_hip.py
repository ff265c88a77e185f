"""The AMD back end's transports between processes, on the stand-ins of tests/support/amd."""

import ctypes
import dataclasses
import gc
import itertools
import subprocess

import amd
import numpy as np
import pytest
from amd.rocshmem import Rocshmem, install_bitcode
from helpers import (
    IN_PLACE,
    SMALL,
    assert_round_trip,
    assert_same_bits,
    batches,
    crowded,
    expected,
    join,
    return_all,
    send_all,
    wait_all,
)
from processes import check_ranks

import ll_ep
from ll_ep._jit import hip_api
from ll_ep._transports import gpus

pytestmark = [pytest.mark.amd, amd.needs_tools]


def in_order(calls):
    return [name for name, _ in itertools.groupby(calls)]


def over_ipc(group, seed):
    amd.pretend("gfx942")
    with join(group, SMALL, "cpu", in_place=IN_PLACE) as buffer:
        assert buffer.transport == "ipc"
        setting_up = in_order(amd.calls())
        assert_round_trip([buffer], batches(SMALL, np.random.default_rng(seed)), "fp8")
        runtime, start = buffer._exchange.runtime, len(amd.calls())
        assert [runtime.capture(stream) for stream in (0, 5, 7)] == [0, 0, 42]
        runtime.follow(runtime.new_event(), 5)
        group.barrier().wait()
    gc.collect()
    assert setting_up == [
        "hipGetLastError",  # uncached memory is tried first
        *("hipExtMallocWithFlags", "hipIpcGetMemHandle", "hipIpcOpenMemHandle"),
        *("hipDeviceGetAttribute", "hipModuleLoadData", "hipModuleGetFunction"),
    ]
    assert in_order(amd.calls()[start:]) == [
        *("hipStreamGetCaptureInfo", "hipEventCreateWithFlags", "hipStreamWaitEvent"),
        *("hipFree", "hipIpcCloseMemHandle", "hipEventDestroy", "hipModuleUnload"),
    ]


def test_ipc_and_the_order_of_its_calls(seed):
    check_ranks(4, over_ipc, seed)


def assert_sends_do_not_block(buffer, nic, rng):
    """With the NIC off, a send still ends. It leaves a put, a fence and an add for each peer."""
    everyones = batches(SMALL, rng, [SMALL.max_tokens] * 4)
    nic.drain()
    nic.is_on = False
    nic.log.clear()
    sent = send_all([buffer], everyones)
    assert nic.log == []
    nic.drain()
    for peer in set(range(4)) - {buffer.rank}:
        assert [operation for operation, pe in nic.log if pe == peer] == ["put", "fence", "add"]
    assert len(nic.log) == 9
    (out,) = wait_all(return_all([buffer], wait_all(sent)))
    assert_same_bits(out, expected(everyones[buffer.rank]))


def assert_credit_is_fetched(buffer, nic, rng):
    """Each signal is sent before the previous call is received, so its credit is too old."""
    trips = [batches(SMALL, rng) for _ in range(3)]
    sent = [send_all([buffer], everyones) for everyones in trips[:2]]
    nic.log.clear()
    received = [wait_all(sent[0])]
    sent.append(send_all([buffer], trips[2]))
    assert "get" in dict(nic.log)
    for everyones, recv in zip(trips, [*received, *map(wait_all, sent[1:])], strict=True):
        (out,) = wait_all(return_all([buffer], recv))
        assert_same_bits(out, expected(everyones[buffer.rank]))


def assert_a_silent_rank_is_blamed(group, nic, rng):
    """The others probe it with gets, and tell each other with puts of one word."""
    with join(group, SMALL, "cpu", timeout=3) as buffer:
        everyones = batches(SMALL, rng)
        nic.log.clear()
        if buffer.rank != 3:
            with pytest.raises(ll_ep.PeerTimeout, match="rank 3"):
                wait_all(send_all([buffer], everyones))
                buffer.check()
            nic.drain()
            assert {("get", 3), ("set", (buffer.rank + 1) % 3)} <= set(nic.log)
        group.barrier().wait()


def over_rocshmem(group, folder, arch, seed):
    amd.pretend(arch)
    rng, options = np.random.default_rng(seed), {"transport": "rocshmem"}
    with pytest.raises(ll_ep.Error, match="rocshmem4py is missing"):
        join(group, SMALL, "cpu", **options)
    library = Rocshmem(folder)
    gpus.unreachable_peer = lambda *place, **doubt: "no peer access"  # so that "auto" goes on
    for turn in range(2):
        with join(group, SMALL, "cpu") as buffer:
            assert buffer.transport == "rocshmem" and sum(buffer._comm.mapped) == 1
            for how in (None, "fp8"):
                assert_round_trip([buffer], batches(SMALL, rng), how)
            assert_sends_do_not_block(buffer, library.nic, rng)
            assert_credit_is_fetched(buffer, library.nic, rng)
            assert_round_trip([buffer], crowded(SMALL, rng, [3, 4, 5]))  # overflows the staging
            assert (("quiet", 0) in library.nic.log) == (buffer.rank == 1)
            group.barrier().wait()
        gc.collect()
        start = [] if turn else ["get_uniqueid"] * (group.rank() == 0) + ["init_attr"]
        probe = ["synchronize", *["free"] * turn, "align"]
        heap = ["synchronize", "free", "align", "hipmodule_init", "synchronize"]
        assert library.log == start + probe + heap
        library.log.clear()
    assert_a_silent_rank_is_blamed(group, library.nic, rng)
    with pytest.raises(ll_ep.Error, match="ROCSHMEM_HEAP_SIZE"):
        join(group, dataclasses.replace(SMALL, max_tokens=4096), "cpu", **options)


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx950", marks=pytest.mark.exhaustive)])
def test_rocshmem_and_the_order_of_its_calls(tmp_path, arch, seed):
    install_bitcode(tmp_path, arch)
    check_ranks(4, over_rocshmem, tmp_path, arch, seed)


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
