"""A job whose ranks are started again when they die, as an operator's supervisor would do."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import poison_allocators
from processes import environment, start_forkserver


@dataclass
class Life:
    """One process's time as a rank. All ranks make a new group after each death."""

    rank: int
    size: int
    deaths: int  # in the job, before the next group
    folder: str

    def next_group(self):
        if dist.is_initialized():
            dist.destroy_process_group()
        store = f"file://{self.folder}/{self.deaths}"
        dist.init_process_group("gloo", store, rank=self.rank, world_size=self.size)
        self.deaths += 1
        return dist.group.WORLD


def held_resources():
    """The heaps and Unix sockets that this process has open, and the heaps that it maps.

    Gloo's sockets are of another kind, and close at times of their own.
    """
    gc.collect()
    unix = {f"socket:[{line.split()[6]}]" for line in _read("net/unix").splitlines()}
    files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    held = sum("memfd:ll_ep" in file or Path(file).name in unix for file in files)
    return held, _read("maps").count("memfd:ll_ep")


def _read(name):
    return Path("/proc/self", name).read_text()


def _live(worker, life, args, env, patience):
    gc.freeze()
    os.environ.update(env)
    faulthandler.dump_traceback_later(patience)
    torch.set_num_threads(1)
    poison_allocators()
    worker(life, *args)


def supervise(size, worker, *args, timeout=200):
    """Runs `worker(life, *args)` until it has returned on all ranks. Returns how many died."""
    start_forkserver()
    context = multiprocessing.get_context("forkserver")
    running, deaths, deadline = {}, 0, time.monotonic() + timeout

    def start(rank):
        life = Life(rank, size, deaths, folder)
        patience = max(deadline - time.monotonic() - 5, 1)
        process = context.Process(target=_live, args=(worker, life, args, environment(), patience))
        process.start()
        running[process.sentinel] = rank, process

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                start(rank)
            while running:
                ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
                assert ended, "the job hung"
                rank, process = running.pop(ended[0])
                process.join()
                assert process.exitcode in (0, -signal.SIGKILL), f"rank {rank} failed"
                if process.exitcode:
                    deaths += 1
                    start(rank)
        finally:
            for _, process in running.values():
                process.kill()
    return deaths
