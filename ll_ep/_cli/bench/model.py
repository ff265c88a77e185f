"""Round trips as a model makes them: on one rank, between other work, with changing tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ... import reference
from ..._buffer import Buffer
from ..._calls import Received
from ..._testing import checks
from ..._testing.checks import Recipe
from ..workload import Tokens
from .timing import Timed, spans

# A heap's two slots take turns, so with two sets of tokens a stale row would be the right one.
_SETS = 3
_COPIED_BYTES = 100_000_000
_INNER = 2048

# A way to make a call of the timed rank under the clock. It returns the call's result.
Calling = Callable[[Timed, Callable[..., Any]], Any]
Output = TypeVar("Output")


def whole(timed: Timed, call: Callable[..., Any]) -> Any:
    return timed(call)


def both_halves(timed: Timed, call: Callable[..., Any]) -> Any:
    return timed(lambda: call(async_op=True).wait())


def each_half(timed: Timed, call: Callable[..., Any]) -> Any:
    return timed(timed(functools.partial(call, async_op=True)).wait)


def token_sets(batches: Sequence[Tokens]) -> list[list[Tokens]]:
    """In each set a rank has the routing of another, and the channels have moved on by one."""
    sets = [list(batches)]
    while len(sets) < _SETS:
        first, *rest = (batch._replace(x=batch.x.roll(1, 1)) for batch in sets[-1])
        sets.append([*rest, first])
    return sets


class ModelClock:
    """Times calls between a model's other layers. `buffer` lends the kernel that reads the time."""

    def __init__(self, buffer: Buffer, x: torch.Tensor, iterations: int, repeats: int) -> None:
        self._buffer, self._iterations, self._repeats = buffer, iterations, repeats
        self._x, self._weights = x, x.new_ones(x.shape[1], _INNER)
        self._source, self._target = x.new_ones((2, _COPIED_BYTES), dtype=torch.uint8)

    def run_other_layers(self) -> None:
        """Leaves the caches, those for code too, as cold as the rest of a model does."""
        self._target.copy_(self._source)
        torch.nn.functional.silu(self._x @ self._weights)

    def time(self, round_trip: Callable[[Timed, int], Output]) -> tuple[np.ndarray, list[Output]]:
        """Microseconds for each timed step, and in that for each repeat; and the output of each
        iteration of the last one. `round_trip` is given the number of a set of tokens."""
        outputs: list[Output] = []

        def iterate(timed: Timed, token_set: int) -> Output:
            self.run_other_layers()
            timed(lambda: None)  # what the clock's own kernels take
            return round_trip(timed, token_set)

        def run(timed: Timed) -> None:
            outputs[:] = [iterate(timed, i % _SETS) for i in range(self._iterations)]

        times = spans(self._buffer, run, self._repeats)
        times = times.reshape(self._repeats, self._iterations, -1).mean(1).T
        return times[1:] - times[0], outputs


class _Experts:
    """One rank's. They return their rows, and unlike those of `checks` a graph can hold them."""

    def __init__(self, buffer: Buffer, recipe: Recipe) -> None:
        self._buffer, self._in_place = buffer, recipe.combine_input
        self._y: torch.Tensor | None = None
        self._arrivals: dict[int, checks.Arrivals] = {}

    def outputs(self, recv: Received, token_set: int) -> torch.Tensor:
        """The first call for each set of tokens must be eager, as it finds their rows."""
        if token_set not in self._arrivals:
            self._arrivals[token_set] = checks.Arrivals(self._buffer, recv)
        if self._in_place:
            y = self._buffer.combine_input(recv)
        else:
            y = self._y = (
                recv._handle.spec.y.allocate(recv.x.device) if self._y is None else self._y
            )
        arrivals = self._arrivals[token_set]
        if len(arrivals.rows):
            y[arrivals.index] = self._values(recv, arrivals.valid)
        return y

    def _values(
        self, recv: Received, valid: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        rows = valid(recv.x)
        if recv.scales is not None:
            scales = valid(recv._handle.spec.scales_by_row(recv.scales))
            rows = recv._values(rows, scales)[:, : self._buffer.hidden]
        if recv.topk_idx is None or recv.topk_weights is None:
            return rows
        answers = rows[:, None].expand(-1, self._buffer.top_k, -1)
        return reference.combine(answers, valid(recv.topk_idx), valid(recv.topk_weights))


class ModelTrips:
    """Rank 0 is timed. Any other buffers send before it does."""

    def __init__(
        self,
        clock: ModelClock,
        buffers: Sequence[Buffer],
        batches: Sequence[Tokens],
        recipe: Recipe,
    ) -> None:
        self._clock, self._buffers, self._recipe = clock, buffers, recipe
        self.token_sets, device = token_sets(batches), buffers[0].device
        self._inputs = [
            [recipe.dispatch_arguments(tokens, device) for tokens in token_set[: len(buffers)]]
            for token_set in self.token_sets
        ]
        self._experts = [_Experts(buffer, recipe) for buffer in buffers]
        self._outputs: list[list[torch.Tensor]] = []  # of each iteration, on each rank

    def samples(self, calling: Calling) -> np.ndarray:
        """Microseconds for each call or half, and in that for each repeat."""
        samples, self._outputs = self._clock.time(functools.partial(self._round_trip, calling))
        return samples

    def _round_trip(self, calling: Calling, timed: Timed, token_set: int) -> list[torch.Tensor]:
        buffers, options = self._buffers, self._recipe.combine_arguments()
        inputs = zip(buffers, self._inputs[token_set], strict=True)
        dispatches = [functools.partial(buffer.dispatch, **each) for buffer, each in inputs]
        received = self._call(calling, timed, dispatches)
        combines = [
            functools.partial(buffer.combine, experts.outputs(recv, token_set), recv, **options)
            for buffer, experts, recv in zip(buffers, self._experts, received, strict=True)
        ]
        return self._call(calling, timed, combines)

    def _call(
        self, calling: Calling, timed: Timed, calls: Sequence[Callable[..., Any]]
    ) -> list[Any]:
        """Makes one call on each rank, and returns their results."""
        own, *others = calls
        sent = [call(async_op=True) for call in others]
        self._clock.run_other_layers()
        return [calling(timed, own), *(pending.wait() for pending in sent)]

    def faults(self) -> list[str]:
        """Compares every output of the last repeat with the reference."""
        faults = []
        for rank, buffer in enumerate(self._buffers):
            buffer.check()
            right = [
                self._recipe.expected(buffer, token_set[rank], checks.identity)
                for token_set in self.token_sets
            ]
            for iteration, outputs in enumerate(self._outputs):
                if checks.differences(outputs[rank].cpu(), right[iteration % _SETS]).any():
                    faults.append(f"timed round trip {iteration} is wrong on rank {rank}")
        return faults
