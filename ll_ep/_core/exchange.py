"""Dispatch and combine for one shape, which every interface goes through, or its shortcuts.

Whatever can be refused or can fail, allocating the result included, comes before the send. So an
error leaves no call half made.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import torch

from .._abi.constants import COMBINE, DISPATCH, MAX_BLOCKS
from .._abi.formats import FP8, Format
from .._abi.layout import HeapLayout
from .._abi.outputs import OutputSpec, plan_allocator
from .._abi.structs import CombineMode
from .._devices import lasting_copy
from .._errors import Error
from .._expert_map import identity_like
from .._groups import Group
from .._results import Pending, Received
from .._tensors import is_aligned
from .._version import __version__
from . import nvtx
from .arguments import Outputs, combine_mode, signature_of
from .comm import Comm
from .halves import Halves
from .handle import Handle
from .in_place import InPlace
from .kernels import Kernels
from .order import Call, Receive
from .requests import AT_ONCE, CombineRequest, DispatchRequest, Schedule
from .shortcuts import Shortcuts
from .whole_calls import WholeCalls

T = TypeVar("T")
_NUMBERS = itertools.count()


class Exchange:
    @torch.inference_mode(False)
    def __init__(
        self,
        comm: Comm,
        layout: HeapLayout,
        max_sms: int = MAX_BLOCKS,
        expert_table: torch.Tensor | None = None,
        max_send_sms: int = MAX_BLOCKS,
    ) -> None:
        self.comm, self.layout, self.shape, self.device = comm, layout, layout.shape, comm.device
        self.experts = self.shape.experts_of(comm.rank)
        # The sizes of results follow from the key, as torch.compile's cache on disk assumes.
        self.key = f"{next(_NUMBERS)} {__version__} {self.shape} {len(self.experts)}"
        self.expert_table = self.identity_table = None  # the second is for ids that are mapped
        if expert_table is not None:
            self.expert_table = lasting_copy(expert_table, self.device)
            self.identity_table = lasting_copy(identity_like(expert_table), self.device)
            comm.kept += [self.expert_table, self.identity_table]
            comm.status.valid_ids = "that expert_map has"
        self.kernels = Kernels(comm, layout, max_sms, max_send_sms, self.expert_table)
        self.runtime = self.kernels.runtime
        self.halves = Halves(comm, self.runtime)
        self.in_place = InPlace(comm, layout, self.kernels, self.halves)
        self.spec = cache(partial(OutputSpec, layout, self.device, len(self.experts)))
        self.new_rows = torch.empty(0, dtype=self.shape.dtype, device=self.device).new_empty
        self.new_bytes = torch.empty(0, dtype=torch.uint8, device=self.device).new_empty
        self._new_plan = plan_allocator(layout, self.device)
        self.whole = WholeCalls(self.kernels, layout, comm.rank)
        self.shortcuts = Shortcuts(comm, layout, self.runtime, self.whole, self.key)
        nvtx.add_ranges(self, "dispatch", "combine", "combine_input", "wait")

    @classmethod
    def on_shared(cls, comm: Comm, layout: HeapLayout) -> "Exchange":
        """One more shape for a heap that is in use."""
        is_loaded = comm.programs.has(comm.programs.program_for(layout))
        # A SHMEM library synchronises as it takes kernels on.
        if comm.topology.has_put_peers and comm.capturing() and not is_loaded:
            raise Error("over puts, dispatch each shape once before capturing it in a graph")
        return comm.access.run(DISPATCH, cls, comm, layout)

    def dispatch(self, request: DispatchRequest, schedule: Schedule = AT_ONCE) -> Call[Received]:
        return self.comm.access.run(DISPATCH, self._dispatch, request, schedule)

    def repeat(self, request: DispatchRequest, origin: Handle) -> Received:
        """A synchronous dispatch whose result is row for row like that of `origin`, or NaN."""
        request.origin, request.expert_table = origin.plan, self.identity_table
        request.may_stay_in_place = False

        def checked() -> Received:
            recv = self._dispatch(request, AT_ONCE).result
            self.check_repeat((origin.plan, recv._handle.plan, recv._handle.plan), recv.x)
            return recv

        return self.comm.access.run(DISPATCH, checked)

    def combine(self, request: CombineRequest, schedule: Schedule = AT_ONCE) -> Call[torch.Tensor]:
        return self.comm.access.run(COMBINE, self.start_combine, request, schedule)

    def combine_input(self, handle: Handle) -> torch.Tensor:
        """The room in the heap for the outputs of a dispatch's experts."""
        return self.comm.access.run(COMBINE, self.in_place.combine_input, handle)

    def wait(self, call: Call[T], on_its_stream: bool = False) -> T:
        """Launches the receive of a deferred call, unless that has happened."""
        self.comm.access.run(call.kind, self.halves.wait, call, on_its_stream)
        return call.result

    def pending(self, call: Call[T]) -> Pending[T]:
        """While this lives, nothing but its `wait()` receives the call."""
        pending = Pending(partial(self.wait, call))
        call.claim = weakref.ref(pending)
        return pending

    def drain(self) -> None:
        """Enqueues the receives that nobody has claimed, and a wait for this rank's puts."""
        self.comm.notice_zeroing()
        for kind in (DISPATCH, COMBINE):
            self.comm.access.run(kind, self.halves.finish_run, kind)
            self.comm.access.run(kind, self.halves.receive_unclaimed, kind, 0)
        self.comm.access.run(COMBINE, self.kernels.finish_puts, False)

    def reset(self, group: Group) -> None:
        """Collective: returns to the initial state."""

        def alone() -> None:
            self.kernels.finish_puts(even_to_lost_peers=True)
            self.comm.reset(group)

        self.comm.access.run(DISPATCH, self.comm.access.run, COMBINE, alone)

    def _dispatch(self, request: DispatchRequest, schedule: Schedule) -> Call[Received]:
        self.require_compiled(request.spec.format)
        self.halves.admit(DISPATCH, schedule)
        spec, home, scaled = request.spec, self.runtime.stream(), request.global_scale is not None
        handle = Handle(self.key, spec, request.x.shape[0], self._new_plan(), home, scaled)
        outputs = self._outputs(request, handle)
        launch = self._dispatch_whole if self.whole.takes(schedule) else self._dispatch_in_halves
        return launch(request, handle, outputs, schedule)

    def _dispatch_whole(
        self, request: DispatchRequest, handle: Handle, outputs: Outputs, schedule: Schedule
    ) -> Call[Received]:
        home = handle.stream
        stream = home if schedule.stream is None else schedule.stream
        if stream != home:
            self.runtime.keep([handle.plan, *request.tensors, *outputs], stream)
        waits = self.in_place.waits_for_readers(handle, stream)
        both = partial(self.whole.dispatch, request, handle, outputs, waits)
        self.halves.run_whole(DISPATCH, both, home, stream)
        return Call(DISPATCH, handle, Received(handle, outputs), None)

    def _dispatch_in_halves(
        self, request: DispatchRequest, handle: Handle, outputs: Outputs, schedule: Schedule
    ) -> Call[Received]:
        spec, home, is_callers = request.spec, handle.stream, request.out is not None
        signature, records_ranges = signature_of(request, handle.rows_slot), request.records_ranges

        def receive(stream: int, wanted: bool) -> None:
            # A caller that has dropped the call may be using its `out` for something else.
            targets = [new() for new in spec.allocators] if is_callers and not wanted else outputs
            if stream != home:
                self.runtime.keep([handle.plan, *targets], stream)
            waits = self.in_place.waits_for_readers(handle, stream)
            self.kernels.receive_dispatch(stream, handle, targets, signature, waits, records_ranges)

        def send(stream: int) -> None:
            if stream != home:
                self.runtime.keep([handle.plan, *request.tensors], stream)
            self.kernels.send_dispatch(stream, request, handle)

        call = Call(DISPATCH, handle, Received(handle, outputs), receive)
        return self._start_dispatch(call, send, home, schedule)

    def start_dispatch(
        self, handle: Handle, send: Callable[[int], None], receive: Receive, schedule: Schedule
    ) -> Call[None]:
        """One step of a batch, for a caller that has its turn already."""
        self.halves.admit(DISPATCH, schedule)
        call = Call(DISPATCH, handle, None, receive)
        return self._start_dispatch(call, send, self.runtime.stream(), schedule)

    def _start_dispatch(
        self, call: Call[T], send: Callable[[int], None], home: int, schedule: Schedule
    ) -> Call[T]:
        if self.layout.topology.relays:
            call.relay = partial(self.halves.launch, DISPATCH, self.kernels.relay_dispatch)
        self.halves.start(call, send, home, schedule)
        return call

    def _outputs(self, request: DispatchRequest, handle: Handle) -> list[torch.Tensor | None]:
        """The data, the scales, the ids and the weights of a dispatch's result."""
        spec, (data, scales, ids, weights) = request.spec, request.spec.allocators
        if request.out is not None:
            return [*request.out, ids(), weights()]
        if not (spec.by_rank and request.may_stay_in_place and "rank" in self.layout.in_place):
            return [data(), scales(), ids(), weights()]
        routes = (ids(), weights())  # first, since a slot that has been taken stays so
        return [*self.in_place.rows(handle), *routes]

    def start_combine(self, request: CombineRequest, schedule: Schedule) -> Call[torch.Tensor]:
        """For a caller that has its turn already."""
        handle, out = request.handle, request.out
        if request.fp8:
            self.require_compiled(FP8)
        self.in_place.require_unspent(handle)
        self.halves.admit(COMBINE, schedule)
        home, size = self.runtime.stream(), (handle.tokens, self.shape.hidden)
        sums = out if out is not None and is_aligned(out) else self.new_rows(size)
        read = self.in_place.input_to_read(request)
        by_rank, payload = handle.spec.by_rank, request.payload
        mode = combine_mode(request.by_token, by_rank, request.fp8, read, request.by_node, payload)
        if not (
            self.whole.takes_combine(request, schedule) and self.whole.can_write(request, sums)
        ):
            return self._combine_in_halves(request, mode, sums, home, schedule)
        stream = home if schedule.stream is None else schedule.stream
        if stream != handle.stream or stream != home:
            self.runtime.keep([handle.plan, request.y, request.weights, request.ids, sums], stream)
        handle.spent = handle.in_place
        both = partial(self.whole.combine, request, mode, sums)
        self.halves.run_whole(COMBINE, both, home, stream)
        if handle.spent:
            self.in_place.take_back(handle)
            self.in_place.release(handle)
        return Call(COMBINE, handle, sums, None)

    def _combine_in_halves(
        self,
        request: CombineRequest,
        mode: CombineMode,
        sums: torch.Tensor,
        home: int,
        schedule: Schedule,
    ) -> Call[torch.Tensor]:
        handle, out, releases = request.handle, request.out, request.handle.in_place
        lets_go = schedule.deferred and not request.keeps_own_rows
        later = replace(request, y=None) if lets_go else request
        if schedule.copies_inputs and request.weights is not None:  # which the send fills
            later.weights = torch.empty_like(request.weights)
            later.ids = None if request.ids is None else torch.empty_like(request.ids)

        def receive(stream: int, wanted: bool) -> None:
            target = sums if wanted or sums is not out else torch.empty_like(sums)
            if stream != home:
                self.runtime.keep([handle.plan, later.weights, later.ids, target, out], stream)
            self.kernels.receive_combine(stream, later, mode, target)
            if releases:
                self.in_place.release(handle)
            if wanted and out is not None and out is not sums:
                out.copy_(sums)

        def send(stream: int) -> None:
            if stream != handle.stream or stream != home:
                choices = (request.weights, request.ids, later.weights, later.ids)
                self.runtime.keep([handle.plan, request.y, *choices], stream)
            handle.spent = releases
            self.kernels.send_combine(stream, request, mode, later)

        call = Call(COMBINE, handle, sums if out is None else out, receive)
        if self.layout.topology.relays:
            relay = partial(self.kernels.relay_combine, handle=handle, mode=mode)
            call.relay = partial(self.halves.launch, COMBINE, relay)
        self.halves.start(call, send, home, schedule)
        if releases:
            self.in_place.take_back(handle)
        return call

    def check_repeat(self, plans: tuple[torch.Tensor, ...], x: torch.Tensor) -> None:
        """After a dispatch with an origin, in its turn. `plans` are `Kernels.check_repeat`'s."""
        check = partial(self.kernels.check_repeat, plans, x)
        self.halves.launch(DISPATCH, check, self.runtime.stream())

    def require_compiled(self, format_: Format) -> None:
        if format_ not in self.kernels.formats:
            raise ValueError(
                f"quant={format_.name!r} was not compiled; add it to LL_EP_FORMATS, or unset that"
            )
