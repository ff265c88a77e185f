"""Which kernels a call launches: a table, with all arguments filled in but the call's own.

A table is made once for each set of options and number of tokens. Every call that uses it writes
its addresses into the same structs, under the lock of its kind, and then launches.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._abi import structs
from .._abi.bits import pack
from .._abi.constants import (
    BLOCK_SIZES,
    COMBINE,
    DISPATCH,
    LAYOUTS,
    Merging,
    Posting,
    Step,
)
from .._abi.outputs import Form, OutputSpec
from .._abi.shape import ceil_div
from .._abi.tree import COMBINE_QUANTS, block_bits
from . import grids, streaming
from .kernels import Kernels, Launch
from .options import CombineOptions, DispatchOptions, merging_for


@dataclass(slots=True)
class Launches:
    """The launches before a call's `wait`, and those of the wait."""

    send: list[Launch]  # empty if both halves are one kernel
    relay: list[Launch]  # the part of the wait that peers need
    receive: list[Launch]


@dataclass(slots=True)
class DispatchLaunches(Launches):
    """With the structs in them that lack a call's addresses."""

    send_arguments: structs.DispatchSend
    routes: structs.Routes
    receive_arguments: Any  # a DispatchReceive, or for a batch a TotalsReceive or a RoundReceive
    repeat_check: structs.RepeatCheck | None


@dataclass(slots=True)
class CombineLaunches(Launches):
    """With the structs in them that lack a call's addresses."""

    send_arguments: structs.CombineSend
    receive_arguments: structs.CombineReceive
    relay_arguments: structs.CombineRelay | None = None  # these lack only the plan
    kept_choices: structs.KeptChoices | None = None


class BatchStep(NamedTuple):
    """Which of a batch's dispatches one is: its totals, or a round."""

    step: Step
    most_tokens: int  # that any rank can have in it
    overlaps: bool  # the next one is sent before it is received
    may_be_last: bool  # of the rounds that run


class DispatchVariant(NamedTuple):
    """What shows only as a call is sent."""

    is_fused: bool  # both halves are one kernel
    rows_slot: int | None  # if the result is read in place
    part: BatchStep | None


class CombineVariant(NamedTuple):
    """What shows only as a call is sent."""

    is_fused: bool
    input_slot: int | None  # if peers read y in place
    keeps_own_rows: bool  # in y, from which the receive reads them
    overlaps: bool  # a batch's next round is sent before this one is received
    hurries: bool  # it sums by node, and its caller has other work before the wait
    polls: bool  # its dispatch may have been small, so that peers may send polled rows
    is_small: bool  # it may send such rows itself
    has_homes: bool  # the experts have stored the outputs of mapped peers there
    follows_gemm: bool  # as its schedule says


# Finding a record again takes half as long as making one.
dispatch_variant = functools.lru_cache(256)(DispatchVariant)
combine_variant = functools.cache(CombineVariant)


