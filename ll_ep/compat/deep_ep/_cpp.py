"""What callers import from DeepEP's compiled module, `deep_ep_cpp` or `deep_ep._C`."""

import torch

from ._events import EventHandle
from ._normal import Config

topk_idx_t = torch.int64

__all__ = ["Config", "EventHandle", "topk_idx_t"]
