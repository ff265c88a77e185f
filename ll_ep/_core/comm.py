"""A rank's hold on the heaps, and the state that all shapes which use them share."""

import os
import struct
import time
from collections.abc import Sequence

import torch

from .. import _jit
from .._abi.layout import HeapLayout
from .._abi.regions import RegionTable
from .._errors import Error
from .._groups import Group
from .._jit import Program, Runtime
from .._settings import CommSettings
from .._transports import Heap, Transport
from .order import CallOrder
from .status import Status

HURRIED_SECONDS = 2.0  # for each wait, once nobody is going to read the results
_PEER = struct.Struct("Qii")


class Programs:
    """The loaded kernels of the links in one process. They are unloaded with the last link."""

    def __init__(self, transport: Transport, comms: int) -> None:
        self.transport, self._comms = transport, comms
        self._loaded: dict[tuple[str, ...], tuple[Runtime, bool]] = {}

    def load(self, layout: HeapLayout) -> Runtime:
        key = tuple(layout.declarations())
        if key not in self._loaded:
            runtime = _jit.load(Program(layout, self.transport.puts), self.transport.device)
            if layout.has_put_peers:
                self.transport.attach(runtime)
            self._loaded[key] = runtime, layout.has_put_peers
        return self._loaded[key][0]

    def release(self) -> None:
        self._comms -= 1
        while self._loaded and not self._comms:
            runtime, attached = self._loaded.popitem()[1]
            if attached:
                self.transport.detach(runtime)
            runtime.unload()


class Comm:
    def __init__(
        self,
        settings: CommSettings,
        programs: Programs,
        rank: int,
        regions: RegionTable,
        heap: Heap,
        mapped: Sequence[bool],
        has_put_peers: bool,  # some pair of ranks uses puts
        sharers: int = 1,  # processes among which the processors are divided
    ) -> None:
        self.programs, self.transport, self.rank = programs, programs.transport.name, rank
        self.device, self.masking = settings.device, settings.masking
        self.regions, self.mapped, self.has_put_peers, self.sharers = (
            regions,
            mapped,
            has_put_peers,
            sharers,
        )
        self.memory, self._peer_memories = heap.memory, heap.keep_alive
        self.views: dict[object, torch.Tensor] = {}  # of the heap, which they keep alive
        # Puts to a peer that has an address here are really copies.
        self.copies = any(heap.addresses[peer] for peer, direct in enumerate(mapped) if not direct)
        self.order = CallOrder(rank)
        self.status = Status(settings.world_size, rank, self.device, settings.timeout)
        table = b"".join(map(_PEER.pack, heap.addresses, heap.pes, mapped))
        self._peers = torch.frombuffer(bytearray(table), dtype=torch.uint8).to(self.device)
        # As csrc's Rank takes them.
        self.me = (self.memory.data_ptr(), self._peers.data_ptr(), self.status.address, rank)
        self.open, self._process = True, os.getpid()
        self._wipe()

    def require_open(self) -> None:
        if not self.open:
            raise Error("this buffer is closed; make a new one")

    def region(self, name: str) -> torch.Tensor:
        """A region of 64-bit words in this rank's heap."""
        return self.regions[name].view(self.memory, torch.int64)

    def capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        if self.device.type != "cuda":
            return
        # Ctrl-C cannot interrupt the driver, so most of a long wait is spent here.
        stream, start = torch.cuda.current_stream(self.device), time.monotonic()
        while not stream.query():
            time.sleep(0 if time.monotonic() - start < 0.01 else 0.001)
        torch.cuda.synchronize(self.device)

    def _wipe(self) -> None:
        self.memory[: self.regions["manifests"].offset].zero_()
        self.synchronize()
        self.status.clear()

    def reset(self, group: Group) -> None:
        """Collective: returns to the initial state. `Endpoint.drain` must come first."""
        self.status.limit_waits(0)
        group.attempt(self.synchronize)
        group.attempt(self._wipe)
        self.order.restart()

    def close(self, patience: float) -> None:
        """Lets enqueued kernels end, each wait getting at most `patience` seconds, and frees."""
        self.open = False
        self.status.limit_waits(patience)
        try:
            self.synchronize()
        except KeyboardInterrupt:
            self.status.limit_waits(0)
            self.synchronize()
            raise
        finally:
            del self.memory, self._peer_memories
            self.views.clear()
            self.programs.release()

    def abandon(self) -> None:
        """Closes a buffer that was dropped, or is still open at exit."""
        # A forked child owns none of it, and synchronising would ruin a graph capture.
        if os.getpid() == self._process and not self.capturing():
            self.close(HURRIED_SECONDS)
