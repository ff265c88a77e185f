"""The code objects for AMD's GPUs, disassembled."""

import re
import subprocess

import amd
import pytest
from amd.rocshmem import install_bitcode

from ll_ep import Error
from ll_ep._abi import structs
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import ALL_MAPPED, DIRECT, relayed
from ll_ep._cli import main
from ll_ep._devices import fp8_on
from ll_ep._jit import Program, amdgpu

pytestmark = [pytest.mark.amd, amd.needs_tools]
DEEPSEEK = Shape(world_size=8, num_experts=256, hidden=7168, top_k=8, max_tokens=128)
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
    assert [name for name, code in kernels.items() if "scratch_" in code] == []
    # A kernel that may call rocSHMEM reserves a stack for it.
    stacks = re.findall(r"private_segment_fixed_size: (\d+)", notes)
    assert [size != "0" for size in stacks] == ["s_swappc" in code for code in kernels.values()]
    assert re.findall(r"wavefront_size: (\d+)", notes) == ["64"] * len(names)  # and no others
    for name in filter(MOVERS.match, names):
        code = accesses(kernels[name])
        stores = 2 if re.search("receive_few|_small|send_sums_block12", name) else 4
        loads = (
            2
            if re.search("receive(_few|.*_fp8|_sums_block12)|(receive|whole).*_small", name)
            else 4
        )
        assert f"global_store_dwordx{stores}" in code, name
        assert f"global_load_dwordx{loads}" in code, name
        if "receive" not in name:  # a send's only other release comes before a store
            signals = re.findall(rf"{WRITE_BACK}\n(.*\n)?global_atomic_add_x2 .* sc1\n", code)
            assert signals and set(signals) == {"s_waitcnt vmcnt(0)\n"}, name
        if (
            "send" not in name
        ):  # after the poll, and complete before the barrier that lets others read
            assert re.search(rf"global_load.* sc0 sc1\n(?s:.*){INVALIDATE}\n", code), name
        assert not re.search(r"^(global|flat|buffer)_.*\ns_barrier", code, re.MULTILINE), name
    assert "v_cvt_pk_fp8_f32" in kernels["dispatch_send"]


def case(arch, topology, puts, *features, usual=False):
    layout = HeapLayout(DEEPSEEK, topology, *features, fp8=fp8_on(arch))
    route = "relays" if topology.relays else "direct" if topology.has_put_peers else "mapped"
    marks = [] if usual else [pytest.mark.exhaustive]
    return pytest.param(arch, Program(layout, puts), marks=marks, id=f"{arch}-{route}-{puts}")


MASKING_AND_MORE = (True, frozenset(["rank"]), 2)  # with rows in place, and replicas


@pytest.mark.parametrize(
    ("arch", "program"),
    [
        case("gfx942", ALL_MAPPED, "copy", usual=True),
        case("gfx942", DIRECT, "copy"),
        case("gfx942", DIRECT, "rocshmem", usual=True),
        case("gfx942", relayed(4), "copy"),
        case("gfx942", relayed(4), "rocshmem"),
        case("gfx950", ALL_MAPPED, "copy", *MASKING_AND_MORE),
        case("gfx950", DIRECT, "copy", *MASKING_AND_MORE),
        case("gfx950", DIRECT, "rocshmem", *MASKING_AND_MORE),
        case("gfx950", relayed(4), "rocshmem", usual=True),
    ],
)
def test_every_kernel_of_a_large_shape(arch, program, tmp_path, monkeypatch):
    install_bitcode(tmp_path, arch)
    monkeypatch.setenv("ROCSHMEM_LIB_DIR", str(tmp_path))
    path, layout = amdgpu.build(program, arch), program.layout
    names = [*structs.KERNELS, *structs.FP8_KERNELS]
    names += structs.WHOLE_KERNELS if layout.has_whole_calls else []
    names += structs.SMALL_KERNELS if layout.has_small_calls else []
    names += structs.PUT_KERNELS if layout.topology.has_put_peers else []
    names += structs.RELAY_KERNELS if layout.topology.relays else []
    assert_sound(path, names)
    assert f"amdhsa--{arch}" in output("llvm-readelf-22", "--notes", path)


@pytest.mark.exhaustive
def test_the_build_command_links_rocshmem(tmp_path, monkeypatch, capsys):
    install_bitcode(tmp_path, "gfx942")
    monkeypatch.setenv("ROCSHMEM_LIB_DIR", str(tmp_path))
    assert main(["build", "--arch=gfx942", "--model=deepseek-v3", "--ranks=8"]) == 0
    (linked,) = re.findall(r"(\S+)  rocSHMEM puts", capsys.readouterr().out)
    assert "ROCSHMEM_CTX_DEFAULT" in output("llvm-readelf-22", "--dyn-syms", linked)


def test_bitcode_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    (tmp_path / "librocshmem_device_gfx942.bc").write_text("not bitcode")
    monkeypatch.setenv("ROCSHMEM_LIB_DIR", str(tmp_path))
    with pytest.raises(Error, match=r"opt .*librocshmem_device_gfx942.bc failed"):
        amdgpu.build(Program(HeapLayout(DEEPSEEK, DIRECT), "rocshmem"), "gfx942")


def test_refusals_name_the_fix(capsys, monkeypatch, tmp_path):
    assert main(["build", "--arch=gfx90a"]) == 2
    monkeypatch.setenv("HIP_CLANG_PATH", str(tmp_path))
    assert main(["build", "--arch=gfx942", "--out", str(tmp_path)]) == 1
    errors = capsys.readouterr().err
    assert "['gfx942', 'gfx950']" in errors and "clang-22 and lld-22" in errors
