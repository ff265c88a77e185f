"""Turns each half of a call into launches: which kernels, on what grid, with what arguments."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from .._abi import structs
from .._abi.bits import SIGNATURE
from .._abi.config import kernels_of
from .._abi.constants import COMBINE, DISPATCH, KINDS, LINE_BYTES
from .._abi.layout import HeapLayout
from .._abi.regions import Region
from .._abi.structs import CombineMode, NoArguments, Rank, Routes
from . import grids
from .comm import Comm
from .grids import Sizing
from .handle import Handle
from .requests import CombineRequest, DispatchRequest

_COMBINE_SENDS = (
    ("combine_send", "combine_send_fp8"),
    ("combine_send_sums", "combine_send_sums_fp8"),
)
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
    )


def signature_of(request: DispatchRequest, handle: Handle) -> int:
    slot = 0 if handle.rows_slot is None else 1 + handle.rows_slot
    return request.spec.signature | slot << _SLOT | request.micro_batch << _OVERLAP


class Kernels:
    """One rank's kernels for one shape."""

    def __init__(
        self, comm: Comm, layout: HeapLayout, max_sms: int, expert_table: torch.Tensor | None
    ) -> None:
        program = comm.programs.program_for(layout)
        self.runtime = runtime = comm.programs.load(program)
        self.formats, self.processors = program.formats, min(runtime.processors, max_sms)
        self._comm, self._layout, self._expert_table = comm, layout, _address(expert_table)
        self._grid = functools.cache(
            lambda work, tokens, share: work(layout, tokens).grid(share, runtime.wave)
        )
        self._first_copy_block = functools.cache(functools.partial(grids.first_copy_block, layout))
        self._few_tokens = grids.few_tokens(layout)
        # One block can post all puts to a NIC, and then fences once. Copies need the bandwidth.
        self._put_work = grids.copies if comm.copies else grids.one_block
        me, names = _rank_of(comm, layout), kernels_of(layout, program.formats)
        # A set for each kind of call, since two threads may launch at once.
        self.launchers = [{n: runtime.kernel(f"ll_ep_{n}", me) for n in names} for _ in KINDS]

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

    def send_dispatch(self, stream: int, request: DispatchRequest, handle: Handle) -> None:
        layout, tokens, ids, share = self._layout, handle.tokens, request.ids, self._share(stream)
        weights, rank = _address(request.weights), self._comm.rank
        routes = Routes(ids.data_ptr(), weights, self._expert_table, tokens, ids.itemsize, rank)
        blocks, _ = self._grid(grids.dispatch_send, tokens, share)
        args = structs.DispatchSend(
            plan=handle.plan.data_ptr(),
            routes=routes,
            x=request.x.data_ptr(),
            signature=signature_of(request, handle),
            first_copy_block=self._first_copy_block(tokens, blocks),
            note=request.note,
            first_token=request.first_token,
            scales=_address(request.scales),
            global_scale=_address(request.global_scale),
        )
        if handle.rows_slot is not None:
            offsets = layout.rows_in_place(request.spec.format, handle.rows_slot)
            args.data_in_place, args.scales_in_place = offsets
        if layout.has_put_peers:
            self._launch(
                DISPATCH, "prepare_staging", grids.each_peer, tokens, share, stream, routes
            )
        self._launch(DISPATCH, "dispatch_send", grids.dispatch_send, tokens, share, stream, args)
        if layout.has_put_peers:
            put = structs.DispatchPut(layout.row_layouts[request.spec.format].token_stride)
            self._launch(DISPATCH, "dispatch_put", self._put_work, 0, share, stream, put)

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
        tokens, share = handle.tokens, self._share(stream, sending=False)
        work = grids.dispatch_receive
        self._launch(DISPATCH, "dispatch_receive", work, tokens, share, stream, args)

    def await_readers(self, stream: int) -> None:
        name, share = "combine_await_readers", self._share(stream)
        self._launch(COMBINE, name, grids.one_block, 0, share, stream, NoArguments())

    def send_combine(self, stream: int, request: CombineRequest, mode: CombineMode) -> None:
        handle, layout, share = request.handle, self._layout, self._share(stream)
        sums = request.by_token and not handle.spec.by_rank
        work = grids.encoded_rows if sums or request.fp8 else grids.combine_send
        if mode.input and not layout.has_put_peers:
            work = grids.one_block if request.by_token else grids.row_numbers
        args = structs.CombineSend(
            plan=handle.plan.data_ptr(),
            y=_address(request.y),
            mode=mode,
            pitch=request.pitch or layout.shape.row_bytes,
            failed=request.y is None,
        )
        self.drain(stream)
        name = _COMBINE_SENDS[sums][request.fp8]
        self._launch(COMBINE, name, work, handle.tokens, share, stream, args)
        if layout.has_put_peers:
            self._launch(COMBINE, "combine_put", self._put_work, 0, share, stream, args)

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
        if request.fp8:
            name, work = "combine_receive_fp8", grids.sums
        elif tokens <= self._few_tokens and share >= self.runtime.processors:
            name, work = "combine_receive_few", grids.spread_sums  # it needs the whole GPU
        else:
            name, work = "combine_receive", grids.sums
        self._launch(COMBINE, name, work, tokens, share, stream, args)

    def drain(self, stream: int) -> None:
        """Enqueues a wait for this rank's puts."""
        if self._layout.has_put_peers:
            share = self._share(stream)
            self._launch(COMBINE, "prepare_staging", grids.one_block, 0, share, stream, Routes())
