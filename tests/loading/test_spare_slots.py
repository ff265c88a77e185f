"""Sharded models whose experts move, against the whole model. They share one shape of buffer."""

import contextlib
import copy
import io
import runpy
import sys

import checkpoints as formats
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import PAIR, assert_same_bits
from models import assert_same_logits, tiny, transformers
from placements import random_map
from processes import ROOT, check_ranks
from published import E, loaded, saved

import ll_ep
from ll_ep.compat.transformers import shard

SIZES = {"hidden_size": PAIR.hidden, "num_hidden_layers": 2, "initializer_range": 0.05}


def whole_models(seed):
    yield tiny("gpt_oss", seed, num_local_experts=E, **SIZES)  # transposed, and with biases
    if "ergo" in transformers.CONFIG_MAPPING:  # it looks a norm's weights up by expert
        sizes = {"num_experts": E, "moe_intermediate_size": 16, "shared_intermediate_size": 16}
        model = tiny("ergo", seed, num_dense_blocks=0, bos_token_id=None, **sizes, **SIZES)
        for layer in model.model.layers:
            layer.mlp.experts.post_expert_norm.weight.normal_()
        yield model


def assert_moves_keep_the_logits(shards, whole, rng):
    rank, layers = shards.buffer.rank, len(whole.model.layers)
    ids = torch.randint(1, 64, (1, 3 + 17 * rank), device=whole.device)
    assert_same_logits(shards.model, whole, ids)
    before = shards.model(ids).logits
    for _ in range(2):
        shards.move_experts([random_map(rng, E, 2 * E) for _ in range(layers)])
        if rank == 1:  # while the other only serves
            assert_same_bits(shards.model(ids).logits, before)
        assert shards.expert_loads().sum(1).tolist() == [20 * PAIR.top_k] * layers


def sharded(group, device, seed):
    rng, ids = np.random.default_rng(seed), torch.arange(1, 9, device=device)[None]
    for whole in whole_models(seed):
        model = copy.deepcopy(whole.to(device))
        with shard(model, group, max_tokens=8, spare_slots=E) as shards:
            assert_moves_keep_the_logits(shards, whole, rng)
            twin = copy.deepcopy(model)
            shards.move_experts(random_map(rng, E, 2 * E), layers=[1])
            for each in (model, twin):
                assert_same_logits(each, whole, ids)
            state = shards.whole_state_dict()
            torch.testing.assert_close(state, whole.state_dict(), check_device=False)
            for parameter in whole.parameters():
                parameter *= 1.1
            model.load_state_dict(whole.state_dict())
            assert_same_logits(model, whole, ids)
            with pytest.raises((ValueError, ll_ep.Error), match="layers=2 is out of range"):
                shards.move_experts(random_map(rng, E, 2 * E), layers=[2 * group.rank()])
    with pytest.raises((ValueError, ll_ep.Error), match="spare_slots=-1 is out of range"):
        shard(whole, group, spare_slots=-group.rank())


def quantized(group, device, seed, checkpoint):
    whole = checkpoint.kind.from_pretrained(checkpoint.twin, experts_implementation="eager")
    options = {"dtype": torch.float32, "quant": None, "device": device, "spare_slots": E}
    with loaded(checkpoint.folder, group, **options) as shards:
        assert_moves_keep_the_logits(shards, whole.to(device), np.random.default_rng(seed))


def example(group, folder):
    """In the job's own group, since a new job would take several seconds to start."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", ["balance.py", str(folder)])
        patch.setenv("LOCAL_RANK", str(group.rank()))
        for name in ("init_process_group", "destroy_process_group"):
            patch.setattr(dist, name, lambda *_: None)
        runpy.run_path(str(ROOT / "examples/balance.py"))
    assert "the logits are the same" in output.getvalue()


@torch.no_grad()
def all_checks(group, device, seed, checkpoint):
    sharded(group, device, seed)
    quantized(group, device, seed, checkpoint)
    example(group, checkpoint.twin)


def test_sharded_and_loaded_models_move_with_the_same_logits(device, seed, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    checkpoint = saved(tmp_path, "gpt_oss", seed, formats.mxfp4_blocks, of_others=None)
    words = Tokenizer(models.WordLevel({"the": 0, "other": 1}, unk_token="other"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint.twin)
    check_ranks(2, all_checks, device, seed, checkpoint, timeout=280)  # it compiles many GEMMs
