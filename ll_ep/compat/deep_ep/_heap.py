"""What DeepEP's buffers have in common: a heap that any shapes share, and a stream of their own."""

import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch

from ... import _groups
from ..._abi.shape import Shape
from ..._calls import Exchange
from ..._calls.traced import outside_graph
from ..._comm import Comm, CommOwner, connect
from ..._devices import StreamLease
from ..._errors import Explained
from ..._version import __version__
from ._events import EventHandle, EventOverlap
from ._sizes import HeapSettings
from ._variables import Variables, in_their_terms

T = TypeVar("T")


def require_rows(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2:
        found = getattr(tensor, "shape", type(tensor).__name__)
        raise TypeError(f"{name} is {found}; pass a tensor with a row for each token")


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif hasattr(value, "_tensors"):  # a handle
        yield from _tensors_in(value._tensors())
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)


class SharedHeap(CommOwner):
    _log: ClassVar[logging.Logger] = logging.getLogger("ll_ep.deep_ep")
    _interface: ClassVar[str]  # of DeepEP's two

    @functools.cached_property
    def _variables(self) -> Variables:
        return Variables.read()

    def _connect(
        self, ranks: _groups.Group, checked: Callable[[], HeapSettings], transport: str | None
    ) -> None:
        """Collective. A caller that gives no `transport` is taken to know only the variables."""
        try:
            settings = ranks.attempt(checked)
            connect(ranks, settings, lambda comm, _: self._adopt(comm, settings, ranks))
        except Explained as error:
            if transport is None and (message := in_their_terms(error)):
                error.args = (message,)
            raise
        if ranks.rank == 0:
            self._announce()

    def _announce(self) -> None:
        comm, sums = self._comm, self._sums()
        self._log.info(
            "ll_ep %s serves DeepEP %s on %d ranks: transport %s, nodes %d, route %s, "
            "heap %.0f MB%s",
            *(__version__, self._interface, comm.world_size, comm.transport, self._nodes()[0]),
            comm.route,
            comm.regions.nbytes / 1e6,
            f", {sums}" if sums else "",
        )

    def _sums(self) -> str | None:
        """How outputs are summed, unless DeepEP's arguments say so."""
        return self._variables.reduce and f"{self._variables.reduce} sums"

    def _nodes(self) -> tuple[int, int]:
        """How many there are, and the ranks in each. Those of a node map each other."""
        comm = self._comm
        size = comm.topology.node_ranks if comm.topology.relays else sum(comm.mapped)
        return math.ceil(comm.world_size / size), size

    def _adopt(self, comm: Comm, settings: HeapSettings, ranks: _groups.Group) -> None:
        self._own(comm)
        self._settings, self._ranks = settings, ranks
        self._for_batches: dict[Any, Exchange] = {}  # by their shapes, and by their keys

    def _tag(self) -> int:
        """For the dispatch that is being made. Only an engine's plug-in knows its layer."""
        return 0

    @outside_graph
    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of asynchronous calls. The CPU has none."""
        return self._side_stream

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream | None:
        if self._comm.device.type != "cuda":
            return None
        lease = StreamLease(self._comm.device)
        self._comm.kept.append(lease)  # until the heap is freed
        return lease.stream

    @outside_graph
    def destroy(self) -> None:
        """Also raises what the kernels have reported and no call has raised."""
        self._close(math.inf, sys.exception())

    def _exchange_for(self, x: Any, topk_idx: Any, num_experts: Any, packing: int = 1) -> Exchange:
        """That of a batch. A new shape compiles its kernels. Quantized rows return as bfloat16,
        with `packing` channels for each of their elements."""
        is_pair = isinstance(x, tuple) and len(x) == 2
        data = x[0] if is_pair else x
        require_rows("x", data)
        require_rows("topk_idx", topk_idx)
        sizes = (num_experts, data.shape[1] * packing, topk_idx.shape[1])
        dtype = torch.bfloat16 if is_pair else x.dtype
        if (exchange := self._for_batches.get((sizes, dtype))) is None:
            shape = Shape(self._comm.world_size, *sizes, max_tokens=1, dtype=dtype)
            layout = self._settings.layout_for_rounds(shape, self._comm.topology)
            exchange = Exchange.on_shared(self._comm, layout)
            self._for_batches[sizes, dtype] = self._for_batches[exchange.key] = exchange
        return exchange

    def _enqueue(
        self, work: Callable[[], T], inputs: Any, previous_event: Any, is_async: bool
    ) -> tuple[T, EventOverlap]:
        """Runs `work` after an event. Asynchronous work goes to the buffer's own stream, and
        without an event follows all that the current one holds."""
        self._comm.access.require()
        if previous_event is None and not is_async:
            return work(), EventOverlap()
        earlier = getattr(previous_event, "event", previous_event)
        if not isinstance(earlier, EventHandle | None):
            raise TypeError(f"previous_event is a {type(earlier).__name__}; pass one of capture()")
        side = self._side_stream if is_async else None
        current = side and torch.cuda.current_stream(side.device)
        if side and not earlier:
            side.wait_stream(current)  # type: ignore[arg-type]
        with torch.cuda.stream(side):
            if earlier:
                earlier.current_stream_wait()
            result, event = work(), EventHandle() if is_async else None
        if side and current:
            for stream, used in ((side, inputs), (current, result)):
                for tensor in _tensors_in(used):
                    tensor.record_stream(stream)
        return result, EventOverlap(event)
