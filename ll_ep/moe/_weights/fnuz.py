"""Lets gfx942 multiply standard E4M3 weights on its FP8 units, which take only E4M3 FNUZ.

A byte means half as much in FNUZ, so the same bytes serve with doubled scales. The exceptions are
-0, whose byte is FNUZ's NaN, and the NaNs. Weights thus stay standard in memory and in state dicts.
"""

from typing import Any

import torch

from ..._devices import E4M3, E4M3_FNUZ, fp8_of

_SIGN, _NAN = 0x80, 0x7F


@torch.inference_mode()  # which may also change tensors that were made in that mode
def prepare(values: torch.Tensor) -> bool:
    """Whether the GEMMs should read these values as FNUZ. If so, each -0 has become 0."""
    if values.dtype != E4M3 or fp8_of(values.device) != E4M3_FNUZ:
        return False
    for codes in values.view(torch.uint8):  # one expert at a time, to need little memory
        if (codes & _NAN == _NAN).any():
            return False
        codes.masked_fill_(codes == _SIGN, 0)
    return True


def reinterpreted(tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors of prepared weights, as FNUZ that stands for exactly the same numbers."""
    return tensors | {"values": tensors["values"].view(E4M3_FNUZ), "scales": 2 * tensors["scales"]}
