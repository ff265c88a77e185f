"""What a dispatch's plan says of its tokens' choices, for the calls that follow its routing."""

import math

import torch

from .._abi.constants import Listing
from .exchange import Exchange
from .results import Handle


def choices_of(exchange: Exchange, handle: Handle) -> tuple[torch.Tensor, torch.Tensor]:
    """The experts and the weights that a dispatch was given, as its plans have them."""
    region, top_k = exchange.layout.plan["choices"], exchange.shape.top_k
    plans = handle.plan[None] if handle.plans is None else handle.plans
    routes = plans[:, region.offset : region.end].view(torch.int32)
    ids, weights = (
        routes[:, field::2].reshape(-1, top_k)[: handle.tokens].contiguous() for field in (0, 1)
    )
    return ids, weights.view(torch.float32)


def share_a_row(ids: torch.Tensor) -> torch.Tensor:
    """Bool `[T, K, K]`: which choices of a token name the same expert."""
    return ids[:, :, None] == ids[:, None]


def first_choices(ids: torch.Tensor) -> torch.Tensor:
    """Weights by which a row that several choices share counts once."""
    return (~share_a_row(ids).tril(-1).any(2)).float()


def merged_weights(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each choice, the weight of all that share its row."""
    return torch.where(share_a_row(ids), weights[:, None], 0).sum(2)


def choices_of_rows(exchange: Exchange, handle: Handle) -> torch.Tensor:
    """Bool `[*rows, K]`: which of its token's choices each row of a result stands for. The plan of
    an ordinary result by rank does not say."""
    top_k, plan, spec = exchange.shape.top_k, exchange.layout.plan, handle.spec
    slots = torch.arange(top_k, dtype=torch.int32, device=exchange.device)
    if handle.sources is not None:
        return (handle.sources[2, :, None] >> slots & 1).bool()
    terms = plan["terms"].view(handle.plan, torch.int32)  # the row for each choice of each token
    tokens, rows = plan["starts"].view(handle.plan, torch.int32)[Listing.BY_TOKEN, -1], spec.rows
    is_used = (torch.arange(len(terms), device=terms.device) < tokens)[:, None] & (terms >= 0)
    marks = slots.new_zeros((math.prod(rows) + 1, top_k), dtype=torch.bool)
    return marks.scatter_(0, terms.where(is_used, len(marks) - 1).long(), True)[:-1].view(
        *rows, top_k
    )
