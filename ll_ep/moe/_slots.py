"""Which expert each slot holds, as a layer's own expert map says.

A *slot* is one of a buffer's `num_experts`, and an *expert* is an id that the router chooses. The
tables here are as `expert_map.table_of` makes them.
"""

from torch import Tensor

UNUSED = -1
_ID_BITS = 0xFFFF  # of a table's last column


def experts_of_slots(table: Tensor) -> tuple[int, ...]:
    """For each slot its expert, or `UNUSED`. The host waits for the table."""
    experts = [UNUSED] * len(table)
    for expert, (count, *listed) in enumerate(table.tolist()):
        for slot in listed[:count]:
            if experts[slot] not in (UNUSED, expert):
                raise ValueError(
                    f"expert_map lists slot {slot} for experts {experts[slot]} and {expert}; "
                    "give each expert slots of its own"
                )
            experts[slot] = expert
    return tuple(experts)


def look_up_experts(table: Tensor, slots: Tensor) -> Tensor:
    """The same on the device, so that a graph follows the map. An unused slot gives 0."""
    return (table[slots, -1] & _ID_BITS).long()
