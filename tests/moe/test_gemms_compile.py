"""The GEMMs compile for GPUs that have less to offer than the H100, and fit their shared memory."""

import functools
import re
from types import SimpleNamespace

import gemms
import numpy as np
import pytest
import torch
from gemms import E4M3, Case
from helpers import ALONE, tokens

from ll_ep import moe

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from ll_ep.moe._gemms import functions, launch  # noqa: E402

SHARED_BYTES = {80: 163 * 1024, 120: 99 * 1024}  # the most for a block, by architecture


class Compiling:
    """Stands in for a kernel, which it compiles and does not launch."""

    def __init__(self, kernel):
        self.kernel, self.compiled = triton.jit(kernel.fn), []

    def __getitem__(self, grid):
        warmup = functools.partial(self.kernel.warmup, grid=grid)
        return lambda *arguments, **options: self.compiled.append(warmup(*arguments, **options))


def compile_for(target, capacities, monkeypatch):
    """Returns a list, to which GEMMs on the CPU's tensors add what they would launch there."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_capacities", lambda device: capacities)
    monkeypatch.setattr(launch, "gemm_on_runs", kernel := Compiling(launch.gemm_on_runs))
    monkeypatch.setattr(functions, "plain", launch)
    return kernel.compiled


def compile_for_nvidia(arch, monkeypatch):
    properties = SimpleNamespace(
        major=arch // 10,
        multi_processor_count=108,
        shared_memory_per_block_optin=SHARED_BYTES[arch],
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(arch, 10))
    capacities = launch._capacities.__wrapped__(torch.device("cuda"))
    monkeypatch.setattr("ll_ep._devices.platform_of", lambda device: "cuda")
    return compile_for(GPUTarget("cuda", arch, 32), capacities, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "weights", "x", "quant"),
    [
        (80, E4M3, E4M3, "fp8"),
        (80, "nvfp4", None, "fp8"),
        (120, None, None, None),
        (120, E4M3, E4M3, "fp8"),
        (120, 4, None, None),
        (120, 8, None, None),
        (120, "mxfp4", E4M3, None),
        (120, "nvfp4", None, "fp8"),  # which takes the most shared memory
    ],
    ids=str,
)
@torch.no_grad()
def test_experts_compile(monkeypatch, arch, weights, x, quant):
    compiled = compile_for_nvidia(arch, monkeypatch)
    case = Case("up", weights, x, width=512, depth=512)  # deep enough to fill a pipeline
    matrices, *_ = gemms.weights_for(case, 1, torch.bfloat16, "cpu")
    rows = gemms.input_for(case, 4, torch.bfloat16)[:2]
    moe.Experts(matrices, matrices, quant=quant)(rows, torch.tensor([4], dtype=torch.int32))
    assert len(compiled) == 2 + (quant == "fp8" and arch > 80)  # which has no FP8 to quantize to
    for kernel in compiled:
        assert f".target sm_{arch}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES[arch]


@pytest.mark.slow
@torch.no_grad()
def test_stores_to_homes_are_wide(monkeypatch, local):
    (buffer,), rows = local(ALONE, "cpu"), tokens(ALONE, 8, np.random.default_rng(0))
    recv, compiled = buffer.dispatch(*rows), compile_for_nvidia(80, monkeypatch)
    y, weights = torch.empty_like(recv.x), torch.ones(4, 256, 256, dtype=torch.bfloat16)
    moe.down_gemm(recv.x, weights, recv, out=y, homes=buffer.combine_homes(y, recv))
    assert set(re.findall(r"st\.global\S*", compiled[0].asm["ptx"])) == {"st.global.v4.b32"}


def test_amds_fp8_is_refused_on_an_nvidia_gpu(monkeypatch):
    compile_for_nvidia(80, monkeypatch)
    weights = moe.Weights(torch.ones(1, 16, 16).to(torch.float8_e4m3fnuz), torch.ones(1, 16))
    with pytest.raises(TypeError, match=r"weights has dtype .*fnuz, which only AMD's GPUs have"):
        moe.down_gemm(torch.ones(1, 16), weights, torch.ones(1, dtype=torch.int32))
