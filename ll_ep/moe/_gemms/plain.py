"""The grouped GEMM in plain PyTorch, for the CPU and for autograd. It reads counts on the host."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ... import reference
from .._weights.forms import scaled
from .product import ACTIVATIONS, Product, activated, gated
from .rows import Runs, SortedRows

_TILE = 16  # rows


def _sorted_rows(rows: SortedRows, entries: int, experts: int) -> Iterator[torch.Tensor]:
    """Each expert's, and last those of experts that are elsewhere."""
    ids = rows.sorted_token_ids[: int(rows.num_tokens_post_pad)].long()
    owners = rows.expert_ids.repeat_interleave(rows.block_size)[: len(ids)]
    owners = owners.where((owners >= 0) & (owners < experts), experts)
    for expert in range(experts + 1):
        yield ids[(owners == expert) & (ids >= 0) & (ids < entries)]


def _places(p: Product) -> Iterator[tuple[Any, Any]]:
    """For each expert, the index of its rows in x and in the result."""
    if isinstance(p.rows, SortedRows):
        for ids in _sorted_rows(p.rows, len(p.out), p.weights.shape[0]):
            yield ids // p.fan_out, ids
        return
    runs: Runs = p.rows
    counts = runs.counts.clamp(min=0).tolist()
    ends = itertools.accumulate(counts) if runs.ends is None else runs.ends.tolist()
    for expert, (first, count) in enumerate(zip([0, *ends], counts, strict=False)):
        place = (expert, slice(count)) if p.x.ndim == 3 else slice(first, first + count)
        yield place, place


def _tiles(x: torch.Tensor) -> Sequence[torch.Tensor]:
    """A CPU's BLAS orders its sums by the problem's size, so that must not follow the batch."""
    if x.is_cuda:
        return [x]
    return torch.nn.functional.pad(x, (0, 0, 0, -len(x) % _TILE)).split(_TILE)


def _outputs(p: Product, x: torch.Tensor, matrix: torch.Tensor, bias: Any) -> torch.Tensor:
    y = (matrix @ x.T.contiguous()).T  # as the lanes of a vector, all rows are treated alike
    if bias is not None:
        y = y + bias
    return gated(y, p.activation) if p.gated else activated(y, ACTIVATIONS[p.activation])


def _store(p: Product, target: Any, y: torch.Tensor) -> None:
    if p.quantized:
        data, scales = p.quantized
        data[target], scales[target] = reference.quantize(y.to(p.out.dtype), fp8=data.dtype)
    if p.homes is None:
        p.out[target] = y.to(p.out.dtype)
        return
    for row, addresses in zip(y.to(p.dtype).contiguous(), p.homes[target].tolist(), strict=True):
        for address in filter(None, addresses):
            ctypes.memmove(address, row.data_ptr(), row.nbytes)


def multiply(p: Product) -> None:
    places = _places(p)
    # Indexing the values would make autograd fill a whole tensor of zeros for each expert.
    for expert, values in enumerate(p.weights.values.unbind()):
        source, target = next(places)
        x = p.x[source].float() if p.scales is None else scaled(p.x[source], p.scales[source])
        if not len(x):
            continue
        matrix = p.weights._dequantized(expert, values)
        bias = None if p.weights.bias is None else p.weights.bias[expert]
        with torch.autocast(x.device.type, enabled=False):
            parts = [_outputs(p, tile, matrix, bias) for tile in _tiles(x)]
        y = torch.cat(parts)[: len(x)]
        if p.row_weights is not None:
            y = y * p.row_weights[target][:, None]
        _store(p, target, y)
    for _, elsewhere in places:
        _store(p, elsewhere, p.out.new_zeros((len(elsewhere), p.out.shape[1]), dtype=p.dtype))
