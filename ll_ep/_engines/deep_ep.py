"""The `deep_ep` that an engine imports: the shim, with buffers that listen to the plug-in."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from .._calls import Exchange
from .._comm import CommOwner, Reports
from .._errors import Explained
from ..compat import deep_ep as shim
from ..compat.deep_ep._alias import import_as_deep_ep
from ..compat.deep_ep._heap import SharedHeap
from ..compat.deep_ep._translation import Translation
from ..compat.deep_ep._variables import Variables, choice
from . import advice
from .calls import AT_ONCE, TAG, SummingTranslation
from .engine import Engine


def __getattr__(name: str) -> Any:
    return getattr(shim, name)


def serve(engine: Engine) -> None:
    choice("LL_EP", ["0", "1"])
    Variables.read()  # so that a bad one is refused before the model loads
    _EngineHeap.engine = engine
    _EngineHeap._log = logging.getLogger(f"{engine.package}.ll_ep")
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


def open_buffers() -> list[CommOwner]:
    return list(_EngineHeap.alive)


class _EngineHeap(SharedHeap):
    engine: ClassVar[Engine]
    alive: ClassVar[weakref.WeakSet["_EngineHeap"]] = weakref.WeakSet()

    def _tag(self) -> int:
        return TAG.get()

    def _adopt(self, *args: Any) -> None:
        super()._adopt(*args)
        self.alive.add(self)

    def destroy(self) -> None:
        self.alive.discard(self)
        super().destroy()


class Buffer(_EngineHeap, shim.Buffer):
    def _reduce(self) -> str:
        """Of low-latency calls, whose dispatches the plug-in tells their weights.

        Within a node exact sums take one kernel, and the tree two. The tree's bits also follow the
        replica that serves a token, which an engine may choose by the token's place in its batch.
        """
        sums_early = self._comm.topology.has_put_peers and not self.engine.wants_invariance()
        return self._variables.reduce or ("node" if sums_early else "exact")

    def _sums(self) -> str | None:
        if self._variables.reduce:
            return f"{self._variables.reduce} sums"
        return "node sums" if self._reduce() == "node" else None

    def _translate(self, exchange: Exchange) -> Translation:
        if self._reduce() == "exact" or exchange.shape.top_k == 1:
            return Translation(exchange)
        return SummingTranslation(exchange, self._reduce())

    def clean_low_latency_buffer(self, *sizes: int) -> None:  # type: ignore[override]
        """SGLang cleans on each return to decoding, which would cost every rank a host barrier."""

    __init__ = _advising(shim.Buffer.__init__)
    get_low_latency_rdma_size_hint = staticmethod(
        _advising(shim.Buffer.get_low_latency_rdma_size_hint)
    )
    low_latency_dispatch = _advising(_without_hook(shim.Buffer.low_latency_dispatch))
    low_latency_combine = _advising(_without_hook(shim.Buffer.low_latency_combine))
    dispatch, combine = _advising(shim.Buffer.dispatch), _advising(shim.Buffer.combine)


class ElasticBuffer(_EngineHeap, shim.ElasticBuffer):
    __init__ = _advising(shim.ElasticBuffer.__init__)
    dispatch = _advising(shim.ElasticBuffer.dispatch)
    combine = _advising(shim.ElasticBuffer.combine)
