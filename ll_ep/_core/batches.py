"""Dispatch and combine for any number of tokens, which pass through the heap in rounds."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from .._abi.constants import COMBINE, DISPATCH, Payload
from .._abi.formats import FP8
from .._errors import Error
from .._results import BatchReceived, Pending
from .._tensors import overlap
from .batch_dispatch import BatchDispatch, copy_of, in_rounds, part_of
from .choices import choices_of, choices_of_rows, first_choices
from .exchange import Exchange
from .handle import BatchHandle, Handle
from .requests import AT_ONCE, DEFERRED, ROUND, BatchRequest, CombineRequest, Schedule
from .runs import Run, Steps

T = TypeVar("T")


class Batches:
    """Each call returns a `Pending`, which has finished already unless the schedule defers it."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self._comm = exchange, exchange.comm
        self._for_weights: Exchange | None = None
        self.deferred = DEFERRED  # the schedule of `async_op`

    def dispatch(
        self, request: BatchRequest, schedule: Schedule = AT_ONCE
    ) -> Pending[BatchReceived]:
        self.exchange.require_compiled(request.form.format)
        if request.waits and self._comm.capturing():
            raise Error(
                "a result of exact size needs a wait on the host, which a graph cannot hold; "
                "give every rank the same bound on the tokens"
            )
        steps = BatchDispatch(self.exchange, request, schedule.copies_inputs).steps()
        return self._run(DISPATCH, steps, schedule)

    def combine(
        self, request: CombineRequest, schedule: Schedule = AT_ONCE
    ) -> Pending[torch.Tensor]:
        """Takes the result of an ordinary dispatch too, and so does `combine_weights`."""
        if request.fp8:
            self.exchange.require_compiled(FP8)
        rounds = _rounds_of(request.handle)
        if len(rounds) > 1 or not self.exchange.whole.takes_combine(request, schedule):
            return self._run(COMBINE, _combine(self.exchange, request, schedule), schedule)

        def in_one_round() -> torch.Tensor:  # which is an ordinary call, and may be one kernel
            self.exchange.halves.admit_run(COMBINE, schedule)
            only = replace(request, handle=rounds[0])
            return self.exchange.start_combine(only, Schedule(raises=False)).result

        sums = self._comm.access.run(COMBINE, in_one_round)
        return Pending(lambda: sums)

    def combine_weights(
        self,
        handle: Handle,
        values: torch.Tensor | None,
        schedule: Schedule = AT_ONCE,
        sums_ranks: bool = False,  # a dense row's values for other ranks' choices count too
        payload: int = Payload.CHOICE_VALUES,
    ) -> Pending[torch.Tensor]:
        """Brings a float32 home for each choice. That is a combine whose rows have K channels, in
        which each is zero but for the choices that the row stands for."""
        exchange, by_rank = self._weights_exchange(), handle.spec.by_rank
        if values is not None and not sums_ranks:
            is_own = choices_of_rows(self.exchange, handle)
            values = torch.where(is_own, values if by_rank else values[..., None], 0)
        request = CombineRequest(handle, values, by_token=by_rank, payload=payload)
        if not by_rank:
            request.weights = first_choices(choices_of(self.exchange, handle)[0])
        return self._run(COMBINE, _combine(exchange, request, schedule), schedule)

    def _weights_exchange(self) -> Exchange:
        if self._for_weights is None:
            self._for_weights = Exchange.on_shared(self._comm, self.exchange.layout.for_weights())
        return self._for_weights

    def _run(self, kind: int, steps: Steps[T], schedule: Schedule) -> Pending[T]:
        run = Run(self._comm, self.exchange.runtime, kind, steps)
        pending = Pending(partial(self._wait, kind, run))
        run.claim = weakref.ref(pending)

        def begin() -> None:
            self.exchange.halves.admit_run(kind, schedule)
            try:
                run.begin()
                if not schedule.deferred:
                    run.finish()
            except BaseException as error:
                run.abandon(error)
                raise

        self._comm.access.run(kind, begin)
        if not schedule.deferred:
            pending.wait()
        return pending

    def _wait(self, kind: int, run: Run[T]) -> T:
        def join() -> T:
            runtime, result = self.exchange.runtime, run.result()
            if (current := runtime.stream()) != run.stream:
                self._comm.chains[kind].fork(runtime, run.stream, current)
                runtime.keep(_tensors_in(result), current)
            return result

        return self._comm.access.run(kind, join)


def _tensors_in(result: Any) -> list[torch.Tensor | None]:
    if isinstance(result, torch.Tensor):
        return [result]
    return [*result._tensors, *result._handle.tensors]


def _rounds_of(handle: Handle) -> list[Handle]:
    return handle.rounds if isinstance(handle, BatchHandle) else [handle]


def _combine(
    exchange: Exchange, request: CombineRequest, schedule: Schedule
) -> Steps[torch.Tensor]:
    """Each round is an ordinary combine, whose plan names rows of the whole y."""
    handle, rounds, size = request.handle, _rounds_of(request.handle), exchange.shape.max_tokens
    if schedule.copies_inputs:  # the send of a lone round takes all of y
        y = copy_of(request.y) if len(rounds) > 1 else request.y
        request = replace(request, y=y, weights=copy_of(request.weights))
    out = request.out
    if out is None or overlap(out, request.y):  # y is read until the last round has been summed
        out = exchange.new_rows((handle.tokens, exchange.shape.hidden))
    is_large = handle.tokens > exchange.kernels.few_tokens and not schedule.copies_inputs
    keeps_own_rows = (len(rounds) > 1 or is_large) and request.y is not None and not request.fp8
    sends: list[Callable[[], Any]] = []
    for number, part in enumerate(rounds):
        weights, sums = (part_of(t, number * size, size) for t in (request.weights, out))
        own = replace(
            request, handle=part, weights=weights, out=sums, keeps_own_rows=keeps_own_rows
        )
        sends.append(partial(exchange.start_combine, own, ROUND))
    yield from in_rounds(exchange, sends)
    return out if request.out is None or request.out is out else request.out.copy_(out)
