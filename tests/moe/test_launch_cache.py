"""A GEMM that is launched again from the cache gets what Triton would have given it."""

from dataclasses import replace

import gemms
import pytest
import torch
from gemms import CASES, E4M3, Case, weights_for
from helpers import ALONE, assert_same_bits, tokens

from ll_ep import moe
from ll_ep.moe._gemms import launch_cache


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, seed):
    monkeypatch.setattr(launch_cache, "_LAUNCHES", {})
    torch.manual_seed(seed)


def experts_of(case, device):
    up, down = (replace(case, width=256, depth=depth) for depth in (256, 128))
    matrices = (weights_for(each, 4, ALONE.dtype, device)[0] for each in (up, down))
    return moe.Experts(*matrices, quant=case.x and "fp8")


LAYERS = [
    Case("up", bias=True),
    Case("up", E4M3),
    Case("up", 4, zeros=True),
    Case("up", "mxfp4", E4M3, bias=True),
]


def with_addresses(argument):
    if isinstance(argument, tuple):
        return tuple(map(with_addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class Recorder:
    """Stands for a Triton kernel, and for what that compiles to. It only notes each launch."""

    function = packed_metadata = None

    def __init__(self, log):
        self.log = log

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.log.append((False, grid, with_addresses(arguments)))
            return self

        return launch

    def run(self, across, down, deep, stream, function, metadata, told, before, after, *arguments):
        self.log.append((True, (across, down), with_addresses(arguments)))


@pytest.fixture
def assert_same_launches(monkeypatch):
    """Makes a call twice, with results at the same addresses: through Triton, then cached."""
    launcher, log, memory = pytest.importorskip("ll_ep.moe._gemms.launch"), [], {}
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # or the CPU would multiply with PyTorch
    for name in ("gemm_on_runs", "gemm_on_sorted"):
        monkeypatch.setattr(launcher, name, Recorder(log))

    def allocate(size, strides, dtype):
        empty = torch.zeros(size, dtype=dtype)
        room = memory.setdefault((empty.numel(), empty.dtype), empty.flatten())
        return room.as_strided(size, strides or empty.stride())

    def new_empty(like, size, dtype=None):
        return allocate(size, None, dtype or like.dtype)

    def check(call, launches):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", new_empty)
            patch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
            log.clear()
            first, second = call(), call()
        assert [is_cached for is_cached, *_ in log] == [False] * launches + [True] * launches
        assert [each[1:] for each in log[:launches]] == [each[1:] for each in log[launches:]]
        assert (first.shape, first.stride()) == (second.shape, second.stride())

    return check


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_arguments_of_a_gemm(assert_same_launches, case):
    weights = weights_for(case, 3, torch.bfloat16, "cpu")[0]
    x, scales, _ = gemms.input_for(case, 24, torch.bfloat16)
    rows, results = torch.tensor([8, 0, 5], dtype=torch.int32), 24
    if case.rows == "sorted":
        rows = gemms.sort(torch.randint(3, (24 if case.kind != "down" else 12, 2)), 16, 3, "cpu")
    options = {"row_weights": torch.rand(results)} if case.kind == "down" else {}
    gemm = getattr(moe, f"{case.kind}_gemm")
    assert_same_launches(lambda: gemm((x, scales), weights, rows, **options), launches=1)


@pytest.mark.parametrize("layout", ["expert", "packed"])
@pytest.mark.parametrize("case", LAYERS, ids=str)
@torch.no_grad()
def test_the_arguments_of_experts(local, rng, assert_same_launches, case, layout):
    (buffer,), experts = local(ALONE, "cpu"), experts_of(case, "cpu")
    recv = buffer.dispatch(*tokens(ALONE, 8, rng), quant="fp8", layout=layout)
    assert_same_launches(lambda: experts((recv.x, recv.scales), recv), launches=2 + bool(case.x))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cached_gemms_against_float64(case):
    for _ in range(2):
        gemms.check(case, torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [(), "expert"])
@pytest.mark.parametrize("case", LAYERS, ids=str)
@torch.no_grad()
def test_layers_launch_each_others_gemms_again(local, rng, monkeypatch, case, in_place):
    (buffer,) = local(ALONE, "cuda", in_place=in_place)
    layers = [moe.MoE(buffer, experts_of(case, "cuda"), quant="fp8") for _ in range(2)]
    calls = [(layer, tokens(ALONE, count, rng).to("cuda")) for count in (8, 3) for layer in layers]
    right = []
    for layer, batch in calls:
        launch_cache._LAUNCHES.clear()
        right.append(layer(*batch))
    monkeypatch.setattr(moe._gemms.functions, "_checked", None)
    for (layer, batch), out in zip(calls, right, strict=True):
        assert_same_bits(layer(*batch), out)
