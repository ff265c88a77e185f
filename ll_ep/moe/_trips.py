"""A layer's round trips. Peers wait for each one, so no error of one rank may cut them short."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from .._abi.constants import Purpose
from .._abi.formats import FORMATS
from .._arguments import combine_request, dispatch_request
from .._batch_arguments import again_request, batch_request
from .._buffer import Buffer
from .._core.order import Call
from .._core.requests import BatchRequest, CombineRequest, Identity, Schedule
from .._core.status import Reports
from .._results import BatchReceived, Received

T = TypeVar("T")
_AT_ONCE, _DEFERRED = Schedule(raises=False), Schedule(deferred=True, raises=False)
_FORWARD = int(Purpose.LAYER_FORWARD)


class Trips:
    """The calls of one `with` block. It holds errors back, and raises the first as it ends."""

    def __init__(self, buffer: Buffer, tag: int = 0) -> None:
        self.exchange, self._batches = buffer._open(), buffer._batches
        self._status, self._tag = self.exchange.comm.status, tag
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
        if self._error is not None:
            error, self._error = self._error, None  # or its traceback would keep this alive
            raise error
        self._status.raise_reported(Reports.ALL if self._had_reports else Reports.SHARED)

    def raise_fatal(self) -> None:
        """After such an error only a reset helps, so there is no use in going on."""
        self._status.raise_reported(Reports.FATAL)

    def attempt(self, step: Callable[[], T]) -> T | None:
        """Runs code that may fail on this rank alone. Returns None if it does."""
        try:
            return step()
        except Exception as error:
            self._hold_back(error)
            return None

    def _hold_back(self, error: Exception) -> None:
        self._error = self._error or error

    def dispatch(
        self,
        *choices: Tensor,
        quant: str | None = None,
        layout: str,
        deferred: bool = False,
        purpose: int = _FORWARD,
        **fields: int,
    ) -> Call[Received]:
        """`choices` are x, the ids and the weights. `fields` are those of a `DispatchRequest`."""
        request = dispatch_request(self.exchange, *choices, quant=quant, layout=layout)  # type: ignore[misc]
        request.identity = Identity(self._tag, purpose)
        for name, value in fields.items():
            setattr(request, name, value)
        return self.exchange.dispatch(request, _DEFERRED if deferred else _AT_ONCE)

    def announce(self, note: int, purpose: int) -> Received:
        """A dispatch of no tokens, which only brings every rank a note."""
        shape = self.exchange.shape
        x = self.exchange.new_rows((0, shape.hidden))
        ids = x.new_empty((0, shape.top_k), dtype=torch.int64)
        return self.dispatch(x, ids, layout="packed", purpose=purpose, note=note).result

    def dispatch_at_once(
        self, *choices: Tensor, quant: str | None, layout: str, note: int
    ) -> Received:
        """For the first of a caller's tokens."""
        exchange, format_, (x, ids, weights) = self.exchange, FORMATS[quant], choices
        recv = None
        if format_ in exchange.kernels.formats:
            recv = exchange.shortcuts.dispatch(
                exchange.spec(format_, layout, 1), x, ids, weights, self._tag, _FORWARD, note=note
            )
        return recv or self.dispatch(*choices, quant=quant, layout=layout, note=note).result

    def combine_at_once(self, recv: Received, outputs: Callable[[], Any], out: Tensor) -> None:
        y = self.attempt(outputs)
        if self.exchange.shortcuts.combine(recv._handle, y, None, out) is None:
            self.combine(recv, lambda: y, out)

    def dispatch_batch(self, *choices: Tensor, quant: str | None, first: int) -> BatchReceived:
        """Packed. `first` is the place of x's first token among all of the caller's."""
        request = batch_request(self.exchange, *choices, quant=quant)  # type: ignore[misc]
        return self._dispatch_batch(request, Purpose.LAYER_FORWARD, first)

    def dispatch_inputs(
        self, x: Tensor, ids: Tensor, first: int, expert_table: Tensor | None
    ) -> BatchReceived:
        """A chunk once more, for a backward pass, with the expert map of the forward one."""
        request = batch_request(self.exchange, x, ids, bound=self.exchange.shape.max_tokens)
        request.expert_table = expert_table
        return self._dispatch_batch(request, Purpose.LAYER_INPUTS, first)

    def dispatch_gradients(self, x: Tensor, recv: BatchReceived, weights: Tensor) -> BatchReceived:
        """Row for row like `recv`."""
        request = again_request(self.exchange, x, recv._handle, weights)
        return self._dispatch_batch(request, Purpose.LAYER_GRADIENTS, 0)

    def _dispatch_batch(self, request: BatchRequest, purpose: Purpose, first: int) -> BatchReceived:
        request.identity = Identity(self._tag, purpose)
        request.first_token, request.holds_back = first, self._hold_back
        return self._batches.dispatch(request, _AT_ONCE).wait()

    def combine(
        self,
        recv: Received,
        outputs: Callable[[], Any],
        out: Tensor | None = None,
        deferred: bool = False,
    ) -> Call[Tensor]:
        request = self._combine_request(recv, outputs, None, out)
        return self.exchange.combine(request, _DEFERRED if deferred else _AT_ONCE)

    def combine_batch(
        self,
        recv: BatchReceived,
        outputs: Callable[[], Any],
        weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        request = self._combine_request(recv, outputs, weights, out)
        return self._batches.combine(request, _AT_ONCE).wait()

    def combine_weights(self, recv: BatchReceived, values: Tensor | None) -> Tensor:
        return self._batches.combine_weights(recv._handle, values, _AT_ONCE).wait()

    def _combine_request(
        self, recv: Received, outputs: Callable[[], Any], weights: Tensor | None, out: Tensor | None
    ) -> CombineRequest:
        """For what `outputs` computes. If that fails, the peers are told that none come."""
        exchange, handle = self.exchange, recv._handle
        request = self.attempt(
            lambda: combine_request(exchange, handle, outputs(), weights, out=out)
        )
        return request or CombineRequest(handle, None, weights, out=out)
