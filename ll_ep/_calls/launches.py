"""Which kernels a call launches: a table, with all arguments filled in but the call's own.

A table is made once for each set of options and number of tokens. Every call that uses it writes
its addresses into the same structs, under the lock of its kind, and then launches.
"""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._abi import structs
from .._abi.bits import pack
from .._abi.constants import (
    BLOCK_SIZES,
    COMBINE,
    DISPATCH,
    KINDS,
    LAYOUTS,
    Posting,
    Recipients,
    Step,
)
from .._abi.outputs import Form, OutputSpec
from .._abi.topology import DIRECT
from . import grids
from .kernels import Kernels, Launch
from .options import CombineOptions, DispatchOptions


@dataclass(slots=True)
class Launches:
    """The launches before a call's `wait`, and those of the wait."""

    send: list[Launch] = field(default_factory=list)  # empty if both halves are one kernel
    relay: list[Launch] = field(default_factory=list)  # the part of the wait that peers need
    receive: list[Launch] = field(default_factory=list)
    # The structs in those launches that lack a call's addresses.
    send_arguments: Any = None  # a DispatchSend, or a list of CombineSend
    receive_arguments: Any = None
    routes: Any = None  # of a dispatch
    repeat_check: Any = None  # of one that repeats another's routing
    kept_choices: Any = None  # of a combine in halves
    relay_arguments: list[Any] = field(default_factory=list)  # of a combine; they lack its plan


class BatchStep(NamedTuple):
    """Which of a batch's dispatches one is: its totals, or a round."""

    step: Step
    most_tokens: int  # that any rank can have in it
    is_last: bool  # otherwise the next one is sent before it is received


def dispatch_launches(
    kernels: Kernels,
    options: DispatchOptions,
    spec: OutputSpec,  # of which a batch's rows are each call's own
    tokens: int,
    budget: int,
    variant: tuple[bool, int | None, BatchStep | None],
) -> Launches:
    """The variant says whether the halves are one kernel, in which slot the result is read in
    place, and which step of a batch this is."""
    form, (is_fused, rows_slot, part) = spec.form, variant
    heap, comm, table = kernels.layout, kernels.comm, Launches()
    send_budget = min(budget, kernels.send_sms, options.send_sms)
    signature = _signature(options, form, rows_slot, part)
    send_name, send_work, send = _dispatch_send(kernels, form, tokens, signature, rows_slot, part)
    name, work, receive = _dispatch_receive(kernels, options, spec, tokens, signature, part)
    send_blocks, _ = send_work.grid(send_budget, kernels.runtime.wave)
    first_copy_block = grids.first_copy_block(heap, tokens, send_blocks)

    if is_fused:
        both = structs.WholeDispatch(send_blocks, send, receive)
        send, receive = both.send, both.receive
        name = "dispatch_whole_by_rank" if form.by_rank else "dispatch_whole"
        halves = [(send_work, send_budget), (grids.copied_rows(heap, tokens), budget)]
        table.receive.append(_fused(kernels, DISPATCH, name, halves, BLOCK_SIZES[-1], both))
    else:
        table.send.append(kernels.launch_of(DISPATCH, send_name, send_work, send_budget, send))
        if heap.topology.has_put_peers:
            post = structs.DispatchPost(comm.posting)
            table.send.append(_post(kernels, DISPATCH, send_budget, post))
        if heap.topology.relays:  # which also flush
            relay = (grids.dispatch_relay(heap), budget, structs.DispatchRelay(comm.flushes))
            table.relay.append(kernels.launch_of(DISPATCH, "dispatch_relay", *relay))
        elif comm.flushes:
            table.receive.append(_flush(kernels, DISPATCH, budget))
        table.receive.append(kernels.launch_of(DISPATCH, name, work, budget, receive))

    if options.repeats and (part is None or (part.step == Step.ROUND_STEP and part.is_last)):
        table.repeat_check = structs.blank(structs.RepeatCheck)
        check = (grids.AFTER_A_FAILURE, budget, table.repeat_check)
        table.receive.append(kernels.launch_of(DISPATCH, "dispatch_check_repeat", *check))

    table.routes, table.receive_arguments = send.routes, receive
    if isinstance(send, structs.TotalsSend):
        table.send_arguments = send.empty
    else:
        table.send_arguments, send.first_copy_block = send, first_copy_block
    return table


def _signature(
    options: DispatchOptions, form: Form, rows_slot: int | None, part: BatchStep | None
) -> int:
    return pack(
        "signature",
        FORMAT=form.format.code,
        SCALES=form.scales.code() if form.scales else 0,
        BY_RANK=form.by_rank,
        SLOT=0 if rows_slot is None else 1 + rows_slot,
        OVERLAP=options.micro_batch,
        STEP=part.step if part else Step.WHOLE_DISPATCH,
        REPEATS=options.repeats,
        PURPOSE=options.purpose,
    )


