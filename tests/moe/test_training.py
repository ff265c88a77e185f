"""Training tools give with sharded experts what they give with the whole model, or are refused.

Starting a job costs more than most checks, so each job makes many.
"""

import copy
import gc
import io
import os
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import ALONE, PAIR, join
from processes import check_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm

import ll_ep
from ll_ep import moe

HIDDEN, INNER = PAIR.hidden, 16  # other tests have compiled the kernels for two ranks
SIZES = {"hidden": HIDDEN, "top_k": 2, "max_tokens": PAIR.max_tokens, "dtype": torch.float32}


def assert_close(got, right):
    torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4, check_device=False)


class WholeLayer(nn.Module):
    """With the names that an `MoE` has."""

    def __init__(self, up, down):
        super().__init__()
        self.experts = moe.Experts(up, down)

    def forward(self, x, ids, weights):
        gate, up = (self.experts.up.values[ids] @ x[:, None, :, None]).chunk(2, 2)
        y = self.experts.down.values[ids] @ (nn.functional.silu(gate) * up)
        return (y[..., 0] * weights[..., None]).sum(1)


class Model(nn.Module):
    def __init__(self, seed, experts, buffer=None):
        super().__init__()
        torch.manual_seed(seed)
        self.experts, self.router = experts, nn.Linear(HIDDEN, 2)
        up = torch.randn(experts, 2 * INNER, HIDDEN) / HIDDEN**0.5
        down = torch.randn(experts, HIDDEN, INNER) / INNER**0.5
        if buffer is None:
            self.layer = WholeLayer(up, down)
        else:
            own = list(buffer.local_experts)
            self.layer = moe.MoE(buffer, moe.Experts(up[own], down[own]))
            self.to(buffer.device)

    def forward(self, rank):
        """The loss of a rank's batch."""
        generator, device = torch.Generator().manual_seed(rank), self.router.weight.device
        x = torch.randn(5 + rank, HIDDEN, generator=generator).to(device)
        ids = torch.randint(self.experts, (len(x), 2), generator=generator).to(device)
        return self.layer(x, ids, self.router(x).softmax(1)).square().mean()


class Pair:
    """A sharded model under DDP and the whole one, each with its optimizer."""

    def __init__(self, group, buffer, seed, optimizer=torch.optim.AdamW, **options):
        self.group, self.own = group, list(buffer.local_experts)
        self.model = Model(seed, buffer.num_experts, buffer)
        self.whole = Model(seed, buffer.num_experts).to(buffer.device)
        self.ddp = DistributedDataParallel(self.model, process_group=group)
        options["eps"] = 1e-3  # a small gradient's rounding must not become a step
        self.optimizer, self.whole_optimizer = (
            optimizer(each.parameters(), lr=0.02, **options) for each in (self.model, self.whole)
        )

    def backward(self):
        self.model.zero_grad()
        self.whole.zero_grad()
        self.ddp(self.group.rank()).backward()
        ranks = self.group.size()
        (sum(map(self.whole, range(ranks))) / ranks).backward()

    def step(self):
        self.backward()
        for model, optimizer in (self.model, self.optimizer), (self.whole, self.whole_optimizer):
            clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        self.assert_alike()

    def assert_alike(self, model=None, whole=None, of=lambda parameter: parameter):
        parameters = (model or self.model).named_parameters(), (whole or self.whole).parameters()
        for (name, got), right in zip(*parameters, strict=True):
            assert_close(of(got), of(right)[self.own] if "experts" in name else of(right))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    assert b"ll_ep" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def from_rank_0(value, group):
    dist.broadcast_object_list(values := [value], group=group, group_src=0)
    return values[0]


def clipping(group, buffer, seed, folder):
    pair = Pair(group, buffer, seed)
    for order in (2, 1, 0, 3.5, float("inf"), -float("inf")):
        for foreach in (None, False, True):
            pair.backward()
            got, right = (
                clip_grad_norm_(each.parameters(), 0.01, order, foreach=foreach)
                for each in (pair.model, pair.whole)
            )
            assert_close(got, right)
            assert got.item() == from_rank_0(got.item(), group)
            pair.assert_alike(of=lambda parameter: parameter.grad * 100)
    assert_close(*(get_total_norm(each.parameters()) for each in (pair.model, pair.whole)))


