"""FastMoE's exchange over torch.distributed, with its counts, row order and gradients.

With R ranks and L experts on each, counts are int64 `[R * L]`. Entry `r * L + l` of the local
counts is the rows for rank r's expert l. Of the global ones, it is those from rank r for expert l.
"""

from typing import Any

import torch
import torch.distributed as dist

from .._abi.shape import whole_number

__all__ = ["ensure_nccl", "expert_exchange", "global_gather", "global_scatter"]

_bound: list[Any] = [None]


def ensure_nccl(comm: Any, tensor: torch.Tensor | None = None) -> None:
    """Makes `comm`, an NCCL or Gloo group, the one for calls that name none. It is the world's."""
    _bound[0] = comm


def expert_exchange(
    local_expert_count: torch.Tensor, n_expert: int, n_workers: int, *, group: Any = None
) -> torch.Tensor:
    """The global counts. `n_expert` is L."""
    group = _group_of(group, n_workers)
    size = [whole_number("n_expert", n_expert, 1, 2**31)] * n_workers
    _check_counts("local_expert_count", local_expert_count, sum(size))
    return _all_to_all(local_expert_count, size, size, group)


def global_scatter(
    input_buf: torch.Tensor,
    local_expert_count: torch.Tensor,
    global_expert_count: torch.Tensor,
    batch_size: int,
    n_workers: int,
    *,
    group: Any = None,
) -> torch.Tensor:
    """Sends rows sorted by global expert. They arrive by local expert, then rank, then as sent."""
    routes = _Routes(local_expert_count, global_expert_count, _group_of(group, n_workers))
    _check_rows("input_buf", input_buf, routes.sent, batch_size, routes.received)
    return _Exchange.apply(input_buf, routes, True)


def global_gather(
    output_buf: torch.Tensor,
    local_expert_count: torch.Tensor,
    global_expert_count: torch.Tensor,
    batch_size: int,
    n_workers: int,
    *,
    group: Any = None,
) -> torch.Tensor:
    """The inverse of `global_scatter`, given the same counts."""
    routes = _Routes(local_expert_count, global_expert_count, _group_of(group, n_workers))
    _check_rows("output_buf", output_buf, routes.received, batch_size, routes.sent)
    return _Exchange.apply(output_buf, routes, False)


class _Routes:
    def __init__(self, local: torch.Tensor, global_: torch.Tensor, group: Any) -> None:
        ranks = group.size()
        _check_counts("local_expert_count", local, max(1, len(local) // ranks) * ranks)
        _check_counts("global_expert_count", global_, len(local))
        local, global_ = (counts.cpu().view(ranks, -1) for counts in (local, global_))
        self.group, self.sent, self.received = group, local.sum(1).tolist(), global_.sum(1).tolist()
        experts = torch.arange(global_.shape[1], device="cpu").repeat(ranks)
        self._by_expert = experts.repeat_interleave(global_.flatten()).argsort(stable=True)

    def scatter(self, rows: torch.Tensor) -> torch.Tensor:
        by_rank = _all_to_all(rows, self.sent, self.received, self.group)
        return by_rank.index_select(0, self._by_expert.to(rows.device))

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        by_rank = rows.index_select(0, self._by_expert.argsort().to(rows.device))
        return _all_to_all(by_rank, self.received, self.sent, self.group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, routes: _Routes, outward: bool) -> torch.Tensor:
        ctx.routes, ctx.outward = routes, outward
        return routes.scatter(rows) if outward else routes.gather(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Exchange.apply(grad, ctx.routes, not ctx.outward), None, None


def _all_to_all(
    rows: torch.Tensor, sent: list[int], received: list[int], group: Any
) -> torch.Tensor:
    backends = str(dist.get_backend(group))
    wire = "cpu" if backends == "gloo" else "cuda" if backends == "nccl" else rows.device.type
    source = (rows if wire == rows.device.type else rows.to(wire)).contiguous()
    result = source.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result, source, received, sent, group)
    return result.to(rows.device)


def _group_of(group: Any, n_workers: int) -> Any:
    if (group := group or _bound[0] or dist.group.WORLD) is None:
        raise ValueError("group=None has no world to stand for; call dist.init_process_group()")
    if n_workers != group.size():
        raise ValueError(f"n_workers={n_workers!r} is not the group's size; pass {group.size()}")
    return group


def _check_counts(name: str, counts: Any, length: int) -> None:
    if getattr(counts, "dtype", None) != torch.int64:
        raise TypeError(f"{name} is {getattr(counts, 'dtype', type(counts))}; pass an int64 tensor")
    if counts.shape != (length,):
        raise ValueError(
            f"{name} has shape {list(counts.shape)}; pass [ranks * experts = {length}]"
        )


def _check_rows(
    name: str, rows: torch.Tensor, leaving: list[int], batch_size: int, arriving: list[int]
) -> None:
    if len(rows) != sum(leaving):
        raise ValueError(f"{name} has {len(rows)} rows; pass the {sum(leaving)} that are counted")
    if batch_size != sum(arriving):
        raise ValueError(f"batch_size={batch_size} is not what arrives; pass {sum(arriving)}")
