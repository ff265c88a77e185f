"""What DeepEP's buffers have in common: a heap that any shapes share, and a stream of their own."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ... import _groups
from ..._abi.shape import Shape
from ..._core.batches import Batches
from ..._core.comm import Comm
from ..._core.exchange import Exchange
from ..._core.handle import BatchHandle
from ..._core.owner import CommOwner
from ..._devices import StreamLease
from ._events import EventHandle, EventOverlap
from ._sizes import HeapSettings

T = TypeVar("T")


def require_rows(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2:
            found = getattr(tensor, "shape", type(tensor).__name__)
            raise TypeError(f"{name} is {found}; pass a tensor with a row for each token")


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(batch := getattr(value, "_batch", None), BatchHandle):
        yield from batch.tensors
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)


class SharedHeap(CommOwner):
    def _adopt(self, comm: Comm, settings: HeapSettings, ranks: _groups.Group) -> None:
        self._own(comm)
        self._settings, self._ranks = settings, ranks
        self._batches_by_shape: dict[tuple[Any, ...], Batches] = {}
        self._batches_by_key: dict[str, Batches] = {}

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

    def _batches_for(self, x: Any, topk_idx: Any, num_experts: Any) -> Batches:
        """A new shape compiles its kernels. Quantized rows come back as bfloat16."""
        is_pair = isinstance(x, tuple) and len(x) == 2
        data = x[0] if is_pair else x
        require_rows(x=data, topk_idx=topk_idx)
        self._comm.access.require()
        key = (
            num_experts,
            data.shape[1],
            topk_idx.shape[1],
            torch.bfloat16 if is_pair else x.dtype,
        )
        if (batches := self._batches_by_shape.get(key)) is None:
            shape = Shape(self._comm.world_size, *key[:3], max_tokens=1, dtype=key[3])
            layout = self._settings.layout_for_rounds(shape, self._comm.topology)
            batches = self._batches_by_shape[key] = Batches(Exchange.on_shared(self._comm, layout))
            self._batches_by_key[batches.exchange.key] = batches
        return batches

    def _batches_of(self, handle: Any, kind: type) -> Batches:
        if not isinstance(handle, kind):
            raise TypeError(f"handle is a {type(handle).__name__}; pass what dispatch returned")
        self._comm.access.require()
        if (batches := self._batches_by_key.get(handle._batch.owner)) is None:  # type: ignore[attr-defined]
            raise ValueError("handle is from another buffer; use it on the one that returned it")
        return batches

    def _enqueue(
        self, work: Callable[[], T], inputs: Any, previous_event: Any, is_async: bool
    ) -> tuple[T, EventOverlap]:
        """Runs `work` after an event. Asynchronous work goes to the buffer's own stream, and
        without an event follows all that the current one holds."""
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
