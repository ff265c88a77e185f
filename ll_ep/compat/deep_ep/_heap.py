"""What DeepEP's buffers have in common: a heap that any shapes share, and a stream of their own."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ... import _groups
from ..._abi.shape import Shape
from ..._calls import Exchange, Handle
from ..._comm import Comm, CommOwner
from ..._devices import StreamLease
from ._events import EventHandle, EventOverlap
from ._sizes import HeapSettings

T = TypeVar("T")


def require_rows(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2:
        found = getattr(tensor, "shape", type(tensor).__name__)
        raise TypeError(f"{name} is {found}; pass a tensor with a row for each token")


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(batch := getattr(value, "_batch", None), Handle):
        yield from _tensors_in((batch.plan, batch.plans, batch.sources))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)


class SharedHeap(CommOwner):
    def _adopt(self, comm: Comm, settings: HeapSettings, ranks: _groups.Group) -> None:
        self._own(comm)
        self._settings, self._ranks = settings, ranks
        self._for_batches: dict[Any, Exchange] = {}  # by their shapes, and by their keys

    # The engines' plug-ins override these three, given what DeepEP's arguments stand for.
    def _tag(self) -> int:
        """For the dispatch that is being made."""
        return 0

    def _route(self, usual: str) -> str:
        return usual

    def _reduce(self, usual: str) -> str:
        """Without relays, "node" is taken for "local"."""
        return usual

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

    def destroy(self) -> None:
        """Also raises what the kernels have reported and no call has raised."""
        self._close(math.inf, sys.exception())

    def _exchange_for(self, x: Any, topk_idx: Any, num_experts: Any) -> Exchange:
        """That of a batch. A new shape compiles its kernels. Quantized rows return as bfloat16."""
        is_pair = isinstance(x, tuple) and len(x) == 2
        data = x[0] if is_pair else x
        require_rows("x", data)
        require_rows("topk_idx", topk_idx)
        sizes = (num_experts, data.shape[1], topk_idx.shape[1])
        dtype = torch.bfloat16 if is_pair else x.dtype
        if (exchange := self._for_batches.get((sizes, dtype))) is None:
            shape = Shape(self._comm.world_size, *sizes, max_tokens=1, dtype=dtype)
            layout = self._settings.layout_for_rounds(shape, self._comm.topology)
            exchange = Exchange.on_shared(self._comm, layout)
            self._for_batches[sizes, dtype] = self._for_batches[exchange.key] = exchange
        return exchange

    def _exchange_of(self, handle: Any, kind: type) -> Exchange:
        if not isinstance(handle, kind):
            raise TypeError(f"handle is a {type(handle).__name__}; pass what dispatch returned")
        if (exchange := self._for_batches.get(handle._batch.owner)) is None:  # type: ignore[attr-defined]
            raise ValueError("handle is from another buffer; use it on the one that returned it")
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
