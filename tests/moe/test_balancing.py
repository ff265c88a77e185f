"""Layers with maps of their own, and moves of their experts, against layers that hold all.

Starting a job costs more than most checks, so one job makes many.
"""

import copy
import dataclasses
import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from gemms import E4M3, E5M2, Case, weights_for
from helpers import ALONE, PAIR, assert_same_bits, join
from layers import batch_of, whole_model
from placements import held, random_map
from processes import check_ranks
from torch.nn.utils import clip_grad_norm_

import ll_ep
from ll_ep import balance, moe
from ll_ep.moe import _transfers

E = PAIR.num_experts
# A rank has as many slots as the layer has experts, so a tensor's size does not tell whose it is.
ROOMY = dataclasses.replace(PAIR, num_experts=2 * E, dtype=torch.float32)
FIRST = balance.first_plan(E, world_size=2, slots=2 * E).expert_map
SHUFFLED = torch.tensor([[6, -1], [3, -1], [0, -1], [5, -1]])
REPLICATED = torch.tensor([[7, 2], [4, 6], [1, -1], [0, -1]])  # expert 1 twice on one rank


def assert_close(got, right):
    torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4, check_device=False)


class Twin:
    """A layer, and all of its experts in one place."""

    def __init__(self, buffer, seed, expert_map=FIRST):
        self.buffer = buffer
        self.whole = moe.Experts(*whole_model(seed, buffer.dtype, buffer.device)[:2])
        own = (each.detach()[held(expert_map, buffer)] for each in self.whole.parameters())
        self.layer = moe.MoE(buffer, moe.Experts(*own), expert_map=expert_map)
        self.rng = np.random.default_rng([seed, buffer.rank])

    def batch(self, count=None):
        count = 5 + 40 * self.buffer.rank if count is None else count  # chunks, and a batch
        return batch_of(count, self.rng, self.buffer.dtype, self.buffer.device)

    def right(self, x, ids, weights):
        gate, up = (self.whole.up.values[ids] @ x[:, None, :, None]).chunk(2, 2)
        y = (self.whole.down.values[ids] @ (F.silu(gate) * up))[..., 0]
        return (y * (weights * (ids >= 0))[..., None]).sum(1)

    def whole_state(self):
        return self.whole.state_dict(prefix="experts.")

    @torch.no_grad()
    def check(self, layer=None):
        batch = self.batch()
        assert_close((layer or self.layer)(*batch), self.right(*batch))


def maps_of_layers(buffer, seed, folder):
    rng = np.random.default_rng(seed)
    twins = [Twin(buffer, seed + n, random_map(rng, E, 2 * E)) for n in range(3)]
    for twin in twins:
        twin.check()
        twin.layer.overlap = True
        twin.check()
    given = buffer.new_expert_map(SHUFFLED)
    layer = moe.MoE(buffer, Twin(buffer, seed, REPLICATED).layer.experts, expert_map=given)
    given.set(REPLICATED)
    twins[0].check(layer)
    assert_close(layer.state_dict()["experts.up.values"].full_tensor(), twins[0].whole.up.values)


@torch.no_grad()
def moves(buffer, seed, folder):
    rng, twins = np.random.default_rng(seed), [Twin(buffer, seed + n) for n in range(2)]
    layers, batch = [twin.layer for twin in twins], twins[0].batch()
    before, spare = [layer(*batch) for layer in layers], copy.deepcopy(layers[0])
    addresses = [each.data_ptr() for layer in layers for each in layer.parameters()]
    for _ in range(8):
        maps = torch.stack([random_map(rng, E, 2 * E) for _ in layers])
        moe.move_experts(layers, maps)
        for twin, expert_map, right in zip(twins, maps, before, strict=True):
            assert_same_bits(twin.layer(*batch), right)
            for row, slot in enumerate(buffer.local_experts):
                for expert in (expert_map == slot).nonzero()[:, 0]:
                    got = twin.layer.experts.down.values[row]
                    assert torch.equal(got, twin.whole.down.values[expert])
    assert addresses == [each.data_ptr() for layer in layers for each in layer.parameters()]
    twins[0].check(spare)


@torch.no_grad()
def loads(buffer, seed, folder):
    twins = [Twin(buffer, seed, REPLICATED), Twin(buffer, seed + 1)]
    layers = [twin.layer for twin in twins]

    def run(twin):
        x, ids, weights = twin.batch()
        twin.layer(x, ids, weights)
        chosen = (ids.cpu()[:, :, None] == torch.arange(E)).any(1).sum(0)  # twice is one row
        dist.all_reduce(chosen)
        return chosen

    for restart in (lambda: moe.move_experts(layers, [SHUFFLED, REPLICATED]), buffer.reset, list):
        right = torch.stack([run(twin) + run(twin) for twin in twins])
        assert torch.equal(moe.expert_loads(layers), right)
        assert torch.equal(moe.expert_loads(layers[1]), right[1])
        restart()
    sizes = {"world_size": 2, "slots": 2 * E, "tokens": 512, "top_k": 2}
    plan = balance.plan(right * torch.tensor([50, 1, 1, 1]), **sizes)
    assert (plan.experts == 0).sum() == 4
    before = buffer.stats()
    moe.move_experts(layers, plan)
    assert buffer.stats().expert_tokens == before.expert_tokens  # weights are no tokens
    for twin in twins:
        twin.check()