def arithmetic(group, buffer, seed, folder):
    pair = Pair(group, buffer, seed)
    pair.backward()
    for by_hand in (
        lambda p: p.grad.norm(),
        lambda p: torch.norm(p.grad.detach(), p=1),
        lambda p: torch.linalg.norm(p.grad.flatten()),
        lambda p: (p.grad.data.float() ** 2).sum(),
        lambda p: (-p.abs()).max(),
        lambda p: p.mean(dim=(0, 2)),
        lambda p: p[:, :3].sum(-1).amin(),
        lambda p: p.grad.isfinite().all(),
        torch.compile(lambda p: p.grad.square().sum().sqrt(), backend="aot_eager"),
    ):
        assert_close(*(by_hand(m.layer.experts.up.values) for m in (pair.model, pair.whole)))
    for model in (pair.model, pair.whole):  # a penalty on the weights
        model.zero_grad()
        sum(parameter.norm() for parameter in model.parameters()).backward()
    pair.assert_alike(of=lambda parameter: parameter.grad)

    up = pair.model.layer.experts.up.values
    assert_close(up.full_tensor(), pair.whole.layer.experts.up.values)
    assert type(up.to_local()) is torch.Tensor and len(up.to_local()) == len(pair.own)
    if group.rank() == 0:  # none of these waits for the others
        repr(up), up[0].sum(), up.to_local().norm(), torch.equal(up, up)
        assert_close(up, up.clone())
    for refused in (
        lambda: up.std(),
        lambda: up.max(0),
        lambda: nn.utils.parameters_to_vector(pair.model.parameters()),
        lambda: nn.utils.vector_to_parameters(torch.zeros(10**5), [up]),
        lambda: dist.all_reduce(up.grad, group=group),
        lambda: dist.broadcast(up.data, group=group, group_src=0),
    ):
        with pytest.raises(ll_ep.Error, match="to_local"):
            refused()
    pair.assert_alike()


def optimizers(group, buffer, seed, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for options in ({"fused": True}, {"foreach": True}, {"optimizer": torch.optim.Adagrad}):
        pair = Pair(group, buffer, seed, **options)
        averages = [torch.optim.swa_utils.AveragedModel(m) for m in (pair.model, pair.whole)]
        for _ in range(2):
            pair.step()
            for average, model in zip(averages, (pair.model, pair.whole), strict=True):
                average.update_parameters(model)
        pair.assert_alike(*averages)

    parameters = list(pair.model.parameters())
    for refused in (
        ZeroRedundancyOptimizer(parameters, torch.optim.SGD, group, lr=1.0),
        torch.optim.Adafactor(parameters),
    ):
        with pytest.raises(ll_ep.Error, match="give the experts' parameters to"):
            refused.step()
    pair.assert_alike()


def overflow(group, buffer, seed, folder):
    for fused in (False, True):
        pair = Pair(group, buffer, seed, fused=fused)
        scaler = torch.amp.GradScaler(buffer.device.type, init_scale=4.0)
        scaler.scale(pair.ddp(group.rank())).backward()
        if group.rank() == 0:
            pair.model.layer.experts.up.values.grad[0, 0, 0] = torch.inf
        scaler.step(pair.optimizer)
        scaler.update()
        assert scaler.get_scale() == 2
        pair.assert_alike()


def replaced_parameters(group, buffer, seed, folder):
    pair = Pair(group, buffer, seed)
    pair.model = copy.deepcopy(pair.model).double().float()
    pair.whole = Model(seed + 1, buffer.num_experts).to(buffer.device)
    for replace in (
        lambda: pair.model.load_state_dict(copy.deepcopy(pair.whole.state_dict()), assign=True),
        lambda: pair.model.double().float(),
    ):
        replace()
        for parameter in (*pair.model.parameters(), *pair.whole.parameters()):
            parameter.data = parameter.data * 1.5
        with torch.no_grad():
            assert_close(pair.model(group.rank()), pair.whole(group.rank()))
        assert_close(*(get_total_norm(each.parameters()) for each in (pair.model, pair.whole)))


def ddp_of_parameters(group, buffer, seed, folder):
    """`replicate` gives DDP a list of the parameters, and none of their modules."""
    pair = Pair(group, buffer, seed)
    pair.model = Model(seed, buffer.num_experts, buffer)
    pair.ddp = replicate(pair.model, process_group=group)
    pair.backward()
    pair.assert_alike()
    pair.assert_alike(of=lambda parameter: parameter.grad)


def freeing(group, buffer, seed, folder):
    model = Model(seed, buffer.num_experts, buffer)
    model(group.rank()).backward()
    memory = weakref.ref(model.layer.experts.up.values.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def optimizer_states(group, buffer, seed, folder):
    pair = Pair(group, buffer, seed)
    pair.step()
    own = through_a_file(pair.optimizer.state_dict())
    first = from_rank_0(own, group)
    if group.rank():
        with pytest.raises(ll_ep.Error, match="load each rank's own state"):
            pair.optimizer.load_state_dict(first)
    for state in (lambda: own, lambda: through_a_file(pair.whole_optimizer.state_dict())):
        pair.optimizer = torch.optim.AdamW(pair.model.parameters())
        pair.optimizer.load_state_dict(state())
        pair.step()

    up = pair.model.layer.experts.up.values
    for name, value in pair.whole_optimizer.state[pair.whole.layer.experts.up.values].items():
        pair.optimizer.state[up][name] = value.clone()  # as if it had stepped before the sharding
    pair.optimizer.state[up]["block_scales"] = torch.ones(7)
    pair.step()
    with pytest.raises(dcp.CheckpointException, match="a file for each rank"):
        dcp.save(pair.optimizer.state_dict(), checkpoint_id=folder / "no", process_group=group)


def states_of_version_0_1(group, buffer, seed, folder):
    """Those were plain tensors, with a label in the model's and none in the optimizer's."""
    pair, fresh = Pair(group, buffer, seed), Pair(group, buffer, seed + 1)
    pair.step()
    model, optimizer = pair.whole.state_dict(), copy.deepcopy(pair.whole_optimizer.state_dict())
    for number, name in enumerate(list(model)):
        if "experts" in name:
            model[name], state = model[name][pair.own], optimizer["state"][number]
            state |= {key: state[key][pair.own] for key in ("exp_avg", "exp_avg_sq")}
    own = buffer.local_experts
    model["layer.experts.local_experts"] = torch.tensor([own.start, own.stop])
    fresh.model.load_state_dict(through_a_file(model))
    fresh.optimizer.load_state_dict(through_a_file(optimizer))
    full = dcp_state.StateDictOptions(full_state_dict=True)
    got = dcp_state.get_state_dict(fresh.ddp, fresh.optimizer, options=full)
    right = dcp_state.get_state_dict(pair.whole, pair.whole_optimizer)
    assert_close((got[0], got[1]["state"]), (right[0], right[1]["state"]))


def training_state(model, optimizer, **options):
    options = dcp_state.StateDictOptions(**options)
    states = dcp_state.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))


