"""How many blocks and threads each kernel gets, given this rank's tokens. Any choice gives the
same bits."""

from typing import NamedTuple

from .._abi.constants import (
    BLOCK_CHANNELS,
    BLOCK_SIZES,
    MAX_BLOCKS,
    NARROW_SUM_WIDTH,
    TREE_THREADS,
    routing_blocks,
    sum_width,
)
from .._abi.layout import HeapLayout
from .._abi.shape import ceil_div
from .streaming import NIC_BYTES_PER_NS

_BLOCK_BYTES = 4096  # the least work that is worth another block
_WARP = 32
_MANY_RANKS = 96  # whose routing blocks leave few of a GPU's processors for the rows
_FEW_BYTES = 2**18
_LONE_BLOCK_SIZES = (640, BLOCK_SIZES[-1])  # a processor has registers for only one such block
_TREE_BLOCK_SIZES = (BLOCK_SIZES[0], TREE_THREADS)
_SLOW_LINK_BYTES_PER_NS = 16


class Work(NamedTuple):
    blocks: int  # more would have nothing to do
    threads: int  # over the whole grid, for everything to be in flight at once
    least_threads: int = 0  # in a block
    sizes: tuple[int, ...] = BLOCK_SIZES

    def grid(self, most_blocks: int, wave: int) -> tuple[int, int]:
        blocks = max(1, min(self.blocks, most_blocks))
        # A wave more than the work takes is left free to watch the peers.
        wanted = max(self.threads // blocks, self.least_threads) + wave
        return blocks, next((size for size in self.sizes if size >= wanted), self.sizes[-1])


ONE_BLOCK = Work(1, 0)
AFTER_A_FAILURE = Work(16, 0)  # for a kernel that has no work otherwise
BESIDE_EACH_OTHER = BLOCK_SIZES[-1] // 2  # a multiprocessor has registers for two such blocks


def dispatch_fetch(layout: HeapLayout) -> Work:
    """A wave for each manifest, in the fewest blocks, since they all stay during a long wait."""
    threads = (layout.shape.world_size - 1) * _WARP
    return Work(ceil_div(threads, BLOCK_SIZES[-1]), threads)


def node_sums(layout: HeapLayout, tokens: int) -> Work:
    """The blocks allow for the most, and their size for as many tokens as this rank sent."""
    shape, sources = layout.shape, layout.topology.relayed_sources(layout.shape.world_size)
    most = min(sources, shape.top_k) * shape.max_tokens * shape.row_bytes
    likely = min(sources, shape.top_k) * tokens * shape.hidden
    return Work(ceil_div(most, _BLOCK_BYTES), likely // BLOCK_CHANNELS, sizes=_TREE_BLOCK_SIZES)


def dispatch_send(layout: HeapLayout, tokens: int) -> Work:
    shape = layout.shape
    moved = tokens * shape.row_bytes
    blocks = routing_blocks(shape.world_size) + ceil_div(moved, _BLOCK_BYTES)
    return Work(blocks, moved // 32, tokens * shape.top_k)


def send_blocks_per_processor(layout: HeapLayout, tokens: int) -> int:
    """With many ranks, one block on each would write several manifests before its rows. Letting
    small blocks share them saves 3 us of a dispatch of 8 tokens at 256 ranks on an H200."""
    if layout.shape.world_size < _MANY_RANKS or not layout.topology.has_put_peers:
        return 1
    _, threads = dispatch_send(layout, tokens).grid(MAX_BLOCKS, _WARP)
    return BLOCK_SIZES[-1] // threads


def totals_send(layout: HeapLayout, tokens: int) -> Work:
    """A block for each peer, and in it a thread for each token."""
    return Work(layout.shape.world_size, 0, tokens)


def totals_receive(layout: HeapLayout) -> Work:
    """A wave for each expert."""
    return Work(1, layout.local_experts * _WARP)


def first_copy_block(layout: HeapLayout, tokens: int, blocks: int) -> int:
    """Routing blocks copy no rows, unless that would leave too few others to do so."""
    routing = routing_blocks(layout.shape.world_size)
    wanted = min(ceil_div(tokens * layout.shape.row_bytes, _BLOCK_BYTES), 3 * routing)
    return routing if blocks >= routing + wanted else 0


def copied_rows(layout: HeapLayout, tokens: int) -> Work:
    """Only the kernels know how many rows the peers sent. The blocks allow for the most, and their
    size for as many as this rank sent."""
    shape = layout.shape
    most = shape.world_size * layout.pair_rows * shape.row_bytes
    return Work(ceil_div(most, _BLOCK_BYTES), tokens * shape.top_k * shape.row_bytes // 128)


def dispatch_receive(layout: HeapLayout, tokens: int) -> Work:
    """Blocks that start early fill the gaps that the kernel before has left, so some processors get
    two and others none, and the next kernel inherits that. Large blocks even it out again, which
    saves 0.4 us of a round trip of 8 or 32 tokens on an H100."""
    return copied_rows(layout, tokens)._replace(sizes=_LONE_BLOCK_SIZES)


def outputs(layout: HeapLayout, tokens: int) -> Work:
    """A combine's send. On an H100, 1024 threads beat 512 by up to 1 us if 256 are too few."""
    return copied_rows(layout, tokens)._replace(sizes=(BLOCK_SIZES[0], BLOCK_SIZES[-1]))


def encoded_rows(layout: HeapLayout, tokens: int) -> Work:
    """A thread that quantizes takes fewer bytes than one that copies."""
    work = copied_rows(layout, tokens)
    return Work(work.blocks, 4 * work.threads)


def rank_sums(layout: HeapLayout, tokens: int) -> Work:
    """A thread for each block of channels, in as many sums as this rank's tokens can have."""
    shape = layout.shape
    channels = tokens * min(shape.top_k, shape.world_size) * shape.hidden
    blocks = copied_rows(layout, tokens).blocks
    return Work(blocks, channels // BLOCK_CHANNELS, sizes=_TREE_BLOCK_SIZES)


def row_numbers(layout: HeapLayout, tokens: int) -> Work:
    """A combine that is read in place sends a number for each row; peers likely sent as many."""
    return Work(ceil_div(max(tokens, 32) * layout.shape.top_k, BLOCK_SIZES[0]), 0)


def homes(layout: HeapLayout) -> Work:
    """A block for each peer."""
    return Work(layout.shape.world_size, 0)


def few_tokens(layout: HeapLayout) -> int:
    """Up to this many, sums are spread over more threads."""
    return _FEW_BYTES // layout.shape.row_bytes


def spread_sums(layout: HeapLayout, tokens: int) -> Work:
    moved = tokens * layout.shape.row_bytes
    return Work(ceil_div(moved * layout.shape.top_k, _BLOCK_BYTES), moved // NARROW_SUM_WIDTH)


def sums(layout: HeapLayout, tokens: int) -> Work:
    blocks = spread_sums(layout, tokens).blocks
    return Work(blocks, tokens * layout.shape.row_bytes // sum_width(layout.shape.top_k))


def tree_sums(layout: HeapLayout, tokens: int) -> Work:
    threads = tokens * layout.shape.hidden // BLOCK_CHANNELS
    return Work(spread_sums(layout, tokens).blocks, threads, sizes=_TREE_BLOCK_SIZES)


def overlapping_sums(layout: HeapLayout, tokens: int) -> Work:
    """Beside the next round's send, smaller blocks save 1.5 us a round on an H100."""
    return sums(layout, tokens)._replace(sizes=BLOCK_SIZES[:-1])


def long_wait_ns(layout: HeapLayout) -> int:
    """After this long, most blocks of a waiting kernel leave their work to the rest. That slows the
    work, so the wait must be longer than the most rows can take on a slow link."""
    shape = layout.shape
    return 1_000_000 + shape.max_tokens * shape.top_k * shape.row_bytes // _SLOW_LINK_BYTES_PER_NS


def short_wait_ns(layout: HeapLayout) -> int:
    """A send that waits for its node delays what follows it. That pays for about as long as a full
    call's outputs would take on a NIC, and as ranks that run in step may still be apart."""
    shape = layout.shape
    return 50_000 + shape.max_tokens * shape.top_k * shape.row_bytes // NIC_BYTES_PER_NS
