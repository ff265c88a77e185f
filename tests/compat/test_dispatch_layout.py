"""DeepEP's `get_dispatch_layout`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ll_ep.compat import deep_ep


class Largest(TorchDispatchMode):
    """Finds the most items that any operator returns."""

    items = 0

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.items = max(self.items, result.numel())
        return result


@pytest.fixture
def buffer(device):
    yield (made := deep_ep.Buffer(None, 2**21, device=device))
    made.destroy()


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 3), (5, 0), (50, 1), (50, 6)])
def test_a_token_counts_once_for_each_expert_that_it_names(buffer, device, rng, tokens, top_k):
    ids = torch.from_numpy(rng.integers(-2, 9, (tokens, top_k))).to(device)
    by_rank, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 7)
    named = (ids[..., None] == torch.arange(7, device=device)).any(1)
    torch.testing.assert_close(by_expert, named.sum(0).int())
    torch.testing.assert_close(in_rank, named.any(1, keepdim=True))
    torch.testing.assert_close(by_rank, in_rank.sum(0).int())


def test_memory_follows_the_choices_and_not_the_experts(buffer, device):
    ids = torch.arange(40960 * 8, device=device).view(-1, 8) % 2560
    with Largest() as largest:
        by_expert = buffer.get_dispatch_layout(ids, 2560)[2]
    assert by_expert.tolist() == [128] * 2560 and largest.items == ids.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_host_does_not_wait(buffer, device):
    ids = torch.randint(256, (4096, 8), device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        buffer.get_dispatch_layout(ids, 256)
    finally:
        torch.cuda.set_sync_debug_mode("default")
