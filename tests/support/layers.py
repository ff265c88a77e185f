"""A small MoE layer with random weights."""

import torch
from helpers import PAIR, tokens

from ll_ep import moe

INNER = 64


def whole_model(seed, dtype, device):
    torch.manual_seed(seed)
    sizes = [(4, 2 * INNER, PAIR.hidden), (4, PAIR.hidden, INNER), (PAIR.hidden, PAIR.hidden)]
    return [(torch.randn(size) / size[-1] ** 0.5).to(device, dtype) for size in sizes]


def layer_for(buffer, up, down, matrix, **options):
    own = slice(buffer.local_experts.start, buffer.local_experts.stop)
    shared = torch.nn.Linear(PAIR.hidden, PAIR.hidden, bias=False)
    shared.weight = torch.nn.Parameter(matrix)
    return moe.MoE(buffer, moe.Experts(up[own], down[own]), shared=shared, **options)


def batch_of(count, rng, dtype, device):
    x, ids, weights = tokens(PAIR, count, rng).to(device)
    return torch.from_numpy(rng.standard_normal(x.shape)).to(device, dtype), ids, weights
