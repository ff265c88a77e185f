"""The reference itself, against the guarantees worked out one number at a time."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import SMALL, tokens

from ll_ep import reference


def test_combine_rounds_each_product_and_each_sum_in_order(rng):
    answers = torch.from_numpy(rng.standard_normal((4, 5, 6), "float32"))
    weights = torch.from_numpy(rng.standard_normal((4, 5), "float32"))
    ids = torch.from_numpy(rng.integers(-1, 3, (4, 5)))
    weights[ids < 0] = torch.nan
    out = reference.combine(answers, ids, weights)
    for token, channel in np.ndindex(4, 6):
        total = np.float32(0)
        for k in range(5):
            if ids[token, k] >= 0:
                total = total + weights.numpy()[token, k] * answers.numpy()[token, k, channel]
        assert out.numpy()[token, channel] == total


def test_quantize_picks_the_nearest_code_in_each_group(rng):
    x = tokens(SMALL, 3, rng).x[:, :300].float()
    x[0, :128] = 0
    data, scales = reference.quantize(x)
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    assert scales.shape == (3, 3)
    for token, channel in np.ndindex(3, 300):
        group = x.numpy()[token, channel // 128 * 128 :][:128]
        amax = max(np.float32(1e-4), np.abs(group).max())
        assert scales.numpy()[token, channel // 128] == amax * np.float32(1 / 448)
        scaled = x.numpy()[token, channel] * (np.float32(448) / amax)
        assert abs(float(data[token, channel]) - float(scaled)) == min(
            abs(float(code) - abs(float(scaled))) for code in codes
        )


def test_power_of_two_scales_are_the_least_that_fit(rng):
    x = tokens(SMALL, 20, rng).x.float()
    for quant, group in (("fp8_pow2", 128), ("mxfp8", 32)):
        data, scales = reference.quantize(x, quant)
        amax = x.unflatten(1, (-1, group)).abs().amax(2).clamp(min=1e-4)
        assert torch.equal(scales.float(), 2 ** (amax * np.float32(1 / 448)).double().log2().ceil())
        scaled = x / scales.float().repeat_interleave(group, 1)
        assert torch.equal(data.float(), scaled.to(torch.float8_e4m3fn).float())


def test_nvfp4_rounds_to_the_nearest_even_code():
    x = torch.tensor([[0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.5, -3, 0, 0, 0, 1.5, 6]])
    data, scales = reference.quantize(x * 4, "nvfp4", torch.tensor(0.5))
    assert scales.float().tolist() == [[2]]
    assert data.tolist() == [[0x10, 0x22, 0x44, 0x66, 0x97, 0x0D, 0x00, 0x73]]
    values = reference.dequantize(data, scales, torch.float32, "nvfp4", torch.tensor(0.5)) / 4
    assert values.tolist() == [[0, 0.5, 1, 1, 2, 2, 4, 4, 6, -0.5, -3, 0, 0, 0, 1.5, 6]]


def test_sums_by_rank_round_once_on_each_rank():
    answers, ids = torch.tensor([[[256.0], [1], [1]]]).bfloat16(), torch.tensor([[0, 7, 2]])
    ranks = reference.ranks_of(ids, num_experts=8, world_size=3)
    assert ranks.tolist() == [[0, 2, 0]]
    assert reference.combine(answers, ids).item() == 258
    assert reference.combine(answers, ids, ranks=ranks).item() == 256  # 257 is no bfloat16


def _in_steps(values, bits):
    """Tries every step, from the least on."""
    for power in itertools.count(-97 - bits):
        steps = [round(Fraction(float(value)) / Fraction(2) ** power) for value in values]
        if max(map(abs, steps)) < 2 ** (bits - 2):
            return np.float32([count * 2.0**power for count in steps])


def _subtree(terms, first, size, rounded):
    """`terms` has the place and the value of each choice, in `size` places from `first` on."""
    inside = [(place, value) for place, value in terms if first <= place < first + size]
    if len(inside) <= 1:
        return rounded(inside[0][1]) if inside else None
    half = size // 2
    halves = [_subtree(inside, start, half, rounded) for start in (first, first + half)]
    present = [each for each in halves if each is not None]
    return rounded(present[0] + present[1]) if len(present) == 2 else present[0]


@pytest.mark.parametrize(
    ("dtype", "quant", "bits"),
    [(torch.bfloat16, None, 16), (torch.float32, "block12", 12), (torch.float32, None, 32)],
)
def test_the_tree_halves_the_experts_and_rounds_each_leaf_and_merge(rng, dtype, quant, bits):
    """12 experts are four runs of three, each of which has room for four."""
    answers = torch.from_numpy(rng.standard_normal((12, 7, 8), "float32")).to(dtype)
    weights = torch.from_numpy(rng.standard_normal((12, 7), "float32"))
    ids = torch.from_numpy(rng.integers(-1, 12, (12, 7)))
    ids[:, 0] = ids[:, 0].abs()
    out = reference.combine(answers, ids, weights, reduce="local", num_experts=12, quant=quant)
    products = (weights[..., None] * answers.float()).numpy()
    for token, chosen in enumerate(ids.tolist()):
        terms = [
            (8 * (expert // 3 * 4 + expert % 3) + k, products[token, k])
            for k, expert in enumerate(chosen)
            if expert >= 0
        ]
        total = _subtree(terms, 0, 8 * 16, lambda row: row if bits == 32 else _in_steps(row, bits))
        assert torch.equal(out[token], torch.from_numpy(total).to(dtype))


def test_a_block_shares_its_step_and_its_faults():
    def lone(*values):
        answers, ids = torch.tensor([[values]]), torch.zeros(1, 1, dtype=int)
        return reference.combine(answers, ids, reduce="node", num_experts=1, quant="block12")[0]

    assert lone(1023.25, 1.0, 0.5, 1.5).tolist() == [1023, 1, 0, 2]
    assert lone(1023.5, 1.0, 3.0, -1023.0).tolist() == [1024, 0, 4, -1024]  # the step has doubled
    for bad in (torch.inf, torch.nan, 2.0**114):
        assert lone(bad, *[1.0] * 8).isnan().tolist() == [True] * 8 + [False]


def test_the_tree_errs_as_little_as_the_exact_sum(rng):
    answers = torch.from_numpy(rng.standard_normal((64, 8, 256), "float32")).bfloat16()
    weights, ids = torch.from_numpy(rng.random((64, 32), "float32")).topk(8)
    truth = (weights[..., None].double() * answers).sum(1)

    def error(**how):
        return (reference.combine(answers, ids, weights, num_experts=32, **how) - truth).norm()

    assert (
        error(reduce="node") < 1.01 * error() < error(reduce="node", quant="block12") < 2 * error()
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"reduce": "local"}, "without num_experts"),
        ({"reduce": "tree"}, "reduce='tree'"),
        ({"quant": "block12"}, 'pass reduce="local"'),
    ],
)
def test_a_tree_needs_all_its_options(how, message):
    with pytest.raises(ValueError, match=message):
        reference.combine(torch.ones(1, 1, 8), torch.zeros(1, 1, dtype=int), **how)


def test_dispatch_sorts_by_rank_then_token_with_one_row_for_a_repeat():
    x = [torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[10.0], [11.0]])]
    ids = [torch.tensor([[3, 3], [0, -1], [1, 3]]), torch.tensor([[2, 0], [3, 1]])]
    rows = reference.dispatch(x, ids, expert=3)
    assert rows.x.flatten().tolist() == [0, 2, 11]
    assert (rows.src_rank.tolist(), rows.src_token.tolist()) == ([0, 0, 1], [0, 2, 1])
