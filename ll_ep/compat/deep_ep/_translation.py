"""DeepEP's low-latency calls as ours, and their results in DeepEP's form, for one shape."""

from typing import Any

import torch

from ..._abi.outputs import dense
from ..._abi.shape import round_up
from ..._calls import Combine, CombineOptions, Dispatch, Exchange, Handle, Received
from ..._tensors import check_tensor, for_kernel, require_aligned, strides_of, unwrapped

_FLOAT32 = (torch.float32,)
# `as_strided` in a third of the time, as the code that PyTorch compiles has it.
_part_of = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def quant_for(use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool) -> str | None:
    if use_nvfp4 and use_fp8:
        raise ValueError("use_nvfp4 and use_fp8 are both True; pass use_fp8=False with use_nvfp4")
    if not use_fp8:
        return "nvfp4" if use_nvfp4 else None
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0=True stores powers of two; pass round_scale=True with it")
    return "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"


def handle_in(handle: Any) -> Handle:
    """DeepEP's handle is a plain tuple, which callers may rebuild. Its first tensor holds ours."""
    src_info = handle[0] if isinstance(handle, (tuple, list)) and handle else None
    if (ours := getattr(src_info, "_ll_ep_handle", None)) is None:
        raise TypeError(
            f"handle is a {type(handle).__name__} that no dispatch returned; pass the handle of "
            "low_latency_dispatch, with its own tensors"
        )
    return ours


class Translation:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, shape, experts = exchange, exchange.shape, len(exchange.experts)
        self.options = CombineOptions()
        self._next_input: torch.Tensor | None = None
        self._even_scale: tuple[int, int] | None = None
        plan, capacity, world = exchange.layout.plan, shape.capacity, shape.world_size
        # The sizes, strides and offsets of the parts of a plan that DeepEP returns.
        self._counts = ((experts,), (1,), plan["counts"].offset // 4)
        self._src_info = ((experts, capacity), (capacity, 1), plan["src_token"].offset // 4)
        self._ranges = ((experts, world), (world, 1), plan["ranges"].offset // 8)

    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        quant: str | None,
        global_scale: Any,
        tag: int,
        weights: Any = None,
    ) -> Dispatch:
        # SGLang passes one with any format.
        has_scale = quant == "nvfp4" and global_scale is not None
        scale = self._global_scale(global_scale) if has_scale else None
        options = (quant, "expert", 1)
        return Dispatch(self.exchange, options, x, topk_idx, weights, scale, tag)

    def _global_scale(self, scale: Any) -> torch.Tensor:
        """vLLM repeats the one value for each expert."""
        scale, device = unwrapped("x_global_scale", scale), self.exchange.device
        size = getattr(scale, "shape", ())
        form = (size, _FLOAT32, device, "[1]", strides_of(scale))
        scale = for_kernel("x_global_scale", scale, *form)
        identity = (scale.data_ptr(), 0 if scale.is_inference() else scale._version)
        is_new = scale.numel() != 1 and identity != self._even_scale
        if is_new and not self.exchange.comm.capturing():
            if len(values := scale.unique()) != 1:
                raise ValueError(f"x_global_scale holds {len(values)} different values; pass one")
            self._even_scale = identity
        return scale.as_strided((), ())

    def dispatch_results(self, recv: Received) -> tuple[Any, torch.Tensor, tuple[Any, ...]]:
        """DeepEP's `recv_x`, `recv_count` and `handle`."""
        shape, ours, data, scales = self.exchange.shape, recv._handle, recv.x, recv.scales
        words = ours.plan.view(torch.int32)
        counts, src_info = _part_of(words, *self._counts), _part_of(words, *self._src_info)
        ranges = _part_of(words.view(torch.int64), *self._ranges)
        src_info._ll_ep_handle, src_info._ll_ep_translation = ours, self  # type: ignore[attr-defined]
        if scales is not None and ours.spec.form.format.name == "nvfp4":
            data, scales = data.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
        handle = (src_info, ranges, shape.max_tokens, shape.hidden, shape.num_experts)
        return data if scales is None else (data, scales), counts, handle

    def next_input(self) -> torch.Tensor:
        """Combine reads rows where they lie, so an ordinary tensor costs no further copy."""
        if self._next_input is None:
            exchange, shape = self.exchange, self.exchange.shape
            pitch = round_up(shape.hidden + shape.hidden // 64, 8)
            rows = dense((len(exchange.experts), shape.capacity, pitch), shape.dtype)
            self._next_input = rows.allocate(exchange.device)[..., : shape.hidden]
        return self._next_input

    def forget_next_input(self) -> None:
        self._next_input = None

    def combine(
        self, handle: Handle, x: Any, topk_idx: Any, topk_weights: Any, zero_copy: bool, out: Any
    ) -> Combine:
        exchange, options = self.exchange, self.options
        size, device = (handle.tokens, exchange.shape.top_k), exchange.device
        if zero_copy:
            y = self._written_input(x, handle)
            options = options._replace(pitch=y.stride(1) * y.itemsize)
            call = Combine(exchange, options, handle, y, is_checked=True)
        else:
            call = Combine(exchange, options, handle, x, name="x")
        call.ids = for_kernel("topk_idx", topk_idx, size, exchange.id_dtypes, device, "[T, top_k]")
        call.weights = for_kernel(
            "topk_weights", topk_weights, size, _FLOAT32, device, "[T, top_k]"
        )
        if out is not None:
            size = (handle.tokens, exchange.shape.hidden)
            call.out = for_kernel("out", out, size, exchange.dtypes, device, "[tokens, hidden]")
            require_aligned("out", call.out)
        return call

    def _written_input(self, x: Any, handle: Handle) -> torch.Tensor:
        form = (handle.spec.y.size, self.exchange.dtypes, self.exchange.device, "recv_x's")
        check_tensor("x", x, *form, strides_of(x))  # it may be the very buffer that is read
        if self._next_input is None:
            raise ValueError(
                "zero_copy=True has nothing to send; write the experts' outputs into "
                "get_next_low_latency_combine_buffer(handle) before each such combine"
            )
        return self._next_input
