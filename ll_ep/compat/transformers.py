"""Expert parallelism for the MoE models of Hugging Face transformers 5.17 and later."""

import os
from typing import Any, Literal

import torch
from torch import nn

from .._devices import multiplies_fp8
from .._groups import wrap
from ._checkpoints.loading import Loading
from ._models import device_of_experts, experts_in, gains_from_fp8, held_by, keep_only, sizes_of
from ._sharding import Shards, connect_experts, install, require_shardable

__all__ = ["Shards", "load", "shard"]


def shard(
    model: nn.Module,
    group: Any,
    *,
    max_tokens: int = 128,
    quant: str | None = None,
    spare_slots: int | None = None,
    device: torch.device | str | int | None = None,
    transport: str = "auto",
    timeout: float = 60.0,
) -> Shards:
    """Collective: keeps only this rank's experts in `model`, and routes tokens to the others.

    Args:
        model: The same on every rank. It is changed in place.
        group: As for `ll_ep.Buffer`, like `transport` and `timeout`.
        max_tokens: Longer batches go in chunks of this many.
        quant: "fp8" quantizes tokens on their way to the experts.
        spare_slots: Room for so many replicas in each layer, over all ranks. With any number,
            also 0, `Shards.move_experts` can place the experts anew.
        device: Where to move the model once it is smaller. None leaves it where it is.
    """

    def inspect() -> list[dict[str, Any]]:
        require_shardable(model)
        return [sizes_of(model, module) for module in experts_in(model)]

    place = device_of_experts(model) if device is None else device
    sizes = wrap(group, place).attempt(inspect)
    options = {"max_tokens": max_tokens, "device": place, "transport": transport}
    layers = connect_experts(group, sizes, quant, spare_slots, timeout=timeout, **options)
    for module, layer in zip(experts_in(model), layers, strict=True):
        keep_only(module, held_by(layer))
    return install(model, group, layers, moves=device is not None)


def load(
    checkpoint: str | os.PathLike[str],
    group: Any,
    *,
    dtype: torch.dtype | Literal["auto"] | None = None,
    dequantize: bool = False,
    max_tokens: int = 128,
    quant: str | None = "auto",
    spare_slots: int | None = None,
    device: torch.device | str | int | None = None,
    transport: str = "auto",
    timeout: float = 60.0,
    **options: Any,
) -> Shards:
    """Collective: loads a model that generates text, of whose experts each rank reads only its own.

    Quantized experts stay so. The model is the result's `model`. The other arguments are `shard`'s.

    Args:
        checkpoint: A folder of safetensors files, or a name on the Hugging Face Hub.
        dtype: Of the activations and the unquantized weights. By default the checkpoint's.
        dequantize: Holds the experts in `dtype` too, as for a format that no GEMM reads.
        quant: "fp8" also quantizes the rows between the GEMMs of FP8 and MXFP4 experts. "auto" is
            "fp8" for those where the device has FP8, and otherwise None.
        device: None takes the current GPU if there is one.
        options: Those of `from_pretrained`, such as `revision`, `trust_remote_code` and
            `attn_implementation`.
    """
    ranks = wrap(group, device)
    chosen = None if dtype == "auto" else dtype
    loading = ranks.attempt(lambda: Loading(checkpoint, chosen, dequantize, options))
    of_buffers = {"max_tokens": max_tokens, "device": device, "transport": transport}
    given = None if quant == "auto" else quant
    layers = connect_experts(
        group, loading.sizes, given, spare_slots, timeout=timeout, **of_buffers
    )
    model = ranks.attempt(lambda: loading.model(layers))
    for module, layer in zip(experts_in(model), layers, strict=True):
        if quant == "auto" and gains_from_fp8(module) and multiplies_fp8(layer.buffer.device):
            layer.quant = "fp8"
    return install(model, group, layers, moves=True)
