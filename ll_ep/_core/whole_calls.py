"""Launches a synchronous call as one kernel, which runs both halves at once."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._abi import structs
from .._abi.constants import COMBINE, DISPATCH, MAX_BLOCKS, Listing, Payload
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec
from .._abi.structs import CombineMode
from .._tensors import overlap
from . import grids
from .arguments import CombineArguments, DispatchArguments, Outputs, combine_mode
from .handle import Handle
from .kernels import Kernels
from .requests import CombineRequest, DispatchRequest, Schedule

Launch = Callable[[int], None]  # given a stream


class WholeCalls:
    def __init__(self, kernels: Kernels, layout: HeapLayout, rank: int) -> None:
        self._kernels, self._layout, self._rank = kernels, layout, rank
        # One kernel has the blocks of both halves, which would be more than `max_sms`.
        is_unlimited = kernels.processors >= kernels.runtime.processors
        self.is_possible = layout.has_whole_calls and is_unlimited
        self.grid = functools.cache(
            functools.partial(grids.whole_call, layout, kernels.runtime.wave)
        )

    def takes(self, schedule: Schedule) -> bool:
        return self.is_possible and not (schedule.deferred or schedule.observer)

    def takes_combine(self, request: CombineRequest, schedule: Schedule) -> bool:
        """A receive would have to wait for sums or FP8 of this rank's own outputs. On an H100 that
        saves under 1 us with few tokens, and costs up to 3 with many."""
        is_plain = not (request.y is None or request.fp8 or request.sums_rows)
        return is_plain and self.takes(schedule)

    def can_write(self, request: CombineRequest, sums: torch.Tensor) -> bool:
        """The receive reads this rank's own outputs as they are in y, while y is being sent."""
        out = request.out
        return out is None or (out is sums and not (request.pitch or overlap(out, request.y)))

    def dispatch(
        self, request: DispatchRequest, handle: Handle, outputs: Outputs, waits: bool, stream: int
    ) -> None:
        args = self._kernels.dispatch_arguments
        name = "dispatch_whole_by_rank" if request.spec.by_rank else "dispatch_whole"
        launch = self._dispatch_launch(name, args.whole, handle.tokens, stream)
        send = args.send(request, handle, args.whole.send.first_copy_block)
        args.receive(handle, outputs, send.signature, waits, request.records_ranges)
        launch(stream)

    def combine(
        self, request: CombineRequest, mode: CombineMode, out: torch.Tensor, stream: int
    ) -> None:
        args, request.keeps_own_rows = self._kernels.combine_arguments, True
        args.send(request, mode, outstanding=0)
        args.receive(request, mode, out, overlaps=False)
        work = self._kernels.combine_work(request, mode)
        tokens = request.handle.tokens
        self._combine_launch(args.whole, work, tokens, stream, request.send_sms)(stream)

    def prepare_dispatch(
        self, spec: OutputSpec, tokens: int, id_bytes: int, records_ranges: bool, purpose: int
    ) -> tuple[Launch, Any, Any, Any]:
        """For a shortcut: the launch, and those parts of its arguments that lack addresses."""
        args = DispatchArguments(self._layout, self._rank, self._kernels.expert_table)
        args.prepare(spec, tokens, id_bytes, records_ranges, purpose)
        launch = self._dispatch_launch("dispatch_whole", args.whole, tokens, None)
        return launch, args.whole.send, args.whole.send.routes, args.whole.receive

    def prepare_combine(self, tokens: int) -> tuple[Launch, Any, Any]:
        args = CombineArguments(self._layout)
        args.prepare(
            combine_mode(Listing.BY_ENTRY, False, False, 0, False, Payload.OUTPUTS), tokens
        )
        launch = self._combine_launch(args.whole, grids.combine_send, tokens, None)
        return launch, args.whole.send, args.whole.receive

    def _dispatch_launch(
        self, name: str, args: structs.WholeDispatch, tokens: int, stream: int | None
    ) -> Launch:
        share = self._kernels.share(stream, sending=False)
        launch = self._launch(DISPATCH, name, grids.WHOLE_DISPATCH, tokens, share, MAX_BLOCKS, args)
        args.send.first_copy_block = self._kernels.first_copy_block(tokens, args.send_blocks)
        return launch

    def _combine_launch(
        self,
        args: structs.WholeCombine,
        send: grids.Sizing,
        tokens: int,
        stream: int | None,
        send_sms: int = MAX_BLOCKS,
    ) -> Launch:
        share = self._kernels.share(stream, sending=False)
        name, receive = "combine_whole", grids.sums
        if self._kernels.spreads_sums(tokens, share):
            name, receive = "combine_whole_few", grids.spread_sums
        halves = (send, receive, grids.BESIDE_EACH_OTHER)
        return self._launch(COMBINE, name, halves, tokens, share, send_sms, args)

    def _launch(
        self,
        kind: int,
        name: str,
        halves: grids.Halves,
        tokens: int,
        share: int,
        send_sms: int,
        args: Any,
    ) -> Launch:
        send_sms = min(send_sms, self._kernels.send_sms)
        args.send_blocks, blocks, threads = self.grid(halves, tokens, share, send_sms)
        launchers = self._kernels.launchers[kind]
        # After a kernel that does not let it start early, asking for that costs 0.6 us on an H100.
        return lambda stream: launchers[name](blocks, threads, stream, False, args)
