"""Compiling, ahead of time and into the cache."""

import importlib.util
import os
import shutil
import stat
import subprocess

import pytest
import torch
from batch_trips import assert_batch_trip
from helpers import PAIR, assert_round_trip, batches, wait_all

import ll_ep
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import relayed
from ll_ep._cli import main
from ll_ep._devices import arch_of
from ll_ep._jit import Program, cache, cpu

SHAPE = ["--experts=4", "--hidden=256", "--top-k=2", "--max-tokens=8", "--ranks=2"]
needs_cuda_extra = pytest.mark.skipif(
    not importlib.util.find_spec("nvshmem"), reason="the cuda extra is not installed"
)


@pytest.mark.slow
@pytest.mark.first
@needs_cuda_extra
def test_cuda_kernels_compile_and_link(tmp_path):
    """An example in docs/cli.md builds the same for sm_90."""
    assert main(["build", "--arch=sm_120", "--model=deepseek-v3", "--out", str(tmp_path)]) == 0
    cubins = [path.read_bytes() for path in tmp_path.glob("*.sm_120.cubin")]
    assert len(cubins) == 4 and len(list(tmp_path.glob("*.sm_120.ibgda"))) == 1
    assert all(c.startswith(b"\x7fELF") and b"ll_ep_dispatch_send" in c for c in cubins)
    assert sum(b"ll_ep_finish_puts" in cubin for cubin in cubins) == 3
    assert sum(b"nvshmemi_transfer_rma_nbi" in cubin for cubin in cubins) == 1


@pytest.mark.slow
@pytest.mark.first
@needs_cuda_extra
@pytest.mark.parametrize("arch", ["sm_80", "sm_103"])
def test_the_program_with_the_most_kernels_links_for_other_gpus(tmp_path, arch):
    """sm_103 links with NVSHMEM's code for sm_100."""
    from ll_ep._jit import nvrtc

    layout = HeapLayout(Shape(16, 256, 7168, 8, 128), relayed(8))
    cubin = nvrtc.build(Program(layout, "nvshmem"), arch, tmp_path).read_bytes()
    assert b"ll_ep_combine_relay" in cubin and b"nvshmemi_transfer_rma_nbi" in cubin


@needs_cuda_extra
def test_an_old_architecture_is_refused(capsys):
    assert main(["build", "--arch", "sm_70"]) == 2
    assert "sm_80 or a later one" in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_built_ahead_of_time_serves_as_the_cache(
    local, device, rng, tmp_path, monkeypatch
):
    arch = arch_of(torch.device(device)) if device == "cuda" else "cpu"
    assert (
        main(["build", "--arch", arch, *SHAPE, "--gradients", "--out", str(tmp_path / "built")])
        == 0
    )
    monkeypatch.setenv("LL_EP_CACHE", str(shutil.move(tmp_path / "built", tmp_path / "moved")))
    monkeypatch.setattr(cache, "_publish", lambda *_: pytest.fail("compiled again"))
    assert_round_trip(buffers := local(PAIR, device), batches(PAIR, rng))
    received = zip(buffers, assert_batch_trip(buffers, batches(PAIR, rng)), strict=True)
    wait_all([b.combine_weights(recv.row_weights, recv, async_op=True) for b, recv in received])


@pytest.mark.slow
def test_relays_are_built_for_their_nodes(local, rng, tmp_path, monkeypatch, capsys):
    command = ["build", "--arch=cpu", *SHAPE, "--route=relay", "--out", str(tmp_path)]
    assert main(command) == 2 and "add --ranks-per-node" in capsys.readouterr().err
    assert main([*command, "--ranks-per-node=1"]) == 0
    monkeypatch.setenv("LL_EP_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_publish", lambda *_: pytest.fail("compiled again"))
    assert_round_trip(local(PAIR, "cpu", ranks_per_node=1, route="relay"), batches(PAIR, rng))


def test_libraries_of_two_shapes_share_no_symbol():
    """A shared scratch buffer would have the size of whichever shape was loaded first."""
    command = [
        "nm",
        "--dynamic",
        "--defined-only",
        "--demangle",
        cpu.build(Program(HeapLayout(PAIR))),
    ]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "ll_ep_combine_receive" in symbols and "ll_ep::" not in symbols


def test_the_cache_is_private_and_replaces_damaged_entries(tmp_path):
    builds = []

    def fetch(inputs=("source",)):
        return cache.fetch(inputs, ".so", lambda: builds.append(1) or b"code", tmp_path / "cache")

    path = fetch()
    sound = path.read_bytes()
    assert (fetch(), len(builds)) == (path, 1)
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    for damaged in (b"", sound[:-1], b"C" + sound[1:]):
        path.write_bytes(damaged)
        assert fetch().read_bytes() == sound
    assert fetch(["other source"]) != path
    os.chmod(path.parent, 0o777)
    with pytest.raises(ll_ep.Error, match="other users can write"):
        fetch()
