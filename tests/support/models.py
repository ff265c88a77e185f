"""Tiny random transformers models."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
SIZES |= {"num_experts_per_tok": 2, "eos_token_id": None, "pad_token_id": 0}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 24},
    "deepseek_v3": {"n_routed_experts": 5, "moe_intermediate_size": 24, "v_head_dim": 8, **LATENT}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"num_local_experts": 5, "head_dim": 16},
}


def tiny(family, seed, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model.eval()


def assert_same_logits(model, whole, ids):
    torch.testing.assert_close(model(ids).logits, whole(ids).logits, rtol=0, atol=1e-3)
