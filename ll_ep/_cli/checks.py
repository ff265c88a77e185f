"""One round trip whose every step is compared with the reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import reference
from .._buffer import Buffer
from .._results import Received
from .workload import Tokens

Expert = Callable[[int, torch.Tensor], torch.Tensor]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Recipe:
    """The options of a round trip."""

    quant: str | None = None
    prequantized: bool = False
    global_scale: float | None = None
    layout: str = "expert"
    alignment: int = 1
    reduce: str = "exact"
    combine_quant: str | None = None
    combine_input: bool = False

    @property
    def sums_locally(self) -> bool:
        return self.reduce == "local" or self.layout == "rank"

    def scale_on(self, device: torch.device) -> torch.Tensor | None:
        return None if self.global_scale is None else torch.tensor(self.global_scale, device=device)

    def dispatch_arguments(self, tokens: Tokens, device: torch.device) -> dict[str, Any]:
        arguments: dict[str, Any] = tokens.to(device)._asdict()
        scale = self.scale_on(device)
        if self.prequantized and self.quant:
            arguments["x"] = reference.quantize(arguments["x"], self.quant, scale)
        options = {"quant": self.quant, "layout": self.layout, "alignment": self.alignment}
        return arguments | options | {"global_scale": scale}

    def combine_arguments(self) -> dict[str, Any]:
        return {"reduce": self.reduce, "quant": self.combine_quant}

    def expected(self, buffer: Buffer, tokens: Tokens, expert: Expert) -> torch.Tensor:
        shape = buffer._endpoint.shape
        ranks = reference.ranks_of(tokens.topk_idx, shape.num_experts, shape.world_size)
        return reference.round_trip(
            *tokens,
            expert,
            quant=self.quant,
            global_scale=self.scale_on(tokens.x.device),
            ranks=ranks if self.sums_locally else None,
            combine_quant=self.combine_quant,
        )


def identity(expert: int, rows: torch.Tensor) -> torch.Tensor:
    return rows


def distinct(expert: int | torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A gain for each expert and channel. One product rounds the same way on every device."""
    channels = torch.arange(rows.shape[-1], dtype=torch.int32, device=rows.device)
    gains = ((expert + 1) * (2 * channels + 1) % 8191 + 2048).float() * 2**-12
    return (rows.float() * gains).to(rows.dtype)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def differences(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where the bits differ. Any NaN stands for any other."""
    both_nan = got.float().isnan() & expected.float().isnan()
    return (_bits(got) != _bits(expected)) & ~both_nan


def _first_difference(got: torch.Tensor, expected: torch.Tensor) -> tuple[int, int, str] | None:
    wrong = differences(got, expected)
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return row, column, f"got {got[row, column].item()}, expected {expected[row, column].item()}"


def _rows_by_expert(recv: Received) -> list[Any]:
    """For each local expert, the index of its rows in the result."""
    counts = recv.counts.tolist()
    if recv.topk_idx is not None:
        ids = recv.topk_idx.cpu()
        return [(ids == local).any(1).nonzero().flatten() for local in range(len(counts))]
    if recv.offsets is not None:
        starts = [0, *recv.offsets.tolist()]
        return [slice(start, start + count) for start, count in zip(starts, counts, strict=False)]
    return [(local, slice(count)) for local, count in enumerate(counts)]


def _parts(recv: Received) -> Callable[[Any], list[torch.Tensor]]:
    """A way to get the data, and the scales if any, of some rows."""
    tensors = [recv.x] + ([] if recv.scales is None else [recv._form.scales_by_row(recv.scales)])
    return lambda index: [_bits(tensor)[index].view(tensor.dtype) for tensor in tensors]


def _dispatch_faults(
    buffer: Buffer, recv: Received, batches: Sequence[Tokens], recipe: Recipe
) -> Iterator[str]:
    x, ids = [batch.x for batch in batches], [batch.topk_idx for batch in batches]
    origins, parts = torch.stack([recv.src_rank, recv.src_token], -1).cpu(), _parts(recv)
    experts = zip(buffer.local_experts, _rows_by_expert(recv), recv.counts.tolist(), strict=True)
    for expert, index, count in experts:
        rows = reference.dispatch(x, ids, expert)
        sources = torch.stack([rows.src_rank, rows.src_token], 1).tolist()
        where = f"dispatch on rank {buffer.rank}, expert {expert}"
        if (got := origins[index].tolist()) != sources or count != len(sources):
            yield f"{where}: got {count} rows (rank, token) {got}, expected {sources}"
        elif count:
            scale = recipe.scale_on(rows.x.device)
            right = reference.quantize(rows.x, recipe.quant, scale) if recipe.quant else [rows.x]
            for unit, part, expected in zip(
                ("channel", "scale"), parts(index), right, strict=False
            ):
                if fault := _first_difference(part.cpu(), expected):
                    rank, token = sources[fault[0]]
                    yield f"{where}, token {token} of rank {rank}, {unit} {fault[1]}: {fault[2]}"


def apply_experts(buffer: Buffer, recv: Received, expert: Expert, recipe: Recipe) -> torch.Tensor:
    """The `y` for a result. It works on valid rows only."""
    form, parts, scale = recv._form, _parts(recv), recipe.scale_on(buffer.device)
    y = buffer.combine_input(recv) if recipe.combine_input else form.answers.allocate(buffer.device)
    answers = []
    for global_id, index in zip(buffer.local_experts, _rows_by_expert(recv), strict=True):
        rows, *scales = parts(index)
        if recipe.quant and len(rows):
            rows = reference.dequantize(rows, scales[0], y.dtype, recipe.quant, scale)
        if len(rows):
            answers.append((global_id, index, expert(global_id, rows[:, : y.shape[-1]])))
    if recv.topk_idx is None or recv.topk_weights is None:
        for _, index, rows in answers:
            y[index] = rows
        return y
    # By rank, the experts' side sums each token's answers.
    valid = (recv.topk_idx >= 0).any(1)
    places, ids = valid.cumsum(0) - 1, recv.topk_idx[valid]
    terms = y.new_zeros((*ids.shape, y.shape[1]))
    for global_id, index, rows in answers:
        row, k = (recv.topk_idx[index] == global_id - buffer.local_experts.start).nonzero().T
        terms[places[index][row], k] = rows[row]
    y[valid] = reference.combine(terms, ids, recv.topk_weights[valid])
    return y


def checked_round_trip(
    buffers: Sequence[Buffer],
    batches: Sequence[Tokens],
    recipe: Recipe,
    expert: Expert,
    expected: Callable[[Tokens], torch.Tensor] | None = None,
) -> tuple[list[torch.Tensor], list[str]]:
    """Each buffer's output and all faults. `batches` holds every rank's tokens, on the CPU."""
    inputs = [recipe.dispatch_arguments(batches[b.rank], b.device) for b in buffers]
    sent = [b.dispatch(**each, async_op=True) for b, each in zip(buffers, inputs, strict=True)]
    faults: list[str] = []
    returning = []
    for buffer, recv in zip(buffers, [pending.wait() for pending in sent], strict=True):
        faults += _dispatch_faults(buffer, recv, batches, recipe)
        y = apply_experts(buffer, recv, expert, recipe)
        out = torch.full_like(batches[buffer.rank].x, torch.nan, device=buffer.device)
        options = recipe.combine_arguments()
        returning.append(buffer.combine(y, recv, **options, out=out, async_op=True))
    outputs = [out.cpu() for out in [pending.wait() for pending in returning]]

    for buffer, out in zip(buffers, outputs, strict=True):
        buffer.check()
        batch = batches[buffer.rank]
        right = expected(batch) if expected else recipe.expected(buffer, batch, expert)
        if fault := _first_difference(out, right):
            token, channel, values = fault
            faults.append(
                f"combine on rank {buffer.rank}, token {token}, "
                f"experts {batch.topk_idx[token].tolist()}, channel {channel}: {values}"
            )
    return outputs, faults
