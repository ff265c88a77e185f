"""One rank's end of the protocol: the kernels of one shape. Arguments are trusted."""

import functools
import struct
from collections.abc import Sequence

import torch

from .._abi.layout import COMBINE, DISPATCH, KINDS, MAX_BLOCKS, HeapLayout
from .._abi.outputs import OutputSpec, TensorSpec, dense
from .._jit import Values
from . import grids
from .comm import Comm
from .grids import Sizing
from .handle import Combine, Handle

# The parameter structs of csrc, after the Rank that each begins with.
_RANK, _ROUTES = "QQQi4x", "QQQiHH"
_COMBINE_SENDS = (
    ("combine_send", "combine_send_fp8"),
    ("combine_send_sums", "combine_send_sums_fp8"),
)
_KERNELS = {
    "dispatch_send": f"Q{_ROUTES}QQQQQII",
    "dispatch_receive": "QQQQQiIIIi4x",
    **{name: "QQII" for names in _COMBINE_SENDS for name in names},
    **{f"combine_receive{spec}": "QQQQiI" for spec in ("", "_few", "_fp8")},
    "combine_await_readers": "",
}
_PUT_KERNELS = {"prepare_staging": _ROUTES, "dispatch_put": "Q", "combine_put": "QQII"}
_NO_ROUTES = (0,) * len(_ROUTES)


