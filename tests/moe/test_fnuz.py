"""Standard FP8 weights on gfx942, whose own FP8 is FNUZ."""

import re
import sys

import gemms
import pytest
import torch
from gemms import Case
from processes import run

from ll_ep import moe, reference
from ll_ep._devices import E4M3, E4M3_FNUZ

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from test_gemms_compile import GPUTarget, compile_for  # noqa: E402

from ll_ep.moe._gemms import functions, launch  # noqa: E402
from ll_ep.moe._gemms.unpacking import halves_in_fnuz  # noqa: E402


@triton.jit
def halve(codes, halves):
    places = tl.arange(0, 256)
    tl.store(halves + places, halves_in_fnuz(tl.load(codes + places)).to(tl.int8, bitcast=True))


def interpreted(seed):
    """Every byte, with -0, 448 and the NaNs, and then random GEMMs."""
    codes, halves = torch.arange(256).to(torch.int8), torch.ones(256, dtype=torch.int8)
    halve[1,](codes, halves)
    got, right = 2 * halves.view(E4M3_FNUZ).float(), codes.view(E4M3).float()
    torch.testing.assert_close(got, right, rtol=0, atol=0, equal_nan=True)
    torch.manual_seed(seed)
    functions.plain = None
    for case in (Case("gate_up", E4M3, E4M3_FNUZ, width=64), Case("down", E4M3, E4M3_FNUZ, False)):
        gemms.check(case, torch.float16, "cpu", counts=(20, 0, 1), alone=False)


@pytest.mark.slow
def test_weights_become_fnuz_exactly_in_tritons_interpreter(seed):
    script = f"import test_fnuz; test_fnuz.interpreted({seed})"
    result = run([sys.executable, "-c", script], TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.amd
@torch.no_grad()
def test_both_gemms_compile_to_the_fp8_units(monkeypatch):
    capacities = launch.Capacities(304, False, nvidia=False, starts_early=False, has_fp8=True)
    compiled = compile_for(GPUTarget("hip", "gfx942", 64), capacities, monkeypatch)
    monkeypatch.setattr(functions, "fp8_of", lambda device: E4M3_FNUZ)
    weights, *_ = gemms.weights_for(Case("up", E4M3, width=128, depth=128), 1, None, "cpu")
    x = reference.quantize(torch.randn(8, 128), fp8=E4M3_FNUZ)
    moe.Experts(weights, weights, quant="fp8")(x, torch.tensor([8], dtype=torch.int32))
    inputs = [set(re.findall(r"v_mfma_f32_[\dx]+_(\w+)", k.asm["amdgcn"])) for k in compiled]
    assert inputs == [{"fp8_fp8"}, set(), {"fp8_fp8"}]  # the second quantizes
