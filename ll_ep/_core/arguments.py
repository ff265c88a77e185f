"""Fills in the kernels' arguments.

A launch copies them, so those of a decode step are made once and then overwritten, which takes the
host half as long. They are used in the turn of their kind of call; see `Access`.
"""

import functools
from collections.abc import Sequence

import torch

from .._abi import structs
from .._abi.batch_outputs import BatchSpec
from .._abi.bits import SIGNATURE, WORDS
from .._abi.constants import Recipients, Step
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec
from .._abi.structs import CombineMode
from .handle import Handle
from .requests import CombineRequest, DispatchRequest

Outputs = Sequence[torch.Tensor | None]
_SLOT, _OVERLAP, _REPEATS, _PURPOSE = (
    SIGNATURE[name].shift for name in ("SLOT", "OVERLAP", "REPEATS", "PURPOSE")
)
_ALL_PEERS = int(Recipients.ALL_PEERS)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def signature_of(request: DispatchRequest, rows_slot: int | None = None) -> int:
    slot = 0 if rows_slot is None else 1 + rows_slot
    options = request.spec.signature | slot << _SLOT | request.micro_batch << _OVERLAP
    return options | (request.origin is not None) << _REPEATS | request.identity.purpose << _PURPOSE


def totals_signature(whole: DispatchRequest) -> int:
    return signature_of(whole) ^ (Step.ROUND_STEP ^ Step.TOTALS_STEP) << SIGNATURE["STEP"].shift


@functools.cache
def combine_mode(
    listing: int, by_rank: bool, fp8: bool, input_: int, by_node: bool, payload: int
) -> CombineMode:
    told = {"LISTING": listing, "QUANTIZED": fp8, "INPUT": input_, "BY_NODE": by_node}
    fields = (told | {"PAYLOAD": payload}).items()
    tag = sum(value << WORDS["combine_tag"][name].shift for name, value in fields)
    return CombineMode(listing, by_rank, fp8, input_, by_node, tag)


class DispatchArguments:
    """`expert_table` is the address of the buffer's own."""

    def __init__(self, layout: HeapLayout, rank: int, expert_table: int) -> None:
        self._layout, self._rank, self._expert_table = layout, rank, expert_table
        self.whole = structs.blank(structs.WholeDispatch)
        self._send, self._receive = self.whole.send, self.whole.receive
        self._routes = self._send.routes
        self._spec: OutputSpec | None = None

    def _describe_result(self, spec: OutputSpec) -> None:
        self._spec, receive = spec, self._receive
        self._send.row = receive.row = spec.row
        receive.layout, receive.rows = spec.layout_code, spec.rows[-1]
        receive.expert_alignment = spec.alignment

    def _describe_routes(
        self, routes: structs.Routes, request: DispatchRequest, tokens: int
    ) -> None:
        routes.ids, routes.id_bytes = request.ids.data_ptr(), request.ids.itemsize
        routes.weights, routes.tokens = address(request.weights), tokens
        if self._layout.replicas:
            routes.expert_map = address(request.expert_table) or self._expert_table
            routes.first_turn = self._rank + request.first_turn

    def prepare(
        self, spec: OutputSpec, tokens: int, id_bytes: int, records_ranges: bool, purpose: int
    ) -> None:
        """All but the addresses, for a call without further options."""
        self._describe_result(spec)
        routes, self._receive.records_ranges = self._routes, records_ranges
        self._send.signature = self._receive.signature = spec.signature | purpose << _PURPOSE
        routes.tokens, routes.id_bytes = tokens, id_bytes
        routes.expert_map, routes.first_turn = self._expert_table, self._rank

    def send(
        self, request: DispatchRequest, handle: Handle, first_copy_block: int
    ) -> structs.DispatchSend:
        spec, args = request.spec, self._send
        if spec is not self._spec:
            self._describe_result(spec)
        self._describe_routes(self._routes, request, handle.tokens)
        args.plan, args.x = handle.plan.data_ptr(), request.x.data_ptr()
        args.scales, args.global_scale = address(request.scales), address(request.global_scale)
        args.signature, args.note = signature_of(request, handle.rows_slot), request.note
        args.tag, args.steps_left = request.identity.tag, request.steps_left
        args.origin = address(request.origin)
        args.first_copy_block, args.first_token = first_copy_block, request.first_token
        args.keeps_own_rows, args.data_in_place = request.keeps_own_rows, 0
        if handle.rows_slot is not None:
            offsets = self._layout.rows_in_place(spec.format, handle.rows_slot)
            args.data_in_place, args.scales_in_place = offsets
        return args

    def receive(
        self,
        handle: Handle,
        outputs: Outputs,
        signature: int,
        waits_for_readers: bool,
        records_ranges: bool,
    ) -> structs.DispatchReceive:
        args, (x, scales, ids, weights) = self._receive, outputs
        if handle.spec is not self._spec:
            self._describe_result(handle.spec)
        args.plan, args.x, args.scales = handle.plan.data_ptr(), address(x), address(scales)
        if ids is not None:  # the other layouts do not look at them
            args.ids, args.weights = ids.data_ptr(), address(weights)
        args.signature, args.waits_for_readers = signature, waits_for_readers
        args.records_ranges = records_ranges
        return args

    def totals(self, whole: DispatchRequest, plan: torch.Tensor) -> structs.TotalsSend:
        args = structs.blank(structs.TotalsSend)
        self._describe_routes(args.routes, whole, len(whole.ids))
        empty = args.empty
        empty.plan, empty.global_scale = plan.data_ptr(), address(whole.global_scale)
        empty.signature, empty.note = totals_signature(whole), whole.note
        empty.tag, empty.steps_left = whole.identity.tag, whole.steps_left
        empty.origin = address(whole.origin)
        return args


