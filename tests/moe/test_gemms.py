"""The grouped GEMMs."""

import dataclasses
import functools
import importlib.util
import json
import sys

import gemms
import numpy as np
import pytest
import torch
from checkpoints import E2M1
from gemms import CASES, Case
from helpers import ALONE, PAIR, assert_same_bits, batches, send_all, wait_all
from processes import run

import ll_ep
from ll_ep import moe, reference
from ll_ep._cli import main
from ll_ep._cli.bench import layer as layer_suite
from ll_ep._testing.checks import Recipe, identity


@pytest.fixture(autouse=True)
def seeded(seed):
    torch.manual_seed(seed)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_float64(device, case):
    gemms.check(case, torch.bfloat16, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(device, dtype):
    wide = [case for case in CASES[-7:] if dtype == torch.float16 or case.weights != 8]
    for case in CASES[:2] + wide:
        gemms.check(case, dtype, device)


def to_homes(dtype, device, seed):
    """Each row has the bits that it would have in y."""
    shape, rng = dataclasses.replace(PAIR, dtype=dtype), np.random.default_rng(seed)
    buffers = ll_ep.Buffer.local(**vars(shape), device=device)
    weights = torch.randn(2, shape.hidden, shape.hidden, device=device).to(dtype) / 16
    for layout in ("expert", "packed", "packed"):  # the last takes the launch that was kept
        received = wait_all(send_all(buffers, batches(shape, rng), Recipe(layout=layout)))
        outputs = []
        for goes_home in (False, True):
            sent = []
            for buffer, recv in zip(buffers, received, strict=True):
                y = torch.full_like(recv.x, torch.nan)
                homes = buffer.combine_homes(y, recv) if goes_home else None
                moe.down_gemm(recv.x, weights, recv, out=y, homes=homes)
                sent.append(buffer.combine(y, recv, async_op=True))
            outputs.append(torch.cat(wait_all(sent)))
            for buffer in buffers:  # so that no earlier row is left in an inbox
                inbox = buffer._exchange.layout.heap["combine_inbox"]
                buffer._comm.memory[inbox.offset : inbox.end].fill_(0x7B)
        assert outputs[0].isfinite().all()
        assert_same_bits(*outputs)
    with pytest.raises(ValueError, match="homes belongs to a dispatch"):
        moe.down_gemm(recv.x, weights, recv, homes=homes)
    with pytest.raises(ValueError, match="the result has 128 channels"):
        moe.down_gemm(recv.x, weights[:, :128], recv, out=y[:, :128], homes=homes)
    with pytest.raises(TypeError, match="homes has dtype"):
        moe.down_gemm(recv.x, weights, recv, out=y, homes=homes.int())


def test_rows_that_go_to_their_homes(device, seed):
    to_homes(torch.bfloat16, device, seed)


def test_homes_that_are_stale_or_forgotten_are_refused(local, device, rng):
    buffers = local(PAIR, device)
    weights = torch.eye(PAIR.hidden, dtype=PAIR.dtype, device=device).repeat(2, 1, 1)
    earlier = {}
    for _ in range(3):  # on a GPU the later ones take the launch that was kept
        everyones, sent = batches(PAIR, rng), []
        for buffer, recv in zip(buffers, wait_all(send_all(buffers, everyones)), strict=True):
            y = torch.full_like(recv.x, torch.nan)
            down = functools.partial(moe.down_gemm, recv.x, weights, recv)
            homes = buffer.combine_homes(y, recv)
            stale = earlier.get(buffer.rank, homes.clone())
            with pytest.raises(ValueError, match="homes=None"):
                down(out=y)
            with pytest.raises(ValueError, match="homes=None"):
                moe.up_gemm(recv.x, weights, recv, out=y)
            for wrong in ({"out": y, "homes": stale}, {"out": y.clone(), "homes": homes}):
                with pytest.raises(ValueError, match="another recv or out"):
                    down(**wrong)
            sent.append(buffer.combine(down(out=y, homes=homes), recv, async_op=True))
            with pytest.raises(ValueError, match="a combine that is over"):
                down(out=y, homes=homes)
            earlier[buffer.rank] = homes
        for out, batch in zip(wait_all(sent), everyones, strict=True):
            assert_same_bits(out, reference.round_trip(*batch, identity))


@pytest.mark.parametrize("end", ["reset", "close"])
def test_counts_do_not_fill_y_until_its_homes_are_forgotten(local, device, rng, end):
    buffers = local(PAIR, device)
    weights = torch.eye(PAIR.hidden, dtype=PAIR.dtype, device=device).repeat(2, 1, 1)
    recv = wait_all(send_all(buffers, batches(PAIR, rng)))[0]
    x, counts = torch.randn_like(recv.x), torch.full_like(recv.counts, recv.x.shape[1])
    before, y, after = torch.full((3, *x.shape), torch.nan, dtype=x.dtype, device=device)
    buffers[0].combine_homes(y, recv)
    for experts in (slice(None), slice(1, None)):
        with pytest.raises(ValueError, match="homes=None"):
            moe.down_gemm(x[experts], weights[experts], counts[experts], out=y[experts])
    for neighbour in (before, after):
        assert_same_bits(moe.down_gemm(x, weights, counts, out=neighbour), x)
    assert y.isnan().all()
    for buffer in buffers:
        getattr(buffer, end)()
    assert_same_bits(moe.down_gemm(x, weights, counts, out=y), x)


def interpreted(seed):
    torch.manual_seed(seed)
    moe._gemms.functions.plain = None
    # The interpreter has no bfloat16 arithmetic, and leaves the order of its sums to NumPy.
    for case in CASES:
        gemms.check(case, torch.float16, "cpu", alone=False)
    to_homes(torch.float16, "cpu", seed)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_kernel_in_tritons_interpreter(seed):
    script = f"import test_gemms; test_gemms.interpreted({seed})"
    result = run([sys.executable, "-c", script], TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 8])
