"""A layer's round trips. Peers wait for each one, so no error of one rank may cut them short."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import Tensor

from .._arguments import combine_request, dispatch_request
from .._core.exchange import Exchange
from .._core.order import Call
from .._core.requests import CombineRequest, Schedule
from .._core.status import Reports
from .._results import Received

T = TypeVar("T")
_AT_ONCE, _DEFERRED = Schedule(raises=False), Schedule(deferred=True, raises=False)


class Trips:
    """The calls of one `with` block. It holds errors back, and raises the first as it ends."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self._status = exchange, exchange.comm.status
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        self.raise_timeout()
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

    def raise_timeout(self) -> None:
        """After a timeout only a reset helps, so there is no use in going on."""
        self._status.raise_reported(Reports.TIMEOUTS)

    def attempt(self, step: Callable[[], T]) -> T | None:
        """Runs code that may fail on this rank alone. Returns None if it does."""
        try:
            return step()
        except Exception as error:
            self._error = self._error or error
            return None

    def dispatch(
        self,
        *choices: Tensor,
        quant: str | None = None,
        layout: str,
        deferred: bool = False,
        **fields: int,
    ) -> Call[Received]:
        """`choices` are x, the ids and the weights. `fields` are those of a `DispatchRequest`."""
        request = dispatch_request(self.exchange, *choices, quant=quant, layout=layout)  # type: ignore[misc]
        for name, value in fields.items():
            setattr(request, name, value)
        return self.exchange.dispatch(request, _DEFERRED if deferred else _AT_ONCE)

    def combine(
        self,
        recv: Received,
        outputs: Callable[[], Any],
        weights: Tensor | None = None,
        out: Tensor | None = None,
        deferred: bool = False,
    ) -> Call[Tensor]:
        """Combines what `outputs` computes. If that fails, the peers are told that none come."""
        exchange, handle = self.exchange, recv._handle
        request = self.attempt(
            lambda: combine_request(exchange, handle, outputs(), weights, out=out)
        )
        request = request or CombineRequest(handle, None, weights, out=out)
        return exchange.combine(request, _DEFERRED if deferred else _AT_ONCE)
