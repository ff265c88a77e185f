"""DeepEP's two calls for one shape: their arguments, their halves and their results."""

import functools
from typing import Any

import torch

from ... import _arguments
from ..._abi.formats import FORMATS, Format
from ..._abi.outputs import dense
from ..._abi.shape import round_up
from ..._arguments import check_tensor
from ..._core.handle import Combine, Handle
from ..._core.kernels import Kernels
from ._timeline import Half, on_stream

Tensors = tuple[torch.Tensor | None, ...]
_IDS = (torch.int64,)


def format_for(use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool) -> Format:
    if use_nvfp4 and use_fp8:
        raise ValueError("use_nvfp4 and use_fp8 are both True; pass use_fp8=False with use_nvfp4")
    if not use_fp8:
        return FORMATS["nvfp4" if use_nvfp4 else None]
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0=True stores powers of two; pass round_scale=True with it")
    return FORMATS["fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"]


def call_of(handle: Any) -> Handle:
    """A handle is a plain tuple, which callers may rebuild, so its first tensor holds the call."""
    src_info = handle[0] if isinstance(handle, tuple | list) and handle else None
    if (call := getattr(src_info, "_ll_ep_call", None)) is None:
        raise TypeError(
            f"handle is a {type(handle).__name__} that no dispatch returned; pass the handle of "
            "low_latency_dispatch, with its own tensors"
        )
    return call


