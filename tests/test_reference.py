"""The reference itself, against the guarantees worked out one number at a time."""

import numpy as np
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


def test_local_sums_round_once_on_each_rank():
    answers, ids = torch.tensor([[[256.0], [1], [1]]]).bfloat16(), torch.tensor([[0, 7, 2]])
    ranks = reference.ranks_of(ids, num_experts=8, world_size=3)
    assert ranks.tolist() == [[0, 2, 0]]
    assert reference.combine(answers, ids).item() == 258
    assert reference.combine(answers, ids, ranks=ranks).item() == 256  # 257 is no bfloat16


def test_dispatch_sorts_by_rank_then_token_with_one_row_for_a_repeat():
    x = [torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[10.0], [11.0]])]
    ids = [torch.tensor([[3, 3], [0, -1], [1, 3]]), torch.tensor([[2, 0], [3, 1]])]
    rows = reference.dispatch(x, ids, expert=3)
    assert rows.x.flatten().tolist() == [0, 2, 11]
    assert (rows.src_rank.tolist(), rows.src_token.tolist()) == ([0, 0, 1], [0, 2, 1])
