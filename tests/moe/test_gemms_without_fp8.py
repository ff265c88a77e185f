"""The GEMMs on a GPU without FP8, such as the A100."""

import sys

import gemms
import pytest
import torch
from gemms import E4M3, Case
from processes import run

from ll_ep import moe

pytest.importorskip("triton")

from ll_ep.moe._gemms import functions, launch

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
