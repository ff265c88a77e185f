"""ll_ep under DeepEP's name. `ll-ep shim` prints the folder to put on PYTHONPATH."""

from ll_ep.compat.deep_ep import Buffer, Config, EventHandle, EventOverlap, topk_idx_t

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
