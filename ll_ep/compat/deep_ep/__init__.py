"""DeepEP's low-latency interface. docs/migration.md lists the differences."""

import torch

from ._buffer import Buffer
from ._events import EventHandle, EventOverlap
from ._high_throughput import Config

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
