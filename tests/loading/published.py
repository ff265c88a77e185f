"""Tiny models of published families, with their tensors named and laid out as published."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
import models
import torch
from helpers import PAIR
from models import transformers
from safetensors.torch import load_file

from ll_ep.compat.transformers import load

E = PAIR.num_experts
TEXT = models.SIZES | {"hidden_size": PAIR.hidden, "num_hidden_layers": 1, "bos_token_id": None}
TEXT |= {"intermediate_size": 128, "moe_intermediate_size": 128, "initializer_range": 0.1}
LATENT = models.LATENT | {"n_routed_experts": E, "v_head_dim": 8, "n_group": 1, "topk_group": 1}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "patch_size": 2}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": PAIR.hidden}
TWO_LAYERS = {"num_hidden_layers": 2}

# For each family its text model's sizes, and those of any vision model.
FAMILIES = {
    "mixtral": ({"num_local_experts": E}, None),
    "granitemoe": ({"num_local_experts": E}, None),
    "gpt_oss": ({"num_local_experts": E, "head_dim": 16}, None),
    "qwen3_moe": ({"num_experts": E} | TWO_LAYERS, None),
    "deepseek_v3": (LATENT | TWO_LAYERS | {"first_k_dense_replace": 1}, None),
    "deepseek_v4": (
        {"n_routed_experts": E, "num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 32}
        | {"o_groups": 2, "o_lora_rank": 64, "index_n_heads": 2, "index_head_dim": 16}
        | {"compress_ratios": [0, 4], "num_hash_layers": 1, "swiglu_limit": 2.0, **TWO_LAYERS},
        None,
    ),
    "qwen3_5_moe": (
        {"num_experts": E, "head_dim": 64, "shared_expert_intermediate_size": 32, **TWO_LAYERS}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
        | {"linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
        QWEN_VISION,
    ),
    "qwen3_vl_moe": (
        {"num_experts": E, "moe_intermediate_size": 192, "head_dim": 128},
        QWEN_VISION | {"deepstack_visual_indexes": []},
    ),
    "kimi_k25": (LATENT | {"model_type": "deepseek_v3", "first_k_dense_replace": 0}, VISION),
    "minimax_m3_vl": (
        {"num_local_experts": E, "head_dim": 64, "shared_intermediate_size": 64},
        VISION,
    ),
    "mistral3": (LATENT | {"model_type": "mistral4"}, VISION | {"model_type": "pixtral"}),
    "gemma4": (
        {"num_experts": E, "top_k_experts": 2, "enable_moe_block": True, "global_head_dim": 32}
        | {"hidden_size_per_layer_input": 0},
        VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
    ),
    "step3p7": (
        {"n_routed_experts": E, "share_expert_dim": 32, "mlp_layer_types": ["sparse"]}
        | {"sliding_window": 16},
        VISION | {"image_size": 8},
    ),
}


class Saved(NamedTuple):
    folder: Path
    twin: Path  # the whole model that it stands for, which transformers loads as a `kind`
    kind: Any


def tiny(family, seed):
    torch.manual_seed(seed)
    text, vision = FAMILIES[family]
    sizes = {"text_config": TEXT | text, "vision_config": dict(vision)} if vision else TEXT | text
    if family == "minimax_m3_vl":
        sizes["projector_hidden_size"] = 32
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for name, tensor in model.state_dict().items():
        if name.endswith("proj_bias"):
            tensor.normal_()
        elif name.endswith("tid2eid"):  # DeepSeek V4 looks its first layers' experts up
            tensor.copy_(torch.rand(len(tensor), E).topk(2).indices)
    return model


def _one_by_one(state):
    """As quantizers store experts that transformers keeps in one tensor."""
    for key, tensor in state.items():
        module, _, name = key.rpartition(".")
        if name not in ("gate_up_proj", "down_proj"):
            yield key, tensor
            continue
        names = name.split("_")[:-1]
        for expert, matrix in enumerate(tensor):
            for own, piece in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{module}.{expert}.{own}_proj.weight", piece.clone()


def _stacked_again(whole, state):
    """Undoes `_one_by_one`."""

    def stacked(key):
        module, _, name = key.rpartition(".")
        keys = [f"{module}.{e}.{own}_proj.weight" for e in range(E) for own in name.split("_")[:-1]]
        return torch.cat([whole[each] for each in keys]).view_as(state[key])

    return {key: whole[key] if key in whole else stacked(key) for key in state}


def _as_published(family, tensors):
    if family == "deepseek_v4":
        return {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
    if family == "qwen3_vl_moe":
        is_fused = re.compile(r"experts\.[a-z]").search
        return {key: tensor.mT if is_fused(key) else tensor for key, tensor in tensors.items()}
    return tensors


def saved(folder, family, seed, format_=None, of_others=..., one_by_one=False):
    """`of_others` is the format of attention and shared experts, by default that of the experts."""
    (model := tiny(family, seed)).save_pretrained(folder / "plain")
    state = load_file(folder / "plain/model.safetensors")
    config = json.loads((folder / "plain/config.json").read_text())
    stored, whole = checkpoints.quantize(
        dict(_one_by_one(state)) if one_by_one else state,
        format_,
        format_ if of_others is ... else of_others,
    )
    twin = checkpoints.write(folder / "twin", config, _stacked_again(whole, state))
    # Kimi K2.5 has its settings with its text model, of a type that transformers lacks.
    owner = config["text_config"] if family == "kimi_k25" else config
    if family == "kimi_k25":
        owner["model_type"], config["auto_map"] = "kimi_k2", {"AutoConfig": "absent.Config"}
    if format_:
        owner["quantization_config"] = checkpoints.SETTINGS[format_]
    own = checkpoints.write(folder / "own", config, _as_published(family, stored))
    return Saved(own, twin, type(model))


def loaded(folder, group=None, **options):
    usual = {"dtype": torch.float16, "max_tokens": PAIR.max_tokens, "device": "cpu"}
    return load(folder, group, **usual | options)
