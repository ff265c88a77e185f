"""How many blocks and threads each kernel gets. Any choice gives the same bits."""

from typing import NamedTuple

from ._layout import Layout
from ._shape import ceil_div

_BLOCK_SIZES = (256, 512, 1024)
_BLOCK_BYTES = 4096  # the least work that is worth another block


class Work(NamedTuple):
    blocks: int  # more would have nothing to do
    threads: int  # over the whole grid, for everything to be in flight at once
    least_threads: int = 0  # in a block

    def grid(self, most_blocks: int) -> tuple[int, int]:
        blocks = max(1, min(self.blocks, most_blocks))
        # A wave more than the work takes is left free to watch the peers.
        wanted = max(self.threads // blocks + 32, self.least_threads)
        return blocks, next((size for size in _BLOCK_SIZES if size >= wanted), _BLOCK_SIZES[-1])


SMALLEST = Work(1, 0)


def dispatch_send(layout: Layout, tokens: int) -> Work:
    shape = layout.shape
    moved = tokens * shape.row_bytes
    clerks = shape.world_size + 1
    return Work(clerks + ceil_div(moved, _BLOCK_BYTES), moved // 32, tokens * shape.top_k)


def received_rows(layout: Layout) -> Work:
    """Only the kernels know how many rows the peers sent, so this allows for the most."""
    most = layout.shape.world_size * layout.pair_rows * layout.shape.row_bytes
    return Work(ceil_div(most, _BLOCK_BYTES), most // 16)


def row_numbers(layout: Layout, tokens: int) -> Work:
    """A combine that is read in place sends a number for each row; peers likely sent as many."""
    return Work(ceil_div(max(tokens, 32) * layout.shape.top_k, _BLOCK_SIZES[0]), 0)


def combine_receive(layout: Layout, tokens: int) -> Work:
    shape = layout.shape
    moved = tokens * shape.row_bytes
    return Work(
        ceil_div(moved * shape.top_k, _BLOCK_BYTES), moved // (16 if shape.top_k <= 8 else 8)
    )
