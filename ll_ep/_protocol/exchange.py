"""The halves of dispatch and combine in their order: slots, streams and results.

Arguments have been checked. Whatever can still be refused is refused before anything is sent.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from .._arguments import is_aligned
from .._errors import Error
from .._memory.layout import COMBINE, KINDS
from .._results import Pending, Received
from .calls import Combine, Dispatch
from .endpoint import Endpoint

T = TypeVar("T")
Outputs = tuple[torch.Tensor, torch.Tensor | None]


def admit(end: Endpoint, kind: int, async_op: bool) -> int:
    """The last checks before a send. Returns the stream for it."""
    end.status.raise_reported()
    end.schedule.admit_send(kind, async_op)
    return end.runtime.stream()


def receive_dispatch(end: Endpoint, call: Dispatch, out: Outputs | None, stream: int) -> Received:
    form, schedule = call.form, end.schedule
    if stream != call.stream:
        end.runtime.keep([call.plan, *(out or ())])
    if call.rows_slot is not None:
        out = end.rows_in_place(form, call.rows_slot)
    data, scales, ids, weights = form.allocators
    tensors = (*out, ids(), weights()) if out else (data(), scales(), ids(), weights())
    # In a graph, the wait that `combine_input` needs rides along with this kernel.
    capture = end.runtime.capture(stream) if form.layout in end.layout.in_place else 0
    await_readers = capture != 0 and not schedule.unfinished_readers()
    if await_readers:
        call.readers_awaited = (capture, schedule.received[COMBINE])
    end.receive_dispatch(stream, call, tensors, await_readers)
    return Received(call, tensors)


def combine_input(end: Endpoint, call: Dispatch) -> torch.Tensor:
    if call.input is None:
        schedule, stream = end.schedule, end.runtime.stream()
        slot = schedule.inputs.first_free()
        capture, combines = call.readers_awaited
        released = schedule.inputs.released_after[slot]
        # Outside that capture, a replay that the host knows nothing of may have used the slot.
        if not capture or capture != end.runtime.capture(stream) or combines < released:
            schedule.require_finished_readers()
            end.await_readers(stream)
        call.input_slot, call.input = schedule.inputs.take(), end.combine_input(call.form, slot)
        call.resets = schedule.resets
    return call.input


def receive_combine(
    end: Endpoint,
    call: Combine,
    weights: torch.Tensor | None,
    out: torch.Tensor | None,
    sent_on: int,
    stream: int,
) -> torch.Tensor:
    dispatch, schedule, sums = call.dispatch, end.schedule, out
    if stream != sent_on:
        end.runtime.keep([dispatch.plan, weights, out])
    if sums is None or not is_aligned(sums):
        sums = end.new_rows((dispatch.tokens, end.shape.hidden))
    end.receive_combine(stream, call, weights, sums)
    if call.releases:  # every peer has answered, and it read this rank's rows before it did
        schedule.rows.release(dispatch.rows_slot, schedule.received[COMBINE])
        schedule.inputs.release(dispatch.input_slot, schedule.received[COMBINE])
    return sums if out is None or out is sums else out.copy_(sums)


def defer(end: Endpoint, kind: int, sent_on: int, receive: Callable[[int], T]) -> Pending[T]:
    runtime, schedule = end.runtime, end.schedule
    ticket, capture = schedule.latest(kind), runtime.capture(sent_on)
    runtime.mark(end.events[kind], sent_on)

    def finish() -> T:
        end.link.require_open()
        schedule.admit_receive(kind, ticket)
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
