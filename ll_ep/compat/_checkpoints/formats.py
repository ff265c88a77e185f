"""How publishers store a quantized matrix: as several tensors, whose names end differently."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._abi.shape import ceil_div
from ...moe import Weights
from ...moe._packing import pack
from ...moe._weights import BLOCK, FLOATS, FP8

Parts = dict[str, Tensor]
# `.weight_scale` of a Linear, or `_scales` of a tensor that holds all experts.
_PART = re.compile(r"(.*)\.(weight\w*|qweight|qzeros|scales|g_idx|input_\w*scale)|(.*_proj)_(\w+)")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word in which each of its outputs lies
# For each quant_method, the settings that matter and the values that are understood.
_SETTINGS: dict[str, dict[str, list[Any]]] = {
    "fp8": {"weight_block_size": [None, [BLOCK, BLOCK]]},
    "mxfp4": {},
    "modelopt": {"quant_algo": ["FP8", "NVFP4"]},
    "compressed-tensors": {
        "format": ["float-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"],
        "transform_config": [None, {}],
    },
    "awq": {"bits": [4], "version": [None, "gemm", "GEMM"]},
    "gptq": {"bits": [4], "checkpoint_format": [None, "gptq", "gptq_v2"]},
}


class Matrix(NamedTuple):
    """`make` takes the tensors, which have the outputs, or blocks of them, in the first place."""

    make: Callable[..., Weights]
    tensors: tuple[Tensor, ...]

    def weights(self) -> Weights:
        return self.make(*(tensor[None] for tensor in self.tensors))


def split_key(key: str) -> tuple[str, str]:
    """The name that the unquantized tensor would have, and which part of it this is."""
    found = _PART.fullmatch(key)
    if not found or found[4] == "bias":
        return key, "weight"
    return (f"{found[1]}.weight", found[2]) if found[1] else (found[3], f"weight_{found[4]}")


def require_known(settings: dict[str, Any]) -> None:
    if not settings:
        return
    if (method := settings.get("quant_method")) not in _SETTINGS:
        raise ValueError(
            f"the checkpoint has quant_method={method!r}; load one of {', '.join(_SETTINGS)}"
        )
    for name, known in _SETTINGS[method].items():
        if (value := settings.get(name)) not in known:
            choices = " or ".join(repr(each) for each in known if each) or "none"
            raise ValueError(
                f"the checkpoint has quant_method={method!r} with {name}={value!r}; "
                f"load one with {choices}"
            )


def matrix_of(parts: Parts, settings: dict[str, Any], dtype: torch.dtype) -> Matrix:
    """The scales of activations are left out, as ll_ep finds its own."""
    values = next(
        (parts[n] for n in ("weight", "weight_packed", "weight_blocks") if n in parts), None
    )
    names = ("weight_scale_inv", "weight_scale", "weight_scales")
    scales = next((parts[name] for name in names if name in parts), None)
    if "qweight" in parts and settings.get("quant_method") in ("awq", "gptq"):
        return _integers(parts, settings, dtype)
    if values is not None and values.is_floating_point() and values.dtype not in FP8:
        return Matrix(Weights, (values.to(dtype),))
    if values is not None and scales is not None:
        if values.dtype in FP8:
            return _fp8(values, scales)
        if values.dtype == scales.dtype == torch.uint8:
            return Matrix(Weights.mxfp4, (values.flatten(1), scales))
        if values.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
            return _nvfp4(values, scales, parts)
    found = ", ".join(f"{name} in {tensor.dtype}" for name, tensor in parts.items())
    raise ValueError(f"it has {found}, which is no format that ll_ep knows")


def joined(matrices: list[Matrix]) -> Matrix:
    """The gates, and then the ups."""
    first, *others = matrices
    if any(other.make != first.make for other in others):
        raise ValueError("its gates and its ups have different formats")
    if others and first.make is _in_blocks and len(first.tensors[0]) % BLOCK:
        raise ValueError(f"its {len(first.tensors[0])} gates do not fill whole blocks of {BLOCK}")
    columns = zip(*(matrix.tensors for matrix in matrices), strict=True)
    return Matrix(first.make, tuple(map(torch.cat, columns))) if others else first


def _in_blocks(values: Tensor, scales: Tensor) -> Weights:
    return Weights(values, scales)


def _fp8(values: Tensor, scales: Tensor) -> Matrix:
    if scales.dtype == torch.uint8:
        scales = torch.exp2(scales.float() - 127)
    if list(scales.shape) == [ceil_div(length, BLOCK) for length in values.shape] != [1, 1]:
        return Matrix(_in_blocks, (values, scales.float()))
    if scales.shape not in ((), (1,), (1, 1), (len(values),), (len(values), 1)):
        raise ValueError(
            f"it has {list(scales.shape)} scales for {list(values.shape)} values, which is not one "
            f"for all, for each output or for each block of {BLOCK}"
        )
    return Matrix(Weights, (values, scales.float().flatten().expand(len(values))))


def _nvfp4(values: Tensor, scales: Tensor, parts: Parts) -> Matrix:
    if "weight_global_scale" in parts:  # compressed-tensors divides by it
        factor = 1 / parts["weight_global_scale"].float()
    else:
        factor = parts["weight_scale_2"].float()
    return Matrix(Weights.nvfp4, (values, scales, factor.flatten().expand(len(values))))


def _fields(words: Tensor) -> Tensor:
    """The eight 4-bit numbers of each int32, in a new last dimension."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8)


_WNA16 = functools.partial(Weights.wna16, bits=4)


def _integers(parts: Parts, settings: dict[str, Any], dtype: torch.dtype) -> Matrix:
    """Both methods store `[D, N]`. AWQ packs the outputs, and GPTQ the inputs."""
    if dtype not in FLOATS[:2]:
        raise ValueError(f"its integers do not run in {dtype}; pass dtype=torch.float16")
    codes, zeros, scales = _fields(parts["qweight"]), _fields(parts["qzeros"]), parts["scales"]
    if settings["quant_method"] == "awq":
        codes, zeros = (each[..., _AWQ_ORDER].flatten(1) for each in (codes, zeros))
    else:
        codes, zeros = codes.mT.flatten(0, 1), zeros.flatten(1)
        if settings.get("checkpoint_format") != "gptq_v2":  # the first stores each zero less 1
            zeros = zeros + 1 & 15
        groups = torch.arange(len(codes), device="cpu") // (len(codes) // len(scales))
        if not torch.equal(parts.get("g_idx", groups).long(), groups):
            raise ValueError("its channels are reordered; load a checkpoint without desc_act")
    return Matrix(_WNA16, (pack(codes.T, 4), scales.T.to(dtype), pack(zeros, 4).T))
