"""The usual synchronous calls of eager decoding, with as little work on the host as can be.

A shortcut does what `Exchange` would, with a launch that is prepared for each number of tokens. It
refuses nothing: given anything unusual it returns None, and the caller takes the long way.
"""

import functools
from typing import Any

import torch

from .._abi.constants import COMBINE, DISPATCH
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec, plan_allocator
from .._jit import Runtime
from .._results import Received
from .._tensors import ALIGNMENT, ordinary_address, overlap
from . import nvtx
from .comm import Comm
from .handle import Handle
from .whole_calls import WholeCalls

_FLOAT32, _INT64, _IDS = (torch.float32,), (torch.int64,), (torch.int64, torch.int32)


def _if_given(tensor: Any, *form: Any) -> int | None:
    """The address of an optional tensor, or None if it is unusual."""
    return 0 if tensor is None else ordinary_address(tensor, *form) or None


class Shortcuts:
    """Each returns the result of its call. `spec` must be by expert or packed, and compiled."""

    def __init__(
        self, comm: Comm, layout: HeapLayout, runtime: Runtime, whole: WholeCalls, key: str
    ) -> None:
        self._comm, self._runtime, self._key = comm, runtime, key
        self._shape, self._device = shape, device = layout.shape, comm.device
        self._x_form = ((-1, shape.hidden), (shape.dtype,), device)
        self._new_plan = plan_allocator(layout, device)
        self._new_rows = torch.empty(0, dtype=shape.dtype, device=device).new_empty
        self._prepared_dispatch = functools.cache(whole.prepare_dispatch)
        self._prepared_combine = functools.cache(whole.prepare_combine)
        self._are_open = whole.is_possible and not nvtx.is_wanted()

    def dispatch(
        self,
        spec: OutputSpec,
        x: Any,
        ids: Any,
        weights: Any,
        tag: int,
        purpose: int = 0,
        ranges: bool = False,
        note: int = 0,
    ) -> Received | None:
        x_at = self._are_open and ordinary_address(x, *self._x_form)
        if not x_at or x_at % ALIGNMENT or (tokens := x.shape[0]) > self._shape.max_tokens:
            return None
        choices, device = (tokens, self._shape.top_k), self._device
        ids_at = ordinary_address(ids, choices, _IDS, device)
        weights_at = _if_given(weights, choices, _FLOAT32, device)
        if not ids_at or weights_at is None:
            return None
        prepared = self._prepared_dispatch(spec, tokens, ids.itemsize, ranges, purpose)
        inputs = (x_at, ids_at, weights_at, tag, note)
        return self._comm.access.run(DISPATCH, self._dispatch, spec, tokens, prepared, inputs)

    def _dispatch(
        self, spec: OutputSpec, tokens: int, prepared: Any, inputs: tuple[int, ...]
    ) -> Received | None:
        if (stream := self._calm_stream(DISPATCH)) is None:
            return None
        launch, send, routes, receive = prepared
        new_x, new_scales, new_ids, _ = spec.allocators
        plan, x, scales, ids = self._new_plan(), new_x(), new_scales(), new_ids()
        send.x, routes.ids, routes.weights, send.tag, send.note = inputs
        send.plan = receive.plan = plan.data_ptr()
        receive.x = x.data_ptr()
        if scales is not None:
            receive.scales = scales.data_ptr()
        if ids is not None:
            receive.ids = ids.data_ptr()
        self._comm.order.note_whole(DISPATCH)
        launch(stream)
        return Received(Handle(self._key, spec, tokens, plan, stream), (x, scales, ids, None))

    def combine(
        self, handle: Handle, y: Any, weights: Any = None, out: Any = None, ids: Any = None
    ) -> torch.Tensor | None:
        """`handle` must be this exchange's, and no batch's."""
        spec, (_, dtypes, device) = handle.spec, self._x_form
        if not self._are_open or spec.by_rank or handle.input_slot is not None:
            return None
        y_at = ordinary_address(y, spec.y.size, dtypes, device)
        choices, size = (handle.tokens, self._shape.top_k), (handle.tokens, self._shape.hidden)
        weights_at = _if_given(weights, choices, _FLOAT32, device)
        ids_at = _if_given(ids, choices, _INT64, device)
        if not y_at or y_at % ALIGNMENT or weights_at is None or ids_at is None:
            return None
        if out is not None:
            out_at = ordinary_address(out, size, dtypes, device)
            if not out_at or out_at % ALIGNMENT or overlap(out, y):
                return None
        inputs = (y_at, weights_at, ids_at)
        return self._comm.access.run(COMBINE, self._combine, handle, inputs, out, size)

    def _combine(
        self, handle: Handle, inputs: tuple[int, ...], out: Any, size: tuple[int, int]
    ) -> torch.Tensor | None:
        if (stream := self._calm_stream(COMBINE)) != handle.stream:
            return None
        launch, send, receive = self._prepared_combine(handle.tokens)
        out = self._new_rows(size) if out is None else out
        send.y, receive.weights, receive.ids = inputs
        send.plan = receive.plan = handle.plan.data_ptr()
        receive.own_y, receive.out = inputs[0], out.data_ptr()
        self._comm.order.note_whole(COMBINE)
        launch(stream)
        return out

    def _calm_stream(self, kind: int) -> int | None:
        """The current one, if there is nothing to finish, to raise or to order before a call."""
        comm, stream = self._comm, self._runtime.stream()
        order = comm.order
        if order.outstanding[kind] or any(order.runs) or order.siblings or comm.status.alert.value:
            return None
        if comm.chains[kind].settled_on != stream or self._runtime.capture(stream):
            return None
        comm.notice_zeroing()
        return stream