def dispatch_launches(
    kernels: Kernels,
    options: DispatchOptions,
    spec: OutputSpec,  # of which a batch's rows are each call's own
    tokens: int,
    budget: int,
    variant: DispatchVariant,
) -> DispatchLaunches:
    heap, comm, part = kernels.layout, kernels.comm, variant.part
    signature = _signature(options, spec.form, variant)
    send_name, send_work, send = _dispatch_send(kernels, spec.form, tokens, signature, variant)
    name, work, receive = _dispatch_receive(kernels, options, spec, tokens, signature, part)
    small = "_small" * (part is None and send.small_lines > 0)
    send_name, name = send_name + small, name + small
    send_budget = min(budget, kernels.send_sms, options.send_sms)
    if send_budget >= kernels.runtime.processors:
        send_budget *= grids.send_blocks_per_processor(heap, tokens)
    sends, relays, receives = [], [], []

    if variant.is_fused:
        send_blocks, _ = send_work.grid(send_budget, kernels.runtime.wave)
        both = structs.WholeDispatch(send_blocks, send, receive)
        send, receive = both.send, both.receive
        name = "dispatch_whole" + "_by_rank" * spec.by_rank + small
        halves = [(send_work, send_budget), (grids.copied_rows(heap, tokens), budget)]
        receives.append(_fused(kernels, DISPATCH, name, halves, BLOCK_SIZES[-1], both))
    else:
        # A batch has its rounds instead. A masked peer's rows must be there whole, or not at all.
        streams = _streams(kernels, DISPATCH, tokens) and not (part or comm.flushes or comm.masking)
        if streams:
            send.streams, name = True, "dispatch_receive_chunks"
        messages = heap.topology.nodes(heap.shape.world_size)
        sends.append(_send(kernels, DISPATCH, send_name, send_work, send_budget, messages, send))
        send_blocks = send.posters.first_block or sends[0].blocks
        if heap.topology.relays:
            if comm.flushes:
                relay = (grids.ONE_BLOCK, budget, structs.DispatchRelay())
                relays.append(kernels.launch_of(DISPATCH, "dispatch_relay", *relay))
            fetch = (
                grids.dispatch_fetch(heap),
                budget,
                structs.DispatchFetch(comm.flushes, streams),
            )
            receives.append(kernels.launch_of(DISPATCH, "dispatch_fetch", *fetch))
        elif comm.flushes:
            receives.append(_flush(kernels, DISPATCH, budget))
        receives.append(kernels.launch_of(DISPATCH, name, work, budget, receive))

    check = None
    if options.repeats and (part is None or part.may_be_last):
        check, name = structs.blank(structs.RepeatCheck), "dispatch_check_repeat"
        receives.append(kernels.launch_of(DISPATCH, name, grids.AFTER_A_FAILURE, budget, check))

    routes = send.routes
    if isinstance(send, structs.TotalsSend):
        send = send.empty
    else:
        send.first_copy_block = grids.first_copy_block(heap, tokens, send_blocks)
    return DispatchLaunches(sends, relays, receives, send, routes, receive, check)


def _signature(options: DispatchOptions, form: Form, variant: DispatchVariant) -> int:
    rows_slot, part = variant.rows_slot, variant.part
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
    variant: DispatchVariant,
) -> tuple[str, grids.Work, Any]:
    """The kernel's name, its work and its arguments."""
    heap, rows_slot, part = kernels.layout, variant.rows_slot, variant.part
    routes = structs.Routes(tokens=tokens)
    send = structs.blank(structs.DispatchSend, signature=signature)
    if part and part.step == Step.TOTALS_STEP:
        totals = structs.TotalsSend(send, routes, structs.Posters())
        return "dispatch_totals_send", grids.totals_send(heap, tokens), totals
    send.routes, send.row = routes, _row_layout(kernels, form)
    if rows_slot is not None:
        send.data_in_place, send.scales_in_place = heap.rows_in_place(form.format, rows_slot)
    elif part is None and tokens <= kernels.small_tokens:
        send.small_lines = heap.small_lines(form.format, tokens)
    return "dispatch_send", grids.dispatch_send(heap, tokens), send


