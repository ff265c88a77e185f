"""One round trip whose every step is compared with the reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import reference
from .._buffer import Buffer
from .._calls import Received
from .tokens import Tokens

Expert = Callable[[int, torch.Tensor], torch.Tensor]
Dispatch = Callable[..., Any]  # a method of Buffer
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
    def by_rank(self) -> bool:
        return self.layout in ("rank", "dense")

    @property
    def sums_locally(self) -> bool:
        return self.reduce != "exact" or self.by_rank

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

    def groups(self, buffer: Buffer, topk_idx: torch.Tensor) -> dict[str, Any]:
        """The reference's arguments that say in which order the choices are summed."""
        if self.by_rank:
            ranks = reference.ranks_of(topk_idx, buffer.num_experts, buffer.world_size)
            return {"reduce": self.reduce, "ranks": ranks}
        return {"reduce": self.reduce, "num_experts": buffer.num_experts}

    def expected(self, buffer: Buffer, tokens: Tokens, expert: Expert) -> torch.Tensor:
        return reference.round_trip(
            *tokens,
            expert,
            quant=self.quant,
            global_scale=self.scale_on(tokens.x.device),
            **self.groups(buffer, tokens.topk_idx),
            combine_quant=self.combine_quant,
            fp8=buffer._exchange.layout.fp8,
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


class Arrivals:
    """The valid rows of a result, expert after expert, fetched to the CPU in one go."""

    def __init__(self, buffer: Buffer, recv: Received) -> None:
        self.buffer, self.recv, self.counts = buffer, recv, recv.counts.tolist()
        self.ids = None if recv.topk_idx is None else recv.topk_idx.cpu()
        by_expert = self._rows_by_expert()
        self.sizes = list(map(len, by_expert))
        self.rows = torch.cat([torch.zeros(0, dtype=torch.int64), *by_expert])
        rows, capacity = self.rows.to(buffer.device), recv._handle.spec.rows[-1]
        self.index = (rows // capacity, rows % capacity) if recv.x.ndim == 3 else (rows,)
        scales = [] if recv.scales is None else [recv._handle.spec.scales_by_row(recv.scales)]
        self.parts = [self._fetch(tensor) for tensor in (recv.x, *scales)]
        self.origins = self._fetch(torch.stack([recv.src_rank, recv.src_token], -1))

    def _rows_by_expert(self) -> list[torch.Tensor]:
        experts, offsets = range(len(self.counts)), self.recv.offsets
        if self.ids is not None:
            return [(self.ids == local).any(1).nonzero().flatten() for local in experts]
        starts = [local * self.recv.x.shape[1] for local in experts]
        starts = starts if offsets is None else [0, *offsets.tolist()]
        return [starts[local] + torch.arange(self.counts[local]) for local in experts]

    def valid(self, tensor: torch.Tensor) -> torch.Tensor:
        """Those rows of a tensor of this result, or of another with the same routing."""
        return _bits(tensor)[self.index].contiguous().view(tensor.dtype)

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.valid(tensor).cpu()

    def _per_expert(self, *tensors: torch.Tensor) -> Iterator[tuple[Any, ...]]:
        pieces = (tensor.split(self.sizes) if self.sizes else () for tensor in tensors)
        return zip(self.buffer.local_experts, *pieces, strict=True)

    def faults(self, batches: Sequence[Tokens], recipe: Recipe) -> Iterator[str]:
        x, ids = [batch.x for batch in batches], [batch.topk_idx for batch in batches]
        received = self._per_expert(self.origins, *self.parts)
        for (expert, origins, *parts), count in zip(received, self.counts, strict=True):
            rows = reference.dispatch(x, ids, expert)
            sources = torch.stack([rows.src_rank, rows.src_token], 1).tolist()
            where = f"dispatch on rank {self.buffer.rank}, expert {expert}"
            if (got := origins.tolist()) != sources or count != len(sources):
                yield f"{where}: got {count} rows (rank, token) {got}, expected {sources}"
            elif count:
                right: Sequence[torch.Tensor] = [rows.x]
                if recipe.quant:
                    scale, fp8 = recipe.scale_on(rows.x.device), self.buffer._exchange.layout.fp8
                    right = reference.quantize(rows.x, recipe.quant, scale, fp8=fp8)
                for unit, part, expected in zip(("channel", "scale"), parts, right, strict=False):
                    if fault := _first_difference(part, expected):
                        (rank, token), column, values = sources[fault[0]], *fault[1:]
                        yield f"{where}, token {token} of rank {rank}, {unit} {column}: {values}"

    def outputs(self, expert: Expert, recipe: Recipe) -> torch.Tensor:
        """The `y` for the result."""
        buffer, recv, spec = self.buffer, self.recv, self.recv._handle.spec.y
        y = buffer.combine_input(recv) if recipe.combine_input else spec.allocate(buffer.device)
        if not len(self.rows):
            return y
        rows = self.parts[0]
        if recipe.quant:
            scale = recipe.scale_on(rows.device)
            rows = reference.dequantize(rows, self.parts[1], y.dtype, recipe.quant, scale)
        outputs = torch.cat([expert(*each) for each in self._per_expert(rows[:, : y.shape[-1]])])
        if self.ids is not None and recv.topk_weights is not None:
            outputs = self._summed(outputs, self.ids, recv.topk_weights.cpu())
        y[self.index] = outputs.to(buffer.device)
        return y

    def _summed(
        self, outputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """By rank, the experts' side sums each token's outputs. Each gets its token's sum."""
        tokens, places = self.rows.unique(return_inverse=True)
        experts = torch.repeat_interleave(torch.tensor(self.sizes))
        output, k = (ids[self.rows] == experts[:, None]).nonzero().T
        terms = outputs.new_zeros((len(tokens), ids.shape[1], outputs.shape[1]))
        terms[places[output], k] = outputs[output]
        return reference.combine(terms, ids[tokens], weights[tokens])[places]


def checked_round_trip(
    buffers: Sequence[Buffer],
    batches: Sequence[Tokens],
    recipe: Recipe,
    expert: Expert,
    expected: Callable[[Tokens], torch.Tensor] | None = None,
    dispatch: Dispatch = Buffer.dispatch,
) -> tuple[list[torch.Tensor], list[str]]:
    """Each buffer's output and all faults. `batches` holds every rank's tokens, on the CPU."""
    inputs = [recipe.dispatch_arguments(batches[b.rank], b.device) for b in buffers]
    sent = [dispatch(b, **each, async_op=True) for b, each in zip(buffers, inputs, strict=True)]
    faults: list[str] = []
    returning = []
    for buffer, recv in zip(buffers, [pending.wait() for pending in sent], strict=True):
        arrivals = Arrivals(buffer, recv)
        faults += arrivals.faults(batches, recipe)
        y = arrivals.outputs(expert, recipe)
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
