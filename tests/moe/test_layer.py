"""The MoE layer, against one process that holds all experts."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gemms import E4M3, E5M2, Case, weights_for
from helpers import ALONE, IN_PLACE, PAIR, assert_same_bits, join, launched_by, tune
from layers import batch_of, layer_for, whole_model
from processes import check_ranks

import ll_ep
from ll_ep import moe, reference


def dense(x, ids, weights, up, down, matrix):
    gate, value = torch.einsum("th,enh->ten", x, up).chunk(2, 2)
    answers = torch.einsum("ten,ehn->teh", F.silu(gate) * value, down)
    chosen = answers[torch.arange(len(x))[:, None], ids]
    return (chosen * (weights * (ids >= 0))[..., None]).sum(1) + x @ matrix.T


def assert_near(got, right, tolerance):
    assert got.shape == right.shape
    assert (got.double() - right).norm() <= tolerance * right.norm()


def any_batches(group, device, seed, options):
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, device)
    exact = [part.double() for part in model]
    for in_place in ((), IN_PLACE):
        with (
            join(group, PAIR, device, in_place=in_place, **options) as buffer,
            torch.inference_mode(),
        ):
            for counts in ((8, 3), (0, 0), (1, 21), (17, 0), (40, 75), (40, 1)):
                x, ids, weights = batch = batch_of(counts[group.rank()], rng, PAIR.dtype, device)
                out = layer_for(buffer, *model)(*batch)
                assert_near(out, dense(x.double(), ids, weights, *exact), 2**-7)
                assert_same_bits(layer_for(buffer, *model, overlap=True)(*batch), out)
                assert_same_bits(layer_for(buffer, *model)(*batch, chunks=10), out)
                quantized = layer_for(buffer, *model, quant="fp8")(*batch)
                assert_near(quantized, out, 2**-4)
                assert torch.equal(quantized, out) == bool((ids < 0).all())


def test_any_batches_in_chunks_and_overlapped(device, seed):
    check_ranks(2, any_batches, device, seed, {})


@pytest.mark.slow
def test_the_same_through_relays(seed):
    check_ranks(2, any_batches, "cpu", seed, {"ranks_per_node": 1, "route": "relay"})


def stored_at_home(group, device, seed):
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, device)
    with (
        join(group, PAIR, device) as buffer,
        torch.inference_mode(),
        pytest.MonkeyPatch.context() as patch,
    ):
        names = launched_by(buffer, patch)
        for options in ({}, {"overlap": True, "quant": "fp8"}):
            layer, batch = (
                layer_for(buffer, *model, **options),
                batch_of(7, rng, PAIR.dtype, device),
            )
            for shared in (layer.shared, None):  # without it the calls are synchronous
                layer.shared, outputs = shared, []
                for most in (8, 2, 2):
                    tune(buffer, homeless_tokens=most)
                    names.clear()
                    outputs.append(layer(*batch))
                    assert ("combine_homes" in names) == (most == 2)
                    assert_same_bits(outputs[-1], outputs[0])
        layer.experts.register_forward_hook(lambda module, inputs, y: 2 * y)
        assert_same_bits(layer(*batch), 2 * outputs[0])

        layer = layer_for(buffer, *model)
        right = layer(*batch)
        with pytest.MonkeyPatch.context() as failing:
            if group.rank() == 1:
                failing.setattr("ll_ep.moe._experts.run_gemms", lambda *_: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    layer(*batch)
            else:
                needs_them = (batch[1] >= 2).any(1, keepdim=True)
                assert_same_bits(layer(*batch), right.masked_fill(needs_them, torch.nan))
                with pytest.raises(ll_ep.Error, match="rank 1"):
                    buffer.check()
        assert_same_bits(layer(*batch), right)


def test_outputs_that_the_gemm_stores_at_home(device, seed):
    check_ranks(2, stored_at_home, device, seed)


def gradients(group, device, seed, dtype, tolerance):
    rng, rank = np.random.default_rng(seed), group.rank()
    model = whole_model(seed, dtype, device)
    with join(group, PAIR, device, dtype=dtype) as buffer:
        for counts, ids_below in (
            ((19, 5), 4),
            ((3, 50), 4),
            ((0, 6), 2),
        ):  # then rank 1 gets no row
            batches = [batch_of(count, rng, dtype, device) for count in counts]
            batches = [(x, ids.where(ids < 0, ids % ids_below), w) for x, ids, w in batches]
            pulls = [batch_of(count, rng, dtype, device)[0] for count in counts]
            exact = [part.double().requires_grad_() for part in model]
            wide = [
                (x.double().requires_grad_(), i, w.double().requires_grad_()) for x, i, w in batches
            ]
            for batch, pull in zip(wide, pulls, strict=True):
                dense(*batch, *exact).backward(pull.double())

            layer, (x, ids, weights) = (
                layer_for(buffer, *model, overlap=counts[0] > 3),
                batches[rank],
            )
            layer(x.requires_grad_(), ids, weights.requires_grad_()).backward(pulls[rank])
            assert_near(x.grad, wide[rank][0].grad, tolerance)
            assert_near(weights.grad, wide[rank][2].grad, tolerance)
            for own, whole in zip(layer.experts.parameters(), exact[:2], strict=True):
                assert_near(own.grad, whole.grad[2 * rank :][:2], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_gradients_against_one_process(device, seed, dtype, tolerance):
    check_ranks(2, gradients, device, seed, dtype, tolerance)


class KeepsItsWeights(torch.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = torch.nn.Parameter(matrix.clone())
        self.kept = moe.Weights(self.matrix)

    def forward(self, x, recv, out):
        inner = moe.up_gemm(x, self.kept, recv, activation=None)
        return moe.down_gemm(inner, self.matrix, recv)


def test_gradients_reach_a_parameter_by_any_reference_and_its_hooks_once(rng):
    matrix, shape = torch.randn(4, 256, 256) / 16, dataclasses.replace(ALONE, dtype=torch.float32)
    x, ids, weights = batch_of(20, rng, torch.float32, "cpu")
    with join(None, shape, "cpu") as buffer:
        own, plain, calls = (
            KeepsItsWeights(matrix),
            moe.Experts(matrix, matrix, activation=None),
            [],
        )
        plain.up.values.register_hook(calls.append)
        for experts in (own, plain):
            moe.MoE(buffer, experts)(x, ids, weights).sum().backward()
    torch.testing.assert_close(own.matrix.grad, plain.up.values.grad + plain.down.values.grad)
    assert len(calls) == 1


def long_inputs(group, device, seed):
    rng, model = np.random.default_rng(seed), whole_model(seed, PAIR.dtype, device)
    with join(group, PAIR, device) as buffer:
        layer, runs = layer_for(buffer, *model), []
        x, *choices = batch_of(70, rng, PAIR.dtype, device)
        layer.experts.register_forward_hook(lambda *_: runs.append(None))
        out = layer(x.requires_grad_(), *choices)
        assert len(runs) == 3  # a chunk of 8 tokens, and two batches of up to 32
        before = sum(buffer._comm.order.sent)
        out.sum().backward()
        assert sum(buffer._comm.order.sent) - before == 5 * 9  # one of four calls has totals
        with torch.no_grad():  # a rank that has no tokens of its own serves the batches too
            own = slice(70 * group.rank())
            assert_same_bits(layer(*(each[own] for each in (x, *choices))), out.detach()[own])


def test_long_inputs_go_in_batches(device, seed):
    check_ranks(2, long_inputs, device, seed)


def replayed(group, seed):
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, "cuda")
    with join(group, PAIR, "cuda", in_place=IN_PLACE) as buffer, torch.no_grad():
        for overlap in (False, True):
            layer, graph = layer_for(buffer, *model, overlap=overlap), torch.cuda.CUDAGraph()
            layer(*(statics := batch_of(13, rng, PAIR.dtype, "cuda")))
            with torch.cuda.graph(graph):
                captured = layer(*statics)
            for turn in range(4):
                for static, fresh in zip(
                    statics, batch_of(13, rng, PAIR.dtype, "cuda"), strict=True
                ):
                    static.copy_(fresh)
                eager = turn >> group.rank() & 1  # in every mix between the ranks
                out = layer(*statics) if eager else (graph.replay(), captured)[1]
                exact = [part.double() for part in (*statics[::2], *model)]
                assert_near(out, dense(exact[0], statics[1], *exact[1:]), 2**-7)


@pytest.mark.gpu
def test_one_graph_holds_the_layer(seed):
    check_ranks(2, replayed, seed)


def disagreeing(group, seed):
    rng, model = np.random.default_rng(seed), whole_model(seed, PAIR.dtype, "cpu")
    with join(group, PAIR, "cpu") as buffer:
        layer, batch = layer_for(buffer, *model), batch_of(9, rng, PAIR.dtype, "cpu")
        for call, message in [
            (lambda: layer(*batch, chunks=1), "chunks=1 is out of range"),
            (lambda: layer(batch[0], batch[1][:8], batch[2]), "topk_idx has shape"),
            (lambda: layer(batch[0].float(), *batch[1:]), "x has dtype"),
            (lambda: layer_for(buffer, *model, quant="nvfp4"), "quant='nvfp4'"),
            (lambda: moe.MoE(buffer, moe.Experts(*model[:2]))(*batch), "holds 4 experts"),
            (lambda: layer_for(buffer, *(m.half() for m in model))(*batch), "holds torch.float16"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                call()
        with pytest.raises(ll_ep.Error, match="no gradient"):
            layer_for(buffer, *model, quant="fp8")(*batch).sum().backward()
        with torch.no_grad():
            assert_same_bits(torch.compile(layer, backend="eager")(*batch), layer(*batch))
        if group.rank() == 0:
            layer(*(part[:8] for part in batch), chunks=1)
        else:
            with pytest.raises(ll_ep.Error, match=r"more chunks than .* rank 0"):
                layer(*batch)


def test_what_cannot_work_is_refused(seed):
    check_ranks(2, disagreeing, seed)


@pytest.mark.parametrize(
    ("form", "options", "error"),
    [
        (E4M3, {}, 0.03),
        (E5M2, {"by_block": False}, 0.06),
        ("mxfp4", {}, 0.13),
        ("nvfp4", {}, 0.11),
        (4, {"group": 32}, 0.09),
        (8, {"group": 16}, 0.006),
    ],
    ids=str,
)
def test_an_unquantized_state_is_quantized_as_it_loads(device, seed, form, options, error):
    torch.manual_seed(seed)
    sizes = [(160, 288), (288, 160)]
    cases = [Case("up", form, width=n, depth=d, bias=True, **options) for n, d in sizes]
    experts = moe.Experts(*(weights_for(c, 2, PAIR.dtype, device)[0] for c in cases), quant="fp8")
    new = [moe.Weights(torch.randn(2, *size), bias=torch.randn(2, size[0])) for size in sizes]
    new[0].values[:, :130, :128] = 0
    addresses = [tensor.data_ptr() for tensor in experts.buffers()]
    experts.load_state_dict(moe.Experts(*new).state_dict())
    assert addresses == [tensor.data_ptr() for tensor in experts.buffers()]  # for graphs
    for held, right in zip((experts.up, experts.down), new, strict=True):
        got = torch.stack([held.weights()._dequantized(e, held.values[e]) for e in range(2)])
        assert (got.cpu() - right.values).norm() < error * right.values.norm()
        assert torch.equal(held.bias.cpu(), right.bias.to(PAIR.dtype))


def test_repacked_fp8_takes_the_state_of_plain_fp8(seed):
    torch.manual_seed(seed)
    cases = (Case("up", E4M3, width=200, depth=160), Case("down", E4M3, width=160, depth=200))
    first, second = ([weights_for(c, 2, PAIR.dtype, "cpu")[0] for c in cases] for _ in range(2))
    loaded = moe.Experts(*first, quant="fp8")
    loaded.load_state_dict(moe.Experts(*second).state_dict())
    given = (torch.randn(5, 160), torch.tensor([2, 3], dtype=torch.int32))
    assert_same_bits(loaded(*given), moe.Experts(*second, quant="fp8")(*given))


@pytest.mark.parametrize("form", [E4M3, 4, "mxfp4"])
def test_quantized_experts_move_and_are_saved_with_their_module(device, seed, form):
    torch.manual_seed(seed)
    cases = (Case("up", form, width=128, depth=256), Case("down", form, width=256, depth=128))
    (up, up_exact, _), (down, down_exact, _) = (weights_for(c, 2, PAIR.dtype, "cpu") for c in cases)
    experts = moe.Experts(
        *(weights_for(c, 2, PAIR.dtype, "cpu")[0] for c in cases), activation="relu"
    )
    experts.load_state_dict(moe.Experts(up, down).state_dict())
    pair = reference.quantize(torch.randn(5, 256))
    counts = torch.tensor([0, 5], dtype=torch.int32, device=device)
    got = experts.to(device)(tuple(part.to(device) for part in pair), counts)
    right = (reference.dequantize(*pair, torch.float64) @ up_exact[1].T).relu() @ down_exact[1].T
    assert_near(got.cpu(), right, 2**-7)
