"""The experts of a transformers model."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._abi.shape import DTYPES
from ..moe import MoE, Weights, down_gemm, up_gemm
from ..moe._experts import run_experts
from ..moe._gemms.product import GPT_OSS, GemmOptions
from ..moe._slots import experts_of_slots, look_up_experts
from ..moe._training.tensor import local, rows_for
from ..moe._weights.forms import FP8, Fp4Weights
from ..moe._weights.stored import Parts, StoredWeights

MATRICES = ("gate_up_proj", "up_proj", "down_proj")
PER_EXPERT = [*MATRICES, *(f"{name}_bias" for name in MATRICES)]
_TOP_K_NAMES = ("num_experts_per_tok", "moe_topk", "top_k_experts")


def experts_in(model: nn.Module) -> list[Any]:
    """The modules that go through transformers' `ExpertsInterface`, in their order."""
    found = [m for m in model.modules() if hasattr(m, "_apply_gate") and hasattr(m, "has_gate")]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__}, which has no experts that use transformers' "
            "ExpertsInterface; pass one that has, such as Mixtral, Qwen3-MoE or DeepSeek-V3, or "
            "upgrade transformers, whose newer versions give it to more models"
        )
    return found


def device_of_experts(model: nn.Module) -> torch.device | None:
    """None for a model that cannot be sharded, which is refused once all ranks can be told."""
    with contextlib.suppress(ValueError, AttributeError):
        return experts_in(model)[0].down_proj.device
    return None


def sizes_of(model: nn.Module, module: Any) -> dict[str, Any]:
    """A buffer's arguments for a module that holds all its experts, if only on the meta device."""
    problem, down = f"model is a {type(model).__name__}", module.down_proj
    plain = down.dtype in DTYPES.values() and type(down.data) is torch.Tensor
    if not plain or any(name not in PER_EXPERT for name in module._parameters):
        raise ValueError(
            f"{problem}, whose {type(module).__name__} are quantized, split or of an unknown "
            "form; pass its checkpoint to ll_ep.compat.transformers.load instead"
        )
    top_k = next(filter(None, (getattr(module.config, n, None) for n in _TOP_K_NAMES)), None)
    if top_k is None:
        raise ValueError(f"{problem}, whose config has no top-k; set num_experts_per_tok")
    return {
        "num_experts": len(down),
        "hidden": down.shape[2 if module.is_transposed else 1],
        "top_k": max(top_k) if isinstance(top_k, list) else top_k,
        "dtype": down.dtype,
    }


def held_by(layer: MoE) -> Sequence[int]:
    """The expert in each of this rank's slots."""
    own = layer.buffer.local_experts
    if layer.expert_map is None:
        return own
    return experts_of_slots(layer.expert_map._table)[own.start : own.stop]


def keep_only(module: Any, held: Sequence[int]) -> None:
    """The parameters stay the same objects, so an optimizer that has them goes on working."""
    for parameter in module.parameters(recurse=False):
        parameter.grad = None
        parameter.data = rows_for(parameter.data, held)


def gains_from_fp8(module: Any) -> bool:
    """Whether its weights are FP8 or MXFP4, which multiply fastest with FP8 rows."""
    if not isinstance(module.down_proj, StoredWeights):
        return False
    weights = module.down_proj.weights()
    is_mxfp4 = isinstance(weights, Fp4Weights) and weights.group == 32
    return is_mxfp4 or weights.values.dtype in FP8


def _fused_activation(module: Any) -> str | None:
    """None if the GEMM cannot stand in for the module's own function."""
    default_gate = sys.modules["transformers.integrations.moe"]._default_apply_gate
    silu = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    if silu and module.has_gate and type(module)._apply_gate is default_gate:
        return "silu"
    # Fusing changes bits, so unquantized experts keep to transformers' own.
    if type(module).__name__ == "GptOssExperts" and isinstance(module.down_proj, StoredWeights):
        return GPT_OSS if (module.alpha, module.limit) == (1.702, 7) else None
    return None


def _attribute(module: nn.Module, name: str) -> Any:
    """As the GEMMs take it, or None. A module's own way to find a parameter is slow."""
    if name in module._parameters:
        return local(module._parameters[name])
    return getattr(module, name, None)


class LocalExperts(nn.Module):
    """Runs a module that holds only some of its experts on a dispatch's packed rows."""

    def __init__(self, module: Any, layer: MoE) -> None:
        super().__init__()
        own = layer.buffer.local_experts
        module.num_experts = len(own)
        self.module, self._first, self._dtype = module, own.start, layer.buffer.dtype
        self._expert_map = layer.expert_map
        quantizes = layer.quant is not None and gains_from_fp8(module)
        activation = _fused_activation(module)
        self._between = GemmOptions(activation, True, quantizes=quantizes) if activation else None

    def _parts(self, name: str) -> Parts:
        module = self.module
        values, bias = _attribute(module, name), _attribute(module, f"{name}_bias")
        if not isinstance(values, StoredWeights):
            matrices = values.mT if module.is_transposed else values
            return Parts(Weights, {"values": matrices, "bias": bias})
        parts = values.parts()
        parts.tensors["bias"] = bias
        return parts

    def forward(self, x: Any, recv: Any, out: torch.Tensor | None) -> torch.Tensor:
        module = self.module
        up = self._parts("gate_up_proj" if module.has_gate else "up_proj")
        down = self._parts("down_proj")
        if self._between:
            y = run_experts(x, recv, out, up, down, self._between)
        else:
            finish = module._apply_gate if module.has_gate else module.act_fn
            inner = finish(up_gemm(x, up.weights(), recv, activation=None)).to(self._dtype)
            y = down_gemm(inner, down.weights(), recv, out=out)
        if getattr(module, "has_post_expert_norm", False):  # a norm's own weights stay whole
            ids = self._first + recv.expert_ids.clamp(min=0).long()
            if self._expert_map is not None:
                ids = look_up_experts(self._expert_map._table, ids)
            y = module._apply_post_expert_norm(y, ids).to(y.dtype)
        return y
