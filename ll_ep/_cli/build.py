"""Compile the kernels for a shape ahead of time. It needs no GPU."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .._memory.layout import LAYOUTS, Layout
from .._runtimes import Program, cache, cpu
from . import options
from .workload import Workload


def add_options(command: ArgumentParser) -> None:
    options.add_shape(command)
    command.add_argument(
        "--arch", required=True, nargs="+", action="extend", help="such as sm_90, or cpu"
    )
    command.add_argument("--ranks", type=options.positive, default=8, metavar="N")
    command.add_argument("--on-timeout", choices=["raise", "mask"], default="raise")
    command.add_argument("--in-place", choices=LAYOUTS, nargs="+", default=[], metavar="LAYOUT")
    command.add_argument(
        "--replicas", type=options.natural, default=0, metavar="N", help="the expert map's width"
    )
    command.add_argument(
        "--out", type=Path, metavar="DIR", help="a folder for LL_EP_CACHE (default: the cache)"
    )


def run(args: Namespace) -> int:
    shape, masking = Workload.from_args(args, args.ranks).shape, args.on_timeout == "mask"
    mapped, staged = (
        Layout(shape, staged, masking, frozenset(args.in_place), args.replicas)
        for staged in (False, True)
    )
    programs = {"mapped peers": Program(mapped)}
    if shape.world_size > 1:
        programs["puts as copies"] = Program(staged)
        programs["NVSHMEM puts"] = Program(staged, "nvshmem")
        programs["OpenSHMEM puts"] = Program(staged, "openshmem")
    for arch in args.arch:
        for purpose, program in programs.items():
            if arch != "cpu" and program.library != "openshmem":
                from .._runtimes import nvrtc

                print(f"{nvrtc.build(program, arch, args.out)}  {purpose}", flush=True)
            elif arch == "cpu" and program.library != "nvshmem":
                print(f"{cpu.build(program, args.out)}  {purpose}", flush=True)
    if args.out:
        print(f"to use them, set LL_EP_CACHE={args.out.absolute()}")
    else:
        print(f"they are in the cache, {cache.default_directory()}")
    return 0
