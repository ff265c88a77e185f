"""NVIDIA's fences, read from the PTX. One GPU gives right results even if they are too weak."""

import re
import shutil

import ptx
import pytest
from helpers import PAIR, SMALL

from ll_ep._abi.formats import FP8, PLAIN
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.topology import DIRECT, relayed
from ll_ep._jit.base import CSRC, Program

pytest.importorskip("nvshmem", reason="the cuda extra is not installed")

from ll_ep._jit import nvrtc

WITH_PUTS = HeapLayout(SMALL, DIRECT, in_place=frozenset(["rank"]))
RELAYED = HeapLayout(SMALL, relayed(2))
MAPPED = HeapLayout(PAIR)
# Those of each file, from the top.
FENCES = {
    "kernels/combine_homes.h": ["acquire"],
    "kernels/combine_post.h": ["release"],
    "kernels/dispatch_fetch.h": ["acquire"],
    "kernels/dispatch_relay.h": ["release"],
    "kernels/dispatch_send.h": ["release"],
    "kernels/post.h": ["release"],
    "paths/mapped.h": ["release"],
    "paths/put.h": ["acquire", "release"],
    "rows/polled.h": ["release", "acquire"],
    "sync/arrivals.h": ["sc", "acquire"],
    "sync/credits.h": ["acquire", "release.gpu"],
    "sync/failures.h": ["release", "release", "acquire", "release"],
    "sync/joining.h": ["acquire", "release"],
    "sync/landing.h": ["acquire", "acquire", "acquire", "release.gpu"],
    "sync/late_rows.h": ["sc"],
    "sync/overlap.h": ["acquire"],
    "sync/passes.h": ["release.gpu", "acquire"],
    "sync/probes.h": ["release", "release", "acquire", "release", "acquire"],
    "sync/readers.h": ["sc", "acquire", "acquire"],
    "sync/small_calls.h": ["release.gpu"],
    "transport/copy.h": ["release"],
}
FLAGS = ("flag load", "flag store", "flag update")
STORES = ("data store", "row store", "polled store")
DATA = ("data load", "polled load", *STORES)


def compiled(layout, arch="sm_90", csrc=CSRC, formats=(PLAIN,), only=None):
    """`only` gives each layout the kernels to keep. The rest are cut from `csrc`, a copy."""
    if only:
        others = rf"^(\w*(HALF|KERNEL|SEND))\((?!({'|'.join(only[layout])}),).*"
        source = re.sub(others, "", (CSRC / "kernels.cpp").read_text(), flags=re.MULTILINE)
        (csrc / "kernels.cpp").write_text(source)
    program = Program(layout, csrc=csrc, formats=formats)
    # For a virtual architecture NVRTC stops at the PTX, which is all that is read.
    options = [*nvrtc._OPTIONS, f"-arch={arch.replace('sm', 'compute')}", "-lineinfo"]
    options.append("-DRARE=DEVICE")  # so that each kernel is one graph
    kernels = ptx.kernels_in(
        nvrtc._compile(csrc / "kernels.cpp", program.config("cuda"), options).ptx.decode(), csrc
    )
    excuse_the_outbox(kernels, csrc)
    return kernels


def excuse_the_outbox(kernels, csrc):
    """The thread that has acquired a credit describes its combine at once, in this rank's own heap.
    Those stores are as wide as a row's, but need no barrier before them."""
    file = "kernels/combine_send.h"
    lines = enumerate((csrc / file).read_text().splitlines(), 1)
    (line,) = (number for number, text in lines if "describe_combine(" in text)
    for steps in kernels.values():
        for step in steps:
            if (step.kind, step.file, step.line) == ("row store", file, line):
                step.kind = "data store"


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
        assert ".sys." in step.opcode or "polled" not in step.kind, step
        # Such loads could still be under way when the credit returns, or could ignore a fence.
        assert not re.search(r"async(?!\.bulk\.prefetch)|\.nc\b|^(tex|call|brx)", step.opcode), step


def assert_fences(steps, arch):
    sites = sorted({(step.file, step.line, step.opcode) for step in steps if step.kind == "fence"})
    has_halves = int(arch.removeprefix("sm_")) >= 90
    wanted = [(file, *f"{kind}.sys".split(".")[:2]) for file in FENCES for kind in FENCES[file]]
    assert [(file, opcode) for file, _, opcode in sites] == [
        (file, f"fence.{kind if has_halves or kind == 'sc' else 'acq_rel'}.{scope}")
        for file, kind, scope in wanted
    ]


