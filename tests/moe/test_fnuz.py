"""Standard FP8 weights on gfx942, whose own FP8 is FNUZ. The CPU stands in for it."""

import re
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_bits

from ll_ep import moe, reference
from ll_ep._devices import E4M3, E4M3_FNUZ
from ll_ep.moe._gemms import functions
from ll_ep.moe._weights import fnuz

COUNTS = torch.tensor([3, 5], dtype=torch.int32)


def weights(seed):
    """With every code that is a number, -0 and 448 among them."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (2, 128, 128), dtype=torch.uint8, generator=generator)
    codes[codes & 0x7F == 0x7F] = 0x80
    return moe.Weights(codes.view(E4M3), torch.rand(2, 1, 1, generator=generator) / 1000)


def experts(seed, quant=None):
    return moe.Experts(weights(seed), weights(seed + 1), quant=quant)


def on_gfx942(monkeypatch):
    monkeypatch.setattr(fnuz, "fp8_of", lambda device: E4M3_FNUZ)


def read_as(module):
    return module.up.parts().tensors["values"].dtype


@pytest.mark.parametrize("way", ["made", "moved", "loaded", "assigned"])
@torch.no_grad()
def test_the_gemms_read_fnuz_and_give_the_same_bits(monkeypatch, seed, way):
    x, module = torch.randn(2, 5, 128, dtype=torch.bfloat16), experts(seed)
    expected, state = module(x, COUNTS), experts(seed).state_dict()
    assert read_as(module) == E4M3
    on_gfx942(monkeypatch)
    if way == "made":
        module = experts(seed)
    elif way == "moved":
        module.to("cpu")
    else:
        module = experts(seed + 2)
        module.load_state_dict(state, assign=way == "assigned")
    assert read_as(module) == E4M3_FNUZ
    assert_same_bits(module(x, COUNTS)[:, :3], expected[:, :3])


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_state_dicts_are_those_of_other_devices(monkeypatch, seed, quant):
    expected = experts(seed, quant).state_dict()
    on_gfx942(monkeypatch)
    for name, tensor in experts(seed, quant).state_dict().items():
        assert tensor.dtype == expected[name].dtype
        assert torch.equal(tensor.float(), expected[name].float())


def test_a_nan_does_not_become_a_number(monkeypatch, seed):
    on_gfx942(monkeypatch)
    up = weights(seed)
    up.values[1, 0, 0] = torch.nan
    module = moe.Experts(up, weights(seed))
    assert module(torch.ones(2, 5, 128), COUNTS)[1].isnan().all()


@pytest.mark.amd
@torch.no_grad()
def test_both_gemms_compile_to_the_fp8_units(monkeypatch, seed):
    triton = pytest.importorskip("triton")
    from test_gemms_compile import Compiling, GPUTarget, launch

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
    )
    capacities = launch.Capacities(304, False, nvidia=False, starts_early=False, has_fp8=True)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_capacities", lambda device: capacities)
    monkeypatch.setattr(launch, "gemm_on_runs", kernel := Compiling(launch.gemm_on_runs))
    monkeypatch.setattr(functions, "plain", launch)
    monkeypatch.setattr(functions, "fp8_of", lambda device: E4M3_FNUZ)
    on_gfx942(monkeypatch)
    x = reference.quantize(torch.randn(8, 128), fp8=E4M3_FNUZ)
    experts(seed, "fp8")(x, COUNTS)
    inputs = [set(re.findall(r"v_mfma_f32_[\dx]+_(\w+)", k.asm["amdgcn"])) for k in kernel.compiled]
    assert inputs == [{"fp8_fp8"}] * 2
