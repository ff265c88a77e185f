"""Runs a function as every rank of a job of real processes."""

import faulthandler
import gc
import importlib.util
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import poison_allocators

ROOT = Path(__file__).parents[2]
MPI_FLAGS = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
MPIRUN = ["mpirun", *MPI_FLAGS, "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
OSHRUN = ["oshrun", *MPIRUN[1:], "--mca", "memory", "^patcher"]
needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="no MPI"
)
DIED = "died"
# Seconds after which a rank counts as lost. Processes that share a GPU take turns, with other
# tests' too.
TIMEOUTS = {"cpu": 1, "cuda": 4}
TRANSPORTS = [
    ("cpu", "shm"),
    pytest.param("cuda", "ipc", marks=pytest.mark.gpu),
    pytest.param("cuda", "nvshmem", marks=pytest.mark.gpu),
]


def environment(**extra):
    folders = [ROOT, *sorted((ROOT / "tests").glob("[a-z]*/"))]
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        **extra,
    }


def run(command, timeout=150, **variables):
    command = list(map(str, command))
    env = environment(**variables)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _play(worker, rank, size, folder, env, args, patience, poisoned):
    gc.freeze()  # or each collection would visit, and so copy, all that was preloaded
    os.environ.update(env)
    faulthandler.dump_traceback_later(patience)  # shows where a rank hangs
    torch.set_num_threads(1)
    if poisoned:
        poison_allocators()
    result = Path(folder, str(rank)).open("wb")  # noqa: SIM115 (a worker may give up its rights)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        outcome = (worker(dist.group.WORLD, *args), None)
    except BaseException:
        outcome = (None, traceback.format_exc())
    result.write(pickle.dumps(outcome))
    result.close()


def start_forkserver():
    """It imports once what each rank would spend seconds on. Only its first start counts."""
    modules = ["torch._dynamo", "numpy", "pytest", "ll_ep"]
    # transformers may look for GPUs as it loads, after which a forked child could use none.
    if "transformers" in sys.modules and not torch.cuda.is_available():
        modules.append("transformers.models.mixtral.modeling_mixtral")
        modules.append("transformers.models.auto.modeling_auto")
    multiprocessing.set_forkserver_preload(modules)
    multiprocessing.forkserver.ensure_running()


def _call(function, args, env, output):
    os.environ.update(env)
    with open(output, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    function(*args)


def run_function(function, *args, timeout=150, **variables):
    """Like `run`, without the seconds that a new interpreter takes. All output is in `stdout`."""
    start_forkserver()
    with tempfile.NamedTemporaryFile("r") as output:
        arguments = (function, args, environment(**variables), output.name)
        process = multiprocessing.get_context("forkserver").Process(target=_call, args=arguments)
        process.start()
        try:
            process.join(timeout)
            assert not process.is_alive(), f"{function.__name__} hung:\n{output.read()}"
        finally:
            process.kill()
        return subprocess.CompletedProcess(function.__name__, process.exitcode, output.read(), "")


def run_ranks(size, worker, *args, timeout=120, poisoned=True, **variables):
    """Each rank's result of `worker(group, *args)`, or DIED if its process ended before."""
    start_forkserver()
    context = multiprocessing.get_context("forkserver")
    env, deadline = environment(**variables), time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, folder, env, args, timeout - 5, poisoned)
        ranks = [context.Process(target=_play, args=(worker, r, *shared)) for r in range(size)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        results = [Path(folder, str(rank)).read_bytes() for rank in range(size)]
    outcomes = [pickle.loads(result) if result else (DIED, None) for result in results]
    failures = [f"rank {rank}: {text}" for rank, (_, text) in enumerate(outcomes) if text]
    assert not failures, "\n".join(failures)
    assert not hung, f"ranks {hung} hung"
    return [result for result, _ in outcomes]


def check_ranks(size, worker, *args, **options):
    """For workers that assert by themselves: every one must reach its end."""
    assert DIED not in run_ranks(size, worker, *args, **options)
