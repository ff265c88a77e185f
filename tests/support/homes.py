"""Experts that store their outputs at their homes, without a GEMM."""

import torch
from helpers import answer

from ll_ep._testing.checks import Arrivals


def go_home(buffers, buffer, recv):
    """Returns the y for the combine, and the ranks into whose heaps any rows went."""
    outputs, index = answer(buffer, recv), Arrivals(buffer, recv).index
    y, visited = torch.full_like(outputs, torch.nan), set()
    homes = buffer.combine_homes(y, recv)
    memories = {None: y.view(torch.uint8).flatten(), **{b.rank: b._comm.memory for b in buffers}}
    for row, address in zip(outputs[index].view(torch.uint8), homes[index].tolist(), strict=True):
        ((rank, place),) = (
            (rank, memory[address - memory.data_ptr() :][: len(row)])
            for rank, memory in memories.items()
            if 0 <= address - memory.data_ptr() < len(memory)
        )
        place.copy_(row)
        visited.add(rank)
    return y, sorted(visited - {None})
