"""One rank's kernels for one shape, and the share of the device that they may take."""

import functools
import math
import zlib
from typing import Any, NamedTuple

from .._abi import structs
from .._abi.config import symbols_of
from .._abi.constants import COMBINE, KINDS, LINE_BYTES
from .._abi.layout import HeapLayout
from .._abi.regions import Region
from .._comm import Comm
from .._jit import Kernel, Runtime
from . import grids, streaming


class Launch(NamedTuple):
    """All that a kernel needs but its stream. The device gets a copy of the arguments, so the next
    call can write its own addresses into them at once."""

    kernel: Kernel
    blocks: int
    threads: int
    starts_early: bool  # it may, before the kernel ahead of it has ended
    arguments: Any  # one of `structs`


class Kernels:
    def __init__(self, comm: Comm, layout: HeapLayout, max_sms: int, max_send_sms: int) -> None:
        program = comm.programs.program_for(layout)
        self.comm = comm
        self.layout = layout
        self.formats = program.formats
        self.runtime = runtime = comm.programs.load(program)
        self.send_sms = max_send_sms
        # The multiprocessors that a launch may occupy. Ranks that run at once divide the GPU, so
        # that those who wait leave whole ones free for the kernels that they are waiting for.
        sms = min(runtime.processors, max_sms)
        self.budget = sms // comm.sharers
        self.budget_beside_siblings = sms // comm.world_size
        # A fused kernel has the blocks of both halves, which would be more than `max_sms`.
        self.can_fuse = layout.has_whole_calls and sms >= runtime.processors
        self.few_tokens = grids.few_tokens(layout)
        # Up to this many tokens a call is small, and may be polled.
        self.small_tokens = layout.most_small_tokens() if runtime.polls else -1
        # With more, a layer's experts store their outputs at their homes. That takes one more
        # kernel, and the combine is counted.
        self.homeless_tokens: float = max(self.few_tokens, self.small_tokens)
        if sum(comm.mapped) <= 1:
            self.homeless_tokens = math.inf
        self.streamed_tokens = streaming.streamed_tokens(layout)  # for each kind
        # How long a rank waits for its node's sums, and how long if it hurries.
        self.patience_ns = (grids.long_wait_ns(layout), grids.short_wait_ns(layout))

        symbols = symbols_of(layout, program.formats).items()
        # A set for each kind of call, since two threads may launch at once.
        self.ranks = [_rank_of(comm, layout) for _ in KINDS]
        self.optional: list[structs.OptionalRound | None] = [None for _ in KINDS]  # as they have it
        self.by_name = [{name: runtime.kernel(s, me) for name, s in symbols} for me in self.ranks]
        if comm.has_network and not comm.programs.transport.finishes_puts_at_exit:
            kernel = self.by_name[COMBINE]["finish_puts"]
            comm.finish_puts = functools.partial(_finish_puts, kernel, runtime, False)

    def launch_of(
        self, kind: int, name: str, work: grids.Work, budget: int, arguments: Any
    ) -> Launch:
        blocks, threads = work.grid(budget, self.runtime.wave)
        # A kernel that starts early holds room that a rank sharing the GPU may be waiting for.
        starts_early = budget >= self.runtime.processors
        return Launch(self.by_name[kind][name], blocks, threads, starts_early, arguments)

    def finish_puts(self, even_to_lost_peers: bool) -> None:
        """Enqueues a wait for this rank's puts. It is left out if one may be to a dead peer."""
        if self.layout.topology.has_put_peers:
            _finish_puts(self.by_name[COMBINE]["finish_puts"], self.runtime, even_to_lost_peers)


def _finish_puts(kernel: Kernel, runtime: Runtime, even_to_lost_peers: bool) -> None:
    kernel(1, runtime.wave, runtime.stream(), False, structs.FinishPuts(even_to_lost_peers))


def _rank_of(comm: Comm, layout: HeapLayout) -> structs.Rank:
    regions = (layout.heap[name] for name in structs.fields_of(structs.HeapRegions))
    arrays = (layout.plan[name] for name in structs.fields_of(structs.PlanArrays))
    dispatch_third, combine_third = layout.thirds()
    return structs.Rank(
        optional=structs.OptionalRound(),
        heap=comm.memory.data_ptr(),
        peers=comm.peers.data_ptr(),
        status=comm.status.address,
        index=comm.rank,
        max_tokens=layout.shape.max_tokens,
        shape_digest=zlib.crc32(repr(layout.shape).encode()),
        entries=layout.manifest["entries"].offset,
        handover_ns=grids.long_wait_ns(layout),
        regions=structs.HeapRegions(*map(_in_lines, regions)),
        plan=structs.PlanArrays(*(array.offset for array in arrays)),
        message_manifest_bytes=layout.budget.message_manifests,
        dispatch_third=dispatch_third,
        combine_third=combine_third,
    )


def _in_lines(region: Region) -> structs.RowRegion:
    return structs.RowRegion(*(size // LINE_BYTES for size in [region.offset, *region.strides]))
