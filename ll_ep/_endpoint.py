"""One rank's end of the protocol: its heap, its kernels and their grids. Arguments are trusted."""

import contextlib
import struct
from collections.abc import Sequence

import torch

from ._layout import COMBINE, DISPATCH, KINDS, MAX_BLOCKS, Layout
from ._runtimes import Kernel, Runtime
from ._schedule import Schedule
from ._shape import ceil_div
from ._status import Status
from ._transports import Heap

# The parameter structs of csrc. Each begins with a Rank.
_RANK = "QQQi4x"
_DISPATCH_SEND = struct.Struct(_RANK + "QQQQii")
_DISPATCH_RECEIVE = struct.Struct(_RANK + "QQQ")
_COMBINE_SEND = struct.Struct(_RANK + "QQ")
_COMBINE_RECEIVE = struct.Struct(_RANK + "QQQi4x")
_PUT = struct.Struct(_RANK + "Qi4x")
_PEER = struct.Struct("Qii")

_BLOCK_BYTES = 4096  # the least work that is worth another block


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Endpoint:
    def __init__(
        self,
        transport: str,
        layout: Layout,
        rank: int,
        heap: Heap,
        mapped: Sequence[bool],
        runtime: Runtime,
        timeout: float,
    ) -> None:
        self.transport, self.layout, self.shape, self.rank = transport, layout, layout.shape, rank
        self.memory, self.mapped = heap.memory, mapped
        self.runtime, self.device = runtime, runtime.device
        self.experts = self.shape.experts_of(rank)
        self.schedule = Schedule(rank)
        self.status = Status(layout, rank, self.device, timeout)
        self.resources = contextlib.ExitStack()
        self.processors = min(runtime.processors, MAX_BLOCKS)
        self.sharers = 1  # processes among which the processors are divided

        table = b"".join(map(_PEER.pack, heap.addresses, heap.pes, mapped))
        self._peers = torch.frombuffer(bytearray(table), dtype=torch.uint8).to(self.device)
        self._me = (self.memory.data_ptr(), self._peers.data_ptr(), self.status.address, rank)
        self._load_kernels()
        self.wipe()

    def _load_kernels(self) -> None:
        def load(name: str, parameters: struct.Struct) -> Kernel:
            return self.runtime.kernel(f"ll_ep_{name}", parameters)

        formats = ("", "_fp8")
        self._dispatch_send = [load(f"dispatch_send{f}", _DISPATCH_SEND) for f in formats]
        self._dispatch_receive = [load(f"dispatch_receive{f}", _DISPATCH_RECEIVE) for f in formats]
        self._combine_send = load("combine_send", _COMBINE_SEND)
        self._combine_receive = load("combine_receive", _COMBINE_RECEIVE)
        if self.layout.staged:
            self._put = [load(f"{kind}_put", _PUT) for kind in KINDS]
            self._drain = load("drain", struct.Struct(_RANK))

    def region(self, name: str) -> torch.Tensor:
        """A region of 64-bit words in this rank's heap."""
        return self.layout.heap[name].view(self.memory, torch.int64)

    def _sharers(self, stream: int, sending: bool) -> int:
        """Ranks that run at once divide the GPU, so that those who wait leave whole processors
        free for the kernels they are waiting for."""
        schedule = self.schedule
        if schedule.siblings and schedule.runs_beside_siblings(
            stream, self.runtime.capturing(), sending
        ):
            return self.shape.world_size
        return self.sharers

    def _launch(
        self, kernel: Kernel, wanted_blocks: int, stream: int, *values: int, sending: bool = False
    ) -> None:
        sharers = self._sharers(stream, sending)
        blocks = max(1, min(wanted_blocks, self.processors // sharers))
        kernel(blocks, stream, sharers == 1, *self._me, *values)

    def _blocks_for(self, rows: int) -> int:
        return ceil_div(rows * self.shape.row_bytes, _BLOCK_BYTES)

    def _blocks_for_received_rows(self) -> int:
        """Only the kernels know how many rows the peers sent."""
        return self._blocks_for(self.shape.world_size * self.layout.pair_rows)

    def _send(
        self,
        kind: int,
        kernel: Kernel,
        blocks: int,
        stream: int,
        plan: torch.Tensor,
        tokens: int,
        *values: int,
    ) -> None:
        self.schedule.sent[kind] += 1
        self.drain(stream)
        self._launch(kernel, blocks, stream, plan.data_ptr(), *values, sending=True)
        if self.layout.staged:
            peers = self.shape.world_size
            self._launch(self._put[kind], peers, stream, plan.data_ptr(), tokens, sending=True)

    def send_dispatch(
        self,
        stream: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        fp8: bool,
    ) -> torch.Tensor:
        plan = torch.empty(self.layout.plan.nbytes, dtype=torch.uint8, device=self.device)
        tokens = x.shape[0]
        blocks = self.shape.world_size + 1 + self._blocks_for(tokens)
        values = (x.data_ptr(), _address(weights), ids.data_ptr(), tokens, ids.dtype is torch.int64)
        self._send(DISPATCH, self._dispatch_send[fp8], blocks, stream, plan, tokens, *values)
        return plan

    def receive_dispatch(
        self, stream: int, plan: torch.Tensor, fp8: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        shape, experts, rows = self.shape, len(self.experts), self.shape.capacity
        dtype = torch.float8_e4m3fn if fp8 else shape.dtype
        x = torch.empty((experts, rows, shape.hidden), dtype=dtype, device=self.device)
        scales = None
        if fp8:
            size, strides = (experts, rows, shape.fp8_groups), (rows * shape.fp8_groups, 1, rows)
            scales = torch.empty_strided(size, strides, dtype=torch.float32, device=self.device)
        self.schedule.received[DISPATCH] += 1
        values = (plan.data_ptr(), x.data_ptr(), _address(scales))
        self._launch(self._dispatch_receive[fp8], self._blocks_for_received_rows(), stream, *values)
        return x, scales

    def send_combine(self, stream: int, plan: torch.Tensor, y: torch.Tensor) -> None:
        blocks = self._blocks_for_received_rows()
        self._send(COMBINE, self._combine_send, blocks, stream, plan, 0, y.data_ptr())

    def receive_combine(
        self, stream: int, plan: torch.Tensor, weights: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        tokens = out.shape[0]
        self.schedule.received[COMBINE] += 1
        values = (plan.data_ptr(), _address(weights), out.data_ptr(), tokens)
        blocks = self._blocks_for(tokens * self.shape.top_k)
        self._launch(self._combine_receive, blocks, stream, *values)

    def drain(self, stream: int) -> None:
        """Enqueues a wait for this rank's puts."""
        if self.layout.staged:
            self._launch(self._drain, 1, stream, sending=True)

    def wipe(self) -> None:
        """Returns to the initial state. No rank may have a kernel running or a put in flight."""
        with torch.inference_mode():  # the heap may have been allocated in that mode
            self.memory[: self.layout.control_bytes].zero_()
        self.runtime.synchronize()
        self.status.clear()

    def close(self, patience: float) -> None:
        """Lets enqueued kernels end, each wait getting at most `patience` seconds, and frees."""
        self.status.limit_waits(patience)
        try:
            self.runtime.synchronize()
        except KeyboardInterrupt:
            self.status.limit_waits(0)
            self.runtime.synchronize()
            raise
        finally:
            del self.memory
            self.resources.close()
