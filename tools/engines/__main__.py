"""Drives the own code of DeepEP's callers on ll_ep, and checks the results.

Usage: python tools/engines [--ranks N] [--wheels FOLDER] [CALLER[==VERSION] ...]
vLLM and SGLang are patched by the plug-ins, and the others get the shim. It covers what
tools/servers cannot reach on an H100 with its small model. Without a GPU it takes a small shape,
and leaves out what needs streams or graphs. Its status is 3 if a package cannot be downloaded.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import in_deepspeed
import in_lmdeploy
import in_megatron
import in_sglang
import in_vllm
import torch
import torch.distributed as dist
import trials
import wheels

from ll_ep._cli.shim import FOLDER
from ll_ep._engines import ENGINES

CALLERS = {
    caller.PACKAGE: caller
    for caller in (in_vllm, in_sglang, in_megatron, in_deepspeed, in_lmdeploy)
}


def play(rank: int, ranks: int, store: str, name: str, wheel: Path) -> None:
    if name not in ENGINES:
        sys.path.insert(0, str(FOLDER))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if trials.has_gpu():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    package = wheels.Package(wheel, CALLERS[name])
    CALLERS[name].run()
    if rank == 0:
        print(f"  {len(package.loaded)} of its modules ran unmodified", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("callers", nargs="*", default=list(CALLERS), help=" or ".join(CALLERS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--wheels", type=Path, default=Path("build/engines"), metavar="FOLDER")
    args = parser.parse_args()
    chosen = [caller.partition("==")[::2] for caller in args.callers]
    if args.ranks < 2 or dict(chosen).keys() - CALLERS.keys():
        parser.error(f"it needs two ranks or more, and callers among {list(CALLERS)}")
    for name, given in chosen:
        wheels.provide(getattr(CALLERS[name], "IMPORTS", {}), args.wheels)
        for version in [given] if given else CALLERS[name].VERSIONS:
            wheel = wheels.fetch(name, version, args.wheels)
            print(f"{name} {version}, {args.ranks} ranks", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                os.environ["LL_EP_METRICS_DIR"] = folder
                job = (args.ranks, f"{folder}/store", name, wheel)
                torch.multiprocessing.start_processes(play, job, args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
