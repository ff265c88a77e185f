"""One round trip whose every step is compared with the reference."""

from collections.abc import Callable, Iterator, Sequence

import torch

from .. import reference
from .._buffer import Buffer
from .._results import Received
from .workload import Tokens

Expert = Callable[[int, torch.Tensor], torch.Tensor]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def identity(expert: int, rows: torch.Tensor) -> torch.Tensor:
    return rows


def distinct(expert: int | torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A gain for each expert and channel. One product rounds the same way on every device."""
    channels = torch.arange(rows.shape[-1], dtype=torch.int32, device=rows.device)
    gains = ((expert + 1) * (2 * channels + 1) % 8191 + 2048).float() * 2**-12
    return (rows.float() * gains).to(rows.dtype)


def differences(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where the bits differ. Any NaN stands for any other."""
    integers = _INTEGERS[got.dtype.itemsize]
    return (got.view(integers) != expected.view(integers)) & ~(got.isnan() & expected.isnan())


def _first_difference(got: torch.Tensor, expected: torch.Tensor) -> tuple[int, int, str] | None:
    wrong = differences(got, expected)
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return row, column, f"got {float(got[row, column])}, expected {float(expected[row, column])}"


def _dispatch_faults(
    buffer: Buffer, recv: Received, batches: Sequence[Tokens], quant: str | None
) -> Iterator[str]:
    x, ids = [batch.x for batch in batches], [batch.topk_idx for batch in batches]
    counts, src_rank, src_token = recv.counts.tolist(), recv.src_rank.cpu(), recv.src_token.cpu()
    for local, expert in enumerate(buffer.local_experts):
        rows, count = reference.dispatch(x, ids, expert), counts[local]
        sources = torch.stack([rows.src_rank, rows.src_token], 1).tolist()
        got = torch.stack([src_rank[local, :count], src_token[local, :count]], 1).tolist()
        where = f"dispatch on rank {buffer.rank}, expert {expert}"
        if got != sources:
            yield f"{where}: got rows (rank, token) {got}, expected {sources}"
            continue
        parts = [("channel", recv.x, rows.x)]
        if quant and recv.scales is not None:
            data, scales = reference.quantize(rows.x)
            parts = [("channel", recv.x, data), ("scale", recv.scales, scales)]
        for unit, tensor, expected in parts:
            if fault := _first_difference(tensor[local, :count].cpu(), expected):
                rank, token = sources[fault[0]]
                yield f"{where}, token {token} of rank {rank}, {unit} {fault[1]}: {fault[2]}"


def apply_experts(
    buffer: Buffer, recv: Received, expert: Expert, dtype: torch.dtype
) -> torch.Tensor:
    y = torch.empty_like(recv.x, dtype=dtype)
    for local, count in enumerate(recv.counts.tolist()):
        rows = recv.x[local, :count]
        if recv.scales is not None:
            rows = reference.dequantize(rows, recv.scales[local, :count], dtype)
        y[local, :count] = expert(buffer.local_experts[local], rows)
    return y


def checked_round_trip(
    buffers: Sequence[Buffer],
    batches: Sequence[Tokens],
    quant: str | None,
    expert: Expert,
    expected: Callable[[Tokens], torch.Tensor] | None = None,
) -> tuple[list[torch.Tensor], list[str]]:
    """Each buffer's output and all faults. `batches` holds every rank's tokens, on the CPU."""
    inputs = [batches[buffer.rank].to(buffer.device) for buffer in buffers]
    sent = [
        b.dispatch(*t, quant=quant, async_op=True) for b, t in zip(buffers, inputs, strict=True)
    ]
    received = [pending.wait() for pending in sent]
    returning = [
        buffer.combine(
            apply_experts(buffer, recv, expert, tokens.x.dtype),
            recv,
            out=torch.full_like(tokens.x, torch.nan),
            async_op=True,
        )
        for buffer, recv, tokens in zip(buffers, received, inputs, strict=True)
    ]
    outputs = [out.cpu() for out in [pending.wait() for pending in returning]]

    faults: list[str] = []
    for buffer, recv, out in zip(buffers, received, outputs, strict=True):
        buffer.check()
        faults += _dispatch_faults(buffer, recv, batches, quant)
        batch = batches[buffer.rank]
        right = expected(batch) if expected else reference.round_trip(*batch, expert, quant=quant)
        if fault := _first_difference(out, right):
            token, channel, values = fault
            faults.append(
                f"combine on rank {buffer.rank}, token {token}, "
                f"experts {batch.topk_idx[token].tolist()}, channel {channel}: {values}"
            )
    return outputs, faults
