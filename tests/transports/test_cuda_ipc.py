"""NVIDIA's `ipc` without a GPU, on a stand-in for the driver."""

import pytest
import torch
from processes import check_ranks
from replacements import held_resources

import ll_ep
from ll_ep import _groups
from ll_ep._transports.cuda_ipc import CudaIpc

pytest.importorskip("cuda.bindings")
NBYTES = 1000


def assert_all_reach_all(ranks, heap, mark):
    from cuda_memory import bytes_at

    for address in heap.addresses:
        bytes_at(address, NBYTES)[ranks.rank] = mark + ranks.rank
    ranks.barrier()
    assert heap.memory[: ranks.size].tolist() == [mark + rank for rank in range(ranks.size)]
    ranks.barrier()


def mapping_and_remapping(group):
    from cuda_memory import Driver

    driver, ranks = Driver(), _groups.wrap(group)
    transport, before = CudaIpc(ranks, torch.device("cuda", 0), []), held_resources()
    with pytest.raises(ll_ep.Error, match="OUT_OF_MEMORY"):
        transport.allocate(2**41 if ranks.rank == 1 else NBYTES)
    assert driver.held() == (0, 0, 0)

    heap = transport.allocate(NBYTES)
    assert_all_reach_all(ranks, heap, mark=10)
    old = heap.addresses
    heap = transport.allocate(NBYTES) if ranks.rank == 1 else transport.remap(heap, [1])
    assert_all_reach_all(ranks, heap, mark=20)
    moved = [rank for rank in range(3) if heap.addresses[rank] != old[rank]]
    assert moved == ([0, 1, 2] if ranks.rank == 1 else [1])
    assert driver.held() == (1, 3, 3)

    del heap
    assert (held_resources(), driver.held()) == (before, (0, 0, 0))


def test_heaps_are_mapped_remapped_and_released():
    check_ranks(3, mapping_and_remapping)
