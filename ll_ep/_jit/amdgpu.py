"""Compiles the kernels for an AMD GPU. It needs a clang with lld, but no GPU and no ROCm."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._errors import Error
from . import cache, dump
from .base import Program, compile_with

ARCHS = ("gfx942", "gfx950")
# The scalar cache ignores fences, so nothing that a peer writes may be loaded through it.
# A call would keep its arguments in scratch memory, and values hoisted out of loops spill there.
FLAGS = (
    "-x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -std=c++17 -O3 "
    "-fno-strict-aliasing -ffp-contract=off -mllvm -amdgpu-scalarize-global-loads=false "
    "-mllvm -amdgpu-early-inline-all=true -mllvm -amdgpu-function-calls=false "
    "-mllvm -sink-insts-to-avoid-spills"
)
# The lines of a listing that name a kernel, and that give its registers and memory.
_RESOURCES = re.compile(rb"^(?:\w*ll_ep\w+:|; (?:\w*Num\wgprs|ScratchSize|LDSByteSize):).*\n", re.M)
# The variables that rocshmem_hipmodule_init looks up in a module, to fill them in.
_ROCSHMEM_STATE = (
    "ROCSHMEM_CTX_DEFAULT",
    "ROCSHMEM_TEAM_WORLD",
    "ROCSHMEM_TEAM_SHARED",
    "_ZN8rocshmem8constmemE",
)
# A kernel spills what it holds in the registers of a function that it may call, even if it never
# does. So rocSHMEM's functions get only 24, and spill their own. LLVM counts them in pairs here.
_FEW_REGISTERS = "amdgpu-num-vgpr=12"


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def compiler() -> str:
    """ROCm's own comes first: only it is sure to read the bitcode of ROCm's libraries."""
    names = [f"{_rocm()}/llvm/bin/clang++", "amdclang++", "clang++-22"]
    if chosen := os.environ.get("HIP_CLANG_PATH"):
        names = [f"{chosen}/clang++"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise Error(
        f"the AMD kernels need one of {names}; install ROCm, or clang-22 and lld-22, or name the "
        "folder of a clang++ in HIP_CLANG_PATH"
    )


def rocshmem_bitcode(arch: str) -> Path:
    folder = Path(os.environ.get("ROCSHMEM_LIB_DIR") or _rocm() / "lib")
    if not (bitcode := folder / f"librocshmem_device_{arch}.bc").is_file():
        raise Error(
            f"{bitcode} is missing; set ROCSHMEM_LIB_DIR to the lib folder of the rocSHMEM that "
            "rocshmem4py was built with"
        )
    return bitcode


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise Error(f"{shlex.join(command)} failed:\n{error.stderr}") from error


def _prepare_rocshmem(bitcode: Path, program: Program, folder: Path) -> Path:
    """Cuts the bitcode down to what ll_ep calls: rocSHMEM's own kernels take minutes to compile.

    clang can do that too, but then hides the variables that rocSHMEM fills in.
    """
    opt = _output(compiler(), "-print-prog-name=opt").strip()
    if not shutil.which(opt):
        raise Error(f"rocSHMEM needs LLVM's opt beside {compiler()}; install ROCm, or llvm-22")
    header = (program.csrc / "transport/rocshmem.h").read_text("utf-8")
    called = re.findall(r"void (rocshmem_\w+)\(", header)
    attributes, prepared = folder / "attributes.csv", folder / "rocshmem.bc"
    attributes.write_text("".join(f"{name},{_FEW_REGISTERS}\n" for name in called))
    _output(
        opt,
        "-passes=internalize,globaldce,forceattrs",
        f"-internalize-public-api-list={','.join([*called, *_ROCSHMEM_STATE])}",
        f"-forceattrs-csv-path={attributes}",
        f"-o={prepared}",
        str(bitcode),
    )
    return prepared


def build(program: Program, arch: str, directory: Path | None = None) -> Path:
    if arch not in ARCHS:
        raise ValueError(f"arch={arch!r} is not supported; AMD's must be one of {list(ARCHS)}")
    config, flags = program.config("hip"), [*FLAGS.split(), f"--offload-arch={arch}"]
    inputs = [*flags, config, *program.sources()]
    bitcode = rocshmem_bitcode(arch) if program.library == "rocshmem" else None
    if bitcode:
        inputs += [hashlib.sha256(bitcode.read_bytes()).hexdigest(), _FEW_REGISTERS]

    def compile_(*extra: str) -> bytes:
        command = [compiler(), *flags, *extra]
        with tempfile.TemporaryDirectory() as folder:
            if bitcode:
                library = _prepare_rocshmem(bitcode, program, Path(folder))
                command += ["-Xclang", "-mlink-bitcode-file", "-Xclang", str(library)]
            return compile_with(command, program, config)

    def listings() -> dict[str, bytes]:
        assembly = compile_("-S")
        return {"kernels.s": assembly, "registers.txt": b"".join(_RESOURCES.findall(assembly))}

    dump.write(arch, config, listings)
    return cache.fetch(inputs, f".{arch}.hsaco", compile_, directory)
