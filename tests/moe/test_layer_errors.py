"""An error on one rank of a layer leaves no peer waiting, and the layer goes on."""

import numpy as np
import pytest
import torch
from helpers import IN_PLACE, PAIR, assert_same_bits, join
from layers import batch_of, layer_for, whole_model
from processes import check_ranks

import ll_ep
from ll_ep._abi.outputs import OutputSpec


class Fault(Exception):
    pass


def fail(*_):
    raise Fault


def each_variant(group, device, seed):
    """A layer, a batch of three chunks, and the right output."""
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, device)
    for options, overlap in (({}, False), ({"on_timeout": "mask", "in_place": IN_PLACE}, True)):
        with join(group, PAIR, device, timeout=10, **options) as buffer:
            layer = layer_for(buffer, *model, overlap=overlap)
            batch = batch_of(20, rng, PAIR.dtype, device)
            batch[1][0] = torch.tensor([0, 3])
            with torch.no_grad():
                right = layer(*batch)
                yield layer, batch, right
                assert_same_bits(layer(*batch), right)
            buffer.check()
            assert not options or buffer.masked_ranks() == []


def with_a_bad_id(group, device, seed):
    for layer, (x, ids, weights), right in each_variant(group, device, seed):
        bad, spoilt = ids.clone(), right.clone()
        if group.rank() == 1:
            bad[13, 1], spoilt[13] = 99, torch.nan
        for next_step in (layer.buffer.check, lambda: layer(x, ids, weights)):  # noqa: B023
            assert_same_bits(layer(x, bad, weights), spoilt)
            if group.rank() == 1:
                with pytest.raises(ll_ep.RoutingError, match="token 13 to expert 99"):
                    next_step()
            else:
                next_step()


def test_a_bad_id_costs_one_token_and_one_error(device, seed):
    check_ranks(2, with_a_bad_id, device, seed)


def with_failing_modules(group, device, seed):
    for layer, batch, right in each_variant(group, device, seed):
        faults = [(layer.shared, fail), (layer.experts, fail), (layer.experts, lambda *_: "rows")]
        for module, hook in faults:
            if group.rank() == 1:
                with module.register_forward_hook(hook), pytest.raises((Fault, TypeError)):
                    layer(*batch)
            elif module is layer.shared:
                assert_same_bits(layer(*batch), right)
            else:
                lacking = (batch[1] >= 2).any(1, keepdim=True)
                assert_same_bits(layer(*batch), right.masked_fill(lacking, torch.nan))
                with pytest.raises(ll_ep.Error, match=r"rank 1 .* its experts raised"):
                    layer.buffer.check()


def test_an_exception_in_a_module_stays_on_its_rank(device, seed):
    check_ranks(2, with_failing_modules, device, seed)


def failing_backward(group, device, seed):
    for layer, (x, *choices), _ in each_variant(group, device, seed):
        with torch.enable_grad():
            loss = layer(leaf := x.clone().requires_grad_(), *choices).sum()
            if group.rank() == 1:
                with layer.experts.register_forward_hook(fail), pytest.raises(Fault):
                    loss.backward()
            else:
                loss.backward()
                assert leaf.grad[0].isnan().all()
                with pytest.raises(ll_ep.Error, match="its experts raised"):
                    layer.buffer.check()


def test_an_exception_in_the_backward_pass(device, seed):
    check_ranks(2, failing_backward, device, seed)


def disagreeing(group, device, seed):
    for layer, batch, _ in each_variant(group, device, seed):
        layer.quant = "fp8" if group.rank() else None
        with pytest.raises(ll_ep.ConfigMismatch, match="different quant"):
            layer(*batch)
        layer.quant = None


def test_layers_that_disagree_raise_on_all_ranks(device, seed):
    check_ranks(2, disagreeing, device, seed)


def out_of_memory(group, device, seed):
    allocators = OutputSpec.allocators

    def too_large(spec):
        is_large = spec.is_batch and spec.rows[0] > 0
        torch.empty(2**60 * is_large, dtype=torch.uint8, device=device)
        return allocators.func(spec)

    for layer, batch, _ in each_variant(group, device, seed):
        if layer.overlap:  # which goes in chunks
            continue
        OutputSpec.allocators = property(too_large) if group.rank() else allocators
        kind = torch.OutOfMemoryError if group.rank() else ll_ep.Error
        with pytest.raises(kind, match=r"rows takes|rank 1 had no room"):
            layer(*batch)
            layer.buffer.check()
        OutputSpec.allocators = allocators


def test_a_batch_that_does_not_fit_on_one_rank(device, seed):
    check_ranks(2, out_of_memory, device, seed)


def with_a_map_for_each_layer(group, device, seed):
    rng, model = np.random.default_rng(seed + group.rank()), whole_model(seed, PAIR.dtype, device)
    first = torch.tensor([[3], [0], [0], [1]])  # two ids share an expert
    x, ids, weights = batch_of(20, rng, PAIR.dtype, device)
    grads = []
    for expert_map in (first, None):
        with join(group, PAIR, device, expert_map=expert_map) as buffer:
            layer, leaf = layer_for(buffer, *model), x.clone().requires_grad_()
            if expert_map is None:
                out = layer(leaf, ll_ep.reference.map_experts(ids, first.to(device), 0), weights)
            else:
                out = layer(leaf, ids, weights)
                buffer.set_expert_map(first.flip(0))
            grads.append(torch.autograd.grad(out.sum(), (leaf, *layer.experts.parameters())))
    for got, right in zip(*grads, strict=True):
        assert_same_bits(got, right)


def test_a_backward_pass_keeps_the_map_of_its_forward_pass(device, seed):
    check_ranks(2, with_a_map_for_each_layer, device, seed)


def with_experts_of_its_own(group):
    with join(group, PAIR, "cpu") as buffer:
        layer = ll_ep.moe.MoE(buffer, torch.nn.Linear(2, 2), shared=torch.nn.Linear(2, 2))
        own = layer.experts.weight.detach().fill_(group.rank()).clone()
        with pytest.raises(ll_ep.Error, match=r"would copy rank 0's experts\.weight"):
            torch.nn.parallel.DistributedDataParallel(layer)
        layer._ddp_params_and_buffers_to_ignore = ["experts.weight", "experts.bias"]
        torch.nn.parallel.DistributedDataParallel(layer)
        assert torch.equal(layer.experts.weight, own)


def test_ddp_does_not_copy_experts_of_an_unknown_kind():
    check_ranks(2, with_experts_of_its_own)
