"""Low-latency expert-parallel dispatch and combine for MoE decoding."""

from . import _lazy, reference
from ._buffer import Buffer
from ._calls.results import Pending, Received
from ._comm.expert_map import ExpertMap
from ._comm.totals import Stats, Traffic
from ._errors import ConfigMismatch, Error, PeerTimeout, RoutingError
from ._version import __version__

__all__ = [
    "Buffer",
    "ConfigMismatch",
    "Error",
    "ExpertMap",
    "PeerTimeout",
    "Pending",
    "Received",
    "RoutingError",
    "Stats",
    "Traffic",
    "__version__",
    "reference",
]

__getattr__ = _lazy.submodules(__name__, "balance", "compat", "moe")
