"""The benchmark's use of other libraries, against stand-ins with their signatures."""

import sys
import types

import numpy as np
import pytest
from helpers import PAIR, join, tokens
from processes import check_ranks

from ll_ep._cli import peers


class DeepEPBuffer:
    gain = 1

    def __init__(self, group, *, num_rdma_bytes, low_latency_mode, num_qps_per_rank, **_):
        assert (num_rdma_bytes, low_latency_mode, num_qps_per_rank) == (1234, True, 2)
        self.buffer = join(group, PAIR, "cpu")

    @staticmethod
    def get_low_latency_rdma_size_hint(max_tokens, hidden, num_ranks, num_experts):
        assert (max_tokens, hidden, num_ranks, num_experts) == (8, 256, 2, 4)
        return 1234

    def low_latency_dispatch(self, x, topk_idx, max_tokens, num_experts, *, use_fp8):
        assert (max_tokens, num_experts) == (8, 4)
        recv = self.buffer.dispatch(x, topk_idx, quant="fp8" if use_fp8 else None)
        return (recv.x, recv.scales) if use_fp8 else recv.x, recv.counts, recv, None, None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle):
        return self.gain * self.buffer.combine(x, handle, topk_weights), None, None


def with_deep_ep(group, seed):
    sys.modules["deep_ep"] = types.SimpleNamespace(Buffer=DeepEPBuffer)
    batch = tokens(PAIR, 8, np.random.default_rng(seed + group.rank()))
    for quant in (None, "fp8"):
        assert peers.DeepEP(PAIR, batch, quant).combine().shape == batch.x.shape
    DeepEPBuffer.gain = 2
    with pytest.raises(peers.Unsuitable, match="other tokens"):
        peers.DeepEP(PAIR, batch, None)


def test_deep_ep_is_checked_before_it_is_timed(seed):
    check_ranks(2, with_deep_ep, seed)
