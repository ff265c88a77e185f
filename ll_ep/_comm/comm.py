"""A rank's hold on the heaps, and the state that all shapes which use them share."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from .._abi.constants import COMBINE, DISPATCH, EPOCH_TICKS, KINDS, Half, Path, Posting
from .._abi.regions import RegionTable
from .._abi.structs import Peer
from .._devices import lasting_copy, platform_of
from .._errors import Error
from .._groups import Group
from .._transports import Heap
from . import forks
from .access import CLOSED, Access, ProfiledAccess
from .graphs import Graphs
from .meeting import Roster
from .order import CallOrder, Sent
from .programs import Programs
from .settings import CommSettings
from .status import Reports, Status
from .streams import StreamChain
from .topology import RouteChoice
from .totals import Totals

HURRIED_SECONDS = 2.0  # for each wait, once nobody is going to read the results
_SCATTER = 0x9E3779B1  # keeps a digest of skips far from any other plus a batch's steps
_NEVER_FREED: list["Comm"] = []  # a kernel of theirs waits inside the transport
_log = logging.getLogger("ll_ep")


def _peer_table(heap: Heap, mapped: Sequence[bool]) -> torch.Tensor:
    paths = [Path.MAPPED_PATH if direct else Path.PUT_PATH for direct in mapped]
    peers: Any = map(Peer, heap.addresses, paths, heap.pes)
    return torch.frombuffer(bytearray().join(peers), dtype=torch.uint8)


class Comm:
    roster: Roster | None = None  # unless all ranks are in this process

    def __init__(
        self,
        settings: CommSettings,
        programs: Programs,
        rank: int,
        regions: RegionTable,
        heap: Heap,
        mapped: Sequence[bool],
        choice: RouteChoice,
        sharers: int = 1,  # processes among which the processors are divided
        needs_flush: bool = False,  # some rank does, for puts from a network
    ) -> None:
        self.programs, self.transport = programs, programs.transport.name
        self.rank, self.world_size = rank, settings.world_size
        self.device, self.masking, self.sharers = settings.device, settings.masking, sharers
        self.regions, self.mapped = regions, mapped
        self.route_choice, self.topology = choice, choice.topology
        addresses = [heap.addresses[peer] for peer, direct in enumerate(mapped) if not direct]
        # Puts to a peer that has an address here are really copies. The others take a network.
        copies = any(addresses) and platform_of(self.device) != "cpu"
        self.posting = Posting.BY_BLOCK if copies else Posting.BY_WAVE
        self.has_network = not all(addresses)
        # A node's ranks wait for their relays' flushes, so on that route all must agree.
        self.flushes = needs_flush and (self.has_network or self.topology.relays)
        self.finish_puts: Callable[[], None] | None = None  # enqueues a wait for them
        self.order, self.graphs = CallOrder(rank), Graphs()
        ticks = programs.transport.ticks() if self.has_network else None
        self.status = Status(self.world_size, rank, self.device, settings.timeout, ticks)
        if not settings.has_check:
            self.status.for_calls = Reports.ALL
        self._skipped_at: int | None = None  # the dispatch's epoch
        is_profiled = os.environ.get("LL_EP_NVTX") == "1" and torch.cuda.is_available()
        # Kinds that share a chain of streams need one lock for it. The CPU has no streams.
        has_one_lock = settings.orders_all_launches and self.device.type == "cuda"
        self.access = (ProfiledAccess if is_profiled else Access)(self._fork_policy(), has_one_lock)
        self.chains = [StreamChain() for _ in KINDS]
        if settings.orders_all_launches:
            self.chains[COMBINE] = self.chains[DISPATCH]
        self.totals = Totals(regions, self.world_size, self.device)
        self.peers = lasting_copy(_peer_table(heap, mapped), self.device)
        self.views: dict[object, torch.Tensor] = {}  # of the heap, which they keep alive
        self.kept: list[object] = []  # all else that kernels point to
        self._heap: Heap | None = heap
        self._exposed: torch.Tensor | None = None
        self.is_exposed = False  # so a call must `notice_zeroing`
        self._exposed_version, self._process = 0, os.getpid()
        self._wipe(generation=0)

    def _fork_policy(self) -> forks.ForkPolicy:
        if self.device.type == "cpu" and self.transport == "local":
            return forks.ForkPolicy()
        if self.transport != "shm":
            return forks.ParentOnly()
        comm = weakref.proxy(self)  # a cycle would keep the process group until a collection
        return forks.OneAtATime(lambda: comm._is_in_step())

    def _is_in_step(self) -> bool:
        """Whether the heap has as many calls outstanding as this process knows of."""
        progress = self.region("progress").tolist()
        under_way = [(sent - received) // EPOCH_TICKS for sent, received in progress]
        return under_way == list(map(len, self.order.outstanding))

    @property
    def route(self) -> Literal["direct", "relay"]:
        return "relay" if self.topology.relays else "direct"

    @property
    def heap(self) -> Heap:
        if (heap := self._heap) is None:
            raise Error(CLOSED)
        return heap

    @property
    def memory(self) -> torch.Tensor:
        """This rank's own bytes."""
        return self.heap.memory

    def region(self, name: str) -> torch.Tensor:
        """A region of 64-bit words in this rank's heap."""
        return self.regions[name].view(self.memory, torch.int64)

    def capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def synchronize(self, patience: float = math.inf) -> bool:
        """Returns whether the current stream's work has ended within so many seconds."""
        if self.device.type != "cuda":
            return True
        # Ctrl-C cannot interrupt the driver, so most of a long wait is spent here.
        stream, start = torch.cuda.current_stream(self.device), time.monotonic()
        while not stream.query():
            if (waited := time.monotonic() - start) > patience:
                return False
            time.sleep(0 if waited < 0.01 else 0.001)
        torch.cuda.synchronize(self.device)
        return True

    def set_masked(self, rank: int, masked: bool) -> None:
        """In stream order. A rank that has missed calls is masked again by the next one."""
        self.region("lost")[rank].fill_(masked)
        if masked and rank not in self.order.masked:
            _log.warning("rank %d has masked rank %d as it was told to", self.rank, rank)
        (self.order.masked.add if masked else self.order.masked.discard)(rank)

    def note_skipped_call(self) -> None:
        """For a call that has raised an earlier one's error in place of its send.

        Its caller may try again or skip ahead, and a GPU's host hears of errors at any time. So the
        ranks are still in step only if all have raised at the same place, which their next
        dispatches compare. That is kept on the device, where graphs see it too.
        """
        if self.world_size == 1 or self.capturing():
            return
        self.synchronize()
        epoch = int(self.region("progress")[DISPATCH, Half.SEND]) // EPOCH_TICKS
        skips = self.region("skips")
        if epoch != self._skipped_at or not skips:
            skips.fill_((int(skips) + epoch + 1) * _SCATTER % 2**32)
            self._skipped_at = epoch
            self.synchronize()

    def serve_peers(self, before: float = math.inf) -> None:
        """Takes the steps of earlier calls that peers wait for: a batch's rounds, and relaying.

        A rank does this before it waits itself. So all take those steps in the order of sending,
        in whichever order they wait. What another thread has sent and not dropped is left to it.
        """
        for sent in self.order.unserved():
            is_ours = sent.thread == threading.get_ident() or sent.is_dropped
            if sent.number < before and is_ours and bool(sent.capture) == self.capturing():
                self.access.run_if_free(sent.kind, self._serve, sent)

    def serve_dropped(self) -> None:
        """No wait() will come for them."""
        if dropped := [sent.number for sent in self.order.unserved() if sent.is_dropped]:
            self.serve_peers(before=max(dropped) + 1)

    def _serve(self, sent: Sent) -> None:
        try:
            sent.serve()
        except BaseException:
            self.status.interrupt(KINDS[sent.kind])
            raise

    def unmask_all(self) -> None:
        self.region("lost").zero_()
        self.order.masked.clear()

    @torch.inference_mode(False)  # where writes to it would go unnoticed
    def exposed_memory(self) -> torch.Tensor:
        """The heap, for a caller that starts afresh by zeroing it."""
        if self._exposed is None:
            # Unlike a view, this counts only the caller's writes as versions of its own.
            memory = self.memory
            self._exposed = memory.new_empty(0)
            self._exposed.set_(
                memory.untyped_storage(), memory.storage_offset(), memory.shape, (1,)
            )
            self._exposed_version, self.is_exposed = self._exposed._version, True
        return self._exposed

    def notice_zeroing(self) -> None:
        """Zeros in the heap are the kernels' initial state. The host's has to follow."""
        if self._exposed is not None and self._exposed._version != self._exposed_version:
            self._exposed_version = self._exposed._version
            self.order.restart()
            self.status.clear()

    def _wipe(self, generation: int) -> None:
        self.memory[: self.regions.fixed_bytes].zero_()
        self.region("generation").fill_(generation)
        self._generation = generation
        self.synchronize()
        self.status.clear()

    def reset(self, group: Group, heap: Heap | None = None) -> None:
        """Collective: returns to the initial state. This rank's puts must have been drained.

        `heap` is the same with other peers. Graphs hold only the address of their table.
        """
        self.status.log_uncollected()
        self.status.interrupt("reset")  # until it has ended
        self.status.hurry(0)
        group.attempt(self.synchronize)
        self.status.log_late_reports()
        if heap:
            self.peers.copy_(_peer_table(heap, self.mapped))
            self._heap = heap
        generation = max(group.all_gather(max(self.order.resets, self._generation))) + 1
        self.order.restart()
        group.attempt(lambda: self._wipe(generation))
        _log.info("rank %d is reset", self.rank)

    def close(self, patience: float, raises: bool = False) -> None:
        """Lets enqueued kernels end, each wait getting at most `patience` seconds, and frees.

        The errors that nobody has collected are logged, or with `raises` the first is raised.
        """
        is_busy = self.access.busy
        self.status.hurry(min(patience, HURRIED_SECONDS) if is_busy else patience)
        try:
            is_orderly = patience == math.inf and not (is_busy or self.status.has_failed)
            if is_orderly and os.getpid() == self._process:
                self.serve_peers()
        finally:
            self.access.close(lambda: self._release(min(patience, self.status.timeout)))
        if raises and not is_busy:
            self.status.raise_uncollected()
        else:
            self.status.log_uncollected()

    def abandon(self) -> None:
        """Closes a buffer that was dropped, or is still open at exit."""
        # Synchronising would ruin a graph capture.
        if os.getpid() == self._process and not self.capturing():
            self.close(HURRIED_SECONDS)

    def _release(self, patience: float) -> None:
        self.order.close_homes()
        if os.getpid() != self._process and self.device.type == "cuda":
            return  # the parent owns all of it
        is_idle = True
        try:
            self.synchronize()
            is_idle = self._puts_arrive(patience)
        except KeyboardInterrupt:
            self.status.hurry(0)
            self.synchronize()
            raise
        finally:
            if is_idle:
                self.graphs.when_gone(self._free)

    def _puts_arrive(self, patience: float) -> bool:
        """A NIC may still be reading this rank's last call, for which a slower peer waits."""
        if self.finish_puts is None:
            return True
        self.finish_puts()
        if arrived := self.synchronize(patience):
            return arrived
        _log.warning("rank %d keeps its heap, as a peer does not take its puts", self.rank)
        _NEVER_FREED.append(self)
        return False

    def _free(self) -> None:
        self._heap = self._exposed = self.finish_puts = None
        if self.roster:
            self.roster.own.close()
        self.kept.clear()
        self.views.clear()
        self.order.restart()  # lets go of the results of outstanding calls
        self.programs.release()
        _log.debug("rank %d has freed its heap", self.rank)
