"""FastMoE's exchange."""

import pytest
import torch
import torch.distributed as dist
from processes import check_ranks

from ll_ep.compat import fastmoe

LOCAL = 2


def exchange(world, device, backend, seed):
    torch.manual_seed(seed)
    members = list(range(world.size()))[-3:]
    group = dist.new_group(members, backend=backend)
    if world.rank() not in members:
        return
    fastmoe.ensure_nccl(group, torch.empty(0))
    rank, ranks = group.rank(), group.size()
    for dtype, most in ((torch.float64, 5), (torch.bfloat16, 2), (torch.float16, 1)):
        counts = torch.randint(most, (ranks, ranks * LOCAL))
        rows = [torch.randn(int(own.sum()), 6).to(dtype) for own in counts]
        runs = [own.split(sizes.tolist()) for own, sizes in zip(rows, counts, strict=True)]
        mine = range(rank * LOCAL, (rank + 1) * LOCAL)

        arriving = fastmoe.expert_exchange(counts[rank].to(device), LOCAL, ranks)
        assert arriving.device.type == device
        assert arriving.tolist() == counts[:, mine].flatten().tolist()
        sizes, x = (counts[rank], arriving.cpu()), rows[rank].to(device).requires_grad_()
        got = fastmoe.global_scatter(x, *sizes, int(arriving.sum()), ranks)
        assert torch.equal(got.cpu(), torch.cat([run[e] for e in mine for run in runs]))
        back = fastmoe.global_gather(got * got, *sizes, len(x), ranks)
        assert torch.equal(back, x * x)
        back.backward(pull := x.detach().flip(0))
        assert torch.equal(x.grad, 2 * (pull * x))

    for call, message in [
        (lambda: fastmoe.expert_exchange(counts[0], LOCAL, 9), "n_workers=9"),
        (lambda: fastmoe.expert_exchange(counts[0].int(), LOCAL, ranks), "int64"),
        (lambda: fastmoe.expert_exchange(counts[0], 3, ranks), "local_expert_count has shape"),
        (lambda: fastmoe.global_scatter(x, *sizes, 7, ranks), "batch_size=7"),
        (lambda: fastmoe.global_gather(torch.ones(3, 6), *sizes, 0, ranks), "has 3 rows"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_counts_order_and_gradients_in_a_subgroup(device, seed):
    check_ranks(4, exchange, device, "gloo", seed)


@pytest.mark.gpu
def test_over_nccl(seed):
    check_ranks(1, exchange, "cuda", "nccl", seed, NCCL_SOCKET_IFNAME="lo")
