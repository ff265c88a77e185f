"""One rank in lock step with its peers, which are mirrors of it; see csrc/testing/mirror.h."""

import contextlib
from collections.abc import Iterator

import torch

from ..._abi.constants import LINE_BYTES, MAX_BLOCKS, Peers
from ..._abi.shape import Shape
from ..._buffer import Buffer
from ..job import Job
from ..workload import Tokens

WIRED_RANKS = 8  # so that one peer gets a seventh of the rows that leave a rank


def images_of(own: Tokens, shape: Shape) -> list[Tokens]:
    """The tokens of real ranks that would send rank 0 what its mirrors do."""
    ids, run = own.topk_idx, len(shape.experts_of(0))
    return [
        own._replace(topk_idx=ids.where(ids < 0, (ids - rank * run) % shape.num_experts))
        for rank in range(shape.world_size)
    ]


def lay_wire(buffer: Buffer) -> torch.Tensor:
    """Gives wired mirrors their host memory, and returns the part that shadows the heap."""
    lines = 2 * MAX_BLOCKS * LINE_BYTES  # a fused kernel has the blocks of both halves
    on_gpu = buffer.device.type == "cuda"
    memory = torch.zeros(lines + buffer.nbytes, dtype=torch.uint8, pin_memory=on_gpu)
    buffer._comm.kept.append(memory)
    buffer._comm.region("wire").fill_(memory.data_ptr() + lines)
    return memory[lines:]


@contextlib.contextmanager
def buffers(job: Job, shape: Shape) -> Iterator[list[Buffer]]:
    """The one rank's, for `--method mirror` or `wire`."""
    is_wired = job.args.method == "wire"
    with job.buffers(shape, peers=Peers.WIRED_MIRRORS if is_wired else Peers.MIRRORS) as (buffer,):
        if is_wired:
            lay_wire(buffer)
        yield [buffer]