def assert_acquires(steps, file):
    """Poll, fence, barrier: only then may the block touch what the peer has handed over."""
    for fence in some(steps, "fence", file):
        if fence.opcode.endswith(".gpu"):
            continue
        assert kinds(fence.last("flag load", "barrier")) == {"flag load"}, fence
        rows = {"row store", "polled store"}
        assert not rows & kinds(fence.next("barrier", *rows)), fence


def assert_send(steps):
    assert_acquires(steps, "sync/credits.h")
    updates = some(steps, "flag update", "paths/mapped.h")
    signals = [step for step in updates if ".add." in step.opcode]
    first_line = min(signal.line for signal in signals)  # the other is for polled calls
    for signal in (each for each in signals if each.line == first_line):
        # Stores, barrier, fence, signal.
        fences = signal.last("fence", "barrier", *DATA)
        assert fences == set(some(fences, "fence", "paths/mapped.h"))
        assert all(kinds(fence.last("barrier", *DATA)) == {"barrier"} for fence in fences)


def assert_own_arrival(steps):
    """The same for a receive in the same kernel, with a fence for this GPU."""
    fences = [f for f in some(steps, "fence", "sync/credits.h") if f.opcode.endswith(".gpu")]
    assert fences
    for fence in fences:
        assert kinds(fence.last("barrier", *DATA)) == {"barrier"}
        assert kinds(fence.next("barrier", "flag update", *DATA)) == {"flag update"}


def assert_receive(steps):
    assert_acquires(steps, "sync/arrivals.h")
    for fence in (s for s in steps if (s.file, s.opcode) == ("sync/arrivals.h", "fence.sc.sys")):
        assert kinds(fence.last(*FLAGS)) == {"flag update"}  # the doubt
        assert kinds(fence.next(*FLAGS)) == {"flag load"}  # another look
    credits = [
        step for step in some(steps, "flag update", "sync/arrivals.h") if ".add." in step.opcode
    ]
    assert credits
    assert all(kinds(credit.last("barrier", *DATA)) == {"barrier"} for credit in credits)


def assert_escapes(steps):
    """True words, the wave's barrier, a fence, escapes. And on the other side a fence between."""
    fences = some(steps, "fence", "rows/polled.h")
    for fence in fences:
        if fence.line == min(each.line for each in fences):
            assert kinds(fence.last("wave barrier", "polled store")) == {"wave barrier"}
        else:
            assert "polled load" in kinds(fence.last(*DATA)) & kinds(fence.next(*DATA))
    for fence in some(steps, "fence", "sync/small_calls.h"):  # before the credit
        assert "flag update" not in {
            step.kind
            for step in fence.next("barrier", "flag update")
            if step.file == "sync/arrivals.h"
        }


def assert_publishes(steps, file):
    """Whatever the block has stored or acquired, a barrier, a fence, and then the word."""
    fences = [step for step in some(steps, "fence", file) if step.opcode.endswith(".gpu")]
    assert fences
    for fence in fences:
        for step in fence.last("barrier", "fence", *STORES):
            assert step.kind not in STORES and (step.kind, step.file) != ("fence", file), fence
        assert kinds(fence.next("barrier", *FLAGS)) <= {"flag store", "flag update"}


def assert_post(steps):
    """A pass is published and acquired. Then come copies, a barrier, a fence and the signal."""
    assert_publishes(steps, "sync/passes.h")
    for fence in some(steps, "fence", "sync/passes.h"):
        if fence.opcode.endswith(".sys"):
            assert kinds(fence.next("barrier", "flag load", *DATA)) == {"barrier"}
    for fence in [
        *some(steps, "fence", "transport/copy.h"),
        *some(steps, "fence", "kernels/post.h"),
    ]:
        assert not kinds(fence.last("barrier", "wave barrier", *STORES)) & set(STORES)
        assert kinds(fence.next("barrier", "flag store", *STORES)) == {"flag store"}
    for fence in (s for s in steps if (s.kind, s.file) == ("fence", "kernels/combine_post.h")):
        assert kinds(fence.next("barrier", "flag store")) == {"barrier"}


def assert_lands(steps):
    assert_acquires(steps, "sync/landing.h")
    assert_publishes(steps, "sync/landing.h")


def assert_fetches(steps):
    """Poll, fence, barrier: only then may a relay's heap be read."""
    assert_acquires(steps, "kernels/dispatch_fetch.h")
    for fence in some(steps, "fence", "kernels/dispatch_fetch.h"):
        assert not kinds(fence.next("barrier", *STORES)) & set(STORES)


def assert_forwards(steps):
    """The same, and then a barrier, a fence and the signal."""
    assert_fetches(steps)
    for signal in some(steps, "flag store", "kernels/dispatch_relay.h"):
        assert kinds(signal.last("fence", "barrier")) == {"fence"}


