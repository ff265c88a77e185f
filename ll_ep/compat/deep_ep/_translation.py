"""DeepEP's arguments as requests, and results in DeepEP's form, for one shape."""

from collections.abc import Callable
from typing import Any

import torch

from ..._abi.formats import FORMATS, Format
from ..._abi.outputs import OutputSpec
from ..._abi.shape import round_up
from ..._core.exchange import Exchange
from ..._core.handle import Handle
from ..._core.requests import CombineRequest, DispatchRequest
from ..._results import Received
from ..._tensors import aligned, check_tensor, for_kernel, require_aligned, strides_of, unwrapped

_IDS, _FLOAT32 = (torch.int64,), (torch.float32,)


def format_for(use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool) -> Format:
    if use_nvfp4 and use_fp8:
        raise ValueError("use_nvfp4 and use_fp8 are both True; pass use_fp8=False with use_nvfp4")
    if not use_fp8:
        return FORMATS["nvfp4" if use_nvfp4 else None]
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0=True stores powers of two; pass round_scale=True with it")
    return FORMATS["fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"]


def handle_in(handle: Any) -> Handle:
    """DeepEP's handle is a plain tuple, which callers may rebuild. Its first tensor holds ours."""
    src_info = handle[0] if isinstance(handle, tuple | list) and handle else None
    if (ours := getattr(src_info, "_ll_ep_handle", None)) is None:
        raise TypeError(
            f"handle is a {type(handle).__name__} that no dispatch returned; pass the handle of "
            "low_latency_dispatch, with its own tensors"
        )
    return ours


class Translation:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, shape, experts = exchange, exchange.shape, len(exchange.experts)
        self.combine_shortcut: Callable[..., torch.Tensor | None] = exchange.shortcuts.combine
        self._next_input: torch.Tensor | None = None
        self._even_scale: tuple[int, int] | None = None
        plan, capacity, world = exchange.layout.plan, shape.capacity, shape.world_size
        # The sizes, strides and offsets of the parts of a plan that DeepEP returns.
        self._counts = ((experts,), (1,), plan["counts"].offset // 4)
        self._src_info = ((experts, capacity), (capacity, 1), plan["src_token"].offset // 4)
        self._ranges = ((experts, world), (world, 1), plan["ranges"].offset // 8)

    def dispatch_shortcut(
        self, spec: OutputSpec, x: Any, topk_idx: Any, tag: int
    ) -> Received | None:
        if getattr(topk_idx, "dtype", None) not in _IDS:
            return None
        return self.exchange.shortcuts.dispatch(spec, x, topk_idx, None, tag, ranges=True)

    def dispatch_request(
        self, x: Any, topk_idx: Any, format_: Format, global_scale: Any
    ) -> DispatchRequest:
        shape, device = self.exchange.shape, self.exchange.device
        x = for_kernel("x", x, (-1, shape.hidden), (shape.dtype,), device, "[tokens, hidden]")
        if (tokens := x.shape[0]) > shape.max_tokens:
            raise ValueError(
                f"x has {tokens} tokens but num_max_dispatch_tokens_per_rank={shape.max_tokens}; "
                "dispatch fewer at a time, or raise that limit on every rank"
            )
        ids = for_kernel(
            "topk_idx", topk_idx, (tokens, shape.top_k), _IDS, device, "[tokens, top_k]"
        )
        spec = self.exchange.spec(format_, "expert", 1)
        request = DispatchRequest(spec, aligned(x), ids, records_ranges=True)
        if format_.name == "nvfp4" and global_scale is not None:  # SGLang passes it with any format
            request.global_scale = self._global_scale(global_scale)
        return request

    def _global_scale(self, scale: Any) -> torch.Tensor:
        """vLLM repeats the one value for each expert."""
        scale, device = unwrapped("x_global_scale", scale), self.exchange.device
        size = getattr(scale, "shape", ())
        scale = for_kernel(
            "x_global_scale", scale, size, _FLOAT32, device, "[1]", strides_of(scale)
        )
        identity = (scale.data_ptr(), 0 if scale.is_inference() else scale._version)
        is_new = scale.numel() != 1 and identity != self._even_scale
        if is_new and not self.exchange.comm.capturing():
            if len(values := scale.unique()) != 1:
                raise ValueError(f"x_global_scale holds {len(values)} different values; pass one")
            self._even_scale = identity
        return scale

    def dispatch_results(self, recv: Received) -> tuple[Any, torch.Tensor, tuple[Any, ...]]:
        """DeepEP's `recv_x`, `recv_count` and `handle`."""
        shape, ours, data, scales = self.exchange.shape, recv._handle, recv.x, recv.scales
        words = ours.plan.view(torch.int32)
        counts, src_info = words.as_strided(*self._counts), words.as_strided(*self._src_info)
        ranges = words.view(torch.int64).as_strided(*self._ranges)
        src_info._ll_ep_handle, src_info._ll_ep_translation = ours, self  # type: ignore[attr-defined]
        if scales is not None and ours.spec.format.name == "nvfp4":
            data, scales = data.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
        handle = (src_info, ranges, shape.max_tokens, shape.hidden, shape.num_experts)
        return data if scales is None else (data, scales), counts, handle

    def next_input(self) -> torch.Tensor:
        """Combine reads rows where they lie, so an ordinary tensor costs no further copy."""
        if self._next_input is None:
            exchange, shape = self.exchange, self.exchange.shape
            pitch = round_up(shape.hidden + shape.hidden // 64, 8)
            rows = exchange.new_rows((len(exchange.experts), shape.capacity, pitch))
            self._next_input = rows[..., : shape.hidden]
        return self._next_input

    def forget_next_input(self) -> None:
        self._next_input = None

    def combine_request(
        self, handle: Handle, x: Any, topk_idx: Any, topk_weights: Any, zero_copy: bool, out: Any
    ) -> CombineRequest:
        shape, device = self.exchange.shape, self.exchange.device
        y, choices = self._outputs(x, handle, zero_copy), (handle.tokens, shape.top_k)
        ids = for_kernel("topk_idx", topk_idx, choices, _IDS, device, "[tokens, top_k]")
        weights = for_kernel("topk_weights", topk_weights, choices, _FLOAT32, device, "topk_idx's")
        if out is not None:
            size = (handle.tokens, shape.hidden)
            out = for_kernel("out", out, size, (shape.dtype,), device, "[tokens, hidden]")
            require_aligned("out", out)
        pitch = y.stride(1) * y.itemsize if zero_copy else 0
        return CombineRequest(handle, y, weights, out=out, pitch=pitch, ids=ids)

    def _outputs(self, x: Any, handle: Handle, zero_copy: bool) -> torch.Tensor:
        form = (handle.spec.y.size, (self.exchange.shape.dtype,), self.exchange.device, "recv_x's")
        if not zero_copy:
            return aligned(for_kernel("x", x, *form))
        check_tensor("x", x, *form, strides_of(x))  # it may be the very buffer that is read
        if self._next_input is None:
            raise ValueError(
                "zero_copy=True has nothing to send; write the experts' outputs into "
                "get_next_low_latency_combine_buffer(handle) before each such combine"
            )
        return self._next_input
