"""Writes checkpoints as their publishers do.

Each format takes a matrix `[N, D]`, and returns its stored tensors and the matrix they stand for.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32


def _fp8(w, scales):
    values = (w / scales).to(E4M3)
    return values, values.float() * scales


def fp8_blocks(w):
    (rows, columns), blocks = (
        w.shape,
        torch.nn.functional.max_pool2d(w.abs()[None], 128, ceil_mode=True),
    )
    scales = blocks[0] / 448
    values, back = _fp8(w, scales.kron(torch.ones(128, 128))[:rows, :columns])
    return {"weight": values, "weight_scale_inv": scales}, back


def fp8_tensor(w):
    values, back = _fp8(w, scale := w.abs().max() / 448)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, back


def fp8_channels(w):
    values, back = _fp8(w, (scales := (w.abs().amax(1, keepdim=True) / 440).bfloat16()).float())
    return {"weight": values, "weight_scale": scales}, back


def _fp4(groups, scales):
    """The nearest values, two in a byte."""
    sizes = torch.bucketize((groups / scales).abs().contiguous(), (E2M1[:7] + E2M1[1:8]) / 2)
    codes = (sizes + 8 * (groups < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (E2M1[codes.long()] * scales).flatten(1)


def mxfp4_blocks(w):
    groups = w.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().clamp(min=-127)
    blocks, back = _fp4(groups, exponents.exp2())
    return {"blocks": blocks, "scales": (exponents[..., 0] + 127).to(torch.uint8)}, back


def mxfp4_packed(w):
    parts, back = mxfp4_blocks(w)
    return {"weight_packed": parts["blocks"].flatten(1), "weight_scale": parts["scales"]}, back


def nvfp4(w):
    groups, factor = w.unflatten(1, (-1, 16)), w.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2, keepdim=True) / 6 / factor).to(E4M3)
    values, back = _fp4(groups, scales.float() * factor)
    return {
        "weight": values.flatten(1),
        "weight_scale": scales[..., 0],
        "weight_scale_2": factor,
    }, back


def nvfp4_packed(w):
    parts, back = nvfp4(w)
    divisor = 1 / parts.pop("weight_scale_2")[None]
    return {"weight_packed": parts.pop("weight"), "weight_global_scale": divisor, **parts}, back


def _integers(w):
    """Codes `[D, N]`, and zeros and scales `[groups, N]`."""
    groups = w.T.unflatten(0, (-1, GROUP))
    least, most = groups.aminmax(dim=1, keepdim=True)
    scales = ((most - least) / 15).half()
    zeros = (-least / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    back = ((codes - zeros).half() * scales).flatten(0, 1).T.float()
    return codes.flatten(0, 1).long(), zeros[:, 0].long(), scales[:, 0], back


def _words(codes, order=range(8)):
    return sum(codes[:, each::8] << 4 * field for field, each in enumerate(order)).int()


def awq(w):
    (codes, zeros, scales, back), order = _integers(w), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, back


def gptq(w):
    codes, zeros, scales, back = _integers(w)
    parts = {"qweight": _words(codes.T).T, "qzeros": _words(zeros - 1 & 15), "scales": scales}
    return parts | {"g_idx": torch.arange(len(codes), dtype=torch.int32) // GROUP}, back


def _compressed(name):
    return {"quant_method": "compressed-tensors", "format": name}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
SETTINGS = {
    fp8_blocks: FP8 | {"weight_block_size": [128, 128]},
    fp8_tensor: FP8 | {"activation_scheme": "static"},
    fp8_channels: _compressed("float-quantized"),
    mxfp4_blocks: {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    mxfp4_packed: _compressed("mxfp4-pack-quantized"),
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    nvfp4_packed: _compressed("nvfp4-pack-quantized"),
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False},
}
# Attention is quantized too, except in gpt-oss, whose experts have no `.weight`.
_QUANTIZED = re.compile(r".*(experts\..*|put_linear|o_proj)\.weight|.*experts\.\w+_proj")


def _stored(key, tensor, format_):
    """The tensors that take the place of one, and what they stand for."""
    if tensor.ndim == 2:
        parts, back = format_(tensor.float())
    else:
        turn = (lambda t: t) if key.endswith(".weight") else (lambda t: t.mT)
        each, backs = zip(*map(format_, turn(tensor.float())), strict=True)
        parts = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        back = turn(torch.stack(backs))
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return {stem + name: part.contiguous() for name, part in parts.items()}, back.contiguous()


def quantize(plain, folder, dequantized, format_):
    """From a checkpoint of `save_pretrained`, writes a quantized one in two files, and its twin."""
    state = {k: v for file in plain.glob("*.safetensors") for k, v in load_file(file).items()}
    stored, config = {}, json.loads((plain / "config.json").read_text())
    for key, tensor in state.items():
        if _QUANTIZED.fullmatch(key) and (format_ is not mxfp4_blocks or tensor.ndim == 3):
            parts, state[key] = _stored(key, tensor, format_)
        else:
            parts = {key: tensor}
        stored |= parts
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(stored)}
    for target, settings in (
        (dequantized, {}),
        (folder, {"quantization_config": SETTINGS[format_]}),
    ):
        target.mkdir()
        (target / "config.json").write_text(json.dumps(config | settings))
    save_file(state, dequantized / "model.safetensors", {"format": "pt"})
    for name in set(files.values()):
        save_file(
            {k: v for k, v in stored.items() if files[k] == name}, folder / name, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
