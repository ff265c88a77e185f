"""V2's `recv_src_metadata`: int32 `[tokens, 2 + K]`, a line for each token that a rank received.

    column 0       source rank * token cap + the token's index there
    column 1       source rank * K + the last of the token's choices that this rank has
    columns 2...   if expanded, each choice's row. -1 stands for none

DeepEP's combine reads its rows through this table, so callers rewrite it, also with kernels of
their own. Ours follows the plan, so rows are first moved to where that expects them. Nothing here
waits for the device, and a graph can hold it all.
"""

import torch
from torch import Tensor


def describe(sources: Tensor, is_used: Tensor, lines: int, cap: int, top_k: int) -> Tensor:
    """The table of an expanded result, from each row's rank, token, and choices as bits."""
    ranks, tokens, bits = sources.long()
    slots = torch.arange(top_k, device=bits.device)
    is_chosen = bits[:, None] >> slots & 1
    origins = ranks * cap + tokens

    # The rows of a token share a line, and unused ones go to a spare line at the end.
    ordered, order = origins.where(is_used, torch.iinfo(torch.int64).max).sort()
    changes = ordered.diff(prepend=ordered[:1]).ne(0).cumsum(0)
    line = order.scatter(0, order, changes).where(is_used, lines).clamp(max=lines)

    table = ranks.new_full((lines + 1, 2 + top_k), -1)
    heads = torch.stack([origins, ranks * top_k + (is_chosen * slots).amax(1)], 1)
    table.scatter_reduce_(0, line[:, None].expand_as(heads), heads, "amax")
    table[line, 2 + is_chosen.argmax(1)] = torch.arange(len(line), device=line.device)
    return table[:lines].int()


def is_redirected(original: Tensor, edited: Tensor) -> Tensor:
    """Bool `[lines]`: which tokens are to go elsewhere than home, which no plan can do."""
    return (edited[:, :2] != original[:, :2]).any(1) & (original[:, 0] >= 0)


def rows_for_plan(x: Tensor, original: Tensor, edited: Tensor, rows: int) -> Tensor:
    """Gives each token the sum that `edited` asks for, or NaN if that is impossible.

    A choice that had a row gets it again, so a table that was only read changes no bit. What other
    choices name is added to the token's last row, and rows that nothing names are zero.
    """
    had, named = original[:, 2:].long(), edited[:, 2:].long()
    nothing, poison = len(x), len(x) + 1
    padded = torch.cat([x.detach(), x.new_zeros((2, x.shape[1]))])
    padded[poison].fill_(torch.nan)
    terms = named.where(named < len(x), poison).where(named >= 0, nothing)
    terms = terms.masked_fill(is_redirected(original, edited)[:, None], poison)

    places = had.where(had >= 0, had.amax(1, keepdim=True))
    bags = terms.new_full((rows + 1, terms.shape[1]), nothing)
    bags.scatter_(0, places.where(places >= 0, rows), terms)
    return torch.nn.functional.embedding_bag(bags[:rows], padded, mode="sum", padding_idx=nothing)


def weights_for_plan(weights: Tensor, original: Tensor, edited: Tensor, rows: int) -> Tensor:
    """The same for a value of each row. These are not summed, so a choice without one gets NaN."""
    had, named = original[:, 2:].long(), edited[:, 2:].long()
    padded = torch.nn.functional.pad(weights.detach(), (0, 1), value=torch.nan)
    values = padded[named.where(named >= 0, len(weights)).clamp(max=len(weights))]
    values = values.masked_fill(is_redirected(original, edited)[:, None], torch.nan)
    places = had.where(had >= 0, rows).flatten()
    return padded.new_zeros(rows + 1).scatter_(0, places, values.flatten())[:rows]
