"""Expert parallelism for the MoE models of Hugging Face transformers 5.17 and later."""

import contextlib
import copy
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from .._buffer import Buffer
from .._groups import wrap
from ..moe import MoE
from ..moe._layer import serve
from ._models import LocalExperts, experts_in, sizes_of

__all__ = ["Shards", "shard"]

_NAME = "ll_ep"


def _through_layer(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    if (layer := getattr(module, "_ll_ep_layer", None)) is None:
        raise ValueError(f"experts_implementation={_NAME!r} is set by shard(); call that instead")
    x = hidden_states.to(module.down_proj.dtype)
    return layer(x, top_k_index, top_k_weights).to(hidden_states.dtype)


ExpertsInterface.register(_NAME, _through_layer)


class Shards:
    """What `shard` returns. Leaving its `with` block finishes, and closes `buffer`."""

    def __init__(self, buffer: Buffer, layers: list[MoE]) -> None:
        self.buffer, self._layers = buffer, layers

    def finish(self) -> None:
        """Serves the other ranks' tokens until they too have called this. Then all may go on."""
        serve(self._layers)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            with self.buffer:
                return self.finish()
        try:
            if isinstance(error, Exception):  # the other ranks still need this one's experts
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self.finish()
        finally:
            self.buffer.__exit__(kind, error, traceback)


def shard(
    model: nn.Module,
    group: Any,
    *,
    max_tokens: int = 128,
    quant: str | None = None,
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
        device: Where to move the model once it is smaller. None leaves it where it is.
    """

    def inspect() -> tuple[list[Any], dict[str, Any]]:
        modules = experts_in(model)
        if hasattr(modules[0], "_ll_ep_layer"):
            raise ValueError(f"model is a {type(model).__name__} that is sharded; load it afresh")
        return modules, sizes_of(model, modules)

    modules, sizes = wrap(group).attempt(inspect)
    place = modules[0].down_proj.device if device is None else device
    comm: dict[str, Any] = {"device": place, "transport": transport, "timeout": timeout}
    buffer = Buffer(group, **sizes, max_tokens=max_tokens, **comm)
    layers = [MoE(buffer, module, quant=quant) for module in modules]
    for number, (module, layer) in enumerate(zip(modules, layers, strict=True)):
        layer.experts, layer._number = LocalExperts(module, buffer.local_experts), number
        vars(module)["_ll_ep_layer"] = layer  # as a submodule it would contain itself
        # With a config of its own, no later switch can run whole-model code on a shard.
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = _NAME
    if device is not None:
        model.to(buffer.device)
    wrap(group).barrier()  # so that no wait covers another rank's loading
    return Shards(buffer, layers)
