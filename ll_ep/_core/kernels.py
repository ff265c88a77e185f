"""Turns each half of a call into launches: which kernels, on what grid, with what arguments."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from .._abi import structs
from .._abi.batch_outputs import BatchSpec
from .._abi.bits import SIGNATURE
from .._abi.config import kernels_of
from .._abi.constants import (
    BLOCK_SIZES,
    COMBINE,
    DISPATCH,
    KINDS,
    LINE_BYTES,
    Posting,
    Recipients,
    Step,
)
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec
from .._abi.regions import Region
from .._abi.structs import CombineMode, NoArguments, Rank, Routes
from .._abi.topology import DIRECT
from .._expert_map import identity_like
from .._jit import Kernel, Runtime
from . import grids
from .comm import Comm
from .grids import Sizing
from .handle import Handle
from .requests import CombineRequest, DispatchRequest

_COMBINE_SENDS = (
    ("combine_send", "combine_send_fp8"),
    ("combine_send_sums", "combine_send_sums_fp8"),
)
_POSTS = ("dispatch_post", "combine_post")
_SLOT, _OVERLAP = SIGNATURE["SLOT"].shift, SIGNATURE["OVERLAP"].shift


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _in_lines(region: Region) -> structs.RowRegion:
    return structs.RowRegion(*(size // LINE_BYTES for size in [region.offset, *region.strides]))


def _rank_of(comm: Comm, layout: HeapLayout) -> Rank:
    shape, regions, arrays = layout.shape, structs.HeapRegions, structs.PlanArrays
    return Rank(
        heap=comm.memory.data_ptr(),
        peers=comm.peers.data_ptr(),
        status=comm.status.address,
        index=comm.rank,
        max_tokens=shape.max_tokens,
        shape_digest=zlib.crc32(repr(shape).encode()),
        entries=layout.manifest["entries"].offset,
        handover_ns=grids.long_wait_ns(layout),
        regions=regions(*(_in_lines(layout.heap[name]) for name in structs.fields_of(regions))),
        plan=arrays(*(layout.plan[name].offset for name in structs.fields_of(arrays))),
        message_manifest_bytes=layout.budget.message_manifests,
    )


def signature_of(request: DispatchRequest, handle: Handle) -> int:
    slot = 0 if handle.rows_slot is None else 1 + handle.rows_slot
    return request.spec.signature | slot << _SLOT | request.micro_batch << _OVERLAP


def round_arguments(
    spec: BatchSpec, outputs: Sequence[torch.Tensor | None], sent: DispatchRequest
) -> structs.RoundReceive:
    """All but those that say which round it is."""
    x, scales, ids, weights, sources = map(_address, outputs)
    return structs.RoundReceive(
        x=x,
        scales=scales,
        ids=ids,
        weights=weights,
        sources=sources,
        rows=spec.rows[0],
        expert_alignment=spec.alignment,
        signature=spec.signature,
        data_bytes=spec.row.data_bytes,
        routes_at=spec.row.routes_at,
        token_stride=spec.row.token_stride,
        scale_words=spec.scale_words,
        scale_row_step=spec.scale_steps[0],
        scale_word_step=spec.scale_steps[1],
        tiles_scales=spec.tiles_scales,
        id_bytes=spec.form.id_dtype.itemsize,
        zeroes_padding=spec.form.zeroes_padding,
        unweighted=spec.form.unweighted,
        own_x=sent.x.data_ptr() if sent.keeps_own_rows else 0,
        own_scales=_address(sent.scales),
    )


def _totals_signature(spec: OutputSpec) -> int:
    return spec.signature ^ (Step.ROUND_STEP ^ Step.TOTALS_STEP) << SIGNATURE["STEP"].shift


def _finish_puts(launch: Kernel, runtime: Runtime, even_to_lost_peers: bool) -> None:
    launch(1, runtime.wave, runtime.stream(), False, structs.FinishPuts(even_to_lost_peers))


class Kernels:
    """One rank's kernels for one shape."""

    def __init__(
        self,
        comm: Comm,
        layout: HeapLayout,
        max_sms: int,
        max_send_sms: int,
        expert_table: torch.Tensor | None,
    ) -> None:
        program = comm.programs.program_for(layout)
        self.runtime = runtime = comm.programs.load(program)
        self.formats, self.processors = program.formats, min(runtime.processors, max_sms)
        self._comm, self._layout, self._send_sms = comm, layout, max_send_sms
        identity = None if expert_table is None else identity_like(expert_table)
        comm.kept.append(identity)
        self._expert_tables = (_address(expert_table), _address(identity))
        self._grid = functools.cache(
            lambda work, tokens, share: work(layout, tokens).grid(share, runtime.wave)
        )
        self._first_copy_block = functools.cache(functools.partial(grids.first_copy_block, layout))
        self.few_tokens, self.many_tokens = grids.few_tokens(layout), grids.many_tokens(layout)
        me, names = _rank_of(comm, layout), kernels_of(layout, program.formats)
        # A set for each kind of call, since two threads may launch at once.
        self.launchers = [{n: runtime.kernel(f"ll_ep_{n}", me) for n in names} for _ in KINDS]
        if comm.has_network and not comm.programs.transport.finishes_puts_at_exit:
            launch = self.launchers[COMBINE]["finish_puts"]
            comm.finish_puts = functools.partial(_finish_puts, launch, runtime, False)

    def _share(self, stream: int, sending: bool = True) -> int:
        """The processors that a half may occupy. Ranks that run at once divide the GPU, so that
        those who wait leave whole processors free for the kernels they are waiting for."""
        comm = self._comm
        if comm.order.siblings and comm.order.runs_beside_siblings(
            stream, self.runtime.capture(stream) != 0, sending
        ):
            return self.processors // comm.world_size
        return self.processors // comm.sharers

    def _launch(
        self, kind: int, name: str, work: Sizing, tokens: int, share: int, stream: int, args: Any
    ) -> None:
        blocks, threads = self._grid(work, tokens, share)
        alone = share >= self.runtime.processors
        self.launchers[kind][name](blocks, threads, stream, alone, args)

    def _routes(self, request: DispatchRequest, tokens: int) -> Routes:
        ids, table = request.ids, self._expert_tables[request.names_experts]
        turn = self._comm.rank + request.first_turn
        return Routes(ids.data_ptr(), _address(request.weights), table, tokens, ids.itemsize, turn)

    def send_dispatch(self, stream: int, request: DispatchRequest, handle: Handle) -> None:
        layout, tokens = self._layout, handle.tokens
        share = min(self._share(stream), self._send_sms, request.send_sms)
        blocks, _ = self._grid(grids.dispatch_send, tokens, share)
        args = structs.DispatchSend(
            plan=handle.plan.data_ptr(),
            routes=self._routes(request, tokens),
            x=request.x.data_ptr(),
            signature=signature_of(request, handle),
            token_stride=layout.row_layouts[request.spec.format].token_stride,
            first_copy_block=self._first_copy_block(tokens, blocks),
            note=request.note,
            first_token=request.first_token,
            keeps_own_rows=request.keeps_own_rows,
            scales=_address(request.scales),
            global_scale=_address(request.global_scale),
        )
        if handle.rows_slot is not None:
            offsets = layout.rows_in_place(request.spec.format, handle.rows_slot)
            args.data_in_place, args.scales_in_place = offsets
        self._send("dispatch_send", grids.dispatch_send, tokens, share, stream, args)

    def send_totals(
        self, stream: int, whole: DispatchRequest, plan: torch.Tensor, origin: torch.Tensor | None
    ) -> None:
        tokens, share = len(whole.ids), min(self._share(stream), self._send_sms, whole.send_sms)
        empty = structs.DispatchSend(
            plan=plan.data_ptr(),
            routes=Routes(),
            x=0,
            signature=_totals_signature(whole.spec),
            token_stride=0,
            first_copy_block=0,
            note=whole.note,
            global_scale=_address(whole.global_scale),
        )
        args = structs.TotalsSend(empty, self._routes(whole, tokens), _address(origin))
        at_once = min(tokens, BLOCK_SIZES[-1])
        self._send("dispatch_totals_send", grids.totals_send, at_once, share, stream, args)

    def _send(
        self, name: str, work: Sizing, tokens: int, share: int, stream: int, args: Any
    ) -> None:
        self._launch(DISPATCH, name, work, tokens, share, stream, args)
        if self._layout.topology.has_put_peers:
            self._post(DISPATCH, share, stream, structs.DispatchPost(self._comm.posting))

    def relay_dispatch(self, stream: int) -> None:
        args, share = structs.DispatchRelay(self._comm.flushes), self._share(stream, sending=False)
        self._launch(DISPATCH, "dispatch_relay", grids.dispatch_relay, 0, share, stream, args)

    def receive_dispatch(
        self,
        stream: int,
        handle: Handle,
        outputs: Sequence[torch.Tensor | None],
        signature: int,
        waits_for_readers: bool,
        records_ranges: bool,
    ) -> None:
        spec, (x, scales, ids, weights) = handle.spec, map(_address, outputs)
        args = structs.DispatchReceive(
            plan=handle.plan.data_ptr(),
            x=x,
            scales=scales,
            ids=ids,
            weights=weights,
            layout=spec.layout_code,
            rows=spec.rows[-1],
            expert_alignment=spec.alignment,
            signature=signature,
            waits_for_readers=waits_for_readers,
            records_ranges=records_ranges,
        )
        self._receive("dispatch_receive", grids.dispatch_receive, handle.tokens, stream, args)

    def receive_totals(self, stream: int, spec: OutputSpec, plan: torch.Tensor) -> None:
        args = structs.TotalsReceive(plan.data_ptr(), spec.alignment, _totals_signature(spec))
        args.overlaps = self._follows_next_send(DISPATCH)
        self._receive("dispatch_totals_receive", grids.totals_receive, 0, stream, args)

    def receive_round(self, stream: int, args: structs.RoundReceive, tokens: int) -> None:
        args.overlaps = self._follows_next_send(DISPATCH)
        self._receive("dispatch_round_receive", grids.dispatch_receive, tokens, stream, args)

    def _follows_next_send(self, kind: int) -> bool:
        """Whether a batch's receive may overlap the kernel before it; see csrc/sync/overlap.h."""
        has_step_before = self._comm.flushes or self._layout.topology.relays
        return bool(self._comm.order.outstanding[kind]) and not has_step_before

    def _receive(self, name: str, work: Sizing, tokens: int, stream: int, args: Any) -> None:
        share = self._share(stream, sending=False)
        if self._comm.flushes and not self._layout.topology.relays:
            self._flush_arrivals(DISPATCH, share, stream)
        self._launch(DISPATCH, name, work, tokens, share, stream, args)

    def await_readers(self, stream: int) -> None:
        name, share = "combine_await_readers", self._share(stream)
        self._launch(COMBINE, name, grids.one_block, 0, share, stream, NoArguments())

    def send_combine(self, stream: int, request: CombineRequest, mode: CombineMode) -> None:
        handle, layout = request.handle, self._layout
        share = min(self._share(stream), self._send_sms, request.send_sms)
        work = grids.encoded_rows if request.sums_rows or request.fp8 else grids.combine_send
        if mode.input and not layout.topology.has_put_peers:
            work = grids.one_block if request.by_token else grids.row_numbers
        posts, posting = layout.topology == DIRECT, self._comm.posting
        # Puts that are really copies take the GPU's time, so the order gains them nothing.
        puts_first = posts and posting != Posting.BY_BLOCK and not mode.input
        puts_first = puts_first and handle.tokens >= self.many_tokens
        args = structs.CombineSend(
            plan=handle.plan.data_ptr(),
            y=_address(request.y),
            mode=mode,
            pitch=self._pitch(request),
            failed=request.y is None,
            recipients=Recipients.PUT_PEERS if puts_first else Recipients.ALL_PEERS,
            keeps_own_rows=request.keeps_own_rows,
        )
        name = _COMBINE_SENDS[request.sums_rows][request.fp8]
        self._launch(COMBINE, name, work, handle.tokens, share, stream, args)
        if posts:
            self._post(COMBINE, share, stream, structs.CombinePost(args, posting))
        if puts_first:
            args.recipients = Recipients.MAPPED_PEERS
            self._launch(COMBINE, name, work, handle.tokens, share, stream, args)

    def _pitch(self, request: CombineRequest) -> int:
        return request.pitch or self._layout.shape.row_bytes

    def relay_combine(self, stream: int, handle: Handle, mode: CombineMode) -> None:
        plan, share = handle.plan.data_ptr(), self._share(stream, sending=False)
        work, args = (
            grids.node_sums if mode.by_node else grids.one_block,
            structs.CombineRelay(plan, mode),
        )
        self._launch(COMBINE, "combine_relay", work, handle.tokens, share, stream, args)
        send = structs.CombineSend(plan, 0, mode, 0, failed=False, recipients=Recipients.ALL_PEERS)
        self._post(COMBINE, share, stream, structs.CombinePost(send, self._comm.posting))

    def receive_combine(
        self, stream: int, request: CombineRequest, mode: CombineMode, out: torch.Tensor
    ) -> None:
        tokens, share = request.handle.tokens, self._share(stream, sending=False)
        args = structs.CombineReceive(
            plan=request.handle.plan.data_ptr(),
            weights=_address(request.weights),
            ids=_address(request.ids),
            out=out.data_ptr(),
            tokens=tokens,
            mode=mode,
        )
        if self._comm.flushes:
            self._flush_arrivals(COMBINE, share, stream)
        if request.keeps_own_rows:
            args.own_y, args.pitch = _address(request.y), self._pitch(request)
            args.overlaps = self._follows_next_send(COMBINE)
            name = "combine_round_receive_sums" if request.sums_rows else "combine_round_receive"
            work = grids.overlapping_sums if args.overlaps else grids.sums
        elif request.fp8:
            name, work = "combine_receive_fp8", grids.sums
        elif tokens <= self.few_tokens and share >= self.runtime.processors:
            name, work = "combine_receive_few", grids.spread_sums  # it needs the whole GPU
        else:
            name, work = "combine_receive", grids.sums
        self._launch(COMBINE, name, work, tokens, share, stream, args)

    def finish_puts(self, even_to_lost_peers: bool) -> None:
        """Enqueues a wait for this rank's puts. It is left out if one may be to a dead peer."""
        if self._layout.topology.has_put_peers:
            _finish_puts(self.launchers[COMBINE]["finish_puts"], self.runtime, even_to_lost_peers)

    def _post(self, kind: int, share: int, stream: int, args: Any) -> None:
        work = grids.copies if args.posting == Posting.BY_BLOCK else grids.posts
        self._launch(kind, _POSTS[kind], work, 0, share, stream, args)

    def _flush_arrivals(self, kind: int, share: int, stream: int) -> None:
        args = structs.FlushArrivals(kind)
        self._launch(kind, "flush_arrivals", grids.one_block, 0, share, stream, args)
