"""What people do with models gives on a sharded one what it gives on the whole, or is refused."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from helpers import PAIR, join
from layers import layer_for, whole_model
from models import assert_same_logits, tiny, transformers
from processes import check_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ll_ep
from ll_ep.compat.transformers import shard


def prompt(rank):
    return torch.arange(1 + rank, 7 + 12 * rank)[None]


def from_rank_0(value):
    dist.broadcast_object_list(values := [value])
    return values[0]


def training(group, seed):
    model, whole, rank = tiny("mixtral", seed), tiny("mixtral", seed), group.rank()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, whole)]
    with shard(model, group, max_tokens=8) as shards:
        ddp = DistributedDataParallel(model)
        for _ in range(2):
            ddp(prompt(rank), labels=prompt(rank)).loss.backward()
            (sum(whole(prompt(r), labels=prompt(r)).loss for r in range(2)) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(shards.whole_state_dict(), whole.state_dict(), rtol=0, atol=1e-3)

        from torch.distributed.fsdp import fully_shard

        experts = model.model.layers[0].mlp.experts
        with pytest.raises(ll_ep.Error, match="ignored_params"):
            fully_shard(experts, mesh=init_device_mesh("cpu", (2,)))
        assert_same_logits(model, whole, prompt(rank))


def test_ddp_and_an_earlier_optimizer_train_it_as_the_whole_model(seed):
    check_ranks(2, training, seed)


@torch.no_grad()
def states(group, seed, folder):
    model, whole, ids = tiny("gpt_oss", seed), tiny("gpt_oss", seed + 1), prompt(group.rank())
    with shard(model, group, max_tokens=8) as shards:
        earlier = copy.deepcopy(model.state_dict())
        for assign in (False, True):  # as an update in reinforcement learning does
            model.load_state_dict(copy.deepcopy(whole.state_dict()), assign=assign)
            assert_same_logits(model, whole, ids)
        first = from_rank_0(earlier)
        if group.rank():
            with pytest.raises(
                ll_ep.Error, match=r"has experts 0 to 2 of 5 .* holds experts 3 to 4"
            ):
                model.load_state_dict(first)
        for part in (model, model.model):
            with pytest.raises(ll_ep.Error, match="whole_state_dict"):
                part.save_pretrained(folder / "refused")
        assert_same_logits(model, whole, ids)
        assert not (folder / "refused").exists()
        model.save_pretrained(folder / str(group.rank()), state_dict=shards.whole_state_dict())
        dist.barrier()
        assert_same_logits(
            transformers.AutoModelForCausalLM.from_pretrained(folder / "0"), whole, ids
        )
        model.load_state_dict(earlier)
        assert_same_logits(model, tiny("gpt_oss", seed), ids)


def test_states_are_loaded_whole_or_by_their_own_rank_and_saved_whole(seed, tmp_path):
    check_ranks(2, states, seed, tmp_path)


def layers(group, seed):
    with join(group, PAIR, "cpu") as buffer:
        layer = layer_for(buffer, *whole_model(seed, PAIR.dtype, "cpu"))
        own = copy.deepcopy(layer.state_dict())
        DistributedDataParallel(layer)
        first = from_rank_0(own)
        if group.rank():
            with pytest.raises(ll_ep.Error, match="load each rank's own state"):
                layer.load_state_dict(first)
        torch.testing.assert_close(layer.state_dict(), own)
        del own["experts.local_experts"]  # as an earlier release saved it
        layer.load_state_dict(own)


def test_a_layer_keeps_its_experts_too(seed):
    check_ranks(2, layers, seed)


def adapters(group, seed):
    import peft

    def adapted(model, **targets):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))

    on_experts = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    model, ids = tiny("mixtral", seed), prompt(group.rank())
    with pytest.raises(ll_ep.Error, match="merge the adapter"):
        shard(adapted(tiny("mixtral", seed), **on_experts), group)
    with shard(model, group, max_tokens=8):
        with pytest.raises(ll_ep.Error, match="leave the experts out"):
            adapted(model, **on_experts)
        pair = [adapted(each, target_modules=["q_proj"]) for each in (model, tiny("mixtral", seed))]
        for each in pair:
            each(ids, labels=ids).loss.backward()
        got, right = ([p.grad for p in each.parameters() if p.requires_grad] for each in pair)
        torch.testing.assert_close(got, right, rtol=0, atol=1e-3)

    with shard(alone := tiny("mixtral", seed), None, max_tokens=8):
        pair = [adapted(each, **on_experts) for each in (alone, tiny("mixtral", seed))]
        with torch.no_grad():
            assert_same_logits(*pair, ids)
        with pytest.raises(ll_ep.Error, match="gets no gradient"):
            pair[0](ids)


@pytest.mark.slow
def test_adapters_work_as_on_the_whole_model_or_are_refused(seed):
    pytest.importorskip("peft")
    check_ranks(2, adapters, seed)


def unlike_layers(seed):
    model = tiny("mixtral", seed)
    model.model.layers[1].mlp = tiny("mixtral", seed + 1, num_local_experts=3).model.layers[1].mlp
    model.model.layers[2].mlp.gate.top_k = 1
    return model


@torch.no_grad()
def several_models(group, device, seed):
    rank, ids = group.rank(), prompt(group.rank()).to(device)
    wholes = [unlike_layers(seed).to(device), tiny("qwen3_moe", seed).to(device)]
    target, draft = copy.deepcopy(wholes)
    with shard(target, group, max_tokens=8, timeout=20) as shards:
        with shard(draft, group, max_tokens=4, timeout=20):
            for step in range(1 + 3 * rank):  # in different orders, and for different times
                number = (step + rank) % 2
                assert_same_logits((target, draft)[number], wholes[number], ids)
        x = torch.randn(1, 3 + 9 * rank, 64, device=device)
        got, right = (each.model.layers[2 * rank].mlp(x) for each in (target, wholes[0]))
        torch.testing.assert_close(got, right, rtol=0, atol=1e-3)
        shards.finish()

        twin, other = copy.deepcopy(target), unlike_layers(seed + 2).to(device)
        twin.load_state_dict(other.state_dict())
        assert_same_logits(*[(target, wholes[0]), (twin, other)][rank], ids)
        shards.finish()
        if rank == 0:
            with pytest.raises(ll_ep.Error, match="its experts raised"):
                copy.deepcopy(target)(ids)
                for buffer in shards._buffers:
                    buffer.check()
            for buffer in shards._buffers:  # each may have such an error
                with contextlib.suppress(ll_ep.Error):
                    buffer.check()
            shards.finish()
        else:
            with pytest.raises(ll_ep.Error, match="a copy of one, that this rank does not have"):
                shards.finish()


def test_ranks_may_be_in_different_layers_models_and_copies(device, seed):
    check_ranks(2, several_models, device, seed, timeout=200)


def a_thread_for_each_model(group, seed):
    wholes = [tiny(family, seed) for family in ("mixtral", "qwen3_moe")]
    models, ids = copy.deepcopy(wholes), prompt(group.rank())

    @torch.no_grad()
    def decode(number, steps):
        for _ in range(steps):
            assert_same_logits(models[number], wholes[number], ids)

    def finish_apart(number):
        decode(number, 1 + 2 * (number == group.rank()))
        shards[number].finish()

    shards = [shard(model, group, max_tokens=8, timeout=20) for model in models]
    with shards[0], shards[1], ThreadPoolExecutor(2) as threads:
        beside = threads.submit(decode, 1 - group.rank(), 3)
        decode(group.rank(), 3)
        beside.result()
        dist.barrier()  # equal steps need no finish
        list(threads.map(finish_apart, range(2)))


def one_model_after_another(group, seed):
    """The ranks are in different models, as with a draft and its target."""
    wholes = [tiny(family, seed) for family in ("mixtral", "qwen3_moe")]
    models, rank = copy.deepcopy(wholes), group.rank()

    def step(number):
        torch.no_grad()(assert_same_logits)(models[number], wholes[number], prompt(rank))

    def speculate(run):
        for number in [rank, rank, 1 - rank, rank][: 3 + rank]:
            run(step, number)
        run(shards[rank].finish)

    def in_a_new_thread(work, *arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(work, *arguments).result()

    shards = [shard(model, group, max_tokens=8, timeout=20) for model in models]
    with shards[0], shards[1]:
        in_a_new_thread(speculate, lambda work, *arguments: work(*arguments))
        speculate(in_a_new_thread)


def test_models_of_one_group_may_take_turns_in_any_threads(seed):
    check_ranks(2, one_model_after_another, seed)


def test_models_of_one_group_may_run_in_threads(seed):
    check_ranks(2, a_thread_for_each_model, seed)
