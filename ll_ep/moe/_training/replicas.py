"""Replicas of one expert, as an expert map lists them."""

from torch import Tensor

from ..._errors import Error


def require_no_replicas(table: Tensor | None) -> None:
    """For a backward pass that reaches the experts. `table` is as `expert_map.table_of` has it.

    Each replica sees only some of its id's tokens, so an optimizer would move them apart. Giving
    each the sum would not do either: a norm over all experts would then count it several times.
    """
    for id_, (count, *listed) in enumerate([] if table is None else table.tolist()):
        if len(set(listed[:count])) > 1:
            raise Error(
                f"expert_map[{id_}] lists experts {listed[:count]}, which training would move "
                "apart; use a map with one expert for each id, or freeze the experts with "
                "requires_grad_(False)"
            )