def _dispatch_receive(
    kernels: Kernels,
    options: DispatchOptions,
    spec: OutputSpec,
    tokens: int,
    signature: int,
    part: BatchStep | None,
) -> tuple[str, grids.Work, Any]:
    """The kernel's name, its work and its arguments."""
    heap, form = kernels.layout, spec.form
    row = _row_layout(kernels, form)
    common = {"signature": signature, "expert_alignment": form.alignment}
    if part is None:
        whole = structs.blank(structs.DispatchReceive, **common, row=row, rows=spec.rows[-1])
        whole.layout, whole.records_ranges = LAYOUTS.index(form.layout), heap.is_deep_ep
        return "dispatch_receive", grids.dispatch_receive(heap, tokens), whole
    common["overlaps"] = part.overlaps and _can_overlap(kernels)
    if part.step == Step.TOTALS_STEP:
        totals = structs.blank(structs.TotalsReceive, **common)
        return "dispatch_totals_receive", grids.totals_receive(heap), totals
    round_ = structs.blank(
        structs.RoundReceive,
        **common,
        row=row,
        tokens=tokens,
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
    variant: CombineVariant,
) -> CombineLaunches:
    heap, comm = kernels.layout, kernels.comm
    is_fused, input_slot, keeps_own_rows, overlaps, hurries, polls, is_small, has_homes, _ = variant
    send_budget = min(budget, kernels.send_sms, options.send_sms)
    mode = _combine_mode(kernels, options, by_rank, input_slot)
    mode.tag |= pack("combine_tag", SMALL=is_small)
    format_ = f"_{options.quant}" if mode.fp8 or (mode.in_blocks and options.quant) else ""
    common = {"mode": mode, "pitch": options.pitch or heap.shape.row_bytes}
    common["tokens"] = tokens
    send = structs.blank(structs.CombineSend, **common)
    receive = structs.blank(structs.CombineReceive, **common)

    # Spreading few tokens' sums over more threads needs the whole GPU.
    spreads = tokens <= kernels.few_tokens and budget >= kernels.runtime.processors
    spreads = spreads and (is_fused or not (keeps_own_rows or mode.fp8))
    size = "_small" if polls else "_few" * spreads
    work = (grids.spread_sums if size else grids.sums)(heap, tokens)
    send.keeps_own_rows, send.has_homes = keeps_own_rows and not polls, has_homes

    only_signals = has_homes and send.keeps_own_rows and not heap.topology.has_put_peers
    if only_signals:
        send_work = grids.ONE_BLOCK
    elif mode.input and not heap.topology.has_put_peers:
        send_work = grids.ONE_BLOCK if mode.listing else grids.row_numbers(heap, tokens)
    elif mode.in_blocks:
        send_work = grids.rank_sums(heap, tokens)
    else:
        send_work = (grids.encoded_rows if mode.fp8 else grids.outputs)(heap, tokens)

    if is_fused:
        send_blocks, _ = send_work.grid(send_budget, kernels.runtime.wave)
        both = structs.WholeCombine(send_blocks, send, receive)
        name = "combine_whole" + size
        halves = [(send_work, send_budget), (work, budget - only_signals)]
        most_threads = BLOCK_SIZES[-1] if only_signals else grids.BESIDE_EACH_OTHER
        fused = _fused(kernels, COMBINE, name, halves, most_threads, both)
        if variant.follows_gemm and budget >= kernels.runtime.processors:
            fused = fused._replace(starts_early=True)
        return CombineLaunches([], [], [fused], both.send, both.receive)

    # With node sums it is the relay's kernel that posts, unless the outputs overflow staging.
    if _streams(kernels, COMBINE, tokens) and not mode.by_node:
        least, put_peers = kernels.streamed_tokens[COMBINE], list(comm.mapped).count(False)
        send.head_rows = streaming.head_of_outputs(heap, tokens, least, put_peers)
    messages = 1 if mode.by_node else heap.shape.world_size
    lone = structs.LoneCombineSend(send, structs.KeptChoices(), structs.Posters())
    name = "combine_send" + "_sums" * mode.in_blocks + format_ + "_small" * is_small
    launch = _send(kernels, COMBINE, name, send_work, send_budget, messages, lone)
    table = CombineLaunches([launch], [], [], lone.send, receive, kept_choices=lone.choices)
    if mode.by_node:
        _add_node_sums(table, kernels, tokens, budget, mode, hurries)
    if comm.flushes:
        table.receive.append(_flush(kernels, COMBINE, budget))
    name = "combine_receive" + format_ + size
    receive.overlaps = bool(keeps_own_rows or mode.bits) and overlaps and _can_overlap(kernels)
    if mode.bits:
        name = "combine_receive" + ("_sums" if mode.in_blocks else "_leaves") + format_
        work = grids.tree_sums(heap, tokens)
    elif keeps_own_rows:
        name = "combine_round_receive"
        work = grids.overlapping_sums(heap, tokens) if receive.overlaps else work
    table.receive.append(kernels.launch_of(COMBINE, name, work, budget, receive))
    return table


