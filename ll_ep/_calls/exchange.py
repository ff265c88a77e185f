"""All that the calls of one shape share."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .._abi.constants import COMBINE, DISPATCH, MAX_BLOCKS
from .._abi.layout import HeapLayout
from .._comm import Comm
from .._comm.expert_map import ExpertMap, identity_like
from .._devices import allocator_on, lasting_copy
from .._errors import Error
from .._groups import Group
from .._version import __version__
from .call import make_room
from .in_place import InPlace
from .kernels import Kernels

_NUMBERS = itertools.count()


class Exchange:
    @torch.inference_mode(False)
    def __init__(
        self,
        comm: Comm,
        layout: HeapLayout,
        max_sms: int = MAX_BLOCKS,
        max_send_sms: int = MAX_BLOCKS,
        expert_table: torch.Tensor | None = None,
    ) -> None:
        self.comm = comm
        self.layout = layout
        self.shape = shape = layout.shape
        self.device = device = comm.device
        self.experts = shape.experts_of(comm.rank)
        # The sizes of results follow from the key, as torch.compile's cache on disk assumes.
        sizes = (len(self.experts), layout.plan.nbytes)  # a plan's depends on the route
        self.key = f"{next(_NUMBERS)} {__version__} {shape} {sizes}"
        self.kernels = Kernels(comm, layout, max_sms, max_send_sms)
        self.runtime = self.kernels.runtime
        self.in_place = InPlace(self.kernels)
        self.prepared: dict[Any, Any] = {}  # dispatches and combines, by their options
        self._for_weights: Exchange | None = None

        self.load_places = comm.totals.places_for(self.experts)

        self.expert_map = self.expert_table = None
        self.identity_table = None  # for ids that have been mapped
        if expert_table is not None:
            self.expert_map = ExpertMap(self.key, expert_table, device, comm.graphs)
            self.expert_table = self.expert_map._table
            self.identity_table = lasting_copy(identity_like(expert_table), device)
            comm.kept.append(self.identity_table)
            comm.status.valid_ids = "that expert_map has"

        # What tensors are checked against. DeepEP's combine reads the ids again, as int64.
        self.dtypes = (shape.dtype,)
        self.id_dtypes = (torch.int64,) if layout.is_deep_ep else (torch.int64, torch.int32)

        self.allocate = allocator_on(device)

    @classmethod
    def on_shared(cls, comm: Comm, layout: HeapLayout) -> "Exchange":
        """One more shape for a heap that is in use."""
        is_loaded = comm.programs.has(comm.programs.program_for(layout))
        # A SHMEM library synchronises as it takes kernels on.
        if comm.topology.has_put_peers and comm.capturing() and not is_loaded:
            raise Error("over puts, dispatch each shape once before capturing it in a graph")
        return comm.access.run(DISPATCH, lambda layout: cls(comm, layout), layout)

    def new_rows(self, count: int) -> torch.Tensor:
        hidden = self.shape.hidden
        return self.allocate((count, hidden), (hidden, 1), self.shape.dtype)

    def new_bytes(self, count: int) -> torch.Tensor:
        return self.allocate((count,), (1,), torch.uint8)

    def for_weights(self) -> "Exchange":
        """The one whose rows have a float32 for each choice."""
        if self._for_weights is None:
            self._for_weights = Exchange.on_shared(self.comm, self.layout.for_weights())
        return self._for_weights

    def drain(self) -> None:
        """Enqueues the receives that nobody has claimed, and a wait for this rank's puts."""
        self.comm.notice_zeroing()
        for kind in (DISPATCH, COMBINE):
            self.comm.access.run(kind, lambda kind: make_room(self.comm, kind, 0), kind)
        self.comm.access.run(COMBINE, self.kernels.finish_puts, False)

    def reset(self, group: Group, restart: Callable[[Comm, Group], None] = Comm.reset) -> None:
        """Collective: returns to the initial state."""

        def alone(group: Group) -> None:
            self.kernels.finish_puts(even_to_lost_peers=True)
            restart(self.comm, group)

        run = self.comm.access.run
        run(DISPATCH, lambda group: run(COMBINE, alone, group), group)