def _row_layout(kernels: Kernels, form: Form) -> structs.RowLayout:
    row = copy.copy(kernels.layout.row_layouts[form.format])
    if form.scales:  # they may not fill their room
        row.scale_words, row.scale_bytes = form.scales.words, 4 * form.scales.words
    return row


def _dispatch_send(
    kernels: Kernels,
    form: Form,
    tokens: int,
    signature: int,
    rows_slot: int | None,
    part: BatchStep | None,
) -> tuple[str, grids.Work, Any]:
    heap, routes = kernels.layout, structs.Routes(tokens=tokens)
    send = structs.blank(structs.DispatchSend)
    send.signature = signature
    if part and part.step == Step.TOTALS_STEP:
        totals = structs.TotalsSend(send, routes)
        return "dispatch_totals_send", grids.totals_send(heap, tokens), totals
    send.routes, send.row = routes, _row_layout(kernels, form)
    if rows_slot is not None:
        send.data_in_place, send.scales_in_place = heap.rows_in_place(form.format, rows_slot)
    return "dispatch_send", grids.dispatch_send(heap, tokens), send


def _dispatch_receive(
    kernels: Kernels,
    options: DispatchOptions,
    spec: OutputSpec,
    tokens: int,
    signature: int,
    part: BatchStep | None,
) -> tuple[str, grids.Work, Any]:
    heap, form = kernels.layout, spec.form
    row = _row_layout(kernels, form)
    common = {"signature": signature, "expert_alignment": form.alignment}
    if part is None:
        whole = structs.blank(structs.DispatchReceive, **common, row=row, rows=spec.rows[-1])
        whole.layout, whole.records_ranges = LAYOUTS.index(form.layout), heap.is_deep_ep
        return "dispatch_receive", grids.dispatch_receive(heap, tokens), whole
    common["overlaps"] = not part.is_last and _can_overlap(kernels)
    if part.step == Step.TOTALS_STEP:
        totals = structs.blank(structs.TotalsReceive, **common)
        return "dispatch_totals_receive", grids.totals_receive(heap), totals
    round_ = structs.blank(
        structs.RoundReceive,
        **common,
        row=row,
        tokens=tokens,
        is_last=part.is_last,
        scale_words=row.scale_words,
        tiles_scales=form.format.tiled and not form.by_rank,
        id_bytes=form.id_dtype.itemsize,
        zeroes_padding=options.zeroes_padding,
        unweighted=options.like_deep_ep and form.layout == "packed",
    )
    return "dispatch_round_receive", grids.dispatch_receive(heap, part.most_tokens), round_


def combine_launches(
    kernels: Kernels,
    options: CombineOptions,
    by_rank: bool,  # the dispatch's layout
    tokens: int,
    budget: int,
    variant: tuple[bool, int | None, bool, bool],
) -> Launches:
    """The variant says whether the halves are one kernel, in which slot peers read y in place,
    whether the receive reads this rank's own rows from y, and whether no round of a batch follows.
    """
    is_fused, input_slot, keeps_own_rows, is_last = variant
    heap, comm, table = kernels.layout, kernels.comm, Launches()
    send_budget = min(budget, kernels.send_sms, options.send_sms)
    mode = _combine_mode(kernels, options, by_rank, input_slot)
    sums_rows = bool(mode.listing) and not by_rank
    common = {"mode": mode, "pitch": options.pitch or heap.shape.row_bytes}
    send = structs.blank(structs.CombineSend, **common, keeps_own_rows=keeps_own_rows)
    receive = structs.blank(structs.CombineReceive, **common, tokens=tokens)

    if mode.input and not heap.topology.has_put_peers:
        send_work = grids.ONE_BLOCK if mode.listing else grids.row_numbers(heap, tokens)
    else:
        send_work = (grids.encoded_rows if sums_rows or mode.fp8 else grids.outputs)(heap, tokens)
    # Spreading few tokens' sums over more threads needs the whole GPU.
    spreads = tokens <= kernels.few_tokens and budget >= kernels.runtime.processors
    spreads = spreads and (is_fused or not (keeps_own_rows or mode.fp8))
    work = (grids.spread_sums if spreads else grids.sums)(heap, tokens)

    if is_fused:
        send_blocks, _ = send_work.grid(send_budget, kernels.runtime.wave)
        both = structs.WholeCombine(send_blocks, send, receive)
        name, halves = (
            "combine_whole" + "_few" * spreads,
            [(send_work, send_budget), (work, budget)],
        )
        table.receive.append(_fused(kernels, COMBINE, name, halves, grids.BESIDE_EACH_OTHER, both))
        table.send_arguments, table.receive_arguments = [both.send], both.receive
        return table

    name = "combine_send" + "_sums" * sums_rows + "_fp8" * mode.fp8
    _add_combine_sends(table, kernels, name, send_work, tokens, send_budget, send)
    if heap.topology.relays:
        _add_combine_relay(table, kernels, tokens, budget, mode)
    if comm.flushes:
        table.receive.append(_flush(kernels, COMBINE, budget))
    name = "combine_receive" + "_fp8" * mode.fp8 + "_few" * spreads
    if keeps_own_rows:
        name = "combine_round_receive" + "_sums" * sums_rows
        receive.overlaps = not is_last and _can_overlap(kernels)
        work = grids.overlapping_sums(heap, tokens) if receive.overlaps else work
    table.receive.append(kernels.launch_of(COMBINE, name, work, budget, receive))
    table.receive_arguments = receive
    return table


