"""Say what this machine can run and why not the rest, or how a job's ranks are connected."""

import functools
import importlib.util
import platform
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from .. import _engines, _jit
from .._abi.shape import Shape
from .._buffer import Buffer
from .._devices import arch_of
from .._engines.rehearsal import rehearse
from .._errors import Error
from .._jit import amdgpu, cache, cpu
from .._testing import checks
from .._transports import Site, gpus, networks, nvshmem, nvshmem_settings, openshmem, rocshmem
from .._version import __version__
from . import cluster, job, options, shim
from .output import say
from .workload import Workload

_AMD = """\
The AMD back end is compiled, but has never run on hardware. With an MI300 or MI350, verify it:
  ll-ep verify --ranks 8 --quant none fp8 mxfp8 --soak 10000"""


def add_options(command: ArgumentParser) -> None:
    group = command.add_argument_group("under torchrun or mpirun, where it reports on the job")
    options.add_device(group)
    options.add_transport(group)


def _round_trip(device: str, transport: str) -> str:
    sizes = {"num_experts": 4, "hidden": 256, "top_k": 2, "max_tokens": 4}
    tokens = Workload(Shape(1, **sizes), None, 0).tokens(4)  # type: ignore[arg-type]
    with Buffer(**sizes, device=device, transport=transport) as buffer:  # type: ignore[arg-type]
        _, faults = checks.checked_round_trip(
            [buffer], [tokens], checks.Recipe("fp8"), checks.distinct
        )
    if faults:
        raise Error(faults[0])
    return "a round trip on one rank is exact"


def _cache() -> str:
    cache.prepare(cache.default_directory())
    return str(cache.default_directory())


def _openshmem() -> str:
    openshmem.library()
    return f"installed; try `{openshmem.LAUNCH} ll-ep verify --transport openshmem`"


def _gpus(platform: str) -> str:
    vendor, build = ("AMD", "ROCm") if platform == "hip" else ("NVIDIA", "CUDA")
    if not getattr(torch.version, platform):
        raise Error(f"this PyTorch is not built for {vendor}'s GPUs; they need a {build} build")
    if not torch.cuda.is_available():
        raise Error("PyTorch sees no GPU; check the driver and CUDA_VISIBLE_DEVICES")
    return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))


def _nvrtc() -> str:
    _jit.require_cuda()
    from .._jit import nvrtc

    return f"NVRTC {nvrtc.version()}"


def _ipc(platform: str) -> str:
    _gpus(platform)
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    sites = [Site.here(device) for device in devices]
    for device in devices:
        if gap := gpus.unreachable_peer(device, device.index, sites):
            raise Error(f"with one rank on each GPU, {gap}")
    return _round_trip("cuda", "ipc")


def _nvshmem() -> str:
    nvshmem.bindings()
    from .._jit import nvidia_files

    for library in ("cudart", "cccl"):
        nvidia_files.headers(library)
    _, archive, version = nvidia_files.nvshmem()
    _gpus("cuda")
    return f"{version} in {archive.parent}; try `ll-ep verify --transport nvshmem`"


def _rocshmem() -> str:
    rocshmem.bindings()
    _gpus("hip")
    bitcode = amdgpu.rocshmem_bitcode(arch_of(torch.device("cuda", 0)))
    return f"installed in {bitcode.parent}; try `ll-ep verify --transport rocshmem`"


def _network() -> str:
    if problem := nvshmem_settings.network_problem(network := networks.find()):
        raise Error(f"{problem}, so GPU jobs cannot span hosts")
    return network.describe()


def _mpi() -> str:
    if not importlib.util.find_spec("mpi4py"):
        raise Error("mpi4py is missing; pip install '.[mpi]' in a checkout")
    if not (launcher := shutil.which("mpirun")):
        raise Error("mpirun is missing; install an MPI (apt-get install openmpi-bin)")
    return f"mpi4py and {launcher}"


def _engine(engine: _engines.Engine) -> str:
    gaps = rehearse(engine).items()
    limits = [f". Not with {feature}, as it lacks {', '.join(parts)}" for feature, parts in gaps]
    return f"{engine.version()}; LL_EP=1 makes it use ll_ep{''.join(limits)}"


def _deep_ep() -> str:
    """Which one a program gets outside the engines, or in them without LL_EP=1."""
    spec = importlib.util.find_spec("deep_ep")
    if spec is None:
        raise Error("there is none to import; PYTHONPATH=$(ll-ep shim) provides ll_ep's")
    is_ours = Path(spec.origin or "").is_relative_to(shim.FOLDER.parent)
    return "ll_ep's shim" if is_ours else f"DeepEP itself, from {spec.origin}"


Probes = dict[str, Callable[[], str]]
_CPU: Probes = {
    "kernel cache": _cache,
    "C++ compiler": lambda: " ".join(cpu.compiler()),
    "cpu, local": lambda: _round_trip("cpu", "local"),
    "cpu, shm": lambda: _round_trip("cpu", "shm"),
    "cpu, openshmem": _openshmem,
}
_CUDA: Probes = {
    "NVIDIA GPU": lambda: _gpus("cuda"),
    "NVIDIA compiler": _nvrtc,
    "cuda, local": lambda: _gpus("cuda") and _round_trip("cuda", "local"),
    "cuda, ipc": lambda: _ipc("cuda"),
    "cuda, nvshmem": _nvshmem,
}
_HIP: Probes = {
    "AMD GPU": lambda: _gpus("hip"),
    "AMD compiler": amdgpu.compiler,
    "hip, local": lambda: _gpus("hip") and _round_trip("cuda", "local"),
    "hip, ipc": lambda: _ipc("hip"),
    "hip, rocshmem": _rocshmem,
}
_SURROUNDINGS: Probes = {
    "network": _network,
    "MPI": _mpi,
    **{engine.title: functools.partial(_engine, engine) for engine in _engines.ENGINES.values()},
    "deep_ep": _deep_ep,
}


def run(args: Namespace) -> int:
    if ranks := job.launched_ranks():
        return job.run(cluster.report, args, ranks, in_process=False)
    say(f"ll_ep {__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}")
    working = set()
    for name, probe in (_CPU | (_HIP if torch.version.hip else _CUDA) | _SURROUNDINGS).items():
        try:
            say(f"yes  {name:<15} {probe()}")
            working.add(name)
        except (RuntimeError, ValueError, OSError) as error:
            say(f"no   {name:<15} {error}")
    if torch.version.hip:
        say("", *_AMD.splitlines())
    return 0 if working & {"cpu, local", "cuda, local", "hip, local"} else 1
