"""What can be shown of IBGDA without a GPU. test_network.py has the rest."""

import logging
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SMALL,
    assert_same_bits,
    batches,
    crowded,
    expected,
    return_all,
    round_trip,
    send_all,
    unguarded,
    wait_all,
    without,
)
from hosts import TWO_HOSTS, Host
from processes import ROOT, check_ranks

import ll_ep
from ll_ep._jit import cpu
from ll_ep._jit.base import CSRC, Program
from ll_ep._transports import ibgda, mlx5, nvshmem
from ll_ep._transports.nvshmem_settings import IBGDA, IbgdaVote, decide_on_ibgda

SOFTNET = ROOT / "tools/softnet"


@pytest.fixture
def host(tmp_path, monkeypatch):
    made = Host(tmp_path, monkeypatch)
    made.add_rdma("mlx5_core")
    return made


def post_to_a_queue(folder, seed, old="", new=""):
    for name in ("platform", "transport"):
        (folder / name).mkdir()
    (folder / "platform/device.h").touch()  # the program brings its own
    header = (CSRC / "transport/mlx5.h").read_text()
    assert old in header
    (folder / "transport/mlx5.h").write_text(header.replace(old, new))
    options = ["-std=c++17", "-pthread", *(f"-I{path}" for path in (folder, CSRC, SOFTNET))]
    source, program = ROOT / "tests/support/mlx5_queue.cpp", folder / "queue"
    subprocess.run([*cpu.compiler(), *options, source, "-o", program], check=True)
    return subprocess.run([program, str(seed)], capture_output=True, text=True, timeout=100).stdout


def test_threads_share_a_queue_that_fills_wraps_and_fails(tmp_path, seed):
    assert post_to_a_queue(tmp_path, seed) == "exact\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("latest.incomplete(end) > connection.depth", "false"),
        ("lesser(room(to), room(from))", "room(from)"),
        ("*(volatile u32*)record = big_endian(u16(end));", ""),
    ],
    ids=["no wait for room", "no split at the target's granule", "no record"],
)
def test_that_fails_with(tmp_path, seed, old, new):
    assert "fails" in post_to_a_queue(tmp_path, seed, old, new)


# Makes the hostile transport tell its peers apart. What a dead one was sent never completes.
TRACKING = """
#define LL_EP_TRACKS_PEERS
namespace ll_ep::transport {
inline bool is_busy(const Rank& me, const Peer& peer) {
  Guard guard(network.lock);
  return is_dead(peer) || std::any_of(network.flying.begin(), network.flying.end(), [&](auto& op) {
    return op.sender == me.heap && op.target == peer.heap;
  });
}
}
"""


def overflowing_with_a_dead_peer(group, csrc, seed):
    """Rank 1's outputs for rank 3 must wait for staging, which holds some for rank 0."""
    ll_ep._comm.programs.Program = partial(Program, csrc=csrc)
    options = {"device": "cpu", "unmapped": True, "on_timeout": "mask", "timeout": 2}
    dead, *others = buffers = unguarded(ll_ep.Buffer.local(**vars(SMALL), **options))
    rng = np.random.default_rng(seed)
    before, later = crowded(SMALL, rng, [3, 4, 5]), batches(SMALL, rng)
    everyones = crowded(SMALL, rng, [3, 4, 5])

    def survive(buffer, received):
        (out,) = wait_all(return_all([buffer], [received]))
        assert_same_bits(out, expected(everyones[buffer.rank]))
        (out,) = round_trip([buffer], later)
        assert_same_bits(out, expected(without(later[buffer.rank], SMALL, [0])))
        assert buffer.masked_ranks() == [0]

    for out, batch in zip(round_trip(buffers, before), before, strict=True):
        assert_same_bits(out, expected(batch))
    received = wait_all(send_all(buffers, everyones))
    dead._comm.memory[0] = 1
    with ThreadPoolExecutor(len(others)) as pool:
        list(pool.map(survive, others, received[1:]))


@pytest.mark.slow
def test_a_combine_that_overflows_gives_up_on_a_dead_peer(tmp_path, seed):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    hostile = (ROOT / "tests/support/hostile.h").read_text()
    (csrc / "transport/copy.h").write_text(hostile + TRACKING)
    check_ranks(1, overflowing_with_a_dead_peer, csrc, seed)


