"""A layer's round trips. Peers wait for each one, so no error of one rank may cut them short."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from .._abi.constants import Purpose
from .._buffer import Buffer
from .._calls import (
    Call,
    Combine,
    CombineOptions,
    Dispatch,
    DispatchOptions,
    Received,
    Schedule,
    combine_weights,
    dispatch_again,
)
from .._comm import Reports

T = TypeVar("T")
AT_ONCE, DEFERRED = Schedule(raises=False), Schedule(deferred=True, raises=False)
AFTER_A_GEMM = AT_ONCE._replace(follows_gemm=True)
_COMBINE = CombineOptions()


class RoundTrips:
    """The calls of one `with` block. It holds errors back, and raises the first as it ends."""

    def __init__(self, buffer: Buffer, tag: int = 0) -> None:
        self.exchange = buffer._open()
        self._status = self.exchange.comm.status
        self.tag = tag
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        self.raise_fatal()
        # What kernels report from here on waits for the next block, so that this one's result
        # gets to its caller, as it would on a GPU that runs behind the host.
        self._had_reports = self._status.has_reports
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            return
        self.raise_held()
        self._status.raise_reported(Reports.ALL if self._had_reports else Reports.SHARED)

    def raise_held(self) -> None:
        """The first error of this rank's own, once no peer waits for it any more."""
        if self._error is not None:
            error, self._error = self._error, None  # or its traceback would keep this alive
            raise error

    def raise_fatal(self) -> None:
        """After such an error only a reset helps, so there is no use in going on."""
        self._status.raise_reported(Reports.FATAL)

    def attempt(self, step: Callable[..., T], *arguments: Any) -> T | None:
        """Runs code that may fail on this rank alone. Returns None if it does."""
        try:
            return step(*arguments)
        except Exception as error:
            self._error = self._error or error
            return None

    def announce(self, note: int, purpose: Purpose) -> Received:
        """A dispatch of no tokens, which only brings every rank a note."""
        shape = self.exchange.shape
        x = self.exchange.new_rows(0)
        ids = x.new_empty((0, shape.top_k), dtype=torch.int64)
        options = DispatchOptions(layout="packed", purpose=purpose)
        call = Dispatch(self.exchange, options, x, ids, tag=self.tag, is_checked=True)
        call.note = note
        return call.start(AT_ONCE).result

    def dispatch_gradients(self, x: Tensor, recv: Received, weights: Tensor) -> Received:
        """Row for row like `recv`."""
        options = DispatchOptions(purpose=Purpose.LAYER_GRADIENTS)
        again = dispatch_again(self.exchange, options, x, recv._handle, weights, tag=self.tag)
        return self.result_of(again)

    def result_of(self, batch: Dispatch) -> Received:
        """If this rank refuses the batch and the others go on, its result is void and empty."""
        call = batch.start(AT_ONCE)
        if call.error and call.result is not None:
            self.attempt(call.outcome)
            return call.result
        return call.outcome()

    def combine(
        self,
        recv: Received,
        y: Any,  # None if the experts have failed, which the peers are then told
        weights: Tensor | None = None,
        out: Tensor | None = None,
        schedule: Schedule = AT_ONCE,
    ) -> Call[Tensor]:
        arguments = (self.exchange, _COMBINE, recv._handle)
        call = self.attempt(Combine, *arguments, y, weights)
        call = call or Combine(*arguments, None, weights, is_checked=True)
        call.out = out
        return call.start(schedule)

    def combine_weights(self, recv: Received, values: Tensor | None) -> Tensor:
        return combine_weights(self.exchange, recv._handle, values).start(AT_ONCE).outcome()
