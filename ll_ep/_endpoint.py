"""One rank's end of the protocol: its heap and its kernels. Arguments are trusted."""

import contextlib
import functools
import struct
from collections.abc import Sequence

import torch

from . import _grids
from ._calls import Combine, Dispatch
from ._errors import Error
from ._forms import ResultForm, TensorForm
from ._grids import SMALLEST, Work
from ._layout import COMBINE, DISPATCH, Layout
from ._runtimes import Runtime
from ._schedule import Schedule
from ._settings import Settings
from ._status import Status
from ._transports import Heap

# The parameter structs of csrc, after the Rank that each begins with.
_RANK, _ROUTES = "QQQi4x", "QQQiHH"
_KERNELS = {
    "dispatch_send": f"Q{_ROUTES}QQQQQI4x",
    "dispatch_receive": "QQQQQiIIIii",
    **{f"combine_send{form}": "QQI4x" for form in ("", "_fp8", "_sums", "_sums_fp8")},
    **{f"combine_receive{form}": "QQQiI" for form in ("", "_fp8")},
    "combine_await_readers": "",
}
_PUT_KERNELS = {"prepare_staging": _ROUTES, "dispatch_put": "Q", "combine_put": "QQI4x"}
_NO_ROUTES = (0,) * len(_ROUTES)
_PEER = struct.Struct("Qii")


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _signature(call: Dispatch) -> int:
    slot = 0 if call.rows_slot is None else 1 + call.rows_slot
    return call.form.format.code | call.form.by_rank << 8 | slot << 16


