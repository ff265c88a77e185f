"""Results and combine inputs that live in the heap, where they hold a slot until combined."""

import torch

from .._abi import structs
from .._abi.constants import COMBINE, SLOTS
from .._abi.outputs import TensorSpec
from .._devices import lasting_copy
from . import grids
from .call import launch
from .kernels import Kernels
from .results import Handle


class InPlace:
    """Its methods need the lock of the kind of call that they concern."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._comm = kernels.comm
        self._order = kernels.comm.order
        if kernels.layout.in_place:
            nans = torch.full((4,), 0xFF, dtype=torch.uint8, device="cpu")  # in any type
            self._nans = lasting_copy(nans, self._comm.device)

    def rows(self, handle: Handle) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and the scales of a result by rank."""
        spec = handle.spec
        handle.rows_slot = slot = self._order.rows.take()
        handle.held_slots = handle.marked_slots = 1 << slot
        data_at, scales_at = self._kernels.layout.rows_in_place(spec.form.format, slot)
        scales = self._lend(handle, spec.scales, scales_at) if spec.scales else None
        return self._lend(handle, spec.x, data_at), scales

    def waits_for_readers(self, handle: Handle, capture: int) -> bool:
        """In a graph, the wait that `combine_input` needs rides along with a dispatch's receive."""
        if not capture or self._order.unfinished_readers():
            return False
        handle.readers_awaited = (capture, self._order.received(COMBINE))
        return True

    def combine_input(self, handle: Handle) -> torch.Tensor:
        self.require_unspent(handle)
        if handle.input is None:
            kernels, order = self._kernels, self._order
            slot, stream = order.inputs.first_free(), kernels.runtime.stream()
            bit, capture = 1 << SLOTS + slot, kernels.runtime.capture(stream)
            awaited_in, combines = handle.readers_awaited
            is_covered = combines >= order.inputs.released_after[slot]
            # Outside that capture, a replay that the host knows nothing of may have used the slot.
            if not (capture and capture == awaited_in and is_covered):
                order.require_finished_readers()
                is_crowded = order.runs_beside_siblings(stream, capture, sending=True)
                budget = kernels.budget_beside_siblings if is_crowded else kernels.budget
                how = (grids.ONE_BLOCK, budget, structs.AwaitReaders(slot))
                wait = kernels.launch_of(COMBINE, "combine_await_readers", *how)
                launch(kernels, COMBINE, [wait], stream, capture)
                handle.marked_slots |= bit
            handle.input_slot = order.inputs.take()
            handle.held_slots |= bit
            offset = kernels.layout.heap["inputs"].offset_of(slot)
            handle.input = self._lend(handle, handle.spec.y, offset)
        return handle.input

    def slot_of(self, handle: Handle, y: torch.Tensor | None) -> int | None:
        """That of the combine input, if y is that."""
        if handle.input is None or y is None or handle.input.data_ptr() != y.data_ptr():
            return None
        return handle.input_slot

    def take_back(self, handle: Handle) -> None:
        """After its combine's send. Peers use the slots from now on, so the caller's tensors are
        pointed elsewhere: reading them gives NaN, and writing to them harms nobody."""
        views, handle.views = handle.views, ()
        for view in views:
            view.data = self._nans.view(view.dtype)[0].expand(view.shape)

    def release(self, handle: Handle) -> None:
        """After its combine's receive. Every peer has read this rank's rows before it sent that."""
        order = self._order
        order.rows.release(handle.rows_slot, order.received(COMBINE))
        order.inputs.release(handle.input_slot, order.received(COMBINE))

    def require_unspent(self, handle: Handle) -> None:
        if handle.in_place and (handle.is_spent or handle.resets != self._order.resets):
            raise ValueError(
                "recv was in place, and a combine or reset released it; dispatch again"
            )

    def _lend(self, handle: Handle, spec: TensorSpec, offset: int) -> torch.Tensor:
        if (view := self._comm.views.get((offset, spec))) is None:
            with torch.inference_mode(False):  # it serves callers in any mode
                view = self._comm.views[offset, spec] = spec.view(self._comm.memory, offset)
        handle.in_place, handle.resets = True, self._order.resets
        handle.views += (view.detach(),)  # a caller may reshape its own in place
        return handle.views[-1]
