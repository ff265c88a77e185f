"""A round trip cut into the steps that the clocks time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._buffer import Buffer
from ..._calls import BORROWING
from ..._testing import checks
from ..._testing.checks import Recipe
from ..workload import Tokens
from .timing import Step

Streams = Sequence[torch.cuda.Stream]


def on_each(count: int, streams: Streams, call: Callable[[int], Any]) -> list[Any]:
    """Calls `call` for each rank of this process, on that rank's stream if there are any."""
    if not streams:
        return [call(i) for i in range(count)]
    results = []
    for i, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            results.append(call(i))
    return results


class RoundTrip:
    """The four halves of a round trip, each run for all the ranks of this process."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        batches: Sequence[Tokens],
        recipe: Recipe,
        method: checks.Dispatch = Buffer.dispatch,
    ) -> None:
        self.buffers, self.recipe, self._method = buffers, recipe, method
        for buffer in buffers:  # they stand for synchronous batches, which copy no input
            buffer._deferred = BORROWING
        self.streams: Streams = ()
        self.inputs = [recipe.dispatch_arguments(batches[b.rank], b.device) for b in buffers]
        self.options = recipe.combine_arguments()
        self.dispatch: list[Step] = [self.send_dispatch, self.receive_dispatch]
        self.combine: list[Step] = [self.send_combine, self.receive_combine]
        # The experts run once. Their outputs stay valid, as every round trip has the same tokens.
        self.send_dispatch()
        self.receive_dispatch()
        self.y = self._on_each(
            lambda i: checks.Arrivals(buffers[i], self.received[i]).outputs(checks.identity, recipe)
        )
        self.first_received = self.received
        self.send_combine()
        self.receive_combine()

    def _on_each(self, call: Callable[[int], Any]) -> list[Any]:
        return on_each(len(self.buffers), self.streams, call)

    def _dispatch(self, i: int, async_op: Any) -> Any:
        return self._method(self.buffers[i], **self.inputs[i], async_op=async_op)

    def _combine(self, i: int, async_op: Any) -> Any:
        buffer, recv = self.buffers[i], self.received[i]
        y = buffer.combine_input(recv) if self.recipe.combine_input else self.y[i]
        return buffer.combine(y, recv, **self.options, async_op=async_op)

    def send_dispatch(self) -> None:
        self.received: list[Any] = []  # frees the last result first, as a model's layer would
        self.sent = self._on_each(lambda i: self._dispatch(i, True))

    def receive_dispatch(self) -> None:
        self.received = self._on_each(lambda i: self.sent[i].wait())

    def send_combine(self) -> None:
        self.sent = self._on_each(lambda i: self._combine(i, True))

    def receive_combine(self) -> None:
        self.outputs = self._on_each(lambda i: self.sent[i].wait())

    def whole_calls(self) -> list[Step]:
        """Dispatch and combine as a user calls them: in one piece where that is possible."""

        def dispatch() -> None:
            if len(self.buffers) > 1:
                self.send_dispatch()
                self.receive_dispatch()
            else:
                self.received = [self._dispatch(0, False)]

        def combine() -> None:
            if len(self.buffers) > 1:
                self.send_combine()
                self.receive_combine()
            else:
                self._combine(0, False)

        return [dispatch, combine]