def bad_plans(buffer, seed, folder):
    twins, is_odd = [Twin(buffer, seed + n) for n in range(2)], buffer.rank == 1
    layers = [twin.layer for twin in twins]
    before = [each.to_local().clone() for layer in layers for each in layer.parameters()]
    for bad, message in [
        (SHUFFLED.tolist(), "plan is a list"),
        (SHUFFLED.float(), "of type torch.float32"),
        (SHUFFLED[:3], "plan is for 3 experts; pass one for 4"),
        (SHUFFLED * 2, r"expert_map\[0\] is \[12, -1\]"),
        (SHUFFLED.flip(1), "list at least one"),
        (SHUFFLED.clamp(max=5), "slot 5 for experts 0 and 3"),
        (torch.tensor([[0, 1, 2], [3, -1, -1], [4, -1, -1], [5, -1, -1]]), "lists 3 replicas"),
        (torch.stack([SHUFFLED] * 2), "plan is for 3 layers; pass one for 2"),
        (balance.first_plan(E, world_size=2, slots=6), "for 6 slots; make it with slots=8"),
        (REPLICATED, "ranks 0 and 1 differ in plan"),
    ]:
        with pytest.raises((TypeError, ValueError, ll_ep.Error), match=message):
            moe.move_experts(layers, [SHUFFLED, bad if is_odd else SHUFFLED])
    with pytest.raises(ll_ep.ConfigMismatch, match="differ in layers"):
        moe.move_experts(layers[is_odd], SHUFFLED)
    layers[1].expert_map.set(FIRST.flip(0) if is_odd else FIRST)
    with pytest.raises(ll_ep.Error, match="none holds expert 2"):
        moe.move_experts(layers, [SHUFFLED] * 2)
    after = [each.to_local() for layer in layers for each in layer.parameters()]
    assert all(map(torch.equal, before, after))
    twins[0].check()


def a_move_that_fails_halfway(buffer, seed, folder):
    twins, pack, calls = [Twin(buffer, seed + n) for n in range(2)], _transfers._pack, []
    layers = [twin.layer for twin in twins]

    def without_memory(exchange, tensors, *rest):
        calls.append(tensors[0].data_ptr())
        if buffer.rank == 0 and calls.count(layers[1].experts.up.values.data_ptr()) == 2:
            raise torch.OutOfMemoryError("planted")
        return pack(exchange, tensors, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_transfers, "_pack", without_memory)
        with pytest.raises(RuntimeError, match="did not all arrive" if buffer.rank else "planted"):
            moe.move_experts(layers, [REPLICATED, SHUFFLED])
    labels = [layer.state_dict()["experts.local_experts"].tolist() for layer in layers]
    assert (
        labels
        == [[[[3, 2, 0, -1]], [[0, 1, -1, -1]]], [[[1, -1, 1, 0]], [[2, 3, -1, -1]]]][buffer.rank]
    )
    for _ in range(2):
        for twin in twins:
            twin.check()
        moe.move_experts(layers, [REPLICATED, SHUFFLED])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    assert b"ll_ep" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def states(buffer, seed, folder):
    twin, other = Twin(buffer, seed), Twin(buffer, seed + 1, REPLICATED)
    layer = twin.layer
    live, stale = layer.state_dict(), through_a_file(layer.state_dict())
    moe.move_experts(layer, REPLICATED)
    assert_close(live["experts.up.values"].full_tensor(), twin.whole.up.values)
    with pytest.raises(ll_ep.Error, match=r"has experts \[\d, \d\] of 4 .* own state"):
        layer.load_state_dict(stale)
    for save in (copy.deepcopy, through_a_file, through_safetensors):
        saved = save(live)
        layer.load_state_dict(other.whole_state())
        other.check(layer)
        layer.load_state_dict(saved)
        twin.check()

    # A rank's state without a map has a range of experts, and fits a plan that keeps them there.
    own = range(2 * buffer.rank, 2 * buffer.rank + 2)
    unmapped = {key: each[list(own)] for key, each in other.whole_state().items()}
    unmapped["experts.local_experts"] = torch.tensor([own.start, own.stop])
    moe.move_experts(layer, torch.tensor([[3, 1], [0, -1], [7, -1], [4, 5]]))
    layer.load_state_dict(unmapped)
    other.check(layer)