def round_arguments(
    spec: BatchSpec, outputs: Outputs, sent: DispatchRequest
) -> structs.RoundReceive:
    """All but those that say which round it is."""
    x, scales, ids, weights, sources = map(address, outputs)
    return structs.RoundReceive(
        x=x,
        scales=scales,
        ids=ids,
        weights=weights,
        sources=sources,
        rows=spec.rows[0],
        expert_alignment=spec.alignment,
        signature=spec.signature,
        row=spec.row,
        scale_words=spec.scale_words,
        scale_row_step=spec.scale_steps[0],
        scale_word_step=spec.scale_steps[1],
        tiles_scales=spec.tiles_scales,
        id_bytes=spec.form.id_dtype.itemsize,
        zeroes_padding=spec.form.zeroes_padding,
        unweighted=spec.form.unweighted,
        own_x=sent.x.data_ptr() if sent.keeps_own_rows else 0,
        own_scales=address(sent.scales),
    )


class CombineArguments:
    def __init__(self, layout: HeapLayout) -> None:
        self.whole, self._row_bytes = structs.blank(structs.WholeCombine), layout.shape.row_bytes
        self._send, self._receive = self.whole.send, self.whole.receive
        self._lone = structs.blank(structs.LoneCombineSend)
        self._mode: CombineMode | None = None

    def _describe_mode(self, mode: CombineMode) -> None:
        self._mode = self._send.mode = self._receive.mode = mode

    def prepare(self, mode: CombineMode, tokens: int) -> None:
        """All but the addresses, for a call that is one kernel."""
        self._describe_mode(mode)
        self._send.pitch = self._receive.pitch = self._row_bytes
        self._send.keeps_own_rows, self._receive.tokens = True, tokens

    def send(
        self, request: CombineRequest, mode: CombineMode, outstanding: int
    ) -> structs.CombineSend:
        args = self._send
        if mode is not self._mode:
            self._describe_mode(mode)
        args.plan, args.y = request.handle.plan.data_ptr(), address(request.y)
        args.pitch, args.failed = request.pitch or self._row_bytes, request.y is None
        args.recipients, args.keeps_own_rows = _ALL_PEERS, request.keeps_own_rows
        args.outstanding = outstanding
        args.held_slots, args.marked_slots = request.handle.held_slots, request.handle.marked_slots
        return args

    def lone_send(
        self, request: CombineRequest, mode: CombineMode, outstanding: int, later: CombineRequest
    ) -> structs.LoneCombineSend:
        """`later` is what the receive will be given. The send fills its copies of the choices."""
        args = self._lone
        args.send, choices = self.send(request, mode, outstanding), args.choices
        choices.count = 0
        if later.weights is not request.weights and later.weights is not None:
            choices.weights, choices.kept_weights = address(request.weights), address(later.weights)
            choices.ids, choices.kept_ids = address(request.ids), address(later.ids)
            choices.count = later.weights.numel()
        return args

    def receive(
        self, request: CombineRequest, mode: CombineMode, out: torch.Tensor, overlaps: bool
    ) -> structs.CombineReceive:
        args, handle = self._receive, request.handle
        if mode is not self._mode:
            self._describe_mode(mode)
        args.plan, args.tokens, args.out = handle.plan.data_ptr(), handle.tokens, out.data_ptr()
        args.weights, args.ids = address(request.weights), address(request.ids)
        args.own_y, args.pitch = address(request.y), request.pitch or self._row_bytes
        args.overlaps = overlaps
        return args