class Calls:
    def __init__(self, end: Kernels) -> None:
        self.end, shape, experts = end, end.shape, len(end.experts)
        self._next_input: torch.Tensor | None = None
        self._even_scale: tuple[int, int] | None = None
        self._views = [
            functools.partial(dense(size, dtype).view, offset=end.layout.plan[name].offset)
            for name, size, dtype in (
                ("counts", (experts,), torch.int32),
                ("src_token", (experts, shape.capacity), torch.int32),
                ("ranges", (experts, shape.world_size), torch.int64),
            )
        ]

    def _check_global_scale(self, scale: Any) -> None:
        """vLLM repeats the one value for each expert."""
        size, device = getattr(scale, "shape", ()), self.end.device
        strides = scale.stride() if isinstance(scale, torch.Tensor) else None
        check_tensor("x_global_scale", scale, size, (torch.float32,), device, "[1]", strides)
        identity = (scale.data_ptr(), 0 if scale.is_inference() else scale._version)
        if scale.numel() != 1 and identity != self._even_scale and not self.end.comm.capturing():
            if len(values := scale.unique()) != 1:
                raise ValueError(f"x_global_scale holds {len(values)} different values; pass one")
            self._even_scale = identity

    def _counting_waits(self, name: str, costs: torch.Tensor | None, receive: Half) -> Half:
        if costs is None:
            return receive
        device, size = self.end.device, (self.end.shape.world_size,)
        check_tensor(name, costs, size, (torch.int64,), device, "[num_ranks]")
        on_gpu = device.type == "cuda"
        properties = torch.cuda.get_device_properties(device) if on_gpu else None
        cycles_per_ns = getattr(properties, "clock_rate", 1e6) / 1e6

        def counting(stream: int) -> None:
            waited = self.end.comm.region("waited_ns")
            with on_stream(device, stream):
                before = waited.clone()
                receive(stream)
                costs.add_(((waited - before).double() * cycles_per_ns).long())

        return counting

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        format_: Format,
        global_scale: torch.Tensor | None,
        totals: torch.Tensor | None,
        costs: torch.Tensor | None,
    ) -> tuple[tuple[Any, ...], tuple[Half, Half], Tensors]:
        """The results, the halves that fill them, and the tensors that those touch."""
        end, shape, device = self.end, self.end.shape, self.end.device
        check_tensor("x", x, (-1, shape.hidden), (shape.dtype,), device, "[tokens, hidden]")
        if (tokens := len(x)) > shape.max_tokens:
            raise ValueError(
                f"x has {tokens} tokens but num_max_dispatch_tokens_per_rank={shape.max_tokens}; "
                "dispatch fewer at a time, or raise that limit on every rank"
            )
        check_tensor("topk_idx", topk_idx, (tokens, shape.top_k), _IDS, device, "[tokens, top_k]")
        if format_.name != "nvfp4":
            global_scale = None  # SGLang passes it with any format
        elif global_scale is not None:
            self._check_global_scale(global_scale)
        if totals is not None:
            name, size = "cumulative_local_expert_recv_stats", (len(end.experts),)
            check_tensor(name, totals, size, (torch.int32,), device, "[local experts]")

        x, spec = _arguments.aligned(x), end.spec(format_, "expert", 1)
        call = Handle(self, spec, tokens, end.new_plan(), scaled=global_scale is not None)
        outputs = [allocate() for allocate in spec.allocators]
        counts, src_info, ranges = (view(call.plan) for view in self._views)
        src_info._ll_ep_call = call  # type: ignore[attr-defined]

        def send(stream: int) -> None:
            call.stream = stream
            end.send_dispatch(call, x, None, topk_idx, None, global_scale)

        def receive(stream: int) -> None:
            end.receive_dispatch(stream, call, outputs, False)
            if totals is not None:
                with on_stream(device, stream):
                    totals.add_(counts)

        data, scales = outputs[:2]
        if scales is not None and format_.name == "nvfp4":
            data, scales = data.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
        handle = (src_info, ranges, shape.max_tokens, shape.hidden, shape.num_experts)
        results = (data if scales is None else (data, scales), counts, handle)
        halves = (send, self._counting_waits("dispatch_wait_recv_cost_stats", costs, receive))
        return results, halves, (x, topk_idx, global_scale, call.plan, data, scales, totals, costs)

    def next_input(self) -> torch.Tensor:
        """Combine reads rows where they lie, so an ordinary tensor costs no further copy."""
        if self._next_input is None:
            shape = self.end.shape
            pitch = round_up(shape.hidden + shape.hidden // 64, 8)
            rows = self.end.new_rows((len(self.end.experts), shape.capacity, pitch))
            self._next_input = rows[..., : shape.hidden]
        return self._next_input

    def combine(
        self,
        origin: Handle,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        zero_copy: bool,
        out: torch.Tensor | None,
        costs: torch.Tensor | None,
    ) -> tuple[torch.Tensor, tuple[Half, Half], Tensors]:
        end, shape, device = self.end, self.end.shape, self.end.device
        rows = self._answers(x, origin.spec.answers.size, zero_copy)
        choices, size = (origin.tokens, shape.top_k), (origin.tokens, shape.hidden)
        check_tensor("topk_idx", topk_idx, choices, _IDS, device, "[tokens, top_k]")
        check_tensor("topk_weights", topk_weights, choices, (torch.float32,), device, "topk_idx's")
        sums = end.new_rows(size) if out is None else out
        check_tensor("out", sums, size, (shape.dtype,), device, "[tokens, hidden]")
        _arguments.require_aligned("out", sums)
        call = Combine(origin, by_token=False, fp8=False, pulled=False, releases=False)

        def send(stream: int) -> None:
            if stream != origin.stream:
                with on_stream(device, stream):
                    end.runtime.keep([origin.plan])
            pitch = rows.stride(1) * rows.itemsize if zero_copy else shape.row_bytes
            end.send_combine(stream, call, rows, pitch)
            if zero_copy:
                self._next_input = None

        def receive(stream: int) -> None:
            end.receive_combine(stream, call, topk_weights, sums, topk_idx.data_ptr())

        halves = (send, self._counting_waits("combine_wait_recv_cost_stats", costs, receive))
        return sums, halves, (rows, topk_idx, topk_weights, origin.plan, sums, costs)

    def _answers(self, x: torch.Tensor, size: tuple[int, ...], zero_copy: bool) -> torch.Tensor:
        # With zero_copy, x may be that very buffer.
        strides = x.stride() if zero_copy and isinstance(x, torch.Tensor) else None
        check_tensor("x", x, size, (self.end.shape.dtype,), self.end.device, "recv_x's", strides)
        if not zero_copy:
            return _arguments.aligned(x)
        if self._next_input is None:
            raise ValueError(
                "zero_copy=True has nothing to send; write the answers into "
                "get_next_low_latency_combine_buffer(handle) before each such combine"
            )
        return self._next_input