def distributed_checkpoints(buffer, seed, folder):
    twin = Twin(buffer, seed, REPLICATED)
    dcp.save(twin.layer.state_dict(), checkpoint_id=folder)
    whole = Twin(buffer, seed + 1).whole_state()
    dcp.load(whole, checkpoint_id=folder, no_dist=True)
    assert_close(whole, twin.whole_state())
    for expert_map in (SHUFFLED, REPLICATED):
        layer = Twin(buffer, seed + 1, expert_map).layer
        dcp.load(state := layer.state_dict(), checkpoint_id=folder)
        layer.load_state_dict(state)
        twin.check(layer)
        for reduce in (torch.norm, torch.mean, lambda each: each.abs().amin((0, 2))):
            assert_close(reduce(layer.experts.up.values), reduce(twin.whole.up.values))
    with pytest.raises(ll_ep.Error, match="with spare slots, sum of flattened experts"):
        layer.experts.up.values.flatten().sum()


def training(buffer, seed, folder):
    twin = Twin(buffer, seed, SHUFFLED)
    layer, modules = twin.layer, (twin.layer, twin.whole)
    # Adam would blow the rounding of a small gradient up into a step.
    optimizers = [torch.optim.SGD(each.parameters(), 0.5, momentum=0.9) for each in modules]

    def step():
        batch = twin.batch(11)
        layer(*batch).square().sum().backward()
        twin.right(*batch).square().sum().backward()
        for parameter in twin.whole.parameters():
            dist.all_reduce(parameter.grad)
        assert_close(*(clip_grad_norm_(each.parameters(), 1.0) for each in modules))
        with pytest.raises(ll_ep.Error, match="have gradients"):
            moe.move_experts(layer, FIRST)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(layer.experts.up.values.full_tensor(), twin.whole.up.values)

    step()
    average = copy.deepcopy(layer)
    moe.move_experts(layer, SHUFFLED.flip(0))
    with pytest.raises(ll_ep.Error, match="a step of SGD would mix experts"):
        optimizers[0].step()
    mine, theirs = (each.experts.up.values.data for each in (layer, average))
    for mix in (mine.__iadd__, mine.copy_, mine.sub, lambda x: torch._foreach_add_([mine], [x])):
        with pytest.raises(ll_ep.Error, match="would mix experts"):
            mix(theirs)
    optimizers[0].load_state_dict(through_a_file(optimizers[1].state_dict()))
    step()

    x, *choices = twin.batch(11)
    out = layer(x, *choices)
    moe.move_experts(layer, REPLICATED)
    with pytest.raises(ll_ep.Error, match="moved since the forward pass"):
        out.sum().backward()
    with pytest.raises(ll_ep.Error, match=r"expert_map\[0\] lists experts \[7, 2\]"):
        layer(x, *choices).sum().backward()
    layer.requires_grad_(False)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(run(x, *choices).sum(), x) for run in (layer, twin.right)))


def a_new_group(buffer, seed, folder):
    """A buffer gets one when a rank is replaced, after which the old one cannot gather."""
    twin, old, gathered = Twin(buffer, seed), buffer._group, []
    new = dataclasses.replace(old, all_gather=lambda x: gathered.append(x) or old.all_gather(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffer, "_group", new)
        assert_close(twin.layer.experts.up.values.full_tensor(), twin.whole.up.values)
    assert gathered


CHECKS = [maps_of_layers, moves, loads, bad_plans, a_move_that_fails_halfway, states]
CHECKS += [distributed_checkpoints, training, a_new_group]


def all_checks(group, device, seed, folder):
    with join(group, ROOMY, device, expert_map=FIRST) as buffer:
        for check in CHECKS:
            check(buffer, seed, folder)


def test_two_ranks_run_move_save_and_train_layers_with_maps(device, seed, tmp_path):
    check_ranks(2, all_checks, device, seed, tmp_path)


# One rank, with three experts in its four slots.
START = torch.tensor([[0, -1], [1, -1], [2, -1]])
CYCLE = torch.tensor([[1, -1], [2, 3], [0, -1]])


@pytest.fixture
def buffer(device):
    with join(None, ALONE, device, expert_map=START) as buffer:
        yield buffer


def batch_for(buffer, rng):
    x, ids, weights = batch_of(8, rng, buffer.dtype, buffer.device)
    return x, ids % 3, weights


@pytest.mark.parametrize(
    ("form", "options", "quant"),
    [
        (None, {"transposed": True}, None),
        (E4M3, {}, None),
        (E5M2, {"by_block": False}, "fp8"),
        ("mxfp4", {}, "fp8"),
        ("nvfp4", {}, None),
        (4, {"group": 32, "zeros": True}, None),
        (8, {"group": 16}, None),
    ],
    ids=str,
)
@torch.inference_mode()
def test_every_form_moves_with_its_scales_and_bias(buffer, seed, rng, form, options, quant):
    torch.manual_seed(seed)
    cases = [
        Case("up", form, width=n, depth=d, bias=True, **options)
        for n, d in [(128, 256), (256, 128)]
    ]
    weights = [weights_for(case, 4, buffer.dtype, buffer.device)[0] for case in cases]
    layer = moe.MoE(buffer, moe.Experts(*weights, quant=quant), expert_map=START)
    right = layer(*(batch := batch_for(buffer, rng)))
    before = copy.deepcopy(layer.state_dict())
    moe.move_experts(layer, CYCLE)
    assert_same_bits(layer(*batch), right)
    for key, tensor in layer.state_dict().items():
        if key != "experts.local_experts":
            assert_same_bits(tensor.to_local(), before[key].to_local()[[2, 0, 1, 1]])
    layer.load_state_dict(before)
    assert_same_bits(layer(*batch), right)


@torch.no_grad()
def test_compiled_layers_follow_their_moves(buffer, seed, rng, monkeypatch):
    monkeypatch.undo()  # the compiler cannot trace the poisoning allocators
    torch.compiler.reset()
    layers = [Twin(buffer, seed + n, each).layer for n, each in enumerate((START, CYCLE))]
    x, *choices = batch_for(buffer, rng)

    def model(x):
        return layers[1](layers[0](x, *choices), *choices)

    right, compiled = model(x), torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x), right)
    moe.move_experts(layers, [CYCLE, START.flip(0)])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(x), right)


