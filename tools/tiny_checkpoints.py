"""Has real quantizers write the tiny checkpoints of tests/loading/written.

    pip install llmcompressor nvidia-modelopt auto-round    # in an environment of their own
    python tools/tiny_checkpoints.py [NAME ...]

Beside each goes expected.json, with the logits of the whole model as that tool dequantizes it.
ll_ep has no part in them. Each checkpoint mixes several formats, so that a few files cover many.
"""

import copy
import functools
import importlib.metadata
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

WRITTEN = Path(__file__).parents[1] / "tests/loading/written"
IDS = torch.arange(1, 8)[None]
SIZES = {"vocab_size": 8, "hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
SIZES |= {"intermediate_size": 32, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": EXPERTS
    | {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 0, "tie_word_embeddings": False},
}


def save_plain(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.5)
    model.save_pretrained(folder)


def from_pretrained(folder: Path, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def llmcompressor(plain: Path, folder: Path, schemes: dict[str, tuple[str, int | None]]) -> Any:
    """`schemes` has a preset and any other group size, for each pattern of modules."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {}
    for pattern, (preset, group_size) in schemes.items():
        scheme = groups[f"group_{len(groups)}"] = preset_name_to_scheme(preset, [f"re:{pattern}"])
        scheme.weights.group_size = group_size or scheme.weights.group_size
    model = from_pretrained(plain)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups), pipeline="datafree")
    model.save_pretrained(folder)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model.apply(disable_quantization)


def modelopt(plain: Path, folder: Path, presets: dict[str, str]) -> Any:
    """`presets` names one of modelopt's for each pattern of modules."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, preset in presets.items():
        given = getattr(mtq, preset)["quant_cfg"]
        rule = next(each for each in given if each["quantizer_name"] == "*weight_quantizer")
        rules.append(rule | {"quantizer_name": f"{pattern}weight_quantizer*"})
    model = mtq.quantize(from_pretrained(plain), {"quant_cfg": rules, "algorithm": "max"})
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    whole = {key: _of_modelopt(stored, key) for key in stored if "_scale" not in key}
    save_file(whole, plain / "model.safetensors", {"format": "pt"})
    return from_pretrained(plain, dtype=torch.float32)


def _of_modelopt(stored: dict[str, torch.Tensor], key: str) -> torch.Tensor:
    """Its layers round to FP4 only on a GPU, so its tensor classes dequantize."""
    from modelopt.torch.quantization import qtensor

    values, scale = stored[key], stored.get(f"{key}_scale")
    if scale is None:
        return values
    if values.dtype == torch.uint8:
        shape = torch.Size((len(values), 2 * values.shape[1]))
        factor = stored[f"{key}_scale_2"]
        tensor = qtensor.NVFP4QTensor(shape, torch.float32, values)
        return tensor.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    kind = qtensor.MXFP8QTensor if scale.dtype == torch.uint8 else qtensor.FP8QTensor
    return kind(values.shape, torch.float32, values).dequantize(scale=scale)


def auto_round(plain: Path, folder: Path, export: str, **options: Any) -> Any:
    """It only rounds to nearest here, which needs no data."""
    from auto_round import AutoRound
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    options |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    tool = AutoRound(from_pretrained(plain), tokenizer, enable_torch_compile=False, **options)
    whole = copy.deepcopy(tool.quantize()[0])
    tool.save_quantized(str(folder), format=export)
    return whole


# For each checkpoint its family, the package that writes it, and how. AutoRound comes last, as
# it patches transformers' experts in a way that breaks modelopt.
RECIPES: dict[str, tuple[str, str, Any]] = {
    "llmcompressor-integers": (
        "qwen3_moe",
        "llmcompressor",
        functools.partial(
            llmcompressor,
            schemes={
                r".*experts.*(gate|up)_proj": ("W4A16", 32),  # as Kimi K2.5
                r".*experts.*down_proj": ("W4A16_ASYM", 16),
                r".*q_proj": ("W8A16", 64),
                r".*k_proj": ("W8A8", None),
                r".*v_proj": ("MXFP8A16", None),
                r".*o_proj": ("FP8_BLOCK", None),
            },
        ),
    ),
    "llmcompressor-fp4": (
        "gpt_oss",
        "llmcompressor",
        functools.partial(
            llmcompressor,
            schemes={r".*experts.*_proj": ("MXFP4A16", None), r".*attn.*": ("NVFP4A16", None)},
        ),
    ),
    "modelopt-mixed": (
        "qwen3_moe",
        "nvidia-modelopt",
        functools.partial(
            modelopt,
            presets={
                "*experts*": "W4A16_NVFP4_CFG",
                "*[qkv]_proj*": "MXFP8_DEFAULT_CFG",
                "*o_proj*": "FP8_DEFAULT_CFG",
            },
        ),
    ),
    "auto-round-short-groups": (
        "gemma4_text",
        "auto-round",
        functools.partial(
            auto_round, export="auto_round", group_size=96, layer_config={"down_proj": {"bits": 8}}
        ),
    ),
}


def write(folder: Path, family: str, package: str, quantize: Any) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as plain:
        save_plain(family, Path(plain))
        whole = quantize(Path(plain), folder)
        with torch.no_grad():
            logits = whole.float().eval()(IDS).logits
    for path in folder.iterdir():
        if path.name.startswith(("tokenizer", "generation", "recipe")):
            path.unlink()
    expected = {
        "writer": f"{package} {importlib.metadata.version(package)}",
        "ids": IDS.tolist(),
        "logits": logits.double().round(decimals=4).tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or RECIPES:
        write(WRITTEN / chosen, *RECIPES[chosen])
