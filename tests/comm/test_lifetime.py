"""Processes that die, exit, get interrupted, or fail while setting up."""

import gc
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    PAIR,
    SMALL,
    answer,
    assert_round_trip,
    assert_same_bits,
    batches,
    expected,
    join,
    round_trip,
    without,
)
from processes import DIED, TRANSPORTS, check_ranks, environment, run_ranks

import ll_ep
from ll_ep._transports import descriptors, sockets

STEPS = ["before dispatch", "during dispatch", "before combine", "during combine"]


def killed_at(group, device, transport, step, seed):
    rng = np.random.default_rng(seed)
    options = {"transport": transport, "timeout": 3}
    masking = join(group, SMALL, device, on_timeout="mask", **options)
    raising = join(group, SMALL, device, **options)

    def reach(point):
        if (masking.rank, point) == (2, step):
            masking.check()
            os.kill(os.getpid(), signal.SIGKILL)

    everyones = batches(SMALL, rng)
    round_trip([raising], everyones)
    reach("before dispatch")
    sent = masking.dispatch(*everyones[masking.rank].to(device), async_op=True)
    reach("during dispatch")
    recv = sent.wait()
    reach("before combine")
    sent = masking.combine(answer(masking, recv), recv, async_op=True)
    reach("during combine")
    batch = everyones[masking.rank]
    answered = batch if step == "during combine" else without(batch, SMALL, [2])
    assert_same_bits(sent.wait(), expected(answered))
    for _ in range(3):
        everyones = batches(SMALL, rng)
        (out,) = round_trip([masking], everyones)
        assert_same_bits(out, expected(without(everyones[masking.rank], SMALL, [2])))
    assert masking.masked_ranks() == [2]
    raising.dispatch(*batch.to(device))  # stores into the dead rank's heap
    with pytest.raises(ll_ep.PeerTimeout) as info:
        raising.check()
    masking.close()
    raising.close()
    return info.value.ranks, info.value.phase


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "transport", "step"),
    [("cpu", "shm", step) for step in STEPS]
    + [
        pytest.param("cuda", *case, marks=pytest.mark.gpu)
        for case in [("ipc", STEPS[0]), ("ipc", STEPS[3]), ("nvshmem", STEPS[1])]
    ],
)
def test_a_killed_rank(device, transport, step, seed):
    named = ([2], "dispatch")
    assert run_ranks(4, killed_at, device, transport, step, seed) == [named, named, DIED, named]


def heaps_in_use():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in maps if "ll_ep" in line and " rw-s " in line]


def open_files():
    return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]


def several_buffers(group, device, transport, seed):
    rng = np.random.default_rng(seed)
    descriptor_counts = []
    for _ in range(3):
        buffers = [
            join(group, PAIR, device, transport=transport, unmapped=u) for u in (False, True)
        ]
        if device == "cpu":  # they have no name, so a crash cannot leave them behind
            assert heaps_in_use() == ["/memfd:ll_ep (deleted)"] * 4
        for buffer in buffers * 2:
            assert_round_trip([buffer], batches(PAIR, rng))
        buffers[group.rank()].close()  # the other one is dropped without closing
        del buffers, buffer
        gc.collect()
        descriptor_counts.append(sum(name.startswith(("/memfd", "/dev/")) for name in open_files()))
        assert heaps_in_use() == []
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert all(line.endswith("(deleted)") for line in maps if "/dev/shm/mps_shm" in line)
    assert descriptor_counts[1] == descriptor_counts[2]


@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_several_buffers_come_and_go(device, transport, seed):
    check_ranks(2, several_buffers, device, transport, seed)


ABANDONED = """
import signal, sys, threading, torch, ll_ep
from helpers import PAIR, unguarded
signal.signal(signal.SIGINT, signal.default_int_handler)
device, ending = sys.argv[1:]
buffer = unguarded(ll_ep.Buffer.local(**vars(PAIR), device=device, timeout=1000))[0]
x, ids = torch.ones(1, 256, dtype=PAIR.dtype).to(device), torch.zeros(1, 2, dtype=int).to(device)
sent = buffer.dispatch(x, ids, async_op=True)
if ending == "exit":
    device == "cuda" and sent.wait()
    sys.exit(7)
with buffer:
    threading.Timer(0.5, print, ["waiting"]).start()
    sent.wait()
    buffer.check() if ending == "interrupt check" else buffer.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "interrupt check", "interrupt close"])
def test_leaving_does_not_wait_out_a_long_timeout(device, ending):
    command = [sys.executable, "-u", "-c", ABANDONED, device, ending]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        try:
            if ending != "exit":
                assert process.stdout.readline() == "waiting\n", process.stderr.read()
                process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=100)[1]
        finally:
            process.kill()
    assert process.returncode == (7 if ending == "exit" else -signal.SIGINT), errors


def disagreeing(group):
    for field, value in [
        ("hidden", 128),
        ("num_experts", 6),
        ("top_k", 1),
        ("max_tokens", 9),
        ("dtype", torch.float16),
        ("transport", "shm"),
        ("on_timeout", "mask"),
        ("unmapped", [0]),
    ]:
        with pytest.raises(ll_ep.ConfigMismatch, match=f"{field} is .* on rank 0 but") as info:
            join(group, PAIR, "cpu", **{field: value} if group.rank() else {})
        assert info.value.field == field and f"{value!r} on rank 1" in str(info.value)


def test_ranks_that_disagree_all_learn_the_field():
    check_ranks(2, disagreeing)


def failing_on_one_rank(group, folder, seed):
    def expect(own, message, **options):
        with pytest.raises(own if group.rank() else ll_ep.Error, match=message) as info:
            join(group, PAIR, "cpu", **options if group.rank() else {})
        assert group.rank() or "rank 1 failed" in str(info.value)

    def refuse(*_):
        raise OSError("out of luck")

    expect(ValueError, "hidden=0", hidden=0)
    with pytest.MonkeyPatch.context() as patch:
        if group.rank():
            patch.setenv("LL_EP_CACHE", folder)
            patch.setenv("CXX", "no-such-compiler")
        expect(ll_ep.Error, "no-such-compiler was not found")
    with pytest.MonkeyPatch.context() as patch:
        if group.rank():
            patch.setattr(os, "ftruncate", refuse)
        expect(OSError, "out of luck")
    with join(group, PAIR, "cpu") as buffer:
        assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))


def test_a_failure_during_set_up_reaches_the_other_ranks(tmp_path, seed):
    check_ranks(2, failing_on_one_rank, str(tmp_path), seed)


def beside_another_user(group):
    """A child of this test, as another user, offers a descriptor and looks for ours."""
    with join(group, PAIR, "cpu"), socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        name, parent = listener.getsockname(), os.getpid()
        heaps = [
            fd for fd in Path(f"/proc/{parent}/fd").iterdir() if "memfd:ll_ep" in str(fd.resolve())
        ]
        assert heaps and all(heap.stat().st_mode & 0o077 == 0 for heap in heaps)
        if (child := os.fork()) == 0:
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX) as stranger:
                stranger.connect(name)
                socket.send_fds(stranger, [bytes([9, 0, 0, 0])], [0])
            try:
                sockets.connect(name)
            except ll_ep.Error:
                os._exit(any(os.access(heap, os.R_OK) for heap in heaps))
            os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        senders = []
        with sockets.connect(name) as own:
            socket.send_fds(own, [bytes([1, 0, 0, 0])], [0])
        descriptors._receive(listener, lambda rank, _: senders.append(rank))
        assert senders == [1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change user")
def test_heaps_are_closed_to_other_users():
    check_ranks(2, beside_another_user)
