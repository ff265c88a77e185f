"""Results and combine inputs that live in the heap, where they hold a slot until combined."""

from functools import partial

import torch

from .._abi.constants import COMBINE, SLOTS
from .._abi.layout import HeapLayout
from .._abi.outputs import TensorSpec
from .._devices import lasting_copy
from .comm import Comm
from .halves import Halves
from .handle import Handle
from .kernels import Kernels
from .requests import CombineRequest


class InPlace:
    def __init__(self, comm: Comm, layout: HeapLayout, kernels: Kernels, halves: Halves) -> None:
        self._comm, self._layout, self._kernels, self._halves = comm, layout, kernels, halves
        self._runtime, self._order = kernels.runtime, comm.order
        if layout.in_place:
            nans = torch.full((4,), 0xFF, dtype=torch.uint8, device="cpu")  # in any type
            self._nans = lasting_copy(nans, comm.device)

    def rows(self, handle: Handle) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and the scales of a result by rank."""
        spec = handle.spec
        handle.rows_slot, handle.resets = self._order.rows.take(), self._order.resets
        data_at, scales_at = self._layout.rows_in_place(spec.format, handle.rows_slot)
        handle.held_slots = handle.marked_slots = 1 << handle.rows_slot
        scales = self._view(handle, spec.scales, scales_at) if spec.scales else None
        return self._view(handle, spec.x, data_at), scales

    def waits_for_readers(self, handle: Handle, stream: int) -> bool:
        """In a graph, the wait that `combine_input` needs rides along with a dispatch's receive."""
        capture = handle.spec.layout in self._layout.in_place and self._runtime.capture(stream)
        if not capture or self._order.unfinished_readers():
            return False
        handle.readers_awaited = (capture, self._order.received[COMBINE])
        return True

    def combine_input(self, handle: Handle) -> torch.Tensor:
        self.require_unspent(handle)
        if handle.input is None:
            order, stream = self._order, self._runtime.stream()
            slot = order.inputs.first_free()
            bit = 1 << SLOTS + slot
            capture, combines = handle.readers_awaited
            is_covered = combines >= order.inputs.released_after[slot]
            # Outside that capture, a replay that the host knows nothing of may have used the slot.
            if not (capture and capture == self._runtime.capture(stream) and is_covered):
                order.require_finished_readers()
                self._halves.launch(COMBINE, partial(self._kernels.await_readers, slot), stream)
                handle.marked_slots |= bit
            handle.input_slot, handle.resets = order.inputs.take(), order.resets
            handle.held_slots |= bit
            offset = self._layout.heap["inputs"].offset_of(slot)
            handle.input = self._view(handle, handle.spec.y, offset)
        return handle.input

    def input_to_read(self, request: CombineRequest) -> int:
        """0, or 1 + the slot of the combine input from which peers can read y."""
        handle, y = request.handle, request.y
        if handle.input is None or handle.input_slot is None or y is None:
            return 0
        travels_unchanged = not request.fp8 and request.by_token == handle.spec.by_rank
        is_input = travels_unchanged and handle.input.data_ptr() == y.data_ptr()
        return 1 + handle.input_slot if is_input else 0

    def take_back(self, handle: Handle) -> None:
        """After its combine's send. Peers use the slots from now on, so the caller's tensors are
        pointed elsewhere: reading them gives NaN, and writing to them harms nobody."""
        views, handle.views = handle.views, ()
        for view in views:
            view.data = self._nans.view(view.dtype)[0].expand(view.shape)

    def release(self, handle: Handle) -> None:
        """After its combine's receive. Every peer has read this rank's rows before it sent that."""
        order = self._order
        order.rows.release(handle.rows_slot, order.received[COMBINE])
        order.inputs.release(handle.input_slot, order.received[COMBINE])

    def require_unspent(self, handle: Handle) -> None:
        if handle.in_place and (handle.spent or handle.resets != self._order.resets):
            raise ValueError(
                "recv was in place, and a combine or reset released it; dispatch again"
            )

    def _view(self, handle: Handle, spec: TensorSpec, offset: int) -> torch.Tensor:
        if (view := self._comm.views.get((offset, spec))) is None:
            with torch.inference_mode(False):  # it serves callers in any mode
                view = self._comm.views[offset, spec] = spec.view(self._comm.memory, offset)
        handle.views += (view.detach(),)  # a caller may reshape its own in place
        return handle.views[-1]
