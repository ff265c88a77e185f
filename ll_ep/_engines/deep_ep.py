"""The `deep_ep` that an engine imports: the shim, with buffers that obey ll_ep's variables."""

import functools
import logging
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from .._abi.topology import ALL_MAPPED, relayed
from .._calls import Exchange
from .._comm import Reports
from .._errors import Explained
from .._version import __version__ as _our_version
from ..compat import deep_ep as shim
from ..compat.deep_ep._alias import import_as_deep_ep
from ..compat.deep_ep._heap import SharedHeap
from ..compat.deep_ep._sizes import size_hint
from ..compat.deep_ep._translation import Translation
from . import advice
from .calls import AT_ONCE, TAG, SummingTranslation
from .engine import Engine
from .variables import Variables

_USUAL_NODE = 8  # ranks


def __getattr__(name: str) -> Any:
    return getattr(shim, name)


def serve(engine: Engine) -> None:
    _EngineHeap.engine, _EngineHeap.variables = engine, Variables.read()
    # SGLang would show each rank's own account of its heap.
    if not (log := logging.getLogger("ll_ep")).level:
        log.setLevel(logging.WARNING)
    import_as_deep_ep(sys.modules[__name__])


def _advising(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def advised(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Explained as error:
            advice.advise(error, _EngineHeap.engine)
            raise

    return advised


def _without_hook(call: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the call synchronous if the engine is going to run its hook at once."""

    @functools.wraps(call)
    def made(*args: Any, **kwargs: Any) -> Any:
        if not (AT_ONCE.get() and kwargs.get("return_recv_hook")):
            return call(*args, **kwargs)
        *results, _ = call(*args, **kwargs | {"return_recv_hook": False})
        return *results, lambda: None

    return made


@_advising
def raise_reported() -> None:
    """A graph's replay makes no call that could raise, so the plug-ins ask before each step."""
    for buffer in _EngineHeap.alive:
        buffer._comm.status.raise_reported(Reports.SHARED)


class _EngineHeap(SharedHeap):
    engine: ClassVar[Engine]
    variables: ClassVar[Variables]
    alive: ClassVar[weakref.WeakSet["_EngineHeap"]] = weakref.WeakSet()

    def _tag(self) -> int:
        return TAG.get()

    def _route(self, usual: str) -> str:
        return self.variables.route or usual

    def _reduce(self, usual: str) -> str:
        return self.variables.reduce or usual

    def _announce(self, mode: str) -> None:
        self.alive.add(self)
        comm, reduce = self._comm, self.variables.reduce
        if comm.rank == 0:
            logging.getLogger(f"{self.engine.package}.ll_ep").info(
                "ll_ep %s serves %s on %d ranks: transport %s, nodes %d, route %s, heap %.0f MB%s",
                *(_our_version, mode, comm.world_size, comm.transport),
                math.ceil(comm.world_size / sum(comm.mapped)),
                "relay" if comm.topology.relays else "direct",
                comm.regions.nbytes / 1e6,
                f", {reduce} sums" if reduce else "",
            )

    def destroy(self) -> None:
        self.alive.discard(self)
        super().destroy()


class Buffer(_EngineHeap, shim.Buffer):
    @_advising
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(transport=self.variables.transport, timeout=self.variables.timeout)
        super().__init__(*args, **kwargs)
        self._announce("DeepEP V1")

    def _translate(self, exchange: Exchange) -> Translation:
        reduce = self._reduce("exact")
        if reduce == "exact" or exchange.shape.top_k == 1:
            return Translation(exchange)
        return SummingTranslation(exchange, by_node=reduce == "node")

    def clean_low_latency_buffer(self, *sizes: int) -> None:  # type: ignore[override]
        """SGLang cleans on each return to decoding, which would cost every rank a host barrier."""

    @staticmethod
    @_advising
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Relays need more room for their manifests. The nodes are not known yet."""
        topology = relayed(_USUAL_NODE) if _EngineHeap.variables.route == "relay" else ALL_MAPPED
        return size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts, topology)

    low_latency_dispatch = _advising(_without_hook(shim.Buffer.low_latency_dispatch))
    low_latency_combine = _advising(_without_hook(shim.Buffer.low_latency_combine))
    dispatch, combine = _advising(shim.Buffer.dispatch), _advising(shim.Buffer.combine)


class ElasticBuffer(_EngineHeap, shim.ElasticBuffer):
    @_advising
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        variables = self.variables
        kwargs.update(transport=variables.transport, num_gpu_timeout_secs=variables.timeout)
        super().__init__(*args, **kwargs)
        self._announce("DeepEP V2")

    dispatch = _advising(shim.ElasticBuffer.dispatch)
    combine = _advising(shim.ElasticBuffer.combine)