def assert_joins(steps):
    """A barrier lies between the acquire and the block's rows. A proposal follows a release."""
    for fence in some(steps, "fence", "sync/joining.h"):
        if fence.line == min(each.line for each in some(steps, "fence", "sync/joining.h")):
            assert not kinds(fence.next("barrier", *DATA)) & set(DATA)
    for proposal in some(steps, "flag update", "sync/joining.h"):
        assert kinds(proposal.last("fence", "barrier")) == {"fence"}


def assert_ordered(kernels, has_puts):
    assert_scopes([step for steps in kernels.values() for step in steps])
    for name, steps in kernels.items():
        if "whole" in name:
            assert_own_arrival(steps)
        if "whole" in name and name.endswith("_small"):
            assert_escapes(steps)
        if "send" in name or "whole" in name:
            assert_send(steps)
        if "receive" in name or "whole" in name:
            assert_receive(steps)
        if has_puts and ("send" in name or name == "combine_relay"):
            assert_post(steps)
        if has_puts and name == "dispatch_receive_chunks":
            assert_lands(steps)
        if name == "dispatch_fetch":
            assert_fetches(steps)
        if name == "dispatch_relay":
            assert_forwards(steps)
        if name == "combine_relay":
            assert_joins(steps)


def assert_both_routes(arch="sm_90", **options):
    steps = []
    for layout in (RELAYED, WITH_PUTS, MAPPED):
        kernels = compiled(layout, arch, **options)
        assert_ordered(kernels, layout.topology.has_put_peers)
        steps += [step for each in kernels.values() for step in each]
    assert_fences(steps, arch)


@pytest.mark.slow
@pytest.mark.first
def test_every_path():
    assert_both_routes(formats=(PLAIN, FP8))


FENCE = "    release_fence();\n"
SIGNAL = "    add_to_flag(arrival_counter(heap, kind, sender(), epoch), arrival_word(share));\n"
WEAKENINGS = {
    "a fence for this GPU only": ("platform/cuda.h", "fence.release.sys", "fence.release.gpu"),
    "a flag for this GPU only": ("platform/cuda.h", "ld.relaxed.sys", "ld.relaxed.gpu"),
    "the wrong fence": ("sync/arrivals.h", "acquire_fence()", "release_fence()"),
    "no acquire": ("sync/credits.h", "acquire_fence()", ""),
    "a release too late": ("paths/mapped.h", FENCE + SIGNAL, SIGNAL + FENCE),
    "no release to the rank itself": ("sync/credits.h", "device_release_fence()", ""),
    "a signal without a barrier": ("sync/credits.h", "sync_block();", ""),
    "a credit without a barrier": ("sync/arrivals.h", "sync_block();", ""),
    "a copy without a barrier": (
        "kernels/post.h",
        "threads());\n      sync_block();",
        "threads());",
    ),
    "a put without a barrier": ("transport/copy.h", "sync_wave();", ""),
    "a pass without a barrier": (
        "sync/passes.h",
        "return;\n  sync_block();",
        "return;",
    ),
    "a posting without a barrier": ("sync/passes.h", "!sync_block_or(stops)", "!stops"),
    "news without a barrier": ("sync/landing.h", "drops);\n    sync_block();", "drops);"),
    "a fetch without a barrier": ("kernels/dispatch_fetch.h", "sync_block();", ""),
    "a verdict without a release": ("sync/joining.h", "release_fence();", ""),
    "an escape without a fence": ("rows/polled.h", "release_fence();", ""),
    "an escape ahead of other lanes": ("rows/polled.h", "sync_wave();", ""),
    "a load that ignores fences": ("platform/cuda_data.h", "ld.global.L1", "ld.global.nc.L1"),
}


# These have every fence between them, and compile in a fraction of the time that all take.
FEW_KERNELS = {
    RELAYED: ["dispatch_receive_chunks", "dispatch_fetch", "dispatch_relay", "combine_relay"],
    WITH_PUTS: ["combine_send", "combine_receive_few", "combine_await_readers", "combine_homes"],
    MAPPED: ["dispatch_whole_small", "dispatch_totals_receive"],
}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])  # which has other fences
def test_the_few_kernels_pass_unless_they_are_weakened(tmp_path, arch):
    assert_both_routes(arch, csrc=shutil.copytree(CSRC, tmp_path / "csrc"), only=FEW_KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize("name", WEAKENINGS)
def test_the_checks_notice(tmp_path, name):
    csrc, (file, old, new) = shutil.copytree(CSRC, tmp_path / "csrc"), WEAKENINGS[name]
    text = (csrc / file).read_text()
    assert old in text
    (csrc / file).write_text(text.replace(old, new))
    with pytest.raises(AssertionError):
        assert_both_routes(csrc=csrc, only=FEW_KERNELS)
