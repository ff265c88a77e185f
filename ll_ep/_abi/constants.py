"""Enums and numbers that both sides use. config.h declares each under the same name."""

from enum import IntEnum


class Kind(IntEnum):
    DISPATCH = 0
    COMBINE = 1


class Half(IntEnum):
    SEND = 0
    RECEIVE = 1


class Layout(IntEnum):
    EXPERT_LAYOUT = 0
    PACKED_LAYOUT = 1
    RANK_LAYOUT = 2


class Listing(IntEnum):
    """What a combine returns a row for: each entry of a manifest, or each token in it."""

    BY_ENTRY = 0
    BY_TOKEN = 1


class Merging(IntEnum):
    """How early a combine sums by the tree. Every choice but the first gives the same bits."""

    NO_TREE = 0  # it adds a token's outputs in the order of its choices
    AT_HOME = 1
    ON_RANKS = 2  # those of the experts
    AT_RELAYS = 3  # and on the ranks before that


class Path(IntEnum):
    """How a peer is reached. See csrc/paths."""

    NO_PATH = 0
    MAPPED_PATH = 1
    PUT_PATH = 2


class Peers(IntEnum):
    """Only the benchmark has mirrors; see csrc/testing/mirror.h."""

    REAL_PEERS = 0
    MIRRORS = 1
    WIRED_MIRRORS = 2


class Posting(IntEnum):
    """Who carries out a put."""

    BY_WAVE = 0  # which hands it to the transport
    BY_BLOCK = 1  # which copies it, if the peer has an address here
    SIGNAL_ONLY = 2  # nobody, so that a benchmark can time the kernels alone


class Field(IntEnum):
    """What two ranks' calls can differ in."""

    NO_FIELD = 0
    RECV = 1
    COMBINE_METHOD = 2
    REDUCE = 3
    COMBINE_QUANT = 4
    PURPOSE = 5
    METHOD = 6
    ORIGIN = 7
    TAG = 8
    BOUND = 9
    SHAPE = 10
    DISPATCH_QUANT = 11
    OVERLAP = 12
    LAYOUT = 13
    GLOBAL_SCALE = 14
    POSITION = 15


class Purpose(IntEnum):
    """Who makes a dispatch, and for what. Each has tags of its own."""

    PLAIN_CALL = 0
    PLAIN_BACKWARD = 1
    LAYER_FORWARD = 2
    LAYER_INPUTS = 3  # which its backward pass sends again
    LAYER_GRADIENTS = 4
    LAYER_AGREEMENT = 5  # on what follows a chunk
    TURN = 6  # settles which layer of the sharded models runs next


class Payload(IntEnum):
    """What a combine brings home."""

    OUTPUTS = 0
    CHOICE_VALUES = 1  # for combine_weights
    ROW_GRADIENTS = 2
    WEIGHT_GRADIENTS = 3


class Halt(IntEnum):
    """Why a rank cannot go on before a reset. The codes above these are for a `Field`."""

    NOT_HALTED = 0
    MASKED_BY_PEER = 1
    OUT_OF_TURN = 2  # a graph was replayed between the halves of a call
    SLOT_OVERWRITTEN = 3  # or while a result was held in place
    OTHER_EXPERT_MAP = 4
    CHOICES_CHANGED = 5  # after their outputs were summed
    OUT_OF_STEP = 6  # plus the field that shows it


class Step(IntEnum):
    """What a call of the dispatch kind is."""

    WHOLE_DISPATCH = 0
    TOTALS_STEP = 1  # which opens a batch
    ROUND_STEP = 2


class Refusal(IntEnum):
    """Why a rank's part in a batch is void."""

    NOT_REFUSED = 0
    TOO_MANY_TOKENS = 1
    NO_MEMORY = 2
    ROUTING_CHANGED = 3
    PEERS_CHANGED = 4  # found by the receiver, and so never sent


class Withheld(IntEnum):
    """Why a combine brings a peer no outputs."""

    NOT_WITHHELD = 0
    DISPATCH_MISSED = 1
    EXPERTS_FAILED = 2


ENUMS = (
    *(Kind, Half, Layout, Listing, Merging, Path, Peers, Posting),
    *(Field, Purpose, Payload, Halt, Step, Refusal, Withheld),
)
DISPATCH, COMBINE = map(int, Kind)  # an enum is slower as an index
KINDS = ("dispatch", "combine")
LAYOUTS = ("expert", "packed", "rank")  # the public names, in the order of Layout

SLOTS = 2  # calls of one kind that can be under way
EPOCH_TICKS = 4096  # what one kernel adds to a counter, two or more from each block
MAX_BLOCKS = EPOCH_TICKS // 2
BLOCK_SIZES = (256, 512, 1024)  # on a GPU
LINE_BYTES = 128
MAX_ALIGNMENT = 256  # of a packed expert, in rows
MAX_BATCH_TOKENS = 2**18  # so that any result has fewer than 2**31 rows
MAX_TAG = 2**32 - 1
MAX_HEAP_BYTES = LINE_BYTES * 2**32  # kernels count lines in 32 bits
STAGED_SHARES = 3  # staging holds a combine of so many times a rank's even share of the outputs
CHUNKS = 4  # the most puts that carry one message
BLANK, ESCAPE = 2**31 - 1, 2**31 - 2  # words of a polled row; see csrc/rows/polled.h
MAX_SMALL_LINES = 2**16 - 1  # that a small call covers of an inbox
MAX_POLLING_RANKS = 96  # a block has a line of each one's manifest in its shared memory
NARROW_SUM_WIDTH = 8  # the bytes of a row that a thread sums when there are few tokens
BLOCK_CHANNELS = 8  # that share an exponent in the tree's sums
NARROW_BITS = 12  # for each of them, with quant="block12"
TREE_THREADS = BLOCK_SIZES[1]  # the most in a block of a kernel that sums by the tree


def sum_width(top_k: int) -> int:
    """The bytes of a row that a thread sums. Many outputs for a token would fill its registers."""
    return 16 if top_k <= 8 else NARROW_SUM_WIDTH


def small_manifest_bytes(world_size: int) -> int:
    """The room for a small dispatch's manifest."""
    return LINE_BYTES * min(max(MAX_POLLING_RANKS // world_size, 1), 12)


def routing_blocks(world_size: int) -> int:
    """A dispatch has one for each peer's manifest, and one for its own plan."""
    return world_size + 1
