"""The GEMMs on a GPU without FP8, such as the A100."""

import functools
import sys
from types import SimpleNamespace

import gemms
import pytest
import torch
from gemms import E4M3, Case
from processes import run

from ll_ep import moe

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from ll_ep.moe._gemms import functions, launch  # noqa: E402

CASES = [
    Case("down", E4M3, rows="packed", width=70, depth=200),
    Case("gate_up", E4M3, E4M3, by_block=False, rows="sorted", width=64, depth=128),
    Case("down", "mxfp4", E4M3, width=64, depth=128),
]


def leave_fp8_out(setattr):
    capacities = launch._capacities
    setattr(launch, "_capacities", lambda device: capacities(device)._replace(has_fp8=False))


def assert_bytes_are_decoded(device, dtype):
    values = torch.arange(256, dtype=torch.uint8, device=device).view(E4M3).view(1, 256, 1)
    weights = moe.Weights(values, torch.ones(1, 256, device=device))
    one = torch.ones(1, 1, dtype=dtype, device=device)
    got = moe.down_gemm(one, weights, one[0].int())
    torch.testing.assert_close(got, values.view(1, 256).to(dtype), rtol=0, atol=0, equal_nan=True)
    for case in CASES:
        gemms.check(case, dtype, device, counts=(39, 0, 1), alone=device != "cpu")


def interpreted(seed):
    torch.manual_seed(seed)
    functions.plain = None
    leave_fp8_out(setattr)
    assert_bytes_are_decoded("cpu", torch.float16)


@pytest.mark.slow
def test_fp8_is_decoded_in_tritons_interpreter(seed):
    script = f"import test_gemms_without_fp8 as tests; tests.interpreted({seed})"
    result = run([sys.executable, "-c", script], TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_fp8_is_decoded_on_a_gpu(seed, monkeypatch, dtype):
    torch.manual_seed(seed)
    leave_fp8_out(monkeypatch.setattr)
    assert_bytes_are_decoded("cuda", dtype)


class Compiling:
    """Stands in for a kernel, which it compiles and does not launch."""

    def __init__(self, kernel):
        self.kernel, self.compiled = triton.jit(kernel.fn), []

    def __getitem__(self, grid):
        warmup = functools.partial(self.kernel.warmup, grid=grid)
        return lambda *arguments, **options: self.compiled.append(warmup(*arguments, **options))


@pytest.fixture
def for_an_a100(monkeypatch):
    """The kernels that GEMMs on the CPU's tensors would have launched there."""
    properties = SimpleNamespace(major=8, multi_processor_count=108)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    capacities = launch._capacities.__wrapped__(torch.device("cuda"))
    monkeypatch.setattr(launch, "_capacities", lambda device: capacities)
    monkeypatch.setattr("ll_ep._devices.platform_of", lambda device: "cuda")
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "gemm_on_runs", kernel := Compiling(launch.gemm_on_runs))
    monkeypatch.setattr(functions, "plain", launch)
    return kernel.compiled


@pytest.mark.slow
@torch.no_grad()
def test_experts_in_fp8_compile_for_an_a100(for_an_a100):
    case = Case("up", E4M3, E4M3, width=128, depth=128)
    weights, *_ = gemms.weights_for(case, 1, torch.bfloat16, "cpu")
    x = gemms.input_for(case, 4, torch.bfloat16)[:2]
    moe.Experts(weights, weights, quant="fp8")(x, torch.tensor([4], dtype=torch.int32))
    assert [".target sm_80" in kernel.asm["ptx"] for kernel in for_an_a100] == [True, True]


def test_amds_fp8_is_refused_on_an_nvidia_gpu(for_an_a100):
    weights = moe.Weights(torch.ones(1, 16, 16).to(torch.float8_e4m3fnuz), torch.ones(1, 16))
    with pytest.raises(TypeError, match=r"weights has dtype .*fnuz, which only AMD's GPUs have"):
        moe.down_gemm(torch.ones(1, 16), weights, torch.ones(1, dtype=torch.int32))
