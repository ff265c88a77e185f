"""Tensors whose values are not where their address says."""

import numpy as np
import pytest
import torch
import torch.distributed._functional_collectives as collectives
from helpers import ALONE, PAIR, answer, assert_same_bits, expected, join, tokens
from processes import check_ranks
from shims import Trip, join_shim
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

from ll_ep import moe
from ll_ep._testing.tokens import Tokens


def layer_on(buffer, seed):
    torch.manual_seed(seed)
    sizes = [(len(buffer.local_experts), *size) for size in ((64, 256), (256, 64))]
    experts = moe.Experts(
        *(torch.randn(size).to(buffer.device, buffer.dtype) / 8 for size in sizes)
    )
    return moe.MoE(buffer, experts)


def through_wrappers(group, device, seed):
    rng, mesh = np.random.default_rng(seed), DeviceMesh.from_group(group, device)
    buffer, shim = join(group, PAIR, device), join_shim(group, PAIR, device)
    layer = layer_on(buffer, seed)

    def replicated(tensor):
        return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)

    for wrap in (replicated, collectives.AsyncCollectiveTensor):
        plain = tokens(PAIR, 8, rng)
        batch = plain.to(device)
        wrapped, out = Tokens(*map(wrap, batch)), wrap(torch.zeros_like(batch.x))
        recv = buffer.dispatch(*wrapped)
        y = wrap(answer(buffer, recv))
        assert_same_bits(buffer.combine(y, recv), expected(plain))
        assert_same_bits(buffer.combine(y, recv, wrapped.topk_weights, out=out), expected(plain))
        trip = Trip(shim, PAIR, plain)
        trip.x, trip.ids, trip.weights = wrapped
        trip.dispatch().combine(wrap(trip.outputs())).verify()
        with torch.no_grad():
            assert_same_bits(layer(*wrapped), layer(*batch))

    x, ids, weights = batch
    summed = collectives.all_reduce(weights.cpu() / 2, "sum", group)  # a real one, still under way
    recv = buffer.dispatch(x, ids, summed.to(device))
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(plain))
    gradients = []
    for wrap in (replicated, lambda tensor: tensor):
        leaf = x.clone().requires_grad_()
        layer(wrap(leaf), ids, weights).sum().backward()
        gradients.append(leaf.grad)
    assert_same_bits(*gradients)
    for placement in (Shard(0), Partial()):
        with pytest.raises(ValueError, match=r"topk_weights is a DTensor .* \.to_local\(\)"):
            buffer.dispatch(x, ids, DTensor.from_local(weights, mesh, [placement], run_check=False))


def test_wrappers_stand_for_their_values(device, seed):
    check_ranks(2, through_wrappers, device, seed, poisoned=False)


class Hollow(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def shrunk_to(fraction):
    def shrink(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(int(tensor.nbytes * fraction))
        return tensor

    return shrink


HOLLOW = {
    "wrapper": Hollow,
    "freed": shrunk_to(0),
    "short": shrunk_to(0.5),
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
}


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_without_memory_is_refused(device, rng, seed, kind):
    hollow, plain = HOLLOW[kind], tokens(ALONE, 8, rng)
    expert_map = torch.tensor([[expert, -1] for expert in range(4)])
    buffer = join(None, ALONE, device, expert_map=expert_map)
    trip, layer = (
        Trip(join_shim(None, ALONE, device), ALONE, plain).dispatch(),
        layer_on(buffer, seed),
    )
    x, ids, weights = plain.to(device)
    recv, one = buffer.dispatch(x, ids, weights), torch.ones(1, device=device)
    calls = {
        "x": lambda: buffer.dispatch(hollow(x), ids),
        "topk_idx": lambda: buffer.dispatch(x, hollow(ids)),
        "topk_weights": lambda: layer(x, ids, hollow(weights)),
        "global_scale": lambda: buffer.dispatch(x, ids, quant="nvfp4", global_scale=hollow(one)),
        "y": lambda: buffer.combine(hollow(recv.x), recv),
        "out": lambda: buffer.combine(recv.x, recv, out=hollow(x)),
        "expert_map": lambda: buffer.set_expert_map(hollow(expert_map)),
        "combine_wait_recv_cost_stats": lambda: trip.combine(
            combine_wait_recv_cost_stats=hollow(one.long())
        ),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name} is a .* no memory behind it"):
            call()
    with pytest.raises(ValueError, match="no memory behind it"):
        torch.vmap(lambda rows: buffer.dispatch(rows, ids).counts)(x[None])
    assert_same_bits(buffer.combine(answer(buffer, recv), recv), expected(plain))


@pytest.mark.gpu
def test_the_gemm_kernel_refuses_them_too():
    x, weights = (torch.ones(size, device="cuda") for size in ((4, 64), (1, 64, 64)))
    counts, freed = torch.tensor([4], dtype=torch.int32, device="cuda"), HOLLOW["freed"]
    for arguments in (
        (freed(x), weights, counts),
        (x, freed(weights), counts),
        (x, weights, freed(counts)),
    ):
        with pytest.raises(ValueError, match="no memory behind it"):
            moe.up_gemm(*arguments)
    wrapped = map(collectives.AsyncCollectiveTensor, (x, weights, counts))
    assert moe.up_gemm(*wrapped, activation=None).unique().tolist() == [64]
