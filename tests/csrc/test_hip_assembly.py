"""The code objects for AMD's GPUs, disassembled."""

import re
import shutil
import subprocess

import amd
import pytest

from ll_ep._abi import structs
from ll_ep._cli import main
from ll_ep._jit import amdgpu

pytestmark = [
    amd.needs_tools,
    pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="llvm-22 is not installed"),
]
MAPPED = [*structs.KERNELS, *structs.FP8_KERNELS]
KERNELS = [*MAPPED, *structs.PUT_KERNELS]
MOVERS = re.compile("(?!.*totals).*(send|receive|whole)")
WRITE_BACK, INVALIDATE = "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def kernels_in(path):
    text = re.sub(r" *//.*", "", output("llvm-objdump-22", "-d", "--no-leading-addr", path))
    return dict(re.findall(r"^<ll_ep_(\w+)>:\n(.*?)(?=^<|\Z)", text, re.DOTALL | re.MULTILINE))


def accesses(code):
    """In the order of the listing, with the barriers and the waits for them."""
    kinds = r"(?:global|flat|buffer)_\w+.*|s_barrier|s_waitcnt.* vmcnt\(0\)"
    return "\n".join(re.findall(rf"^\t({kinds})", code, re.MULTILINE)) + "\n"


def assert_sound(path, names):
    kernels = kernels_in(path)
    assert sorted(kernels) == sorted(names)
    notes = output("llvm-readelf-22", "--notes", path)
    assert re.findall(r"private_segment_fixed_size: (\d+)", notes) == ["0"] * len(names)
    assert re.findall(r"wavefront_size: (\d+)", notes) == ["64"] * len(names)
    for name in filter(MOVERS.match, names):
        code, wide = accesses(kernels[name]), "dwordx2" if "receive_few" in name else "dwordx4"
        assert f"global_store_{wide}" in code, name
        assert f"global_load_{'dwordx2' if name == 'combine_receive_fp8' else wide}" in code, name
        if "receive" not in name:  # a send's only other release comes before a store
            signals = re.findall(rf"{WRITE_BACK}\n(.*\n)?global_atomic_add_x2 .* sc1\n", code)
            assert signals and set(signals) == {"s_waitcnt vmcnt(0)\n"}, name
        if (
            "send" not in name
        ):  # after the poll, and complete before the barrier that lets others read
            assert re.search(rf"global_load.* sc0 sc1\n(?s:.*){INVALIDATE}\n", code), name
        assert not re.search(r"^(global|flat|buffer)_.*\ns_barrier", code, re.MULTILINE), name
    assert "v_cvt_pk_fp8_f32" in kernels["dispatch_send"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("gfx942", []),
        ("gfx942", ["--route=relay", "--ranks-per-node=4"]),
        ("gfx950", ["--on-timeout=mask", "--in-place", "rank", "--replicas=2"]),
    ],
)
def test_every_kernel_variant(arch, options, tmp_path, monkeypatch, capsys):
    bitcode, source = tmp_path / f"librocshmem_device_{arch}.bc", amd.HERE / "rocshmem_device.h"
    flags = [*amdgpu.FLAGS.split(), f"--offload-arch={arch}", "-fgpu-rdc", "-emit-llvm", "-c"]
    output(amd.CLANG, *flags, source, "-o", bitcode)
    monkeypatch.setenv("ROCSHMEM_LIB_DIR", str(tmp_path))
    shape = ["--model=deepseek-v3", "--ranks=8", *options]
    assert main(["build", "--arch", arch, *shape]) == 0  # into the cache, as cases share programs
    mapped, copies, linked = re.findall(rf"\S+\.{arch}\.hsaco", capsys.readouterr().out)
    whole = [] if "--on-timeout=mask" in options else structs.WHOLE_KERNELS
    assert_sound(mapped, [*MAPPED, *whole])
    with_puts = [*KERNELS, *(structs.RELAY_KERNELS if "--route=relay" in options else [])]
    assert_sound(copies, with_puts)
    assert_sound(linked, with_puts)
    assert "ROCSHMEM_CTX_DEFAULT" in output("llvm-readelf-22", "--dyn-syms", linked)
    assert f"amdhsa--{arch}" in output("llvm-readelf-22", "--notes", linked)


def test_refusals_name_the_fix(capsys, monkeypatch, tmp_path):
    assert main(["build", "--arch=gfx90a"]) == 2
    monkeypatch.setenv("HIP_CLANG_PATH", str(tmp_path))
    assert main(["build", "--arch=gfx942", "--out", str(tmp_path)]) == 1
    errors = capsys.readouterr().err
    assert "['gfx942', 'gfx950']" in errors and "clang-22 and lld-22" in errors
