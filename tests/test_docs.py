"""The examples in the documentation."""

import os
import re
import sys
from pathlib import Path

import amd
import pytest
import torch
import torch.nn.functional as F
from processes import ROOT, needs_mpi, run

from ll_ep import reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What the flags of the other tests say: a small machine, and loopback only.
MPI = {
    "rmaps_base_oversubscribe": "1",
    "oob_tcp_if_include": "lo",
    "btl": "self,vader",
    "pml": "ob1",
}


def examples(language):
    """The blocks of each page that has some."""
    found = {
        p.name: re.findall(rf"```{language}\n(.*?)```", p.read_text(), re.DOTALL) for p in PAGES
    }
    return {name: blocks for name, blocks in found.items() if blocks}


def assert_near(got, right, tolerance=2**-7):
    """Each token by itself, so that one wrong token cannot hide among the rest."""
    assert got.shape == right.shape
    assert ((got.double() - right).norm(dim=1) <= tolerance * right.norm(dim=1)).all()


def weighted_sum(answers, ids, weights):
    """`answers` has every expert's output for every token."""
    return (answers.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


def gated_experts(x, gate_up, down):
    gate, up = torch.einsum("th,enh->ten", x.double(), gate_up.double()).chunk(2, 2)
    return torch.einsum("ten,ehn->teh", F.silu(gate) * up, down.double())


def in_fp8(x):
    return reference.dequantize(*reference.quantize(x), torch.float64)


def check_first_round_trip(x, topk_weights, out, **_):
    assert_near(out, in_fp8(x) * topk_weights.sum(1, keepdim=True))


def check_ranks_in_one_process(x, ids, outputs, **_):
    assert len(outputs) == 4
    for out in outputs:
        assert_near(out, x.double() * (ids >= 0).sum(1, keepdim=True), 0)


def check_plan(plan, **_):
    assert plan.speedup > 2 and (plan.experts == 0).sum() > (plan.experts == 255).sum() == 1


def check_experts_that_return_their_rows(x, weights, out, **_):
    assert_near(out, x.double() * weights.sum(1, keepdim=True))


def check_gradient_through_tanh(x, weights, leaf, **_):
    slope = 1 - x.double().tanh() ** 2
    assert_near(leaf.grad, 1 + slope * weights.sum(1, keepdim=True))


def check_gradients_by_hand(x, weights, grad_x, grad_weights, **_):
    assert_near(grad_x, torch.ones_like(x).double() * weights.sum(1, keepdim=True))
    right = x.float().sum(1, keepdim=True).expand_as(weights)
    torch.testing.assert_close(grad_weights, right, rtol=0, atol=1e-3)


def check_grouped_gemm(x, ids, weights, experts, out, **_):
    answers = torch.einsum("th,enh->ten", x.double(), experts.double())
    assert_near(out, weighted_sum(answers, ids, weights))


def check_layer(x, ids, weights, gate_up, down, layer, out, **_):
    leaves = [matrix.detach().double().requires_grad_() for matrix in (gate_up, down)]
    right = weighted_sum(gated_experts(x, *leaves), ids, weights)
    assert_near(out, right, 2**-6)
    right.sum().backward()
    for parameter, leaf in zip(layer.parameters(), leaves, strict=True):
        assert_near(parameter.grad.flatten(1), leaf.grad.flatten(1), 2**-6)


def check_gemms_on_fp8(x, ids, weights, gate_up, down, out, **_):
    assert_near(out, weighted_sum(gated_experts(in_fp8(x), gate_up, down), ids, weights), 2**-6)


# One for each block of a page. It is given the page's variables as the block has left them.
CHECKS = {
    "README.md": [check_first_round_trip],
    "api.md": [check_ranks_in_one_process, check_plan],
    "batches.md": [
        check_experts_that_return_their_rows,
        check_gradient_through_tanh,
        check_gradients_by_hand,
    ],
    "layouts.md": [check_grouped_gemm, check_grouped_gemm],
    "migration.md": [check_experts_that_return_their_rows],
    "moe.md": [check_layer, check_gemms_on_fp8],
}


@pytest.mark.parametrize("page", sorted({*examples("python"), *CHECKS}))
def test_python_examples(page, device, seed, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    torch.manual_seed(seed)
    names = {}
    for block, check in zip(examples("python")[page], CHECKS[page], strict=True):
        exec(block, names)
        assert names["x"].device.type == device
        check(**names)


@pytest.mark.optimised
@pytest.mark.slow
@amd.needs_tools
@needs_mpi
@pytest.mark.parametrize("page", examples("sh"))
def test_shell_examples(page, tmp_path):
    pytest.importorskip("nvshmem")
    variables = {f"OMPI_MCA_{name}": value for name, value in MPI.items()}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for block in examples("sh")[page]:
        # For a GPU the other formats take long, and other tests compile them.
        formats = {"LL_EP_FORMATS": "fp8"} if "ll-ep build" in block else {}
        result = run(["bash", "-ec", f"cd {tmp_path}\n{block}"], 280, **variables, **formats)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles]