def resume(model, optimizer, folder, **where):
    model.zero_grad()
    dcp.load(state := training_state(model, optimizer), checkpoint_id=folder, **where)
    dcp_state.set_state_dict(model, optimizer, **state)


def distributed_checkpoints(group, buffer, seed, folder):
    pair, experts = Pair(group, buffer, seed), buffer.num_experts
    dcp.save(pair.model.state_dict(), checkpoint_id=folder / "model", process_group=group)
    other = Model(seed + 1, experts).state_dict()
    dcp.load(other, checkpoint_id=folder / "model", no_dist=True)
    assert_close(other, pair.whole.state_dict())
    dcp.save(pair.whole.state_dict(), checkpoint_id=folder / "whole", process_group=group)
    model = Model(seed + 1, experts, buffer)
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "whole", process_group=group)
    model.load_state_dict(state)
    pair.assert_alike(model)

    pair.step()
    state = training_state(pair.ddp, pair.optimizer)
    dcp.save(state, checkpoint_id=folder / "0", process_group=group)
    dcp.async_save(state, checkpoint_id=folder / "1", process_group=group).result()
    dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(folder / "2"), process_group=group
    ).result()
    for name in "012":
        fresh = Pair(group, buffer, seed + 1)
        resume(fresh.ddp, fresh.optimizer, folder / name, process_group=group)
        resume(fresh.whole, fresh.whole_optimizer, folder / name, no_dist=True)
        fresh.assert_alike(whole=pair.whole)
        fresh.step()


def full_states(group, buffer, seed, folder):
    pair, fresh = Pair(group, buffer, seed), Pair(group, buffer, seed + 1)
    pair.step()
    state = training_state(pair.ddp, pair.optimizer, full_state_dict=True, cpu_offload=True)
    options = dcp_state.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dcp_state.set_model_state_dict(fresh.ddp, state["model_state_dict"], options=options)
    dcp_state.set_optimizer_state_dict(
        fresh.ddp, fresh.optimizer, state["optim_state_dict"], options=options
    )
    fresh.whole, fresh.whole_optimizer = pair.whole, pair.whole_optimizer
    fresh.step()


CHECKS = [clipping, arithmetic, optimizers, overflow, replaced_parameters, optimizer_states]
CHECKS += [states_of_version_0_1, distributed_checkpoints, full_states, ddp_of_parameters, freeing]


def all_tools(group, device, seed, folder):
    with ll_ep.Buffer(group, num_experts=4, **SIZES, device=device) as buffer:
        for check in CHECKS:
            check(group, buffer, seed, folder)