class Kernels:
    @torch.inference_mode(False)
    def __init__(
        self,
        comm: Comm,
        layout: HeapLayout,
        max_sms: int = MAX_BLOCKS,
        expert_table: torch.Tensor | None = None,
    ) -> None:
        self.comm, self.rank, self.device = comm, comm.rank, comm.device
        self.order, self.status = comm.order, comm.status
        self.layout, self.shape = layout, layout.shape
        self.runtime = runtime = comm.programs.load(layout)
        self.experts = self.shape.experts_of(self.rank)
        self.processors = min(runtime.processors, max_sms)
        self.expert_table = expert_table
        if expert_table is not None:
            self.expert_table = expert_table.to(self.device, copy=True)
            self.status.valid_ids = "that expert_map has"
        self._table_at = 0 if self.expert_table is None else self.expert_table.data_ptr()

        self.spec = functools.cache(
            functools.partial(OutputSpec, layout, self.device, len(self.experts))
        )
        self.new_plan = dense((layout.plan.nbytes,), torch.uint8).allocator(self.device)
        self.new_rows = torch.empty(0, dtype=self.shape.dtype, device=self.device).new_empty
        self.events = [runtime.new_event() for _ in KINDS]
        self._grid = functools.cache(
            lambda work, tokens, share: work(layout, tokens).grid(share, runtime.wave)
        )
        self._few_tokens = grids.few_tokens(layout)
        # One block can post all puts to a NIC, and then fences once. Copies need the bandwidth.
        self._put_work = grids.copies if comm.copies else grids.one_block
        self._me = comm.me
        self.note = 0  # a word that the next dispatch takes to every rank
        self._kernels = {
            name: runtime.kernel(f"ll_ep_{name}", struct.Struct(_RANK + fields))
            for name, fields in (
                _KERNELS | _PUT_KERNELS if layout.has_put_peers else _KERNELS
            ).items()
        }
        self._delay = runtime.kernel("ll_ep_delay", struct.Struct("Q"))

    def _view(self, spec: TensorSpec, offset: int) -> torch.Tensor:
        if (view := self.comm.views.get((offset, spec))) is None:
            with torch.inference_mode(False):  # it serves callers in any mode
                view = self.comm.views[offset, spec] = spec.view(self.comm.memory, offset)
        return view.detach()  # a caller may reshape its own in place

    def _share(self, stream: int, sending: bool = True) -> int:
        """The processors that a half may occupy. Ranks that run at once divide the GPU, so that
        those who wait leave whole processors free for the kernels they are waiting for."""
        order = self.order
        if order.siblings and order.runs_beside_siblings(
            stream, self.runtime.capture(stream) != 0, sending
        ):
            return self.processors // self.shape.world_size
        return self.processors // self.comm.sharers

    def _launch(
        self, name: str, work: Sizing, tokens: int, share: int, stream: int, values: Values
    ) -> None:
        blocks, threads = self._grid(work, tokens, share)
        alone = share >= self.runtime.processors
        self._kernels[name](blocks, threads, stream, alone, self._me + values)

    def send_dispatch(
        self,
        call: Handle,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        global_scale: torch.Tensor | None,
    ) -> None:
        layout, stream, tokens, spec = self.layout, call.stream, call.tokens, call.spec
        weights_at = 0 if weights is None else weights.data_ptr()
        routes = (ids.data_ptr(), weights_at, self._table_at, tokens, ids.itemsize, self.rank)
        place = (
            (0, 0) if call.rows_slot is None else layout.rows_in_place(spec.format, call.rows_slot)
        )
        values = (
            call.plan.data_ptr(),
            *routes,
            x.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(),
            *place,
            call.signature,
            self.note,
        )
        self.note = 0
        self.order.sent[DISPATCH] += 1
        share = self._share(stream)
        if layout.has_put_peers:
            self._launch("prepare_staging", grids.each_peer, tokens, share, stream, routes)
        self._launch("dispatch_send", grids.dispatch_send, tokens, share, stream, values)
        if layout.has_put_peers:
            stride = layout.row_layouts[spec.format].token_stride
            self._launch("dispatch_put", self._put_work, 0, share, stream, (stride,))

    def rows_in_place(
        self, spec: OutputSpec, slot: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        data, scales = self.layout.rows_in_place(spec.format, slot)
        return self._view(spec.x, data), self._view(spec.scales, scales) if spec.scales else None

    def receive_dispatch(
        self,
        stream: int,
        call: Handle,
        outputs: Sequence[torch.Tensor | None],
        await_readers: bool,
    ) -> None:
        """`outputs`: the data, the scales, the ids and the weights."""
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in outputs]
        values = (
            call.plan.data_ptr(),
            *addresses,
            *call.spec.geometry,
            call.signature,
            await_readers,
        )
        self.order.received[DISPATCH] += 1
        share = self._share(stream, sending=False)
        self._launch("dispatch_receive", grids.copied_rows, call.tokens, share, stream, values)

    def combine_input(self, spec: OutputSpec, slot: int) -> torch.Tensor:
        return self._view(spec.answers, self.layout.heap["inputs"].offset_of(slot))

    def await_readers(self, stream: int) -> None:
        self._launch("combine_await_readers", grids.one_block, 0, self._share(stream), stream, ())

    def send_combine(self, stream: int, call: Combine, y: torch.Tensor, pitch: int = 0) -> None:
        """`pitch`, for DeepEP's interface only: the bytes from one row of `y` to the next."""
        dispatch, has_put_peers = call.dispatch, self.layout.has_put_peers
        sums = call.by_token and not dispatch.spec.by_rank
        work = grids.encoded_rows if sums or call.fp8 else grids.copied_rows
        if call.pulled and not has_put_peers:
            work = grids.one_block if call.by_token else grids.row_numbers
        values = (dispatch.plan.data_ptr(), y.data_ptr(), call.mode, pitch)
        self.order.sent[COMBINE] += 1
        if has_put_peers:
            self.drain(stream)
        name, share = _COMBINE_SENDS[sums][call.fp8], self._share(stream)
        self._launch(name, work, dispatch.tokens, share, stream, values)
        if has_put_peers:
            self._launch("combine_put", self._put_work, 0, share, stream, values)

    def receive_combine(
        self,
        stream: int,
        call: Combine,
        weights: torch.Tensor | None,
        out: torch.Tensor,
        ids_at: int = 0,  # for DeepEP's interface only: int64 ids that may drop choices
    ) -> None:
        plan, tokens = call.dispatch.plan, call.dispatch.tokens
        weights_at = 0 if weights is None else weights.data_ptr()
        values = (plan.data_ptr(), weights_at, ids_at, out.data_ptr(), tokens, call.mode)
        self.order.received[COMBINE] += 1
        share = self._share(stream, sending=False)
        if call.fp8:
            name, work = "combine_receive_fp8", grids.sums
        elif tokens <= self._few_tokens and share >= self.runtime.processors:
            name, work = "combine_receive_few", grids.spread_sums  # it needs the whole GPU
        else:
            name, work = "combine_receive", grids.sums
        self._launch(name, work, tokens, share, stream, values)

    def drain(self, stream: int) -> None:
        """Enqueues a wait for this rank's puts."""
        if self.layout.has_put_peers:
            self._launch(
                "prepare_staging", grids.one_block, 0, self._share(stream), stream, _NO_ROUTES
            )

    def delay(self, nanoseconds: torch.Tensor) -> None:
        """Holds the current stream up for the int32 that the tensor holds when that runs."""
        self._delay(1, 1, self.runtime.stream(), False, (nanoseconds.data_ptr(),))
