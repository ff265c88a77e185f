"""Which rows belong to which expert."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._abi.shape import whole_number
from ..._calls import Received
from ..._tensors import check_tensor

_INT32 = (torch.int32,)


@dataclass(frozen=True, eq=False)
class SortedRows:
    """What vLLM's `moe_align_block_size` returns, and the `block_size` that it was given.

    Entry i of `sorted_token_ids` reads row `i // top_k`, or in `down_gemm` row i, and writes row i.
    """

    sorted_token_ids: torch.Tensor
    expert_ids: torch.Tensor
    num_tokens_post_pad: torch.Tensor
    block_size: int
    top_k: int

    def __post_init__(self) -> None:
        whole_number("top_k", self.top_k, 1, 2**16)
        if whole_number("block_size", self.block_size, 16, 2**16) % 16:
            raise ValueError(f"block_size={self.block_size} is unusable; pass a multiple of 16")

    def _check(self, device: torch.device) -> None:
        ids = self.sorted_token_ids
        check_tensor("sorted_token_ids", ids, (-1,), _INT32, device, "[entries]")
        check_tensor("expert_ids", self.expert_ids, (-1,), _INT32, device, "[blocks]")
        check_tensor("num_tokens_post_pad", self.num_tokens_post_pad, (1,), _INT32, device, "[1]")
        if len(self.expert_ids) < len(ids) // self.block_size:
            raise ValueError(
                f"expert_ids has {len(self.expert_ids)} blocks, too few for {len(ids)} entries at "
                f"block_size={self.block_size}; pass the block_size that they were sorted with"
            )


class Runs(NamedTuple):
    """`counts[l]` rows for each expert. With 2-D rows they follow `ends[l - 1]`, or each other."""

    counts: torch.Tensor
    ends: torch.Tensor | None = None


Rows = Received | SortedRows | torch.Tensor


def check_rows(rows: Any, x: torch.Tensor, experts: int) -> Runs | SortedRows:
    if isinstance(rows, SortedRows):
        rows._check(x.device)
        wanted, fits = "[rows, D]", x.ndim == 2
    elif isinstance(rows, Received):
        if rows.topk_idx is not None:
            raise ValueError('rows has layout="rank"; dispatch with "expert" or "packed"')
        leading = rows.x.shape[:-1]
        wanted, fits = f"a row for each of rows.x: {[*leading, 'D']}", x.shape[:-1] == leading
        rows = Runs(rows.counts, rows.offsets)
    else:
        wanted, fits = f"[rows, D] or [{experts}, rows, D]", x.shape[:-2] in ((), (experts,))
        rows = Runs(rows)
    if not fits or x.ndim < 2:
        raise ValueError(f"x has shape {list(x.shape)}; pass {wanted}")
    if isinstance(rows, Runs):
        meaning = "a count for each expert of the weights"
        check_tensor("rows", rows.counts, (experts,), _INT32, x.device, meaning)
    return rows
