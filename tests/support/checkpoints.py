"""Writes checkpoints as their publishers do.

Each format takes a matrix `[N, D]`, and returns its stored tensors and the matrix they stand for.
"""

import json
import re

import torch
from safetensors.torch import save_file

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


def fp8_static(w):
    """Mistral's."""
    values, back = _fp8(w, (scale := (w.abs().amax((0, 1), True) / 440).bfloat16()).float())
    return {"weight": values, "weight_scale_inv": scale, "activation_scale": scale[0, 0] * 2}, back


def _exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


def fp8_powers(w):
    """DeepSeek V4's."""
    scales = fp8_blocks(w)[0]["weight_scale_inv"].log2().ceil().exp2()
    values, back = _fp8(w, scales.kron(torch.ones(128, 128))[: len(w), : w.shape[1]])
    return {"weight": values, "scale": scales.to(torch.float8_e8m0fnu)}, back


def mxfp8(w):
    scales = (w.unflatten(1, (-1, 32)).abs().amax(2) / 448).log2().ceil().exp2()
    values, back = _fp8(w, scales.repeat_interleave(32, 1))
    return {"weight": values, "weight_scale_inv": _exponents(scales)}, back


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


def mxfp4_signed(w):
    """DeepSeek V4's."""
    parts, back = mxfp4_blocks(w)
    values, scales = parts["blocks"].flatten(1), parts["scales"]
    return {"weight": values.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, back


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


def _integers(w, bits=4, group=GROUP):
    """Codes `[D, N]`, and zeros and scales `[groups, N]`."""
    owners, top = torch.arange(w.shape[1]) // group, 2**bits - 1
    least, most = map(torch.stack, zip(*(g.aminmax(dim=0) for g in w.T.split(group)), strict=True))
    scales = ((most - least) / top).half()
    zeros = (-least / scales).round().clamp(0, top)
    codes = (w.T / scales[owners] + zeros[owners]).round().clamp(0, top)
    back = ((codes - zeros[owners]).half() * scales[owners]).T.float()
    return codes.long(), zeros.long(), scales, back


def _words(codes, order=range(8)):
    bits = 32 // len(order)
    return sum(codes[:, each :: len(order)] << bits * at for at, each in enumerate(order)).int()


def awq(w):
    (codes, zeros, scales, back), order = _integers(w), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, back


def gptq(w, bits=4, group=GROUP):
    (codes, zeros, scales, back), order = _integers(w, bits, group), range(32 // bits)
    parts = {"qweight": _words(codes.T, order).T, "qzeros": _words((zeros - 1) % 2**bits, order)}
    g_idx = torch.arange(len(codes), dtype=torch.int32) // group
    return parts | {"scales": scales, "g_idx": g_idx}, back


def gptq8(w):
    """Its last group is short."""
    return gptq(w, bits=8, group=96)


def packed(w):
    """compressed-tensors' symmetric int4."""
    groups = w.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).half()
    codes = (groups / scales).round().clamp(-8, 7)
    parts = {"weight_packed": _words(codes.flatten(1).long() + 8), "weight_scale": scales[..., 0]}
    back = (codes.half() * scales).flatten(1).float()
    return parts | {"weight_shape": torch.tensor(w.shape)}, back


def _compressed(name, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}} if weights else {}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
SETTINGS = {
    fp8_blocks: FP8 | {"weight_block_size": [128, 128]},
    fp8_tensor: FP8 | {"activation_scheme": "static"},
    fp8_static: FP8 | {"activation_scheme": "static", "weight_block_size": None},
    mxfp8: FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    mxfp4_signed: FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0", "fmt": "e4m3"},
    packed: _compressed("pack-quantized", type="int", num_bits=4, group_size=GROUP, symmetric=True),
    gptq8: {"quant_method": "gptq", "bits": 8, "group_size": 96, "sym": False},
    fp8_channels: _compressed("float-quantized"),
    mxfp4_blocks: {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    mxfp4_packed: _compressed("mxfp4-pack-quantized"),
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    nvfp4_packed: _compressed("nvfp4-pack-quantized"),
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False},
}
_EXPERTS = re.compile(r".*(experts\.\d+\..*|put_linear|moe\.\w+_proj)\.weight|.*experts\.\w+_proj")
_OTHERS = re.compile(r".*(shared_experts\..*|self_attn\.o_proj|attn\.wo_[ab])\.weight")


def _stored(key, tensor, format_):
    """The tensors that take the place of one, and what they stand for."""
    if tensor.ndim == 2:
        parts, back = format_(tensor.float())
    else:  # gpt-oss keeps [D, N], but packs [N, D]
        turn = (lambda t: t.mT) if format_ is mxfp4_blocks else (lambda t: t)
        each, backs = zip(*map(format_, turn(tensor.float())), strict=True)
        parts = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        back = turn(torch.stack(backs))
    if key.endswith(".weight"):
        return {key.removesuffix("weight") + name: part for name, part in parts.items()}, back
    return {f"{key}_{name}".replace("_weight", ""): part for name, part in parts.items()}, back


def quantize(state, format_, of_others):
    """The tensors to store, and the state that they stand for. None leaves a matrix as it is."""
    stored, whole = {}, dict(state)
    for key, tensor in state.items():
        own = format_ if _EXPERTS.fullmatch(key) else _OTHERS.fullmatch(key) and of_others
        parts, whole[key] = _stored(key, tensor, own) if own else ({key: tensor}, tensor)
        stored |= parts
    return stored, whole


def write(folder, config, tensors):
    """In two files, so that a matrix's parts lie in both."""
    folder.mkdir(parents=True)
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for name in set(files.values()):
        own = {key: each.contiguous() for key, each in tensors.items() if files[key] == name}
        save_file(own, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
