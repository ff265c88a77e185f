"""DeepEP's interfaces, V1 and V2. docs/migration.md lists the differences."""

from typing import NoReturn

from ... import _version
from . import _cpp as _C
from . import _lacking, utils
from ._buffer import Buffer
from ._elastic import ElasticBuffer
from ._ep_buffer import EPBuffer
from ._ep_handle import EPHandle
from ._events import EventHandle, EventOverlap
from ._normal import Config
from .utils.envs import get_logical_domain_size, get_physical_domain_size

__version__ = f"2.1.0+ll.ep.{_version.__version__}"  # the last DeepEP that has both interfaces
topk_idx_t = _C.topk_idx_t

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
    "utils",
]


def __getattr__(name: str) -> NoReturn:
    raise _lacking.lacking(f"deep_ep.{name}", f"it has {', '.join(__all__)}")
