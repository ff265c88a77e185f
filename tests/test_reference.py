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


def test_dispatch_sorts_by_rank_then_token_with_one_row_for_a_repeat():
    x = [torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[10.0], [11.0]])]
    ids = [torch.tensor([[3, 3], [0, -1], [1, 3]]), torch.tensor([[2, 0], [3, 1]])]
    rows = reference.dispatch(x, ids, expert=3)
    assert rows.x.flatten().tolist() == [0, 2, 11]
    assert (rows.src_rank.tolist(), rows.src_token.tolist()) == ([0, 0, 1], [0, 2, 1])
