"""A dispatch: its checks, its result, and the addresses that its kernels get."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._abi.constants import DISPATCH, MAX_TAG
from .._abi.outputs import OutputSpec, TensorSpec, dense
from .._abi.shape import whole_number
from .._errors import TooManyTokens
from .._tensors import ALIGNMENT, aligned, for_kernel, require_aligned, strides_of
from .call import Round, Schedule
from .exchange import Exchange
from .launches import DispatchLaunches, dispatch_launches, dispatch_variant
from .options import DispatchOptions, Pair, form_of
from .results import Handle, Received

_FLOAT32 = (torch.float32,)
_KEPT_TABLES = 1024  # of about 2 KB, one for each number of tokens


class PreparedDispatch:
    """What all dispatches with the same options have in common."""

    def __init__(self, exchange: Exchange, options: DispatchOptions, pair: Pair | None) -> None:
        heap, kernels = exchange.layout, exchange.kernels
        self.options = options
        self.form = form = form_of(options, pair, heap, kernels.formats)
        self.has_combine_input = form.layout in heap.in_place and not options.is_batch
        has_room = self.has_combine_input and form.by_rank and not form.scales
        self.may_stay_in_place = has_room and options.may_stay_in_place
        spec = functools.partial(OutputSpec, heap, exchange.device, len(exchange.experts), form)
        self.spec = spec(0 if options.is_batch else None)
        self.new_plan = dense((heap.plan.nbytes,), torch.uint8).allocator(exchange.allocate)
        self.batch_spec = functools.lru_cache(16)(spec)  # given its rows
        launches = functools.partial(dispatch_launches, kernels, options, self.spec)
        self.launches = functools.lru_cache(_KEPT_TABLES)(launches)


class Dispatch(Round[Received]):
    """The arguments are `Buffer.dispatch`'s. `is_checked` spares the three tensors another look."""

    kind = DISPATCH
    outputs: list[Any]  # as the result's spec lists them
    # What only some callers set, before they start it.
    note = 0  # a word for every rank
    first_token = 0  # of x among all of the caller's, for messages and for choosing replicas
    origin: Handle | None = None  # the dispatch whose routing this one repeats

    def __init__(
        self,
        exchange: Exchange,
        options: DispatchOptions | tuple[Any, Any, Any],  # its first fields are quicker to make
        x: Any,
        topk_idx: Any,
        topk_weights: Any = None,
        global_scale: Any = None,
        tag: Any = 0,
        expert_table: Tensor | None = None,  # an `ExpertMap`'s, in place of the exchange's
        out: Any = None,
        is_checked: bool = False,
    ) -> None:
        pair = Pair.of(x) if isinstance(x, tuple) else None
        key = (options, pair, type(options[2]))  # or an alignment of True would pass for 1
        try:
            prepared = exchange.prepared.get(key)
        except TypeError:  # the checks name an option that is not even hashable
            prepared = None
        if prepared is None:
            prepared = PreparedDispatch(exchange, DispatchOptions(*options), pair)
            exchange.prepared[key] = prepared

        shape, device = exchange.shape, exchange.device
        scales, ids, weights = None, topk_idx, topk_weights
        if pair:
            x, scales = _quantized_rows(exchange, prepared, *x)
        elif not is_checked:
            x = for_kernel("x", x, (-1, shape.hidden), exchange.dtypes, device, "[tokens, hidden]")
        tokens = x.shape[0]
        if tokens > shape.max_tokens and not self.is_batch:
            raise _too_many(exchange, tokens)
        if not is_checked:
            size, meaning = (tokens, shape.top_k), "[tokens, top_k]"
            ids = for_kernel("topk_idx", ids, size, exchange.id_dtypes, device, meaning)
            if weights is not None:
                weights = for_kernel("topk_weights", weights, size, _FLOAT32, device, meaning)
        if global_scale is not None:
            global_scale = _global_scale(exchange, prepared, global_scale)
        if type(tag) is not int or not 0 <= tag <= MAX_TAG:
            tag = whole_number("tag", tag, 0, MAX_TAG)

        self.exchange = exchange
        self.kernels = exchange.kernels
        self.prepared: PreparedDispatch = prepared
        self.tokens = tokens
        self.tag = tag
        self.rows: Any = (aligned(x) if x.data_ptr() % ALIGNMENT else x, scales)
        self.choices: Any = (ids, weights)
        self.global_scale = global_scale
        self.expert_table = exchange.expert_table if expert_table is None else expert_table
        self.out = None if out is None else _callers_outputs(out, prepared.spec)

    def tensors(self) -> Sequence[Tensor | None]:
        inputs = (*self.rows, *self.choices, self.global_scale, self.expert_table)
        return [self.plan, *self.outputs, *inputs, self.origin.plan if self.origin else None]

    def _allocate(self, schedule: Schedule) -> None:
        exchange, prepared = self.exchange, self.prepared
        spec, is_scaled = prepared.spec, self.global_scale is not None
        self.plan = plan = prepared.new_plan()
        self.handle = handle = Handle(exchange.key, spec, self.tokens, plan, self.home, is_scaled)
        if self.out is None and not prepared.may_stay_in_place:
            new_x, new_scales, new_ids, new_weights, _ = spec.allocators
            self.outputs = [new_x(), new_scales(), new_ids(), new_weights(), None]
        else:
            labels = [*map(operator.call, spec.allocators[2:])]
            # Taking a slot comes last, since nothing would give it back after an error.
            self.outputs = [*(self.out or exchange.in_place.rows(handle)), *labels]
        self.result = Received(handle, self.outputs)
        self.variant = dispatch_variant(
            self.kernels.can_fuse and not schedule.deferred, handle.rows_slot, None
        )

    def _address_send(self, table: DispatchLaunches) -> None:
        send, routes = table.send_arguments, table.routes
        (x, scales), (ids, weights) = self.rows, self.choices
        routes.ids = ids.data_ptr()
        routes.id_bytes = ids.itemsize
        routes.weights = 0 if weights is None else weights.data_ptr()
        if self.expert_table is not None:
            routes.expert_map = self.expert_table.data_ptr()
            routes.first_turn = self.kernels.comm.rank + self.first_token
        send.plan = self.plan.data_ptr()
        send.x = x.data_ptr()
        if scales is not None:
            send.scales = scales.data_ptr()
        if self.origin:
            send.origin = self.origin.plan.data_ptr()
        send.global_scale = 0 if self.global_scale is None else self.global_scale.data_ptr()
        send.tag = self.tag
        send.note = self.note
        send.first_token = self.first_token

    def _let_go(self) -> None:
        self.rows = self.choices = ()

    def _address_relay(self, table: DispatchLaunches) -> None:
        table.relay[0].arguments.ahead = self.kernels.comm.order.outstanding[DISPATCH].index(self)

    def _address_receive(self, table: DispatchLaunches) -> None:
        receive = table.receive_arguments
        if self.out and self.is_dropped:  # its caller may be using `out` for something else
            with self.kernels.runtime.using(self.stream):
                self.outputs = [*map(operator.call, self.handle.spec.allocators)]
        x, scales, ids, weights, _ = self.outputs
        receive.plan = self.plan.data_ptr()
        receive.first_load = self.exchange.load_places[self.tag]
        receive.x = x.data_ptr()
        if scales is not None:
            receive.scales = scales.data_ptr()
        if ids is not None:
            receive.ids = ids.data_ptr()
        if weights is not None:
            receive.weights = weights.data_ptr()
        if self.prepared.has_combine_input:
            in_place = self.exchange.in_place
            receive.waits_for_readers = in_place.waits_for_readers(self.handle, self.capture)
        if self.origin and (check := table.repeat_check):
            check.origin = self.origin.plan.data_ptr()
            check.first, check.last = self.handle.plan.data_ptr(), self.plan.data_ptr()
            check.x, check.bytes = x.data_ptr(), x.untyped_storage().nbytes()


