"""Drives vLLM's, SGLang's and Megatron-Core's own code on the shim, and checks the results.

Usage: python tools/engines [--ranks N] [--wheels FOLDER] [vllm] [sglang] [megatron_core]
It covers what tools/servers cannot reach on an H100 with its small model. It needs the packages
msgspec, pyzmq and regex, which the engines import. Without a GPU it leaves out the low-latency
mode, whose classes use streams.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import in_megatron
import in_sglang
import in_vllm
import torch
import torch.distributed as dist
import trials
import wheels

from ll_ep._cli.shim import FOLDER

ENGINES = {engine.PACKAGE: engine for engine in (in_vllm, in_sglang, in_megatron)}


def play(rank: int, ranks: int, store: str, name: str, wheel: Path) -> None:
    sys.path.insert(0, str(FOLDER))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if trials.has_gpu():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    engine = wheels.Engine(wheel, ENGINES[name].REAL, ENGINES[name].GIVEN)
    ENGINES[name].run()
    if rank == 0:
        print("  unmodified:", *sorted(engine.loaded), sep="\n    ")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=" or ".join(ENGINES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--wheels", type=Path, default=Path("build/engines"), metavar="FOLDER")
    args = parser.parse_args()
    if args.ranks < 2 or set(args.engines) - set(ENGINES):
        parser.error(f"it needs two ranks or more, and engines among {list(ENGINES)}")
    for name in args.engines:
        wheel = wheels.fetch(name, ENGINES[name].VERSION, args.wheels)
        print(f"{wheel.name}, {args.ranks} ranks", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            job = (args.ranks, f"{folder}/store", name, wheel)
            torch.multiprocessing.start_processes(play, job, args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
