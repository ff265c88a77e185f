"""Tiny random models, sharded and whole."""

import contextlib
import copy
import gc
import re
import weakref

import pytest
import torch
from models import FAMILIES, tiny, transformers
from processes import ROOT, TORCHRUN, check_ranks, run, run_ranks

import ll_ep
from ll_ep._cli import main
from ll_ep._cli.workload import load_trace
from ll_ep.compat.transformers import shard


@torch.no_grad()
def sharded_and_whole(group, device, seed):
    rank = group.rank()
    for family in FAMILIES:
        model = tiny(family, seed)
        whole, experts = copy.deepcopy(model).to(device), model.model.layers[-1].mlp.experts
        all_experts = weakref.ref(experts.down_proj.untyped_storage())
        torch.manual_seed(seed + rank)
        ids = torch.randint(1, 64, (1 + rank, 3 + 8 * rank), device=device)
        greedy = {"do_sample": False, "max_new_tokens": 5 - 3 * rank}
        greedy |= {"output_logits": True, "return_dict_in_generate": True}
        with shard(model, group, max_tokens=8, device=device) as shards:
            gc.collect()
            assert all_experts() is None and len(experts.down_proj) == 3 - rank
            assert experts.down_proj.untyped_storage().nbytes() == experts.down_proj.nbytes
            got, right = (each.generate(ids, **greedy) for each in (model, whole))
            assert torch.equal(got.sequences, right.sequences), family
            torch.testing.assert_close(got.logits, right.logits, rtol=0, atol=1e-3)
            shards.finish()
            model.set_experts_implementation("batched_mm")  # which must not reach the shards
            if rank == 1:  # while the other has nothing of its own
                torch.testing.assert_close(model(ids).logits, whole(ids).logits, rtol=0, atol=1e-3)


def test_ranks_decode_their_own_prompts_and_finish_apart(device, seed):
    check_ranks(2, sharded_and_whole, device, seed, timeout=200)


def out_of_step(group, seed):
    model = tiny("mixtral", seed)
    shards = shard(model, group, max_tokens=8)
    with pytest.raises(ValueError, match="is sharded"):
        shard(model, group)
    if group.rank() == 0:  # the other leaves without finishing
        shards._schedule._channel._comm.status.limit_waits(1)
        with pytest.raises(ll_ep.PeerTimeout):
            shards.finish()


@torch.no_grad()
def one_rank_fails(group, seed):
    model, ids = tiny("mixtral", seed), torch.arange(1, 9)[None]
    right = model(ids).logits
    with contextlib.suppress(ZeroDivisionError), shard(model, group, max_tokens=8, timeout=20):
        for step in range(3):
            torch.testing.assert_close(model(ids).logits, right, rtol=0, atol=1e-3)
            1 / (step - group.rank() + 1)
        return "finished"


def test_a_rank_that_raises_serves_the_others_before_it_leaves(seed):
    assert run_ranks(2, one_rank_fails, seed) == ["finished", None]


def test_refusals(seed):
    with pytest.raises(ValueError, match="LlamaForCausalLM, which has no experts"):
        shard(tiny("llama", seed), None)
    model = tiny("mixtral", seed)
    model.model.layers[1].mlp.experts.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="MixtralForCausalLM, whose MixtralExperts are quantized"):
        shard(model, None)
    check_ranks(2, out_of_step, seed)


def test_ranks_meet_on_the_models_device(seed, monkeypatch):
    """Given no device, an NCCL group would gather on the current GPU, which may be GPU 0."""
    devices = []

    def wrap(group, device=None):
        devices.append(device)
        return ll_ep._groups.wrap(group, device)

    for module in ("transformers", "_sharding"):
        monkeypatch.setattr(f"ll_ep.compat.{module}.wrap", wrap)
    for given in (None, torch.device("cpu")):
        with shard(tiny("mixtral", seed), None, max_tokens=8, device=given):
            assert set(devices) == {torch.device("cpu")}


@pytest.fixture
def saved(tmp_path, seed):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (model := tiny("mixtral", seed)).save_pretrained(tmp_path)
    return model, tmp_path


def test_a_recorded_trace_is_the_models_routing_and_verifies(saved, capsys):
    (model, folder), seen = saved, []
    text, trace = folder / "text", folder / "trace"
    text.write_text(" ".join(f"w{i}" for i in range(2, 40)))
    flags = ["record", str(folder), f"--text={text}", "--dtype=fp32", "--device=cpu"]
    assert main([*flags, f"--out={trace}", "--tokens=30", "--layer=2"]) == 0
    model.model.layers[2].mlp.experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    model(torch.arange(2, 32)[None])
    tokens, experts = load_trace(trace, None)
    torch.testing.assert_close([*tokens, experts], [*seen, 5], rtol=0, atol=1e-3)
    assert main(["verify", f"--trace={trace}", "--max-tokens=8", "--transport=local"]) == 0
    for wrong, message in [
        ([f"--out={text}"], "the text itself"),
        ([f"--out={trace}", "--layer=3"], "at most 2"),
        ([f"--out={trace}", f"--text={trace}"], "UTF-8"),
    ]:
        assert main([*flags, *wrong]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_example(saved, device):
    (model, folder), hidden = saved, {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [*TORCHRUN, "--nproc-per-node=2", ROOT / "examples/decode.py", folder]
    result = run(command, timeout=250, HF_HUB_OFFLINE="1", **hidden)
    for rank, unknown_words in enumerate((5, 10)):
        prompt = torch.ones(1, unknown_words, dtype=torch.int64)
        right = model.generate(prompt, do_sample=False, max_new_tokens=8)[0]
        text = " ".join(f"w{token}" for token in right)
        assert re.search(rf"rank {rank}, \S+ tokens a second: '{text}", result.stdout), result


@torch.no_grad()
def compiled_decoding(group, device, seed):
    """On a GPU the steps are replayed, while the other rank may have finished."""
    rank, model = group.rank(), tiny("mixtral", seed, num_hidden_layers=2).to(device)
    ids = torch.arange(1, 4 + 9 * rank, device=device)[None]
    greedy = {"do_sample": False, "max_new_tokens": 9 - 3 * rank}
    right, backend = model.generate(ids, **greedy), "inductor" if device == "cuda" else "aot_eager"
    mode = "reduce-overhead" if device == "cuda" else None
    how = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    how._compile_all_devices = True
    with shard(model, group, max_tokens=8, timeout=200) as shards:
        got = model.generate(ids, **greedy, cache_implementation="static", compile_config=how)
        assert torch.equal(got, right)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        if device == "cuda" and rank == 0:
            assert shards.buffer._comm.order.sent[1] < 9 * 2


@pytest.mark.slow
def test_a_decode_step_compiles_whole(device, seed):
    check_ranks(2, compiled_decoding, device, seed, poisoned=False, timeout=280)
