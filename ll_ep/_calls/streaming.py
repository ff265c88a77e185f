"""Which calls by puts go in chunks, and how large a combine's head is; see docs/protocol.md. Any
choice gives the same bits."""

import math

from .._abi.constants import CHUNKS
from .._abi.layout import HeapLayout
from .._abi.shape import ceil_div

NIC_BYTES_PER_NS = 50
_NVLINK_BYTES_PER_NS = 360
_COPIED_BYTES_PER_NS = 1600  # within a GPU
_NEWS_NS = 5000  # from a chunk's landing until a receive has copied its first rows
_POSTING_BYTES = 2500 * NIC_BYTES_PER_NS  # that leave while a wave posts one put
_LEAST_PUT_BYTES = 400 * NIC_BYTES_PER_NS  # or while a proxy thread passes one on
_MANY_BYTES = 2**21  # of the smallest combine that streams


def _chance_of_node(layout: HeapLayout) -> float:
    """That a token goes to a given node, with even routing."""
    return 1 - (1 - 1 / layout.topology.nodes(layout.shape.world_size)) ** layout.shape.top_k


def streamed_tokens(layout: HeapLayout) -> tuple[int, int]:
    """From how many tokens a dispatch and a combine stream, reckoned for even routing.

    A dispatch's chunks must each keep the NIC busy for as long as the next takes to post, and its
    rows must take longer to copy than the news of a chunk takes. A combine must have so many rows
    that its head is staged well before them all.
    """
    shape, topology = layout.shape, layout.topology
    nodes = topology.nodes(shape.world_size)
    to_one_node = shape.hidden * _chance_of_node(layout)  # a token's bytes, in FP8
    chunk = max(_LEAST_PUT_BYTES, _POSTING_BYTES / max(nodes - 1, 1))
    copied = _NEWS_NS * (_NVLINK_BYTES_PER_NS if topology.relays else _COPIED_BYTES_PER_NS)
    dispatch = max(CHUNKS * chunk / to_one_node, copied / (shape.top_k * shape.hidden))
    return math.ceil(dispatch), ceil_div(_MANY_BYTES, shape.top_k * shape.row_bytes)


def _least_head(layout: HeapLayout, streamed_tokens: int) -> float:
    """The rows that leave while the rest are posted: a third of the smallest call that streams."""
    return streamed_tokens * layout.shape.top_k / 3


def head_of_outputs(layout: HeapLayout, tokens: int, streamed_tokens: int, put_peers: int) -> int:
    """The rows of each message that a combine posts first. They must keep the NIC busy while the
    others are stored, which across NVLink takes as long as an eighth of all would on the NIC."""
    rows = _least_head(layout, streamed_tokens) + tokens * layout.shape.top_k / 8
    return math.ceil(rows / max(put_peers, 1))


def head_of_sums(layout: HeapLayout, tokens: int, streamed_tokens: int) -> int:
    """The same for a relay, whose sums take several rows each. It is 0 if few would be left."""
    sums = tokens * _chance_of_node(layout)
    sources = layout.topology.relayed_sources(layout.shape.world_size)
    head = math.ceil(_least_head(layout, streamed_tokens) / max(sources, 1) + sums / 4)
    return head if head < 3 / 4 * sums else 0