class Endpoint:
    def __init__(
        self,
        transport: str,
        layout: Layout,
        rank: int,
        heap: Heap,
        mapped: Sequence[bool],
        runtime: Runtime,
        settings: Settings,
    ) -> None:
        self.transport, self.layout, self.shape, self.rank = transport, layout, layout.shape, rank
        self.memory, self._peer_memories, self.mapped = heap.memory, heap.keep_alive, mapped
        self.runtime, self.device = runtime, runtime.device
        self.experts = self.shape.experts_of(rank)
        self.schedule = Schedule(rank)
        self.status = Status(layout, rank, self.device, settings.timeout)
        self.resources = contextlib.ExitStack()
        self.processors = min(runtime.processors, settings.max_sms)
        self.open = True
        self.sharers = 1  # processes among which the processors are divided
        self.expert_map_size = settings.expert_map_size
        self.expert_table = settings.expert_table
        if self.expert_table is not None:
            self.expert_table = self.expert_table.to(self.device, copy=True)

        self.form = functools.cache(functools.partial(ResultForm, layout, len(self.experts)))
        self._views: dict[tuple[int, TensorForm], torch.Tensor] = {}
        self._work = functools.cache(lambda kernel, *sizes: kernel(layout, *sizes))
        self._grid = functools.cache(Work.grid)
        # One block can post all puts to a NIC, and then fences once. Copies need the bandwidth.
        copies = any(heap.addresses[peer] for peer, direct in enumerate(mapped) if not direct)
        self._peer_work = Work(self.shape.world_size, 0)
        self._put_work = Work(self.shape.world_size, 0, 1024) if copies else SMALLEST

        table = b"".join(map(_PEER.pack, heap.addresses, heap.pes, mapped))
        self._peers = torch.frombuffer(bytearray(table), dtype=torch.uint8).to(self.device)
        self._me = (self.memory.data_ptr(), self._peers.data_ptr(), self.status.address, rank)
        self._kernels = {
            name: runtime.kernel(f"ll_ep_{name}", struct.Struct(_RANK + fields))
            for name, fields in (_KERNELS | _PUT_KERNELS if layout.staged else _KERNELS).items()
        }
        self.wipe()

    def require_open(self) -> None:
        if not self.open:
            raise Error("this buffer is closed; make a new one")

    def region(self, name: str) -> torch.Tensor:
        """A region of 64-bit words in this rank's heap."""
        return self.layout.heap[name].view(self.memory, torch.int64)

    def _view(self, form: TensorForm, offset: int) -> torch.Tensor:
        if (view := self._views.get((offset, form))) is None:
            with torch.inference_mode(False):  # it serves callers in any mode
                view = self._views[offset, form] = form.view(self.memory, offset)
        return view.detach()  # a caller may reshape its own in place

    def _launch(self, name: str, work: Work, stream: int, *values: int) -> None:
        # Ranks that run at once divide the GPU, so that those who wait leave whole processors free
        # for the kernels they are waiting for.
        schedule, sharers = self.schedule, self.sharers
        if schedule.siblings and schedule.runs_beside_siblings(
            stream, self.runtime.capture(stream) != 0, sending="receive" not in name
        ):
            sharers = self.shape.world_size
        share = self.processors // sharers
        blocks, threads = self._grid(work, share)
        alone = share >= self.runtime.processors
        self._kernels[name](blocks, threads, stream, alone, *self._me, *values)

    def new_plan(self) -> torch.Tensor:
        return torch.empty(self.layout.plan.nbytes, dtype=torch.uint8, device=self.device)

    def send_dispatch(
        self,
        call: Dispatch,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        global_scale: torch.Tensor | None,
    ) -> None:
        layout, stream, format_ = self.layout, call.stream, call.form.format
        pointers = (ids.data_ptr(), _address(weights), _address(self.expert_table))
        routes = (*pointers, call.tokens, ids.dtype is torch.int64, self.rank)
        rows = (x.data_ptr(), _address(scales), _address(global_scale))
        place = (0, 0) if call.rows_slot is None else layout.rows_in_place(format_, call.rows_slot)
        work = self._work(_grids.dispatch_send, call.tokens)
        self.schedule.sent[DISPATCH] += 1
        if layout.staged:
            self._launch("prepare_staging", self._peer_work, stream, *routes)
        values = (call.plan.data_ptr(), *routes, *rows, *place, _signature(call))
        self._launch("dispatch_send", work, stream, *values)
        if layout.staged:
            self._launch("dispatch_put", self._put_work, stream, layout.wires[format_].stride)

    def result_tensors(self, call: Dispatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and the scales of a result: views of the heap if it is in place, or new."""
        x, scales, device = call.form.x, call.form.scales, self.device
        if call.rows_slot is None:
            return x.allocate(device), scales.allocate(device) if scales else None
        offsets = self.layout.rows_in_place(call.form.format, call.rows_slot)
        return self._view(x, offsets[0]), self._view(scales, offsets[1]) if scales else None

    def receive_dispatch(
        self,
        stream: int,
        call: Dispatch,
        outputs: Sequence[torch.Tensor | None],
        await_readers: bool,
    ) -> None:
        """`outputs`: the data, the scales, the ids and the weights."""
        form, in_place = call.form, call.rows_slot is not None
        geometry = (form.layout_code, form.rows[-1], form.alignment, _signature(call))
        values = (call.plan.data_ptr(), *map(_address, outputs), *geometry, in_place, await_readers)
        self.schedule.received[DISPATCH] += 1
        self._launch("dispatch_receive", self._work(_grids.received_rows), stream, *values)

    def combine_input(self, form: ResultForm, slot: int) -> torch.Tensor:
        return self._view(form.answers, self.layout.heap["inputs"].offset_of(slot))

    def await_readers(self, stream: int) -> None:
        self._launch("combine_await_readers", SMALLEST, stream)

    def send_combine(self, stream: int, call: Combine, y: torch.Tensor) -> None:
        dispatch, work = call.dispatch, self._work(_grids.received_rows)
        if call.pulled and not self.layout.staged:
            work = SMALLEST if call.by_token else self._work(_grids.row_numbers, dispatch.tokens)
        values = (dispatch.plan.data_ptr(), y.data_ptr(), call.mode)
        self.schedule.sent[COMBINE] += 1
        self.drain(stream)
        sums = call.by_token and not dispatch.form.by_rank
        self._launch("combine_send" + "_sums" * sums + "_fp8" * call.fp8, work, stream, *values)
        if self.layout.staged:
            self._launch("combine_put", self._put_work, stream, *values)

    def receive_combine(
        self, stream: int, call: Combine, weights: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        plan, tokens = call.dispatch.plan, call.dispatch.tokens
        values = (plan.data_ptr(), _address(weights), out.data_ptr(), tokens, call.mode)
        self.schedule.received[COMBINE] += 1
        work = self._work(_grids.combine_receive, tokens)
        self._launch("combine_receive" + "_fp8" * call.fp8, work, stream, *values)

    def drain(self, stream: int) -> None:
        """Enqueues a wait for this rank's puts."""
        if self.layout.staged:
            self._launch("prepare_staging", SMALLEST, stream, *_NO_ROUTES)

    def wipe(self) -> None:
        """Returns to the initial state. No rank may have a kernel running or a put in flight."""
        self.memory[: self.layout.control_bytes].zero_()
        self.runtime.synchronize()
        self.status.clear()

    def close(self, patience: float) -> None:
        """Lets enqueued kernels end, each wait getting at most `patience` seconds, and frees."""
        self.open = False
        self.status.limit_waits(patience)
        try:
            self.runtime.synchronize()
        except KeyboardInterrupt:
            self.status.limit_waits(0)
            self.runtime.synchronize()
            raise
        finally:
            del self.memory, self._peer_memories, self._views
            self.resources.close()
