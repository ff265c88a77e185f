"""Dispatch, experts and combine as one module."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .._abi.shape import ceil_div, whole_number
from .._buffer import Buffer
from .._errors import Error
from .._results import Received
from . import _notes
from ._backward import Routed
from ._experts import Experts
from ._weights import FLOATS, check_strided

_QUANTS = (None, "fp8", "fp8_pow2")


class MoE(nn.Module):
    """An expert-parallel layer. All ranks call it together, each with its own tokens.

    Args:
        buffer: Layers may share one. If it has room in place, the experts write there.
        experts: This rank's: `Experts`, or any module that is called the same way.
        shared: A module for all of this rank's tokens, which runs while they travel.
        quant: Of the dispatch: None, "fp8" or "fp8_pow2".
        overlap: Go in two micro-batches, so that one travels while the other computes.
    """

    def __init__(
        self,
        buffer: Buffer,
        experts: nn.Module,
        *,
        shared: nn.Module | None = None,
        quant: str | None = None,
        overlap: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(buffer, Buffer):
            raise TypeError(f"buffer is a {type(buffer).__name__}; pass an ll_ep.Buffer")
        if not isinstance(experts, nn.Module):
            raise TypeError(f"experts is a {type(experts).__name__}; pass an ll_ep.moe.Experts")
        if quant not in _QUANTS:
            raise ValueError(f"quant={quant!r} is not for a layer; pass one of {list(_QUANTS)}")
        self.buffer, self.experts, self.shared = buffer, experts, shared
        self.quant, self.overlap, self._number = quant, overlap, 0
        self._chunk_size = buffer._kernels.shape.max_tokens
        rooms = buffer._kernels.layout.in_place
        self._layout = "expert" if "expert" in rooms and "packed" not in rooms else "packed"
        self._in_place = self._layout in rooms

    @torch.compiler.disable
    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *, chunks: int | None = None
    ) -> Tensor:
        """The weighted sum of each token's experts, plus the shared one: `[T, H]`.

        Args:
            x: `[T, H]`, with any T on each rank.
            topk_idx: `[T, K]`. A negative id chooses no expert.
            topk_weights: `[T, K]`.
            chunks: How many batches of `max_tokens` to go in, the same on all ranks. With None
                the ranks agree on it, for which the host waits for the device. In a graph capture,
                None means as many as this rank needs.
        """
        batch = self._checked(x, topk_idx, topk_weights)
        needed = max(1, ceil_div(len(x), self._chunk_size))
        if chunks is not None:
            needed = whole_number("chunks", chunks, needed, 2**31)
        deaf = chunks is not None or self.buffer._comm.capturing()

        if torch.is_grad_enabled():
            inputs = (*batch, *(p for p in self.experts.parameters() if p.requires_grad))
            out = Routed.apply(self, lambda: self._route(batch, needed, deaf), *inputs)
            return out if self.shared is None else out + self.shared(x)
        shared: list[Tensor] = []
        beside = None if (module := self.shared) is None else lambda: shared.append(module(x))
        out, _ = self._route(batch, needed, deaf, beside)
        return out.add_(*shared) if shared else out

    def _checked(self, x: Tensor, ids: Tensor, weights: Tensor) -> Sequence[Tensor]:
        """All chunks at once, so that none is sent before a later one is refused."""
        end = self.buffer._open()
        check_strided("x", x, (-1, end.shape.hidden), (end.shape.dtype,), end, "[tokens, hidden]")
        size, meaning = (len(x), end.shape.top_k), "[tokens, top_k]"
        check_strided("topk_idx", ids, size, (torch.int64, torch.int32), end, meaning)
        check_strided("topk_weights", weights, size, FLOATS[::-1], end, meaning)
        if isinstance(self.experts, Experts):
            self.experts._require_fit(end.experts, x)
        return x.contiguous(), ids.contiguous(), weights.float().contiguous()

    def _route(
        self,
        batch: Sequence[Tensor],
        needed: int,
        deaf: bool,
        beside: Callable[[], None] | None = None,
    ) -> tuple[Tensor, int]:
        """The routed sum, and the number of chunks that it took."""
        out, size = torch.empty_like(batch[0]), self._chunk_size
        for done in itertools.count(1):
            chunk = [tensor[(done - 1) * size : done * size] for tensor in (*batch, out)]
            note = _notes.Note(self._number, done < needed, deaf)
            recv = self._round_trip(chunk, note, beside if done == 1 else None)
            agreed = note if deaf else _notes.read(self.buffer, recv)
            if not (agreed and agreed.more):
                break
        return out, done

    def _round_trip(
        self, chunk: Sequence[Tensor], note: _notes.Note, beside: Callable[[], None] | None
    ) -> Received:
        """Every send goes ahead of the work that does not depend on it."""
        halves = (tensor.tensor_split(2 if self.overlap else 1) for tensor in chunk)
        parts = list(zip(*halves, strict=True))
        note.attach(self.buffer)
        options = {"quant": self.quant, "layout": self._layout}
        sent = [self.buffer.dispatch(*part[:3], **options, async_op=True) for part in parts]
        if beside:
            beside()
        returning = []
        for pending, part in zip(sent, parts, strict=True):
            y = self._answers(recv := pending.wait())
            returning.append(self.buffer.combine(y, recv, out=part[3], async_op=True))
        for answers in returning:
            answers.wait()
        return sent[0].wait()

    def _answers(self, recv: Received) -> Tensor:
        out = self.buffer.combine_input(recv) if self._in_place else None
        return self.experts((recv.x, recv.scales), recv, out)


@torch.no_grad()
def serve(layers: Sequence[MoE]) -> None:
    """Answers the other ranks, in whichever layer they are, until none of them is in any.

    The layers share a buffer and their options, do not overlap, and are numbered by their place.
    """
    buffer, quant, layout = layers[0].buffer, layers[0].quant, layers[0]._layout
    shape, device = buffer._open().shape, buffer.device
    x = torch.empty((0, shape.hidden), dtype=shape.dtype, device=device)
    ids = torch.empty((0, shape.top_k), dtype=torch.int64, device=device)
    while note := _notes.read(buffer, recv := buffer.dispatch(x, ids, quant=quant, layout=layout)):
        if note.layer >= len(layers):
            raise Error(f"another rank is in layer {note.layer}; shard the same model on all ranks")
        buffer.combine(layers[note.layer]._answers(recv), recv)