def with_a_masked_rank(group, device):
    with join(group, PAIR, device, on_timeout="mask") as buffer:
        layer = moe.MoE(buffer, torch.nn.Identity())
        buffer.mask(1 - buffer.rank)
        for call in (lambda: moe.expert_loads(layer), lambda: moe.move_experts(layer, SHUFFLED)):
            with pytest.raises(ll_ep.Error, match=f"the mask has rank {1 - buffer.rank}"):
                call()


def test_counting_and_moving_are_refused_while_a_rank_is_masked(device):
    check_ranks(2, with_a_masked_rank, device)


def test_a_layers_map_that_is_wider_than_the_buffers_is_refused(buffer):
    too_wide = torch.arange(START.shape[1] + 1)[None]
    with pytest.raises(ValueError, match=f"replicas, but the buffer has room for {START.shape[1]}"):
        moe.MoE(buffer, torch.nn.Identity(), expert_map=too_wide)


def test_layers_that_cannot_move_are_refused(buffer, seed, local, device):
    def experts():
        return Twin(buffer, seed, START).layer.experts

    def refused(layers, message):
        with pytest.raises((TypeError, ValueError, ll_ep.Error), match=message):
            moe.move_experts(layers, [CYCLE] * len(layers))

    refused([], "layers is empty")
    refused([experts()], "layers has a Experts")
    refused([moe.MoE(buffer, experts())], "no expert map of its own")
    refused([moe.MoE(buffer, torch.nn.Identity(), expert_map=START)], "experts is a Identity")
    shared = buffer.new_expert_map(START)
    pair = [moe.MoE(buffer, experts(), expert_map=shared) for _ in range(2)]
    refused(pair, "two with the same ExpertMap")
    refused(pair[:1], "share only their ExpertMap")
    one = experts()
    pair = [moe.MoE(buffer, one, expert_map=START) for _ in range(2)]
    refused(pair[:1], "share only their weights")
    expanded = moe.Experts(*(each.detach()[:1].expand_as(each) for each in experts().parameters()))
    refused([moe.MoE(buffer, expanded, expert_map=START)], "expanded tensor")
    with pytest.raises(ValueError, match="from another buffer"):
        moe.MoE(local(ALONE, device, expert_map=START)[0], experts(), expert_map=shared)


@torch.no_grad()
def replayed(group, seed):
    with join(group, ROOMY, "cuda", expert_map=FIRST) as buffer:
        rng, twins = np.random.default_rng(seed), [Twin(buffer, seed + n) for n in range(2)]
        layers, batch, graph = (
            [each.layer for each in twins],
            twins[0].batch(8),
            torch.cuda.CUDAGraph(),
        )
        before = [layer(*batch) for layer in layers]
        with torch.cuda.graph(graph):
            captured = [layer(*batch) for layer in layers]
        for _ in range(4):
            moe.move_experts(layers, [random_map(rng, E, 2 * E) for _ in layers])
            graph.replay()
            for got, right in zip(captured, before, strict=True):
                assert_same_bits(got, right)


@pytest.mark.gpu
def test_a_graph_outlives_moves(seed):
    check_ranks(2, replayed, seed)