def _combine_mode(
    kernels: Kernels, options: CombineOptions, by_rank: bool, input_slot: int | None
) -> structs.CombineMode:
    listing = by_rank or options.reduce != "exact"
    fp8 = options.quant is not None
    input_ = 0 if input_slot is None else 1 + input_slot
    by_node = options.reduce == "node" and kernels.layout.topology.relays
    told = {"LISTING": listing, "QUANTIZED": fp8, "INPUT": input_, "BY_NODE": by_node}
    tag = pack("combine_tag", **told, PAYLOAD=options.payload)
    return structs.CombineMode(listing, by_rank, fp8, input_, by_node, tag)


def _add_combine_sends(
    table: Launches,
    kernels: Kernels,
    name: str,
    work: grids.Work,
    tokens: int,
    budget: int,
    send: structs.CombineSend,
) -> None:
    """A large send stores the rows for put peers first, so that the NIC starts sooner."""
    posts, posting = kernels.layout.topology == DIRECT, kernels.comm.posting
    # Puts that are really copies take the GPU's time, so the order gains them nothing.
    puts_first = posts and posting != Posting.BY_BLOCK and not send.mode.input
    turns = [Recipients.ALL_PEERS]
    if puts_first and tokens >= kernels.many_tokens:
        turns = [Recipients.PUT_PEERS, Recipients.MAPPED_PEERS]
    table.send_arguments = []
    for recipients in turns:
        send.recipients = recipients
        lone = structs.LoneCombineSend(send, structs.KeptChoices())
        table.send.append(kernels.launch_of(COMBINE, name, work, budget, lone))
        table.send_arguments.append(lone.send)
        table.kept_choices = lone.choices
        if posts and recipients != Recipients.MAPPED_PEERS:
            post = structs.CombinePost(send, posting)
            table.send.append(_post(kernels, COMBINE, budget, post))
            table.send_arguments.append(post.send)


def _add_combine_relay(
    table: Launches, kernels: Kernels, tokens: int, budget: int, mode: structs.CombineMode
) -> None:
    work = grids.node_sums(kernels.layout, tokens) if mode.by_node else grids.ONE_BLOCK
    relay = structs.CombineRelay(plan=0, mode=mode)
    post = structs.CombinePost(structs.blank(structs.CombineSend, mode=mode), kernels.comm.posting)
    table.relay.append(kernels.launch_of(COMBINE, "combine_relay", work, budget, relay))
    table.relay.append(_post(kernels, COMBINE, budget, post))
    table.relay_arguments = [relay, post.send]


def _fused(
    kernels: Kernels,
    kind: int,
    name: str,
    halves: list[tuple[grids.Work, int]],  # the send's and the receive's, each with its budget
    most_threads: int,
    arguments: Any,
) -> Launch:
    sizes = [work.grid(budget, kernels.runtime.wave) for work, budget in halves]
    blocks = sum(blocks for blocks, _ in sizes)
    threads = min(max(threads for _, threads in sizes), most_threads)
    # After a kernel that does not let it start early, asking for that costs 0.6 us on an H100.
    return Launch(kernels.by_name[kind][name], blocks, threads, False, arguments)


def _post(kernels: Kernels, kind: int, budget: int, arguments: Any) -> Launch:
    work = (grids.copies if arguments.posting == Posting.BY_BLOCK else grids.posts)(kernels.layout)
    return kernels.launch_of(kind, f"{KINDS[kind]}_post", work, budget, arguments)


def _flush(kernels: Kernels, kind: int, budget: int) -> Launch:
    arguments = structs.FlushArrivals(kind)
    return kernels.launch_of(kind, "flush_arrivals", grids.ONE_BLOCK, budget, arguments)


def _can_overlap(kernels: Kernels) -> bool:
    """Whether a batch's receive directly follows the next send; see csrc/sync/overlap.h."""
    return not (kernels.comm.flushes or kernels.layout.topology.relays)
