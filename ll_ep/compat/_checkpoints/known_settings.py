"""Every quantization setting that the loader knows. It refuses any other that has a value.

That a library knows a setting does not make it harmless: `format` came to GPTQ's that way, and
moves every zero by 1. So only the default of a setting that transformers knows is taken unseen.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Each(NamedTuple):
    """For a dictionary whose keys are the publisher's own, and whose values hold settings."""

    rules: "Rules"


class ByType(NamedTuple):
    """For compressed-tensors' description of weights."""

    integers: "Rules"
    floats: "Rules"


# A list has the values that are understood, with text in lower case.
Rule = list[Any] | Callable[[Any], bool] | Each | ByType | dict[str, "Rule"]
Rules = dict[str, Rule]


def _harmless(names: str) -> Rules:
    return dict.fromkeys(names.split(), lambda value: True)


def _is_group_size(value: Any) -> bool:
    """0 stands for a whole tensor, and -1 for all channels."""
    return type(value) is int and value >= -1


def _is_block(value: Any) -> bool:
    text = "x".join(map(repr, value)) if isinstance(value, list) else value
    return isinstance(text, str) and bool(re.fullmatch(r"[1-9]\d*x[1-9]\d*", text))


_FLAG, _OFF = [False, True], [False]
# Which modules are quantized shows in their tensors.
_MODULES = _harmless(
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules targets "
    "lm_head block_name_to_quantize modules_in_block_to_quantize to_quant_block_names "
    "quant_block_list"
)
# How a runtime may round activations and the KV cache. ll_ep finds its own scales, or rounds none.
_ACTIVATIONS = _harmless(
    "activation_scheme input_activations output_activations kv_cache_scheme kv_cache_quant_algo "
    "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported act_bits "
    "act_data_type act_dynamic act_group_size act_sym act_per_tensor static_kv_dtype "
    "static_kv_granularity static_attention_dtype static_attention_granularity"
)
# Who made the files.
_ORIGIN = _harmless(
    "quant_method quant_library producer provider meta autoround_version model_name_or_path "
    "model_file_base_name global_compression_ratio quantization_status"
)
# How GPTQModel, AutoGPTQ, Optimum and AutoRound searched for the values that they then stored.
_CALIBRATION = _harmless(
    "damp_percent damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse "
    "gptaq v2 v2_alpha dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs "
    "module_name_preceding_first_block pack_impl iters lr minmax_lr nsamples seqlen amp "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps "
    "low_gpu_mem_usage scale_dtype"
)
# Which of their own kernels other libraries run.
_KERNELS = _harmless(
    "dequantize run_compressed use_optimized_inference use_exllama disable_exllama exllama_config "
    "use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len modules_to_fuse"
)
_ALL = _MODULES | _ACTIVATIONS | _ORIGIN | _KERNELS

_COMPRESSED_FORMATS = [
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]
_WEIGHTS: Rules = {
    "type": ["float", "int"],
    "num_bits": [4, 8],
    "symmetric": [True],
    "dynamic": _OFF,
    "strategy": ["tensor", "channel", "block", "group", "tensor_group"],
    "group_size": _is_group_size,
    "block_structure": _is_block,
    "actorder": [False, "weight", "static"],  # these leave the channels in their order
    **_harmless("observer observer_kwargs scale_dtype zp_dtype"),
}
_ALGORITHMS = [
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "w8a16"),
    *("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mixed_precision"),
]
_NO_SMOOTHING: Rules = {"has_zero_point": _OFF, "pre_quant_scale": _OFF}
_GROUP: Rules = {
    **_ALL,
    **_NO_SMOOTHING,
    "weights": ByType(integers=_WEIGHTS | {"symmetric": _FLAG}, floats=_WEIGHTS),
    "format": _COMPRESSED_FORMATS,
}
_MODELOPT_MODULE: Rules = _NO_SMOOTHING | {"quant_algo": _ALGORITHMS, "group_size": _is_group_size}
# modelopt keeps the settings of an FP8 model whose experts it converts, so these go together.
_FLOATS: Rules = {
    **_ALL,
    **_MODELOPT_MODULE,
    "quantized_layers": Each(_MODELOPT_MODULE),
    "config_groups": Each(_GROUP),
    "moe_quant_algo": _ALGORITHMS,
    "moe_quant_format": _COMPRESSED_FORMATS,
    "weight_block_size": _is_block,
    "fmt": ["e4m3", "e4m3fn", "float8_e4m3fn", "e5m2", "float8_e5m2"],
    "scale_fmt": ["float", "ue8m0"],
    "expert_dtype": ["fp8", "fp4"],
    "weight_per_tensor": _FLAG,  # which the scales' shapes tell too
}
_INTEGER_MODULE: Rules = {
    **_ACTIVATIONS,
    **_CALIBRATION,
    # Other bits for some modules show in their tensors, which are refused if the model uses them.
    "bits": lambda bits: type(bits) is int,
    "group_size": _is_group_size,
    "sym": _FLAG,
    "desc_act": _FLAG,
    "data_type": ["int", "fp", "float"],  # the last two for modules that keep 16 bits
    "pack_dtype": ["int32", "torch.int32"],
}
_INTEGERS: Rules = _ALL | _INTEGER_MODULE | {"bits": [4, 8], "dynamic": Each(_INTEGER_MODULE)}
_GPTQ_FORMATS = ["gptq", "gptq_v2"]
_AUTO_ROUND_MODULE: Rules = _INTEGER_MODULE | {
    "data_type": ["int", "fp", "float", "mx_fp", "nv_fp"],
    "group_size": lambda value: _is_group_size(value) or _is_block(value),
}
# The method whose layout each stands for. None is for floats.
AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:llm_compressor": None,
    "auto_round:fp8_static": None,
}
_AUTO_ROUND: Rules = {
    **_FLOATS,
    **_AUTO_ROUND_MODULE,
    "bits": [4, 8],
    "packing_format": list(AUTO_ROUND_PACKINGS),
    "extra_config": Each(_AUTO_ROUND_MODULE),
}

METHODS: dict[str, Rules] = {
    "fp8": _AUTO_ROUND | {"sym": [True]},  # which AutoRound writes too, with its own settings
    "mxfp8": _FLOATS,
    "modelopt": _FLOATS,
    "mxfp4": _ALL,
    "compressed-tensors": {
        **_ALL,
        **_harmless("version"),
        "format": _COMPRESSED_FORMATS,
        "config_groups": Each(_GROUP),
        "sparsity_config": {
            "format": ["dense"],  # the zeros are stored like any other value
            **_MODULES,
            **_harmless("global_sparsity sparsity_structure registry_requires_subclass"),
        },
    },
    "awq": {
        **_INTEGERS,
        "method": ["awq"],
        "version": ["gemm"],
        "format": ["gemm"],
        "checkpoint_format": ["gemm"],
        "zero_point": _FLAG,
        "backend": lambda name: name != "llm-awq",  # the others read AutoAWQ's layout
        "bits": [4],
        "w_bit": [4],
        "q_group_size": _is_group_size,
    },
    "gptq": {
        **_INTEGERS,
        **_harmless("backend"),
        "method": ["gptq"],
        "format": _GPTQ_FORMATS,
        "checkpoint_format": _GPTQ_FORMATS,
        "is_marlin_format": _OFF,
    },
    "auto-round": _AUTO_ROUND,
}