def test_weights_past_two_to_the_31_elements(bits):
    experts, case = 1100 * (2 if bits else 1), Case("down", bits, width=1024, depth=2048)
    last, exact, bias = gemms.weights_for(case, 1, torch.bfloat16, "cuda")
    parts = {}
    for name in ("values", "scales")[: 2 if bits else 1]:
        part = getattr(last, name)
        parts[name] = part.new_zeros((experts, *part.shape[1:]))
        parts[name][-1] = part[0]
    assert parts["values"][:-1].numel() > 2**31
    counts = (torch.arange(experts, device="cuda") == experts - 1).int() * 5
    x, _, value = gemms.input_for(case, 5, torch.bfloat16)
    got = moe.down_gemm(x.cuda(), dataclasses.replace(last, **parts), counts)
    gemms.assert_close(case, got, value, exact[0], bias[0], torch.ones(5))


@pytest.mark.parametrize(("layout", "alignment"), [("expert", 1), ("packed", 8)])
def test_between_dispatch_and_combine(local, device, rng, layout, alignment):
    """Router weights count once on either side, also for an expert that is named twice."""
    buffers, everyones = (
        local(PAIR, device, in_place=("expert", "packed", "rank")),
        batches(PAIR, rng),
    )
    everyones = [b._replace(topk_idx=b.topk_idx.where(b.topk_idx != 1, 0)) for b in everyones]
    gains = torch.tensor([1, -2, 0.5, 4])
    matrices = (gains[:, None, None] * torch.eye(256)).to(device, torch.bfloat16)
    how = Recipe("fp8_pow2", layout=layout, alignment=alignment)
    for early in (False, True):
        sent = []
        for buffer, recv in zip(buffers, wait_all(send_all(buffers, everyones, how)), strict=True):
            y, own = buffer.combine_input(recv), matrices[2 * buffer.rank :][:2]
            weights = recv.row_weights if early else None
            moe.down_gemm((recv.x, recv.scales), own, recv, row_weights=weights, out=y)
            ones = torch.ones_like(everyones[buffer.rank].topk_weights, device=device)
            sent.append(buffer.combine(y, recv, ones if early else None, async_op=True))
        for out, (x, ids, weights) in zip(wait_all(sent), everyones, strict=True):
            right = reference.round_trip(
                x, ids, weights, lambda e, rows: rows * gains[e], quant="fp8_pow2"
            )
            if not early:
                assert_same_bits(out, right)
            size = x.abs().float() * (weights * gains[ids]).abs().sum(1, keepdim=True)
            assert ((out.cpu().float() - right).abs() <= 2**-6 * size).all()


QUANTIZING = [
    Case("gate_up", gemms.E4M3, gemms.E4M3, width=512),
    Case("up", gemms.E5M2, by_block=False, width=140, depth=200),
    Case("gate_up", "mxfp4", gemms.E4M3, activation="swiglu_oai", bias=True, width=320),
    Case("up", "mxfp4", activation="relu2", width=96, depth=96),
    Case("gate_up", 4, width=256, rows="sorted"),
    Case("gate_up", width=200, rows="packed"),
]


