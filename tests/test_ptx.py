"""NVIDIA's fences, read from the PTX. One GPU gives right results even if they are too weak."""

import re
import shutil

import ptx
import pytest
from helpers import PAIR

from ll_ep._abi.formats import FP8, PLAIN
from ll_ep._abi.layout import HeapLayout
from ll_ep._jit.base import CSRC, Program

pytest.importorskip("nvshmem", reason="the cuda extra is not installed")

from ll_ep._jit import nvrtc

EVERYTHING = HeapLayout(PAIR, has_put_peers=True, in_place=frozenset(["rank"]))
# Those of each file, from the top.
FENCES = {
    "kernels/dispatch_send.h": ["release"],
    "kernels/put.h": ["release"],
    "paths/mapped.h": ["release"],
    "paths/put.h": ["release"],
    "sync/arrivals.h": ["acquire"],
    "sync/credits.h": ["acquire"],
    "sync/failures.h": ["release", "release"],
    "sync/readers.h": ["sc", "acquire", "acquire"],
    "transport/copy.h": ["release", "acquire"],
}
FLAGS, DATA = ("flag load", "flag store", "flag update"), ("data load", "data store", "row store")


def compiled(layout, arch="sm_90", csrc=CSRC, formats=(PLAIN,)):
    program = Program(layout, csrc=csrc, formats=formats)
    options = [*nvrtc._OPTIONS, f"-arch={arch}", "-lineinfo"]
    return ptx.kernels_in(
        nvrtc._compile(program, program.config("cuda"), options).ptx.decode(), csrc
    )


def some(steps, kind, file):
    found = [step for step in steps if (step.kind, step.file) == (kind, file)]
    assert found, f"no {kind} from {file}"
    return found


def kinds(steps):
    return {step.kind for step in steps}


def assert_scopes(steps):
    for step in steps:
        if step.kind in FLAGS:
            assert ".sys." in step.opcode and step.opcode.endswith("64"), step
        # Such loads could still be under way when the credit returns, or could ignore a fence.
        assert not re.search(r"async|\.nc\b|^(tex|call|brx)", step.opcode), step


def assert_fences(steps, arch):
    sites = sorted({(step.file, step.line, step.opcode) for step in steps if step.kind == "fence"})
    has_halves = int(arch.removeprefix("sm_")) >= 90
    assert [(file, opcode) for file, _, opcode in sites] == [
        (file, f"fence.{kind if has_halves or kind == 'sc' else 'acq_rel'}.sys")
        for file in FENCES
        for kind in FENCES[file]
    ]


def assert_acquires(steps, file):
    """Poll, fence, barrier: only then may the block touch what the peer has handed over."""
    for fence in some(steps, "fence", file):
        assert kinds(fence.last("flag load", "barrier")) == {"flag load"}, fence
        assert "row store" not in kinds(fence.next("barrier", "row store")), fence


def assert_send(steps):
    assert_acquires(steps, "sync/credits.h")
    updates = some(steps, "flag update", "paths/mapped.h")
    signals = [step for step in updates if ".add." in step.opcode]
    assert signals
    for signal in signals:  # stores, barrier, fence, signal
        fences = signal.last("fence", "barrier", *DATA)
        assert {(step.kind, step.file) for step in fences} == {("fence", "paths/mapped.h")}
        assert all(kinds(fence.last("barrier", *DATA)) == {"barrier"} for fence in fences)


def assert_receive(steps):
    assert_acquires(steps, "sync/arrivals.h")
    credits = [
        step for step in some(steps, "flag update", "sync/arrivals.h") if ".add." in step.opcode
    ]
    assert credits
    assert all(kinds(credit.last("barrier", *DATA)) == {"barrier"} for credit in credits)


def assert_put(steps):
    for fence in some(steps, "fence", "transport/copy.h"):  # puts, barrier, fence, barrier, signals
        assert kinds(fence.last("barrier", *DATA)) == {"barrier"}
        assert kinds(fence.next("barrier", "flag store")) == {"barrier"}
    for fence in some(steps, "fence", "kernels/put.h"):
        assert kinds(fence.next("barrier", "flag store")) == {"flag store"}


def assert_collects(steps):
    for fence in some(steps, "fence", "paths/put.h"):  # confirm, fence, carry over
        assert {step.file for step in fence.last("fence", *FLAGS)} == {"transport/copy.h"}
        assert kinds(fence.next(*FLAGS)) == {"flag update"}


def assert_sound(kernels, arch="sm_90"):
    steps, has_puts = [step for each in kernels.values() for step in each], "combine_put" in kernels
    assert_scopes(steps)
    if has_puts:
        assert_fences(steps, arch)
    for name, steps in kernels.items():
        if "send" in name:
            assert_send(steps)
        if "receive" in name:
            assert_receive(steps)
        if "receive" in name and has_puts:
            assert_collects(steps)
        if name.endswith("_put"):
            assert_put(steps)


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_every_path(arch):
    assert_sound(compiled(EVERYTHING, arch, formats=(PLAIN, FP8)), arch)


def test_mapped_peers_alone():
    assert_sound(compiled(HeapLayout(PAIR)))


SIGNAL = "    add_to_flag(arrival_counter(heap, kind, me.index, epoch), arrival_word(share));\n"
WEAKENINGS = {
    "a fence for this GPU only": ("platform/cuda.h", "fence.release.sys", "fence.release.gpu"),
    "a flag for this GPU only": ("platform/cuda.h", "ld.relaxed.sys", "ld.relaxed.gpu"),
    "the wrong fence": ("sync/arrivals.h", "acquire_fence()", "release_fence()"),
    "no acquire": ("sync/credits.h", "acquire_fence()", ""),
    "a release too late": (
        "paths/mapped.h",
        f"    release_fence();\n{SIGNAL}",
        f"{SIGNAL}    release_fence();\n",
    ),
    "a signal without a barrier": ("sync/credits.h", "sync_block();", ""),
    "a credit without a barrier": ("sync/arrivals.h", "sync_block();", ""),
    "a put without a barrier": ("kernels/put.h", "sync_block();  // a fence", "// a fence"),
    "a load that ignores fences": ("platform/cuda_data.h", "ld.global.L1", "ld.global.nc.L1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WEAKENINGS)
def test_the_checks_notice(tmp_path, name):
    csrc, (file, old, new) = shutil.copytree(CSRC, tmp_path / "csrc"), WEAKENINGS[name]
    text = (csrc / file).read_text()
    assert old in text
    (csrc / file).write_text(text.replace(old, new))
    kernels = compiled(EVERYTHING, csrc=csrc)
    with pytest.raises(AssertionError):
        assert_sound(kernels)