def _too_many(exchange: Exchange, tokens: int) -> TooManyTokens:
    most = exchange.shape.max_tokens
    if exchange.layout.is_deep_ep:
        return TooManyTokens.of(tokens, "num_max_dispatch_tokens_per_rank", most)
    fix = "make the buffer with a larger max_tokens, or call dispatch_any"
    return TooManyTokens.of(tokens, "max_tokens", most, fix)


def _quantized_rows(
    exchange: Exchange, prepared: PreparedDispatch, data: Any, scales: Any
) -> tuple[Tensor, Tensor]:
    format_, given = prepared.form.format, prepared.form.scales
    hidden, device = exchange.shape.hidden, exchange.device
    if given:  # which may have any strides
        data = for_kernel("x[0]", data, (-1, hidden), (given.data_dtype,), device, "[T, hidden]")
        size, strides = (data.shape[0], given.words), strides_of(scales)
        scales = for_kernel("x[1]", scales, size, (given.dtype,), device, "[T, words]", strides)
        return data, scales.contiguous()
    size, dtypes = (-1, format_.data_width(hidden)), format_.data_dtypes_with(exchange.layout.fp8)
    data = for_kernel("x[0]", data, size, dtypes, device, f"{format_.name} data")
    size, dtypes = (data.shape[0], format_.scale_width(hidden)), format_.scale_dtypes
    return data, aligned(for_kernel("x[1]", scales, size, dtypes, device, f"{format_.name} scales"))


def _global_scale(exchange: Exchange, prepared: PreparedDispatch, scale: Any) -> Tensor:
    if (name := prepared.options.quant or prepared.form.format.name) != "nvfp4":
        raise ValueError(f'global_scale is for quant="nvfp4", not {name!r}; leave it out')
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(f"global_scale has shape {list(scale.shape)}; pass one value")
    size = () if getattr(scale, "ndim", 0) == 0 else (1,)
    return for_kernel("global_scale", scale, size, _FLOAT32, exchange.device, "[1]")


def _callers_outputs(out: Any, spec: OutputSpec) -> tuple[Tensor, Tensor | None]:
    if spec.scales is None:
        return _callers_output("out", out, spec.x, spec.device), None
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; with quantized rows pass (data, scales)")
    data = _callers_output("out[0]", out[0], spec.x, spec.device)
    return data, _callers_output("out[1]", out[1], spec.scales, spec.device)


def _callers_output(name: str, given: Any, spec: TensorSpec, device: torch.device) -> Tensor:
    tensor = for_kernel(name, given, spec.size, (spec.dtype,), device, "a result's", spec.strides)
    require_aligned(name, tensor)
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if room < spec.size[0] * spec.strides[0]:
        raise ValueError(f"{name} lacks the padding of its last row; slice it from a wider tensor")
    return tensor