@pytest.mark.parametrize("case", QUANTIZING, ids=str)
@torch.no_grad()
def test_experts_that_quantize_their_intermediate_rows(device, case):
    """The second matrix is the identity, so the result shows those rows."""
    counts = torch.tensor([70, 0, 1, 17, 33], dtype=torch.int32, device=device)
    up, *_ = gemms.weights_for(case, 5, torch.bfloat16, device)
    inner = case.width // (1 + (case.kind == "gate_up"))
    down = torch.eye(case.depth, inner, dtype=torch.bfloat16, device=device).expand(5, -1, -1)
    x = tuple(t if t is None else t.to(device) for t in gemms.input_for(case, 121, down.dtype)[:2])
    rows = counts
    if case.rows == "sorted":
        rows = gemms.sort(torch.randint(6, (121, 2)), 16, 5, device)
    plain, quantizing = (
        moe.Experts(up, down, activation=case.activation, quant=quant) for quant in (None, "fp8")
    )
    right, got = plain(x, rows)[:, :inner].float(), quantizing(x, rows)[:, :inner]

    steps = reference.quantize(right)[1].repeat_interleave(128, 1)[:, :inner]
    assert ((got - right).abs() <= 1.1 * (2**-4 + 2**-7) * right.abs() + 2**-9 * steps).all()
    assert ((got - right).abs() > 2**-6 * right.abs()).sum() > right.count_nonzero() / 4
    if case.rows != "sorted":
        alone = tuple(t if t is None else t[75:76] for t in x)
        assert_same_bits(quantizing(alone, counts.eq(17).int())[0, :inner], got[75])