def test_pytorchs_tools_treat_a_layer_as_the_whole(device, seed, tmp_path):
    check_ranks(2, all_tools, device, seed, tmp_path, poisoned=False, timeout=200)


def other_splits(group, seed, folder):
    """2, 1 and 1 experts, which is not how PyTorch splits; then none; then two of three ranks."""
    with ll_ep.Buffer(group, num_experts=4, **SIZES, device="cpu") as buffer:
        distributed_checkpoints(group, buffer, seed, folder)
    with ll_ep.Buffer(group, num_experts=2, **SIZES, device="cpu") as buffer:
        for check in (clipping, arithmetic, optimizer_states, distributed_checkpoints):
            check(group, buffer, seed, folder / "none")
    subgroup = dist.new_group([1, 2])
    if group.rank():
        with ll_ep.Buffer(subgroup, num_experts=4, **SIZES, device="cpu") as buffer:
            pair = Pair(subgroup, buffer, seed + 1)
            resume(pair.ddp, pair.optimizer, folder / "0", process_group=subgroup)
            resume(pair.whole, pair.whole_optimizer, folder / "0", no_dist=True)
            pair.step()


@pytest.mark.slow
def test_uneven_splits_and_resuming_on_fewer_ranks(seed, tmp_path):
    check_ranks(3, other_splits, seed, tmp_path, poisoned=False)


def test_replicas_of_an_expert_are_not_trained():
    x = torch.randn(6, ALONE.hidden, dtype=ALONE.dtype)
    batch = (x.requires_grad_(), torch.tensor([[0, 1]] * 6), torch.ones(6, 2))
    with join(None, ALONE, "cpu", expert_map=torch.tensor([[0, 2], [1, -1]])) as buffer:
        weights = torch.randn(4, 8, ALONE.hidden), torch.randn(4, ALONE.hidden, 4)
        layer = moe.MoE(buffer, moe.Experts(*weights).to(ALONE.dtype))
        with pytest.raises(ll_ep.Error, match=r"expert_map\[0\] lists experts \[0, 2\]"):
            layer(*batch).sum().backward()
        assert all(parameter.grad is None for parameter in layer.parameters())
        layer.requires_grad_(False)(*batch).sum().backward()
        assert x.grad.any()
        buffer.set_expert_map(torch.tensor([[3, 3], [1, -1]]))
        layer.requires_grad_()(*batch).sum().backward()
        assert layer.experts.up.values.grad[3].any()


def trainer_for(model, folder, **options):
    from models import transformers

    batches = torch.randint(1, 64, (16, 6), generator=torch.Generator().manual_seed(0))
    options |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "use_cpu": True, "disable_tqdm": True}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **options),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in batches],
    )


def trainers(group, seed, folder):
    rank, size = str(group.rank()), str(group.size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    # transformers 5.17 resumes any model onto "cpu:0", which PyTorch does not know.
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    from models import tiny, transformers

    from ll_ep.compat.transformers import shard

    def assert_trained(state):
        torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=1e-3)

    whole, model = (tiny("mixtral", seed, num_hidden_layers=1) for _ in range(2))
    with shard(model, group, max_tokens=8) as shards:  # before anything has imported the Trainer
        trainer_for(whole, folder / "whole").train()
        trainer = trainer_for(model, folder / "sharded")
        trainer.train()
        assert_trained(shards.whole_state_dict())
        trainer.save_model(folder / "final")
        trainer.accelerator.save_model(trainer.model_wrapped, folder / "plain")
        trainer.accelerator.save_state(folder / "state")
        dist.barrier()
        for name in ("final", "sharded/checkpoint-4"):
            saved = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
            assert_trained(saved.state_dict())
        assert_trained(
            transformers.modeling_utils.load_state_dict(str(folder / "plain/model.safetensors"))
        )
        model.load_state_dict(tiny("mixtral", seed + 1, num_hidden_layers=1).state_dict())
        trainer.accelerator.load_state(folder / "state")
        assert_trained(shards.whole_state_dict())

    with shard(
        model := tiny("mixtral", seed + 1, num_hidden_layers=1), group, max_tokens=8
    ) as shards:
        trainer = trainer_for(model, folder / "resumed")
        with pytest.raises(ll_ep.Error, match="save_original_format=False"):
            trainer.train(resume_from_checkpoint=str(folder / "final"))
        trainer.train(resume_from_checkpoint=str(folder / "sharded/checkpoint-2"))
        assert_trained(shards.whole_state_dict())


@pytest.mark.slow
def test_the_trainer_trains_saves_and_resumes_as_with_the_whole_model(seed, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    check_ranks(2, trainers, seed, tmp_path, poisoned=False)
