"""The halves of dispatch and combine in their order: slots, streams and results.

Arguments have been checked. Whatever can still be refused is refused before anything is sent.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from .._abi.layout import COMBINE, KINDS
from .._arguments import is_aligned
from .._errors import Error
from .._results import Pending, Received
from .handle import Combine, Handle
from .kernels import Kernels

T = TypeVar("T")
Outputs = tuple[torch.Tensor, torch.Tensor | None]


def admit(end: Kernels, kind: int, async_op: bool) -> int:
    """The last checks before a send. Returns the stream for it."""
    end.status.raise_reported()
    end.order.admit_send(kind, async_op)
    return end.runtime.stream()


def receive_dispatch(end: Kernels, call: Handle, out: Outputs | None, stream: int) -> Received:
    spec, order = call.spec, end.order
    if stream != call.stream:
        end.runtime.keep([call.plan, *(out or ())])
    if call.rows_slot is not None:
        out = end.rows_in_place(spec, call.rows_slot)
    data, scales, ids, weights = spec.allocators
    tensors = (*out, ids(), weights()) if out else (data(), scales(), ids(), weights())
    # In a graph, the wait that `combine_input` needs rides along with this kernel.
    capture = end.runtime.capture(stream) if spec.layout in end.layout.in_place else 0
    await_readers = capture != 0 and not order.unfinished_readers()
    if await_readers:
        call.readers_awaited = (capture, order.received[COMBINE])
    end.receive_dispatch(stream, call, tensors, await_readers)
    return Received(call, tensors)


def combine_input(end: Kernels, call: Handle) -> torch.Tensor:
    if call.input is None:
        order, stream = end.order, end.runtime.stream()
        slot = order.inputs.first_free()
        capture, combines = call.readers_awaited
        released = order.inputs.released_after[slot]
        # Outside that capture, a replay that the host knows nothing of may have used the slot.
        if not capture or capture != end.runtime.capture(stream) or combines < released:
            order.require_finished_readers()
            end.await_readers(stream)
        call.input_slot, call.input = order.inputs.take(), end.combine_input(call.spec, slot)
        call.resets = order.resets
    return call.input


def receive_combine(
    end: Kernels,
    call: Combine,
    weights: torch.Tensor | None,
    out: torch.Tensor | None,
    sent_on: int,
    stream: int,
) -> torch.Tensor:
    dispatch, order, sums = call.dispatch, end.order, out
    if stream != sent_on:
        end.runtime.keep([dispatch.plan, weights, out])
    if sums is None or not is_aligned(sums):
        sums = end.new_rows((dispatch.tokens, end.shape.hidden))
    end.receive_combine(stream, call, weights, sums)
    if call.releases:  # every peer has answered, and it read this rank's rows before it did
        order.rows.release(dispatch.rows_slot, order.received[COMBINE])
        order.inputs.release(dispatch.input_slot, order.received[COMBINE])
    return sums if out is None or out is sums else out.copy_(sums)


def defer(end: Kernels, kind: int, sent_on: int, receive: Callable[[int], T]) -> Pending[T]:
    runtime, order = end.runtime, end.order
    ticket, capture = order.latest(kind), runtime.capture(sent_on)
    runtime.mark(end.events[kind], sent_on)

    def finish() -> T:
        end.comm.require_open()
        order.admit_receive(kind, ticket)
        stream = runtime.stream()
        if runtime.capture(stream) != capture:
            raise Error(
                f"only one half of this {KINDS[kind]} is in a graph; capture the call and its "
                "wait() together (reset() forgets an outstanding call)"
            )
        if stream != sent_on:
            runtime.follow(end.events[kind], stream)
        return receive(stream)

    return Pending(finish)
