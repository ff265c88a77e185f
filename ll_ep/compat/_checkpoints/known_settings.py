"""Every quantization setting that the loader knows. It refuses any other that has a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...moe._weights import BLOCK


class Each(NamedTuple):
    """For a dictionary whose keys are the publisher's own, and whose values hold settings."""

    rules: "Rules"


# A list has the values that are understood, with text in lower case.
Rule = list[Any] | Callable[[Any], bool] | Each | dict[str, "Rule"]
Rules = dict[str, Rule]


def _harmless(names: str) -> Rules:
    return dict.fromkeys(names.split(), lambda value: True)


def _is_group_size(value: Any) -> bool:
    return type(value) is int and (value > 0 or value == -1)


_FLAG, _OFF, _BLOCKS = [False, True], [False], [[BLOCK, BLOCK]]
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
    "act_data_type act_dynamic act_group_size act_sym act_per_tensor"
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

_FLOAT_FORMATS = [
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
]
_FLOAT_WEIGHTS: Rules = {
    "type": ["float"],
    "num_bits": [4, 8],
    "symmetric": [True],
    "dynamic": _OFF,
    "strategy": ["tensor", "channel", "block", "group", "tensor_group"],
    "group_size": [-1, 16, 32],
    "block_structure": [*_BLOCKS, f"{BLOCK}x{BLOCK}"],
    "actorder": [False, "weight", "static"],  # these leave the channels in their order
    **_harmless("observer observer_kwargs scale_dtype zp_dtype"),
}
_NO_SMOOTHING: Rules = {"has_zero_point": _OFF, "pre_quant_scale": _OFF}
_GROUPS = Each(_ALL | _NO_SMOOTHING | {"weights": _FLOAT_WEIGHTS, "format": _FLOAT_FORMATS})
_INTEGERS_OF_MODULE: Rules = _CALIBRATION | {
    "group_size": _is_group_size,
    "sym": _FLAG,
    "desc_act": _FLAG,
    "data_type": ["int"],
    "pack_dtype": ["int32", "torch.int32"],
}
_INTEGERS: Rules = {
    **_ALL,
    **_INTEGERS_OF_MODULE,
    "bits": [4],
    # Other bits for some modules show in their tensors, which are refused if the model uses them.
    "dynamic": Each(_INTEGERS_OF_MODULE | _harmless("bits")),
}
_GPTQ_FORMATS = ["gptq", "gptq_v2"]

METHODS: dict[str, Rules] = {
    "fp8": {
        **_ALL,
        "weight_block_size": _BLOCKS,
        "fmt": ["e4m3", "e4m3fn", "float8_e4m3fn", "e5m2", "float8_e5m2"],
        "scale_fmt": ["float", "ue8m0"],
        "expert_dtype": ["fp8"],
        "weight_per_tensor": _FLAG,  # which the scales' shapes tell too
    },
    "mxfp4": _ALL,
    "modelopt": {
        **_ALL,
        **_NO_SMOOTHING,
        "quant_algo": ["fp8", "nvfp4"],
        "group_size": _is_group_size,
        "config_groups": _GROUPS,
    },
    "compressed-tensors": {
        **_ALL,
        **_harmless("version"),
        "format": _FLOAT_FORMATS,
        "config_groups": _GROUPS,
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
}
