"""Machines that lack something, and libraries that others have started."""

import contextlib
import ctypes
import gc
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import PAIR, assert_round_trip, batches, join
from processes import MPIRUN, OSHRUN, check_ranks, needs_mpi, run

import ll_ep
from ll_ep._cli import main
from ll_ep._transports import nvshmem


@pytest.mark.slow
def test_a_missing_package_is_named_with_its_fix():
    script = "import sys; sys.modules['cuda'] = None; from ll_ep._cli import main; sys.exit(main())"
    result = run([sys.executable, "-c", script, "build", "--arch=sm_90"])
    assert result.returncode == 1 and "pip install '.[cuda]'" in result.stderr


def as_nobody(group, folder, seed):
    with join(group, PAIR, "cpu") as buffer:  # imports all that nobody may be unable to read
        assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))
    program = ll_ep._comm.programs.Program
    ll_ep._comm.programs.Program = lambda *fields: program(*fields, Path(folder, "csrc"))
    os.environ.update(LL_EP_CACHE=f"{folder}/cache", TMPDIR=folder)
    tempfile.tempdir = folder
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as for a process that began as this user
    with join(group, PAIR, "cpu") as buffer:
        assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without root")
def test_no_privilege_is_needed(seed):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ll_ep._jit.base.CSRC, f"{folder}/csrc")
        os.chown(folder, 65534, 65534)
        check_ranks(2, as_nobody, folder, seed)


def without_memfd_create(group, seed):
    del os.memfd_create
    with join(group, PAIR, "cpu") as buffer:
        assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="the other tests already lack it")
def test_a_python_that_was_built_for_an_old_c_library(seed):
    check_ranks(2, without_memfd_create, seed)


def beside_torch(group, seed):
    import torch.distributed._symmetric_memory as symmetric

    torch.cuda.set_device(0)
    symmetric.set_backend("NVSHMEM")
    theirs = symmetric.empty(1024, device="cuda").fill_(3)
    assert nvshmem._is_running()
    with join(group, PAIR, "cuda", transport="nvshmem", unmapped=True) as buffer:
        nvshmem.bindings().hostlib_finalize()  # as its owner may
        assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))
    assert theirs.unique().tolist() == [3]
    alone = [dist.new_group([rank]) for rank in range(2)][group.rank()]
    with pytest.raises(ll_ep.Error, match="already runs in this process for other ranks"):
        join(alone, PAIR, "cuda", transport="nvshmem")
    globals()["kept"] = theirs  # freeing it is collective


@pytest.mark.gpu
def test_nvshmem_that_torch_has_started(seed):
    check_ranks(2, beside_torch, seed, NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo")


needs_openshmem = pytest.mark.skipif(not shutil.which("oshrun"), reason="no OpenSHMEM")
VERIFY = [sys.executable, "-m", "ll_ep", "verify", "--experts=10", "--hidden=384", "--top-k=3"]
VERIFY += ["--max-tokens=8", "--tokens=70", "--device=cpu"]
LOOPBACK_TCP = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}


@pytest.mark.slow
@needs_mpi
@needs_openshmem
@pytest.mark.parametrize(
    ("fabric", "flags", "puts"),
    [
        (LOOPBACK_TCP, [], 6),
        ({"UCX_NET_DEVICES": "lo"}, ["--unmapped=1"], 3),
        ({"UCX_NET_DEVICES": "lo"}, ["--ranks-per-node=2", "--route=relay"], 4),
    ],
    ids=["tcp", "mixed", "relay"],
)
def test_openshmem(capsys, fabric, flags, puts):
    command = [*OSHRUN, "-n", "4", *VERIFY, "--transport=openshmem", "--soak=200", *flags]
    result = run(command, **fabric)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"over openshmem, {puts} of 6 pairs by puts" in result.stdout
    assert main([*VERIFY[3:], "--ranks=1"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == result.stdout.splitlines()[-1]


FAILING = """
from mpi4py import MPI
from helpers import PAIR, join
buffer = join(MPI.COMM_WORLD, PAIR, "cpu", transport="openshmem")
if buffer.rank == 1:
    raise KeyError("on one rank")
MPI.COMM_WORLD.barrier()
"""


@pytest.mark.slow
@needs_mpi
@needs_openshmem
def test_an_exception_on_one_rank_ends_an_openshmem_job():
    result = run([*OSHRUN, "-n", "2", sys.executable, "-c", FAILING], **LOOPBACK_TCP)
    assert result.returncode != 0 and "KeyError: 'on one rank'" in result.stderr


@pytest.mark.slow
@needs_mpi
@needs_openshmem
def test_openshmem_says_how_to_start_it():
    result = run([*MPIRUN, "-n", "1", *VERIFY, "--transport=openshmem"])
    assert result.returncode == 1 and "oshrun --mca memory ^patcher" in result.stderr


def short_of_descriptors(group, device, seed):
    """However few are left on one rank, all ranks learn the cause at once, or it works."""
    join(group, PAIR, device).close()  # imports and compiles
    limits, worked = resource.getrlimit(resource.RLIMIT_NOFILE), []
    for spare in (0, 1, 2, 3, 4, 5, 12):
        gc.collect()
        with contextlib.ExitStack() as taken:
            if group.rank() == 1:
                resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
                taken.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
                files = []
                with contextlib.suppress(OSError):
                    while True:
                        files.append(taken.enter_context(open(os.devnull)))
                for file in files[:spare]:
                    file.close()
            try:
                with join(group, PAIR, device) as buffer:
                    assert_round_trip([buffer], batches(PAIR, np.random.default_rng(seed)))
                worked.append(spare)
            except ll_ep.Error as error:
                assert "raise `ulimit -n`" in str(error), (spare, error)
    assert 0 not in worked and 12 in worked


def test_running_out_of_file_descriptors(device, seed):
    check_ranks(2, short_of_descriptors, device, seed, timeout=60)


def too_large(group, device):
    sizes = {"num_experts": 64, "hidden": 32768, "top_k": 32, "max_tokens": 4096}
    options = {"dtype": torch.float32, "in_place": "expert", "device": device}
    if device == "cpu":
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
    message = r"cannot allocate a heap of \d+ MB on c.*lower max_tokens"
    for make in (
        lambda: ll_ep.Buffer(group, **sizes, **options),
        lambda: ll_ep.Buffer.local(2, **sizes, **options),
        lambda: ll_ep.Buffer.local(256, **sizes, **options),
    ):
        with pytest.raises(ll_ep.Error, match=message):
            make()


def test_a_heap_that_does_not_fit(device):
    check_ranks(2, too_large, device)