def _combine_mode(
    kernels: Kernels, options: CombineOptions, by_rank: bool, input_slot: int | None
) -> structs.CombineMode:
    merging, quant = merging_for(options, kernels.layout, by_rank), options.quant
    in_blocks, by_node = merging >= Merging.ON_RANKS, merging == Merging.AT_RELAYS
    input_ = 0 if input_slot is None else 1 + input_slot
    told = {"MERGING": merging, "QUANTIZED": COMBINE_QUANTS.index(quant), "INPUT": input_}
    tag = pack("combine_tag", **told, PAYLOAD=options.payload)
    bits = block_bits(kernels.layout.shape.dtype, quant) if merging else 0
    listing, fp8 = by_rank or in_blocks, quant == "fp8"
    return structs.CombineMode(listing, by_rank, fp8, input_, by_node, in_blocks, bits, tag)


def _add_node_sums(
    table: CombineLaunches,
    kernels: Kernels,
    tokens: int,
    budget: int,
    mode: structs.CombineMode,
    hurries: bool,
) -> None:
    """They end the send. But the ranks of one process send one after another, and would never meet
    there. So they sum as they wait."""
    heap, is_later = kernels.layout, bool(kernels.comm.order.siblings)
    table.relay_arguments = relay = structs.blank(structs.CombineRelay, mode=mode)
    relay.patience_ns = kernels.patience_ns[hurries and not is_later]
    relay.head_rows = streaming.head_of_sums(heap, tokens, kernels.streamed_tokens[COMBINE])
    work, messages = grids.node_sums(heap, tokens), heap.shape.world_size
    launch = _send(kernels, COMBINE, "combine_relay", work, budget, messages, relay)
    (table.relay if is_later else table.send).append(launch)


def _streams(kernels: Kernels, kind: int, tokens: int) -> bool:
    return kernels.layout.topology.has_put_peers and tokens >= kernels.streamed_tokens[kind]


def _send(
    kernels: Kernels,
    kind: int,
    name: str,
    work: grids.Work,
    budget: int,
    messages: int,
    arguments: Any,  # with `posters`, which this fills in
) -> Launch:
    """With puts it gets further blocks that post: a wave for each message, or a block if the puts
    are really copies. They are within the budget, unless they fit beside the others."""
    if not kernels.layout.topology.has_put_peers:
        return kernels.launch_of(kind, name, work, budget, arguments)
    posting, largest = kernels.comm.posting, work.sizes[-1]
    copies = posting == Posting.BY_BLOCK
    work = work._replace(least_threads=largest) if copies else work
    launch = kernels.launch_of(kind, name, work, budget, arguments)
    waves = launch.threads // kernels.runtime.wave
    posters = min(messages if copies else ceil_div(messages, waves), budget // 2)
    fit_beside = launch.threads < largest and budget >= kernels.runtime.processors
    staging = launch.blocks if fit_beside else min(launch.blocks, max(budget - posters, 1))
    arguments.posters = structs.Posters(staging if posters else 0, posting)
    return launch._replace(blocks=staging + posters)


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


def _flush(kernels: Kernels, kind: int, budget: int) -> Launch:
    arguments = structs.FlushArrivals(kind)
    return kernels.launch_of(kind, "flush_arrivals", grids.ONE_BLOCK, budget, arguments)


def _can_overlap(kernels: Kernels) -> bool:
    """Whether a batch's receive directly follows the next send; see csrc/sync/overlap.h."""
    return not (kernels.comm.flushes or kernels.layout.topology.relays)
