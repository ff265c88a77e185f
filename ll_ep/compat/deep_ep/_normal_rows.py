"""The rows of a dispatch in normal mode, which may hold two channels in a byte.

DeepEP moves bytes, and its combine takes rows of any width. Ours takes as many channels as were
dispatched, so FP4 rows, which come back as bfloat16, have to be told from FP8 ones. Their scales do
that: FP8 has at most a word for 128 bytes, MXFP4 one for 64, and NVFP4 one for 32.
"""

from typing import Any, NamedTuple

import torch

from ..._abi.formats import FORMATS, FP8
from ..._abi.outputs import SCALE_DTYPES
from ..._abi.shape import ceil_div
from ..._calls import DispatchOptions, Received
from ..._calls.options import Pair
from . import _batches

_NVFP4 = FORMATS["nvfp4"]


class NormalRows(NamedTuple):
    x: Any  # as the caller gave it
    packing: int  # channels in an element

    @staticmethod
    def of(x: Any) -> "NormalRows":
        pair = Pair.of(x) if isinstance(x, tuple) else None
        if pair and pair.data_dtype in _NVFP4.data_dtypes and pair.scale_dtype in SCALE_DTYPES:
            width, words = x[0].shape[-1], pair.scale_width or 0
            if ceil_div(width, FP8.group) < words <= _NVFP4.scale_width(2 * width) // 4:
                return NormalRows(x, 2)
        return NormalRows(x, 1)

    def options(self, alignment: Any = 1) -> DispatchOptions:
        options = _batches.options_for(self.x, "dense", alignment)
        return options if self.packing == 1 else options._replace(quant=_NVFP4.name)

    def for_core(self) -> Any:
        """Any FP4 travels as NVFP4, whose bits the kernels leave alone."""
        if self.packing == 1:
            return self.x
        data, scales = self.x[0], self.x[1].contiguous().view(torch.uint8)
        spare = _NVFP4.scale_width(2 * data.shape[-1]) - scales.shape[1]
        return data, torch.nn.functional.pad(scales, (0, spare)) if spare else scales

    def received(self, recv: Received) -> Any:
        if self.packing == 1 or recv.scales is None:
            return _batches.received_x(recv)
        data, scales = self.x
        words = recv.scales.view(torch.uint8)[:, : 4 * scales.shape[1]].view(scales.dtype)
        return recv.x.view(data.dtype), words.contiguous()
