"""Turns each half of a call into launches: which kernels, and on what grid."""

import functools
import zlib
from typing import Any

import torch

from .._abi import structs
from .._abi.config import symbols_of
from .._abi.constants import (
    BLOCK_SIZES,
    COMBINE,
    DISPATCH,
    KINDS,
    LINE_BYTES,
    Posting,
    Recipients,
)
from .._abi.layout import HeapLayout
from .._abi.regions import Region
from .._abi.structs import CombineMode, Rank
from .._abi.topology import DIRECT
from .._jit import Kernel, Runtime
from . import grids
from .arguments import (
    CombineArguments,
    DispatchArguments,
    Outputs,
    address,
    totals_signature,
)
from .comm import Comm
from .grids import Sizing
from .handle import Handle
from .requests import CombineRequest, DispatchRequest

_COMBINE_SENDS = (
    ("combine_send", "combine_send_fp8"),
    ("combine_send_sums", "combine_send_sums_fp8"),
)
_POSTS = ("dispatch_post", "combine_post")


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
        self._comm, self._layout, self.send_sms = comm, layout, max_send_sms
        self.expert_table = address(expert_table)
        self.dispatch_arguments = DispatchArguments(layout, comm.rank, self.expert_table)
        self.combine_arguments = CombineArguments(layout)
        self._grid = functools.cache(
            lambda work, tokens, share: work(layout, tokens).grid(share, runtime.wave)
        )
        self.first_copy_block = functools.cache(functools.partial(grids.first_copy_block, layout))
        self.few_tokens, self.many_tokens = grids.few_tokens(layout), grids.many_tokens(layout)
        me, symbols = _rank_of(comm, layout), symbols_of(layout, program.formats).items()
        # A set for each kind of call, since two threads may launch at once.
        self.launchers = [{name: runtime.kernel(s, me) for name, s in symbols} for _ in KINDS]
        if comm.has_network and not comm.programs.transport.finishes_puts_at_exit:
            launch = self.launchers[COMBINE]["finish_puts"]
            comm.finish_puts = functools.partial(_finish_puts, launch, runtime, False)

    def share(self, stream: int | None, sending: bool = True) -> int:
        """The processors that a half may occupy. Ranks that run at once divide the GPU, so that
        those who wait leave whole processors free for the kernels they are waiting for."""
        comm = self._comm
        if (
            stream is not None
            and comm.order.siblings
            and comm.order.runs_beside_siblings(stream, self.runtime.capture(stream) != 0, sending)
        ):
            return self.processors // comm.world_size
        return self.processors // comm.sharers

    def _launch(
        self, kind: int, name: str, work: Sizing, tokens: int, share: int, stream: int, args: Any
    ) -> None:
        blocks, threads = self._grid(work, tokens, share)
        alone = share >= self.runtime.processors
        self.launchers[kind][name](blocks, threads, stream, alone, args)

    def send_dispatch(self, stream: int, request: DispatchRequest, handle: Handle) -> None:
        tokens, share = handle.tokens, min(self.share(stream), self.send_sms, request.send_sms)
        blocks, _ = self._grid(grids.dispatch_send, tokens, share)
        args = self.dispatch_arguments.send(request, handle, self.first_copy_block(tokens, blocks))
        self._send("dispatch_send", grids.dispatch_send, tokens, share, stream, args)

    def send_totals(self, stream: int, whole: DispatchRequest, plan: torch.Tensor) -> None:
        share = min(self.share(stream), self.send_sms, whole.send_sms)
        args = self.dispatch_arguments.totals(whole, plan)
        at_once = min(len(whole.ids), BLOCK_SIZES[-1])
        self._send("dispatch_totals_send", grids.totals_send, at_once, share, stream, args)

    def _send(
        self, name: str, work: Sizing, tokens: int, share: int, stream: int, args: Any
    ) -> None:
        self._launch(DISPATCH, name, work, tokens, share, stream, args)
        if self._layout.topology.has_put_peers:
            self._post(DISPATCH, share, stream, structs.DispatchPost(self._comm.posting))

    def relay_dispatch(self, stream: int) -> None:
        args, share = structs.DispatchRelay(self._comm.flushes), self.share(stream, sending=False)
        self._launch(DISPATCH, "dispatch_relay", grids.dispatch_relay, 0, share, stream, args)

    def receive_dispatch(
        self,
        stream: int,
        handle: Handle,
        outputs: Outputs,
        signature: int,
        waits_for_readers: bool,
        records_ranges: bool,
    ) -> None:
        args = self.dispatch_arguments.receive(
            handle, outputs, signature, waits_for_readers, records_ranges
        )
        self._receive("dispatch_receive", grids.dispatch_receive, handle.tokens, stream, args)

    def receive_totals(self, stream: int, whole: DispatchRequest, plan: torch.Tensor) -> None:
        args = structs.TotalsReceive(plan.data_ptr(), whole.spec.alignment, totals_signature(whole))
        args.overlaps = self._follows_next_send(DISPATCH)
        self._receive("dispatch_totals_receive", grids.totals_receive, 0, stream, args)

    def receive_round(self, stream: int, args: structs.RoundReceive, tokens: int) -> None:
        args.overlaps = self._follows_next_send(DISPATCH)
        self._receive("dispatch_round_receive", grids.dispatch_receive, tokens, stream, args)

    def check_repeat(self, plans: tuple[torch.Tensor, ...], x: torch.Tensor, stream: int) -> None:
        """`plans` are those of the origin, of this dispatch's first step, and of its last."""
        nbytes = x.untyped_storage().nbytes()
        args = structs.RepeatCheck(*map(address, plans), x.data_ptr(), nbytes)  # type: ignore[call-arg]
        name, share = "dispatch_check_repeat", self.share(stream, sending=False)
        self._launch(DISPATCH, name, grids.few_blocks, 0, share, stream, args)

    def _follows_next_send(self, kind: int) -> bool:
        """Whether a batch's receive may overlap the kernel before it; see csrc/sync/overlap.h."""
        has_step_before = self._comm.flushes or self._layout.topology.relays
        return bool(self._comm.order.outstanding[kind]) and not has_step_before

    def _receive(self, name: str, work: Sizing, tokens: int, stream: int, args: Any) -> None:
        share = self.share(stream, sending=False)
        if self._comm.flushes and not self._layout.topology.relays:
            self._flush_arrivals(DISPATCH, share, stream)
        self._launch(DISPATCH, name, work, tokens, share, stream, args)

    def await_readers(self, slot: int, stream: int) -> None:
        name, share = "combine_await_readers", self.share(stream)
        self._launch(COMBINE, name, grids.one_block, 0, share, stream, structs.AwaitReaders(slot))

    def combine_work(self, request: CombineRequest, mode: CombineMode) -> Sizing:
        if mode.input and not self._layout.topology.has_put_peers:
            return grids.one_block if request.by_token else grids.row_numbers
        return grids.encoded_rows if request.sums_rows or request.fp8 else grids.combine_send

    def send_combine(
        self, stream: int, request: CombineRequest, mode: CombineMode, later: CombineRequest
    ) -> None:
        """`later` is what the receive will be given."""
        handle, layout, work = request.handle, self._layout, self.combine_work(request, mode)
        share = min(self.share(stream), self.send_sms, request.send_sms)
        posts, posting = layout.topology == DIRECT, self._comm.posting
        # Puts that are really copies take the GPU's time, so the order gains them nothing.
        puts_first = posts and posting != Posting.BY_BLOCK and not mode.input
        puts_first = puts_first and handle.tokens >= self.many_tokens
        earlier = len(self._comm.order.outstanding[COMBINE]) - 1
        args = self.combine_arguments.lone_send(request, mode, earlier, later)
        if puts_first:
            args.send.recipients = Recipients.PUT_PEERS
        name = _COMBINE_SENDS[request.sums_rows][request.fp8]
        self._launch(COMBINE, name, work, handle.tokens, share, stream, args)
        if posts:
            self._post(COMBINE, share, stream, structs.CombinePost(args.send, posting))
        if puts_first:
            args.send.recipients = Recipients.MAPPED_PEERS
            self._launch(COMBINE, name, work, handle.tokens, share, stream, args)

    def relay_combine(self, stream: int, handle: Handle, mode: CombineMode) -> None:
        plan, share = handle.plan.data_ptr(), self.share(stream, sending=False)
        work, args = (
            grids.node_sums if mode.by_node else grids.one_block,
            structs.CombineRelay(plan, mode),
        )
        self._launch(COMBINE, "combine_relay", work, handle.tokens, share, stream, args)
        send = structs.CombineSend(
            plan, 0, mode, failed=False, recipients=Recipients.ALL_PEERS, pitch=0
        )
        self._post(COMBINE, share, stream, structs.CombinePost(send, self._comm.posting))

    def spreads_sums(self, tokens: int, share: int) -> bool:
        """That needs the whole GPU."""
        return tokens <= self.few_tokens and share >= self.runtime.processors

    def receive_combine(
        self, stream: int, request: CombineRequest, mode: CombineMode, out: torch.Tensor
    ) -> None:
        tokens, share = request.handle.tokens, self.share(stream, sending=False)
        overlaps = request.keeps_own_rows and self._follows_next_send(COMBINE)
        args = self.combine_arguments.receive(request, mode, out, overlaps)
        if self._comm.flushes:
            self._flush_arrivals(COMBINE, share, stream)
        if request.keeps_own_rows:
            name = "combine_round_receive_sums" if request.sums_rows else "combine_round_receive"
            work = grids.overlapping_sums if overlaps else grids.sums
        elif request.fp8:
            name, work = "combine_receive_fp8", grids.sums
        elif self.spreads_sums(tokens, share):
            name, work = "combine_receive_few", grids.spread_sums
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
