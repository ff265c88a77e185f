"""DeepEP's interfaces, V1 and V2. docs/migration.md lists the differences."""

import torch

from ... import _version
from . import utils
from ._buffer import Buffer
from ._elastic import ElasticBuffer, EPHandle
from ._ep_buffer import EPBuffer
from ._events import EventHandle, EventOverlap
from ._normal import Config

__version__ = f"2.1.0+ll.ep.{_version.__version__}"  # the last DeepEP that has both interfaces
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
    "utils",
]