@torch.no_grad()
def test_quantized_activations_may_pass_the_range_of_float16(device):
    one = torch.eye(128, dtype=torch.float16, device=device)[None]
    experts = moe.Experts(one * 32, one / 1024, activation="relu2", quant="fp8")
    got = experts(one[0, :4] * 28, torch.tensor([4], dtype=torch.int32, device=device))
    assert_same_bits(got, one[0, :4] * 784)  # by way of (32 * 28)^2 = 802,816


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_every_fp4_value_with_every_scale_is_exact(device, kind):
    """Rows of the identity read the weights out. Each channel of a step meets each code."""
    codes = ((torch.arange(256)[:, None] + torch.arange(128)) % 16).byte()[None]
    pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).to(device)
    if kind == "mxfp4":
        stored = (114 + torch.randint(27, (1, 256, 4))).byte()
        weights, scales = moe.Weights.mxfp4(pairs, stored.to(device)), (stored - 127.0).exp2()
    else:
        stored = ((torch.arange(256)[:, None] + 33 * torch.arange(8)) % 256).byte()[None]
        stored = stored.where(stored % 128 != 127, 0).view(gemms.E4M3)  # which are NaN
        weights = moe.Weights.nvfp4(pairs, stored.to(device), torch.ones(1, 256, device=device))
        scales = stored.float()
    x = torch.eye(128, dtype=torch.bfloat16, device=device)
    got = moe.down_gemm(x, weights, torch.tensor([128], dtype=torch.int32, device=device))
    right = E2M1[codes.long()] * scales.repeat_interleave(128 // scales.shape[2], 2)
    assert torch.equal(got.cpu().double(), right[0].T.double())


def test_mxfp4_keeps_scales_of_any_size(device):
    """Beside an output's largest, only those are lost that float32 could not add to it."""
    exponents = [[0, 0], [1, 27], [250, 224], [127, 100], [255, 127], [254, 90]]
    exponents = torch.tensor(exponents, dtype=torch.uint8, device=device)[None]
    blocks = torch.full((1, 6, 2, 16), 0x22, dtype=torch.uint8, device=device)  # ones
    blocks[0, 5, 0] = 0x80  # a scale means nothing among zeros
    x, counts = torch.eye(64, device=device)[::32], torch.tensor([2], dtype=torch.int32).to(device)
    right = (exponents[0].T.double() - 127).exp2().float()
    right[1, 3], right[:, 4], right[0, 5] = 0, torch.nan, 0
    got = moe.down_gemm(x, moe.Weights.mxfp4(blocks, exponents), counts)
    torch.testing.assert_close(got, right, rtol=0, atol=0, equal_nan=True)


def test_a_rank_without_experts(device):
    x, counts = torch.ones(3, 8, device=device), torch.ones(0, dtype=torch.int32, device=device)
    experts = moe.Experts(x.new_ones(0, 32, 8), x.new_ones(0, 8, 16))
    with torch.no_grad():
        assert torch.equal(experts(x, counts, out=x * 7), x * 7)


def test_bad_arguments(local, rng):
    x, w, counts = torch.ones(2, 4, 256), torch.ones(2, 6, 256), torch.ones(2, dtype=torch.int32)
    fp8, codes, scales = w.to(gemms.E4M3), w.byte(), torch.ones(2, 6, 2).half()
    how = Recipe(layout="rank")
    by_rank = wait_all(send_all(local(PAIR, "cpu"), batches(PAIR, rng), how))[0]
    for call, message in [
        (lambda: moe.up_gemm(x[..., :8], w, counts), r"x has shape \[2, 4, 8\]"),
        (lambda: moe.up_gemm(x[:1], w, counts), r"x has shape \[1, 4, 256\]"),
        (lambda: moe.up_gemm(x.half(), w, counts), "convert them to one"),
        (lambda: moe.up_gemm(x.to(gemms.E4M3), w, counts), "no scales"),
        (lambda: moe.Weights(w.to(torch.uint8)), "seem to be packed; pass them to Weights.mxfp4"),
        (lambda: moe.Weights.wna16(w.int(), w, bits=4), "torch.int32; pass one of torch.uint8$"),
        (lambda: moe.up_gemm((x.to(gemms.E4M3), x.int()), w, counts), 'quant="fp8"'),
        (lambda: moe.up_gemm((x.to(gemms.E4M3), x), w, counts), r"x\[1\] has shape"),
        (lambda: moe.up_gemm(x, w, counts.long()), "rows has dtype"),
        (lambda: moe.up_gemm(x, w, counts[:1]), "rows has shape"),
        (lambda: moe.up_gemm(x, w, by_rank), 'layout="rank"'),
        (lambda: moe.up_gemm(x, w, counts, activation="swish"), "activation='swish'"),
        (lambda: moe.up_gemm(x, w, counts, out=x), "out has shape"),
        (lambda: moe.up_gemm(x, w[0], counts), "values has shape"),
        (lambda: moe.up_gemm(x, None, counts), "values is a NoneType"),
        (lambda: moe.gate_up_gemm(x, w[:, :5], counts), "5 outputs"),
        (lambda: moe.down_gemm(x, w, counts, row_weights=x), "row_weights has shape"),
        (lambda: moe.Weights(fp8), "pass their scales"),
        (lambda: moe.Weights(fp8, w), "scales has shape"),
        (lambda: moe.Weights(w, bias=w), "bias has shape"),
        (lambda: moe.Weights.wna16(codes, scales, bits=3), "bits=3"),
        (lambda: moe.Weights.wna16(codes[..., :8], scales, bits=4), "multiple of 16"),
        (lambda: moe.Weights.wna16(codes, scales, codes, bits=4), "qzeros has shape"),
        (lambda: moe.SortedRows(counts, counts, counts, 8, 1), "block_size=8"),
        (lambda: moe.Experts(w, w), "up has shape"),
        (lambda: moe.Experts(w, w.mT, quant="nvfp4"), "quant='nvfp4'"),
        (lambda: moe.Experts(w, w.mT, activation="swiglu_oai"), "needs a gate"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "time", "method"),
    [("gemms", "int4_down", []), ("layer", "gemms", []), ("layer", "layer", ["--method=mirror"])],
)
def test_the_benchmarks_check_and_report(device, suite, time, method, tmp_path):
    flags = ["--experts=4", "--hidden=256", "--top-k=2", "--max-tokens=8", "--ranks=2"]
    flags += [
        f"--device={device}",
        "--tokens=8",
        "--repeats=2",
        "--iterations=1",
        "--intermediate=128",
    ]
    command = [sys.executable, "-m", "ll_ep", "bench", "--suite", suite, *method, *flags]
    result = run([*command, "--json", tmp_path / "report"])
    assert "tokens per rank" in result.stdout, result.stderr
    assert json.loads((tmp_path / "report").read_text())["results"][0]["us"][time]["p50"] > 0
    assert main(["bench", "--suite", suite, "--shim"]) == 2


@pytest.mark.parametrize(("has_fp8", "names"), [(True, ["fp8", "mxfp4"]), (False, [])])
def test_the_layer_suite_quantizes_only_where_it_can(local, rng, monkeypatch, has_fp8, names):
    monkeypatch.setattr(layer_suite, "multiplies_fp8", lambda device: has_fp8)
    (buffer,), (tokens,) = local(ALONE, "cpu"), batches(ALONE, rng)
    layers = layer_suite._quantized_layers(buffer, ALONE, [(4, 64, 256), (4, 256, 32)], tokens)
    assert [name for name, _ in layers] == names
