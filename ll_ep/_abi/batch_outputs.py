"""The sizes and strides of a batch's result, whose number of rows is each call's own."""

from typing import NamedTuple

import torch

from .._devices import E4M3, E4M3_FNUZ
from .bits import SIGNATURE
from .constants import Step
from .formats import Format
from .layout import HeapLayout
from .outputs import OutputSpec, TensorSpec, dense
from .shape import round_up

# What rows with scales of the caller's own may consist of.
DATA_DTYPES = (E4M3, E4M3_FNUZ, torch.float8_e5m2, torch.int8, torch.uint8)
SCALE_DTYPES = (torch.float32, torch.int32)


class GivenScales(NamedTuple):
    """32-bit scales that no format defines. They travel in the room of a format's own."""

    data_dtype: torch.dtype
    dtype: torch.dtype
    words: int  # in a row
    in_columns: bool  # in the result
    per_token: bool = False  # one factor for the whole row. Otherwise they mean nothing here

    def code(self) -> int:
        """A positive number for all that sender and receiver have to agree on."""
        code = self.words * len(DATA_DTYPES) + DATA_DTYPES.index(self.data_dtype)
        code = code * len(SCALE_DTYPES) + SCALE_DTYPES.index(self.dtype)
        return code * 2 + self.per_token


class BatchForm(NamedTuple):
    """All about a result but its number of rows."""

    format: Format
    layout: str  # "packed" or "dense"
    alignment: int = 1  # of a dense result, only what its offsets count with
    scales: GivenScales | None = None
    id_dtype: torch.dtype = torch.int32
    zeroes_padding: bool = False
    unweighted: bool = False  # a combine ignores the weights

    def most_rows(self, heap: HeapLayout, bound: int) -> int:
        """Room for any routing of at most so many tokens on each rank."""
        tokens = heap.shape.world_size * bound
        if self.layout == "dense":
            return tokens
        padding = heap.local_experts * (self.alignment - 1)
        return round_up(tokens * heap.rows_per_token + padding, self.alignment)


class BatchSpec(OutputSpec):
    """A dense result is one by rank without the gaps. `parts` ends with each row's sources."""

    def __init__(
        self, heap: HeapLayout, device: torch.device, experts: int, form: BatchForm, rows: int
    ) -> None:
        like = "rank" if form.layout == "dense" else "packed"
        super().__init__(heap, device, experts, form.format, like, form.alignment, rows)
        self.form, self.layout = form, form.layout
        self.signature |= Step.ROUND_STEP << SIGNATURE["STEP"].shift

        given = form.scales
        if given:
            self.signature |= given.code() << SIGNATURE["SCALES"].shift
        self.x = dense(self.x.size, given.data_dtype if given else self.x.dtype)
        self.scale_words = given.words if given else self.row.scale_words
        self.tiles_scales = form.format.tiled and not self.by_rank
        in_columns = given.in_columns if given else not self.by_rank
        # From one row's word to the next row's, and to its own next. Columns start on 16 bytes.
        self.scale_steps = (1, max(round_up(rows, 4), 1)) if in_columns else (self.scale_words, 1)
        if self.scales and (given or not form.format.tiled):
            dtype = given.dtype if given else self.scales.dtype
            self.scales = TensorSpec((rows, self.scale_words), self.scale_steps, dtype)

        self.labels = (rows, heap.shape.top_k) if self.by_rank else (rows,)
        ids, weights = dense(self.labels, form.id_dtype), dense(self.labels, torch.float32)
        self.parts = (self.x, self.scales, ids, weights, dense((3, rows), torch.int32))