@pytest.mark.parametrize(
    ("obstacle", "variables", "value", "reason"),
    [
        (None, {}, "1", "every rank can use it"),
        (None, {"NVSHMEM_REMOTE_TRANSPORT": "ibrc"}, None, "NVSHMEM_REMOTE_TRANSPORT is ibrc"),
        (None, {IBGDA: "no"}, "no", f"{IBGDA} is no"),
        ("it lacks this", {}, None, "it lacks this"),
        ("it lacks this", {IBGDA: "true"}, "true", f"{IBGDA} is true"),
    ],
)
def test_ibgda_is_the_default_unless_the_user_chooses(host, obstacle, variables, value, reason):
    host.patch(mlx5, "obstacle", lambda: obstacle)
    os.environ.update(variables)
    assert host.nvshmem_settings(TWO_HOSTS).get("IB_ENABLE_IBGDA") == value
    assert nvshmem.Nvshmem._ibgda.reason == reason


def test_all_ranks_decide_alike():
    able, unable = IbgdaVote(True, "fine"), IbgdaVote(False, "it lacks this")
    on, off = IbgdaVote(True, "X is 1", is_users=True), IbgdaVote(False, "X is 0", is_users=True)
    assert decide_on_ibgda([able, unable, unable])[:2] == (False, "on ranks 1, 2, it lacks this")
    assert decide_on_ibgda([unable, on])[:2] == (True, "on rank 1, X is 1")
    assert decide_on_ibgda([able, off])[:2] == (False, "on rank 1, X is 0")
    with pytest.raises(ll_ep.Error, match="X is 1 on rank 0, but X is 0 on rank 2"):
        decide_on_ibgda([on, able, off])


@pytest.mark.parametrize(
    ("variables", "level", "why"),
    [({}, logging.WARNING, mlx5.NO_NIC), ({IBGDA: "0"}, logging.INFO, f"{IBGDA} is 0")],
)
def test_the_proxy_is_a_warning_unless_it_was_asked_for(host, caplog, variables, level, why):
    os.environ.update(variables)
    (transport := host.choose(TWO_HOSTS))._initialise()
    transport._has_network, transport._allocate = True, lambda nbytes: None
    with caplog.at_level(logging.INFO, "ll_ep"):
        transport.allocate(8)
    line = f"puts use NVSHMEM's proxy thread and not IBGDA ({why})"
    assert caplog.record_tuples == [("ll_ep", level, line)]


def test_only_some_releases_are_known():
    versions = ["3.3.24", "3.4.5", "3.9.1", "3.10.0", "4.4.0"]
    assert list(filter(ibgda.is_known, versions)) == ["3.4.5", "3.9.1"]


def probing(group, library):
    load = mlx5.ctypes.CDLL
    mlx5.ctypes.CDLL = lambda name: load(str(library))  # it is libibverbs and libmlx5 in one
    mlx5._gpu_can_map = lambda doorbell: doorbell.value % 4096 == 0
    assert mlx5.obstacle() is None
    for name, value, cause in [
        ("NVSHMEM_HCA_LIST", "^mlx5_soft", mlx5.NO_NIC),
        ("NVSHMEM_HCA_LIST", "mlx5_0:1,mlx5_1", mlx5.NO_NIC),
        ("NVSHMEM_HCA_PREFIX", "ibp", "mlx5_soft is not named like"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, value)
            assert cause in mlx5.obstacle()
    os.environ["NVSHMEM_HCA_LIST"] = "mlx5_0,mlx5_soft:1"
    mlx5._gpu_can_map = lambda doorbell: False
    assert "PeerMappingOverride" in mlx5.obstacle()
    mlx5._NEEDS.append(mlx5._NEEDS[1]._replace(bits=0x1F, name="a fifth kind"))
    assert mlx5.obstacle() == "mlx5_soft lacks a fifth kind"


@pytest.mark.skipif(not Path("/usr/include/infiniband/mlx5dv.h").exists(), reason="no libibverbs")
def test_the_probe_on_an_emulated_nic(tmp_path):
    sources, library = [SOFTNET / "verbs.cpp", SOFTNET / "mlx5.cpp"], tmp_path / "nic.so"
    subprocess.run([*cpu.compiler(), "-shared", "-fPIC", *sources, "-o", library], check=True)
    with (tmp_path / "nic").open("wb") as file:
        file.truncate(2**26)
    check_ranks(1, probing, library, SOFTNIC=file.name)
