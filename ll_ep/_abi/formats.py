"""The formats in which rows travel."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from .._devices import E4M3, E4M3_FNUZ
from .shape import Shape, ceil_div, round_up


@dataclass(frozen=True, eq=False)
class Format:
    code: int  # its place in FORMATS
    name: str | None
    group: int = 1  # channels that share a scale
    # The first of each is what results have. The others are accepted for the same bits.
    data_dtypes: tuple[torch.dtype, ...] = ()
    scale_dtypes: tuple[torch.dtype, ...] = ()

    @property
    def tiled(self) -> bool:
        """Whether GEMMs read the scales in tiles rather than columns."""
        return bool(self.scale_dtypes) and self.scale_dtypes[0].itemsize == 1

    def data_dtypes_with(self, fp8: torch.dtype) -> tuple[torch.dtype, ...]:
        """On a device whose own E4M3 is `fp8`."""
        return (fp8,) if fp8 in self.data_dtypes else self.data_dtypes

    def data_width(self, hidden: int) -> int:
        return ceil_div(hidden, 2) if self.name == "nvfp4" else hidden

    def scale_width(self, hidden: int) -> int:
        groups = ceil_div(hidden, self.group) if self.name else 0
        return ceil_div(groups, 4) if self.name == "fp8_ue8m0" else groups

    def data_bytes(self, shape: Shape) -> int:
        return self.data_width(shape.hidden) * (1 if self.name else shape.dtype.itemsize)

    def padded_bytes(self, shape: Shape) -> int:
        """A row's data, up to where the next wide access can start."""
        return round_up(self.data_bytes(shape), 16)

    def scale_bytes(self, hidden: int) -> int:
        return self.scale_width(hidden) * self.scale_dtypes[0].itemsize if self.name else 0

    def scale_words(self, hidden: int) -> int:
        """Scales travel as 32-bit words."""
        return ceil_div(self.scale_bytes(hidden), 4)


_E4M3, _EITHER = (E4M3,), (E4M3, E4M3_FNUZ)
PLAIN = Format(0, None)
FP8 = Format(1, "fp8", 128, _EITHER, (torch.float32,))
FORMATS = {
    format_.name: format_
    for format_ in (
        PLAIN,
        FP8,
        Format(2, "fp8_pow2", 128, _EITHER, (torch.float32,)),
        Format(3, "fp8_ue8m0", 128, _EITHER, (torch.int32,)),
        Format(4, "mxfp8", 32, _E4M3, (torch.float8_e8m0fnu, torch.uint8)),
        Format(5, "nvfp4", 16, (torch.uint8, torch.float4_e2m1fn_x2), (*_E4M3, torch.uint8)),
    )
}


def format_named(quant: Any) -> Format:
    if not isinstance(quant, str | None) or quant not in FORMATS:
        raise ValueError(f"quant={quant!r} is not supported; pass one of {list(FORMATS)}")
    return FORMATS[quant]


def compiled_formats() -> tuple[Format, ...]:
    """All of them, unless LL_EP_FORMATS names fewer. Plain rows are always compiled."""
    if (names := os.environ.get("LL_EP_FORMATS")) is None:
        return tuple(FORMATS.values())
    chosen = {None, *names.replace(",", " ").split()}
    if not chosen <= FORMATS.keys():
        raise ValueError(
            f"LL_EP_FORMATS={names!r} is not supported; list some of {list(FORMATS)[1:]}, "
            "or unset it"
        )
    return tuple(format_ for name, format_ in FORMATS.items() if name in chosen)
