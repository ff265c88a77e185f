"""The expert maps that callers pass, as the tables that a buffer's kernels read."""

from typing import Any

from torch import Tensor

from .._comm.expert_map import ExpertMap
from .._errors import Error
from .exchange import Exchange
from .traced import outside_graph


def own_map(exchange: Exchange, user: str) -> ExpertMap:
    """The buffer's. `user` names what needs it."""
    exchange.comm.access.require()
    if exchange.expert_map is None:
        raise Error(
            f"{user} needs a buffer that was made with an expert_map",
            fix="give the constructor one with room for the most replicas of any expert",
        )
    return exchange.expert_map


def new_map(exchange: Exchange, expert_map: Any) -> ExpertMap:
    table = _table_on_host(exchange, "new_expert_map()", expert_map)
    return ExpertMap(exchange.key, table, exchange.device, exchange.comm.graphs)


def table_for_call(exchange: Exchange, expert_map: Any) -> Tensor:
    if not isinstance(expert_map, ExpertMap):
        return _table_of_tensor(exchange, expert_map)
    if expert_map._owner != exchange.key:
        raise ValueError("expert_map is from another buffer; use this one's new_expert_map()")
    return expert_map._table


@outside_graph
def _table_of_tensor(exchange: Exchange, expert_map: Any) -> Tensor:
    table = _table_on_host(exchange, "a call's expert_map", expert_map)
    return table.to(exchange.device, non_blocking=True)


def _table_on_host(exchange: Exchange, user: str, expert_map: Any) -> Tensor:
    own = own_map(exchange, user)
    if exchange.comm.capturing():
        raise Error(
            "the host reads an expert_map that is a plain tensor, which a graph cannot hold",
            fix="call buffer.new_expert_map() before the capture, and pass its result",
        )
    return own._table_for(expert_map)
