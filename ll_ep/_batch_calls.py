"""The methods of `Buffer` that take any number of tokens."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch.compiler import is_compiling

from . import _autograd
from ._arguments import combine_request, identity_for
from ._autograd import needs_gradient
from ._batch_arguments import again_request, batch_request, values_in
from ._core.batches import Batches
from ._core.exchange import Exchange
from ._core.handle import BatchHandle, Handle
from ._core.requests import BatchRequest
from ._results import Pending, Received

Method = TypeVar("Method", bound=Callable[..., Any])
Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def outside_graph(method: Method) -> Method:
    """torch.compile breaks its graph at a batch, whose sizes may depend on the peers, and at a call
    that has a gradient."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(method) if is_compiling() else method)(*args, **kwargs)

    return call  # type: ignore[return-value]


class BatchCalls(ABC):
    _batches: Batches

    @abstractmethod
    def _open(self) -> Exchange: ...

    @abstractmethod
    def _handle_of(self, recv: Any) -> Handle: ...

    @overload
    def dispatch_any(
        self, *args: Any, async_op: Literal[True], **kwargs: Any
    ) -> Pending[Received]: ...

    @overload
    def dispatch_any(
        self, *args: Any, async_op: Literal[False] = False, **kwargs: Any
    ) -> Received: ...

    @outside_graph  # type: ignore[misc]
    def dispatch_any(
        self,
        x: Rows,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: torch.Tensor | None = None,
        layout: str = "packed",
        alignment: int = 1,
        bound: int | None = None,
        tag: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Dispatches any number of tokens, which pass through the heap in rounds of `max_tokens`.

        Args:
            x: `[T, H]`, or a quantized pair. That may also have one scale for each token.
            topk_idx: As for `dispatch`, like `topk_weights`, `global_scale`, `alignment` and `tag`.
            quant: Any format, or "opaque" for a pair whose 32-bit scales only pass through.
            layout: "packed", or "dense" for one row for each token that chose this rank.
            bound: The most tokens that any rank has, the same on all. With it the result has room
                for any routing, and a graph can hold the call. With None the host waits once, and
                the result has its exact size.
            async_op: Only begin. `wait()` does the rest, if need be from copies of the inputs.
        """
        options = (quant, global_scale, layout, alignment, bound)
        request = batch_request(self._open(), x, topk_idx, topk_weights, *options)
        request.identity = identity_for(tag)
        return self._dispatch_batch(request, x, topk_weights, async_op)

    def _dispatch_batch(self, request: BatchRequest, x: Rows, weights: Any, async_op: bool) -> Any:
        call = functools.partial(self._ended, self._batches.dispatch, request, async_op=async_op)
        if torch.is_grad_enabled() and needs_gradient(x, weights):
            return _autograd.dispatch(self._batches, call, x, weights, out=None)
        return call()

    def _ended(self, call: Callable[..., Pending[Any]], *arguments: Any, async_op: bool) -> Any:
        return call(*arguments, self._batches.deferred) if async_op else call(*arguments).wait()

    @overload
    def dispatch_again(
        self, *args: Any, async_op: Literal[True], **kwargs: Any
    ) -> Pending[Received]: ...

    @overload
    def dispatch_again(
        self, *args: Any, async_op: Literal[False] = False, **kwargs: Any
    ) -> Received: ...

    @outside_graph  # type: ignore[misc]
    def dispatch_again(
        self,
        x: Rows,
        recv: Received,
        topk_weights: torch.Tensor | None = None,
        *,
        quant: str | None = None,
        global_scale: torch.Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends other rows the way that those of `dispatch_any` went. The host does not wait.

        The result is row for row like `recv`. It has the same weights, unless others are given.
        """
        exchange, origin = self._open(), self._batch_of(recv, "dispatch_again")
        request = again_request(exchange, x, origin, topk_weights, quant, global_scale)
        if topk_weights is None and recv._trace:
            topk_weights = recv._trace.weights
        return self._dispatch_batch(request, x, topk_weights, async_op)

    @outside_graph
    def _combine_batch(self, y: Any, recv: Received, options: Any, async_op: bool) -> Any:
        request = combine_request(self._open(), self._handle_of(recv), y, *options)
        return self._ended(self._batches.combine, request, async_op=async_op)

    @overload
    def combine_weights(
        self, *args: Any, async_op: Literal[True], **kwargs: Any
    ) -> Pending[torch.Tensor]: ...

    @overload
    def combine_weights(
        self, *args: Any, async_op: Literal[False] = False, **kwargs: Any
    ) -> torch.Tensor: ...

    @outside_graph  # type: ignore[misc]
    def combine_weights(
        self, values: torch.Tensor, recv: Received, *, async_op: bool = False
    ) -> Any:
        """Returns a value for each choice to its token: float32 `[T, K]`, with 0 for no expert.

        Args:
            values: Such as the gradients of `recv.row_weights`, or if dense of `recv.topk_weights`.
            recv: What `dispatch_any` or `dispatch_again` returned.
            async_op: Only begin. `wait()` does the rest.
        """
        exchange, handle = self._open(), self._batch_of(recv, "combine_weights")
        checked = values_in(exchange, "values", values, handle)
        arguments = (self._batches.combine_weights, handle, checked)
        call = functools.partial(self._ended, *arguments, async_op=async_op)
        if torch.is_grad_enabled() and values.requires_grad:
            return _autograd.combine_weights(call, values)
        return call()

    def _batch_of(self, recv: Any, method: str) -> BatchHandle:
        if not isinstance(handle := self._handle_of(recv), BatchHandle):
            raise ValueError(f"recv is from dispatch; {method} needs a result of dispatch_any")
        return handle
