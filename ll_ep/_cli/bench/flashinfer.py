"""Round trips of FlashInfer's one-sided all-to-all, with all ranks in this process.

It moves rows that are quantized already, one for each token and rank, and sums outputs that lie in
its workspace, without weights. Its public class needs a process and a GPU for each rank, so this
calls the kernels beneath it, as they are in 0.7.6 to 0.7.8.
"""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import reference
from ..._abi.shape import Shape
from ..workload import Tokens
from .model import ModelClock, token_sets
from .peers import Unsuitable, require_close
from .timing import Timed
from .trips import Streams, on_each

_KERNELS = "flashinfer.moe_ep.backends.split.comm.nvlink_one_sided.kernels"
_TIMEOUT_SECONDS = 30
_MOST_WAITING_BLOCKS = 256  # of its combine, which has one for each token


class Workspace:
    """The memory of all ranks, and each one's calls. Every batch is like `example`."""

    def __init__(
        self, shape: Shape, example: Tokens, quant: str | None, is_concurrent: bool = False
    ) -> None:
        try:
            kernels = importlib.import_module(_KERNELS)
        except ModuleNotFoundError as error:
            raise Unsuitable(f"it is timed from version 0.7.6 on: {error}") from error
        self._module = kernels.get_nvlink_one_sided_alltoall_module()
        if self._module.moe_a2a_sentinel_available():
            raise Unsuitable("on this GPU it defaults to a protocol that one process cannot time")
        self._index, self._shape, self._quant = kernels.layout_constants(), shape, quant
        self._tokens = len(example.x)
        self._example = self.payloads(example)
        # By default its kernels start before the previous ones end, where the GPU can do that.
        # They would take the room of those of concurrent ranks.
        is_able = example.x.is_cuda and torch.cuda.get_device_capability(example.x.device) >= (9, 0)
        self._starts_early = is_able and not is_concurrent

        ranks, rows = shape.world_size, shape.world_size * self._tokens
        padding = self._index.WORKSPACE_ALIGNMENT
        sent_bytes = sum(ranks * part.nbytes + padding for part in self._example)
        self._layout = torch.empty(self._index.NUM_METAINFO_FIELDS, dtype=torch.int64)
        sizes = (ranks, self._tokens, shape.top_k, sent_bytes, rows * shape.row_bytes)
        without_counted_writes_or_statistics = (0, 0, False)
        self._module.moe_a2a_get_workspace_layout(
            *sizes, *without_counted_writes_or_statistics, self._layout
        )
        size = self._field("WORKSPACE_SIZE")
        self._memory = torch.empty((ranks, size), dtype=torch.uint8, device=example.x.device)
        for rank in range(ranks):
            self._module.moe_a2a_initialize(self._memory, self._layout, rank, ranks)
        self._y = self._rows_at(self._field("COMBINE_INPUT_OFFSET"), example.x)

    def _field(self, name: str) -> int:
        return int(self._layout[getattr(self._index, f"{name}_INDEX")])

    def _rows_at(self, offset: int, like: Tensor) -> Tensor:
        """By the rank that holds them, their source, and their place."""
        ranks = self._shape.world_size
        rows = self._memory[:, offset : offset + ranks * like.nbytes]
        return rows.view(like.dtype).unflatten(1, (ranks, *like.shape))

    def _call_of(self, rank: int) -> tuple[object, ...]:
        shape = self._shape
        return self._memory, self._layout, self._tokens, rank, shape.world_size, shape.top_k

    def payloads(self, batch: Tokens) -> list[Tensor]:
        """The rows, any scales, the ids and the weights."""
        rows = reference.quantize(batch.x, self._quant) if self._quant else [batch.x]
        return [part.contiguous() for part in (*rows, batch.topk_idx.int(), batch.topk_weights)]

    def preset_flags(self, kind: str, first_peer: int = 0) -> None:
        """Tells each rank that the next call of its peers, from `first_peer` on, has arrived."""
        words, ranks = self._memory.view(torch.int32), self._shape.world_size
        epochs = words[:, self._field("FLAG_VAL_OFFSET") // 4, None]
        first = self._field(f"{kind}_COMPLETION_FLAGS_OFFSET") // 4
        flags = words[:, first + first_peer : first + ranks]
        torch.add(epochs.expand_as(flags), 1, out=flags)

    def dispatch(self, rank: int, payloads: Sequence[Tensor]) -> None:
        statistics, counts_writes, uses_sentinel, masks, mask = None, False, False, False, None
        sanitized_payload = invalid_id = -1
        self._offsets, *_ = self._module.moe_a2a_dispatch(
            payloads[-2],
            [part.view(torch.uint8) for part in payloads],
            *self._call_of(rank),
            self._shape.num_experts,
            statistics,
            counts_writes,
            sanitized_payload,
            invalid_id,
            uses_sentinel,
            masks,
            mask,
            _TIMEOUT_SECONDS,
            self._starts_early,
        )

    def run_experts(self, sources: int) -> None:
        """Those of every rank return the rows that the first ranks have sent."""
        parts = zip(self._offsets, self._example, strict=True)
        data, scales, *_ = (self._rows_at(int(at), like)[:, :sources] for at, like in parts)
        if self._quant:
            data = reference.dequantize(data, scales, self._y.dtype, self._quant)
        self._y[:, :sources] = data[..., : self._shape.hidden]

    def combine(self, rank: int) -> Tensor:
        is_in_place, uses_fp8, counts_writes, masks, mask = True, False, False, False, None
        uses_sentinel = False
        out = torch.empty_like(self._y[rank, 0])
        self._module.moe_a2a_combine(
            self._y[rank],
            self._tokens,
            *self._call_of(rank),
            self._field("COMBINE_INPUT_OFFSET"),
            is_in_place,
            uses_fp8,
            counts_writes,
            masks,
            mask,
            out,
            _TIMEOUT_SECONDS,
            self._starts_early,
            uses_sentinel,
        )
        return out

    def require_right(self, out: Tensor, batch: Tokens) -> None:
        """A token comes back once from each rank that it went to."""
        shape, x = self._shape, batch.x
        if self._quant:
            x = reference.dequantize(*reference.quantize(x, self._quant), x.dtype, self._quant)
        ranks = reference.ranks_of(batch.topk_idx, shape.num_experts, shape.world_size)
        is_sent = (ranks[..., None] == torch.arange(shape.world_size, device=x.device)).any(1)
        require_close("FlashInfer", out, x[:, : shape.hidden] * is_sent.sum(1, keepdim=True))


class AllRanks:
    """Its calls on every rank: each on its own stream if there are any, and else one by one."""

    def __init__(
        self, shape: Shape, batches: Sequence[Tokens], quant: str | None, streams: Streams
    ) -> None:
        if streams and len(batches) * len(batches[0].x) > _MOST_WAITING_BLOCKS:
            raise Unsuitable(
                f"its concurrent ranks would starve each other with {len(batches[0].x)} tokens; "
                f"pass --tokens {_MOST_WAITING_BLOCKS // len(batches)} or fewer"
            )
        self._workspace = Workspace(shape, batches[0], quant, is_concurrent=bool(streams))
        self._payloads = [self._workspace.payloads(batch) for batch in batches]
        self._streams: Streams = ()
        self.dispatch()
        self._workspace.run_experts(len(batches))
        for out, batch in zip(self.combine(), batches, strict=True):
            self._workspace.require_right(out, batch)
        self._streams = streams

    def _stand_in_for_later_ranks(self, kind: str) -> None:
        """It sends and receives in one kernel, which on one stream would wait for them."""
        if not self._streams and len(self._payloads) > 1:
            self._workspace.preset_flags(kind)

    def dispatch(self) -> None:
        self._stand_in_for_later_ranks("DISPATCH")
        payloads = self._payloads
        on_each(len(payloads), self._streams, lambda r: self._workspace.dispatch(r, payloads[r]))

    def combine(self) -> list[Tensor]:
        self._stand_in_for_later_ranks("COMBINE")
        return on_each(len(self._payloads), self._streams, self._workspace.combine)


def in_lock_step(
    clock: ModelClock, shape: Shape, batches: Sequence[Tokens], quant: str | None
) -> list[float]:
    """Microseconds of rank 0's round trip, for each repeat.

    Its peers' flags are set beforehand. But it signals itself together with them, and waits for
    that flag like any other, which takes as long as it would for mirrors.
    """
    own = [token_set[0] for token_set in token_sets(batches)]
    workspace = Workspace(shape, own[0], quant)
    payloads = [workspace.payloads(batch) for batch in own]

    def round_trip(timed: Timed, token_set: int) -> Tensor:
        workspace.preset_flags("DISPATCH", first_peer=1)
        clock.run_other_layers()
        timed(lambda: workspace.dispatch(0, payloads[token_set]))
        workspace.run_experts(sources=1)
        workspace.preset_flags("COMBINE", first_peer=1)
        clock.run_other_layers()
        return timed(lambda: workspace.combine(0))

    samples, outputs = clock.time(round_trip)
    for iteration, out in enumerate(outputs):
        workspace.require_right(out, own[iteration % len(own)])
    return samples.sum(0).tolist()
