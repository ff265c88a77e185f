"""Compile the kernels for a shape ahead of time. It needs no GPU."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from .._abi.constants import LAYOUTS
from .._abi.layout import HeapLayout
from .._abi.topology import ALL_MAPPED
from .._comm.settings import Settings
from .._comm.topology import predicted_topology
from .._devices import fp8_on
from .._errors import Error
from .._jit import Program, amdgpu, cache, cpu
from .._transports import ibgda
from . import options
from .output import announce, for_shell, say
from .workload import Workload


def add_options(command: ArgumentParser) -> None:
    options.add_shape(command)
    command.add_argument(
        "--arch", required=True, nargs="+", action="extend", help="such as sm_90, gfx942 or cpu"
    )
    command.add_argument("--ranks", type=options.positive, default=8, metavar="N")
    options.add_nodes(command)
    command.add_argument("--on-timeout", choices=["raise", "mask"], default="raise")
    command.add_argument("--in-place", choices=LAYOUTS, nargs="+", default=[], metavar="LAYOUT")
    command.add_argument(
        "--replicas", type=options.natural, default=0, metavar="N", help="the expert map's width"
    )
    command.add_argument(
        "--gradients", action="store_true", help="add the kernels that return weights' gradients"
    )
    command.add_argument(
        "--out", type=Path, metavar="DIR", help="a folder for LL_EP_CACHE (default: the cache)"
    )


def _programs(args: Namespace, arch: str) -> Iterator[tuple[str, Program]]:
    shape, masking = Workload.from_args(args, args.ranks).shape, args.on_timeout == "mask"
    features = (masking, frozenset(args.in_place), args.replicas)
    if args.route == "relay" and not args.ranks_per_node:
        raise ValueError("the kernels of --route relay depend on the nodes; add --ranks-per-node")
    nodes = {name: getattr(args, name) for name in ("on_timeout", "ranks_per_node", "route")}
    topology = predicted_topology(Settings(shape, device="cpu", **nodes), staging=True)
    yield "mapped peers", Program(HeapLayout(shape, ALL_MAPPED, *features, fp8=fp8_on(arch)))
    if not topology.has_put_peers:
        return
    with_puts = HeapLayout(shape, topology, *features, fp8=fp8_on(arch))
    yield "puts as copies", Program(with_puts)
    library = "OpenSHMEM" if arch == "cpu" else "rocSHMEM" if arch in amdgpu.ARCHS else "NVSHMEM"
    if library == "rocSHMEM":
        try:
            amdgpu.rocshmem_bitcode(arch)
        except Error as error:
            announce(f"rocSHMEM puts are left out: {error}")
            return
    yield f"{library} puts", Program(with_puts, library.lower())
    if library == "NVSHMEM":
        from .._jit import nvidia_files  # needs the cuda extra

        if ibgda.is_known(nvidia_files.nvshmem().version):
            yield "IBGDA puts", Program(with_puts, "ibgda")


def _build(program: Program, arch: str, directory: Path | None) -> Path:
    if arch == "cpu":
        return cpu.build(program, directory)
    if arch.startswith("gfx"):
        return amdgpu.build(program, arch, directory)
    from .._jit import nvrtc  # needs the cuda extra

    if program.library == "ibgda":
        nvrtc.build_ibgda_setup(arch, directory)
    return nvrtc.build(program, arch, directory)


def run(args: Namespace) -> int:
    if args.route == "auto" and not args.ranks_per_node:
        announce("between nodes these serve only the direct route; for relays add --ranks-per-node")
    for arch in args.arch:
        for purpose, program in _programs(args, arch):
            say(f"{_build(program, arch, args.out)}  {purpose}")
            if args.gradients:
                narrow = Program(program.layout.for_weights(), program.puts)
                say(f"{_build(narrow, arch, args.out)}  {purpose}, gradients")
    if args.out:
        say(f"to use them, set LL_EP_CACHE={for_shell(args.out.absolute())}")
    else:
        say(f"they are in the cache, {cache.default_directory()}")
    return 0
