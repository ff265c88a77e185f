"""The structs that kernels take as arguments, and those that they keep in memory.

Each class becomes a ctypes structure, and config.h declares it in C++ with the same layout.
"""

import ctypes
import inspect
from typing import Annotated, Any, TypeVar, dataclass_transform

T = TypeVar("T")

Int = Annotated[int, "int", ctypes.c_int32]
U32 = Annotated[int, "u32", ctypes.c_uint32]
U64 = Annotated[int, "u64", ctypes.c_uint64]
Float = Annotated[float, "float", ctypes.c_float]
Flag = Annotated[bool, "bool", ctypes.c_bool]
U16 = Annotated[int, "u16", ctypes.c_uint16]
Byte = Annotated[int, "u8", ctypes.c_uint8]
# An address, or an offset into the plan or a manifest. Uses add the C++ type.
Pointer = Annotated[int, ctypes.c_uint64]
Offset = Annotated[int, ctypes.c_uint32]
Bytes = Annotated[Pointer, "u8*"]
ConstBytes = Annotated[Pointer, "const u8*"]
ConstFloats = Annotated[Pointer, "const float*"]

STRUCTS: list[Any] = []  # in the order of declaration


def _types_of(annotation: Any) -> tuple[str, Any]:
    """A field's type in C++ and in ctypes."""
    if annotation in STRUCTS:
        return annotation.__name__, annotation
    notes = annotation.__metadata__
    cpp, ctype = notes if isinstance(notes[0], str) else reversed(notes)
    return cpp, ctype


@dataclass_transform()
def struct(description: type[T]) -> type[T]:
    """Fields that a call leaves out are zero."""
    fields = {name: _types_of(a) for name, a in inspect.get_annotations(description).items()}
    members = {
        "__doc__": description.__doc__,
        "__slots__": (),  # so that a misspelt field is an error
        "__reduce__": lambda self: (type(self).from_buffer_copy, (bytes(self),)),
        "_fields_": [(name, ctype) for name, (_, ctype) in fields.items()],
        "cpp_types": {name: cpp for name, (cpp, _) in fields.items()},
        "alignment": getattr(description, "alignment", 0),
    }
    STRUCTS.append(type(description.__name__, (ctypes.Structure,), members))
    return STRUCTS[-1]


def blank(structure: type[T], **fields: Any) -> T:
    """One of zeros, but for some fields."""
    return structure(**fields)


def fields_of(structure: Any) -> list[str]:
    return list(structure.cpp_types)


# Records, which kernels write to heaps and plans.


@struct
class Route:
    """One choice of a token: an expert, which is negative for none, and its weight."""

    alignment = 8  # for one load
    target: Int
    weight: Float


@struct
class Term:
    """A choice on its expert's rank: a row of y, which is negative for other ranks' choices."""

    alignment = 16
    row: Int
    weight: Float
    expert: Int  # among that rank's
    unused: Int


@struct
class NodeTerm:
    """A rank's sum for a token, which a relay reads. The address is negative for none."""

    alignment = 8
    address: Int  # with the number of the source that the relay serves in place of a rank
    rank: U32  # within the node


@struct
class TokenBitmap:
    """Which of 32 tokens go to a peer, and how many earlier ones do."""

    alignment = 8
    bits: U32
    earlier: U32


@struct
class Addresses:
    """Where the output for a choice will arrive, for each listing."""

    alignment = 8
    by_entry: Int
    by_token: Int


@struct
class PlannedRow:
    """A row of y, and the address to which it goes."""

    alignment = 8
    row: U32
    address: Int


@struct
class ManifestHeader:
    """What a dispatch tells each peer about the call as a whole."""

    alignment = 16
    # In the sender's combine inbox, for this peer's outputs. A batch's totals have no outputs, and
    # say here how many tokens go to this peer in all rounds.
    first_place: U32
    signature: U32
    note: U32  # any word of the caller's
    global_scale: U32  # its bits
    shape_digest: U32
    tag: U32  # the caller's, or the serial of the dispatch whose routing this one repeats
    position: U32  # equal on ranks that are at the same place in their sequences of calls
    plan: U32  # stands for its address, by which the sender's own receive knows the call


@struct
class SmallHeader:
    """What a manifest also says where calls may be polled."""

    alignment = 16
    lines: U32  # that the dispatch would cover of the inbox, or 0 unless it is small
    tokens: U32  # of the sender's call
    sizes: U32  # which a counted dispatch has in its tag
    bytes: U32  # of the manifest


@struct
class StoredHome:
    """Whether the experts store a peer's outputs in its inbox, and for which combine."""

    is_open: U32
    epoch: U32


@struct
class NodeHeader:
    """What a manifest also says on the relay route. Places are in the sender's combine inbox."""

    alignment = 16
    tag: U32
    node_tokens: U32  # that go to any rank of this peer's node
    node_place: U32  # for the node's outputs
    token_place: U32  # for this peer's, if it returns one for each token


@struct
class RelayedSource:
    """Where a relay returns its node's sums for one rank, and how many there are."""

    alignment = 8
    node_place: U32
    by_node: U32


@struct
class Message:
    """What a send has staged for one peer, to be posted in chunks. Offsets are in the heaps."""

    alignment = 16
    target: U64
    source: U64
    bytes: U64
    first_bytes: U64  # of the first chunk, unless that is the last, which takes all that is left
    chunk_bytes: U32  # of each one between
    chunks: U32
    tag: U32  # ABSENT if nothing is to be sent
    epoch: U32


@struct
class RowLayout:
    """A row of one format as it travels: its data, its scales, and on the way out its routes."""

    format: Int
    group: U32  # channels that share a scale
    data_bytes: U32
    scales_at: U32
    scale_bytes: U32
    scale_words: U32
    stride: U32  # without the routes
    routes_at: U32
    token_stride: U32  # with them


# A kernel's first argument.


@struct
class Peer:
    """How to reach a rank."""

    alignment = 16
    heap: Bytes  # null if it has no address here
    path: Int
    pe: Int  # its number in the SHMEM library


@struct
class RowRegion:
    """A region whose place depends on the token cap. All three count lines."""

    offset: U32
    stride0: U32
    stride1: U32


@struct
class HeapRegions:
    """See HeapLayout."""

    manifests: RowRegion
    dispatch_inbox: RowRegion
    combine_inbox: RowRegion
    input_rows: RowRegion
    inputs: RowRegion
    staged_tokens: RowRegion
    staged_outputs: RowRegion
    staged_sums: RowRegion
    relay_inbox: RowRegion


@struct
class PlanArrays:
    """The parts of a plan whose place depends on the token cap. See HeapLayout."""

    addresses: Annotated[Offset, "Array<Addresses>"]
    choices: Annotated[Offset, "Array<Route>"]
    rows: Annotated[Offset, "Array<PlannedRow>"]
    tokens: Annotated[Offset, "Array<PlannedRow>"]
    terms: Annotated[Offset, "Array<Term>"]
    own_rows: Annotated[Offset, "Array<u32>"]
    src_rank: Annotated[Offset, "Array<int>"]
    src_token: Annotated[Offset, "Array<int>"]
    row_weights: Annotated[Offset, "Array<float>"]
    node_addresses: Annotated[Offset, "Array<int>"]
    node_terms: Annotated[Offset, "Array<NodeTerm>"]


@struct
class OptionalRound:
    """A round of a batch that this rank has no tokens for; see csrc/sync/optional_rounds.h."""

    needed_rounds: Annotated[Pointer, "const u32*"] = 0  # null for any other call
    round: U32 = 0


@struct
class Rank:
    """The rank that runs a kernel."""

    optional: OptionalRound  # the only field that changes between calls
    heap: Bytes
    peers: Annotated[Pointer, "const Peer*"]
    status: Bytes  # in host memory
    index: Int
    max_tokens: U32
    shape_digest: U32
    entries: Annotated[Offset, "Array<u32>"]  # of a manifest
    handover_ns: U64  # after which a wait counts as long
    regions: HeapRegions
    plan: PlanArrays
    message_manifest_bytes: U32  # the room for them in one message
    dispatch_third: U32  # bytes of a slot; see csrc/sync/small_calls.h
    combine_third: U32


# A kernel's second argument.


@struct
class Routes:
    """The ids and weights of a call's tokens."""

    ids: ConstBytes = 0
    weights: ConstFloats = 0  # null stands for ones
    expert_map: Annotated[Pointer, "const int*"] = 0
    tokens: Int = 0
    id_bytes: Byte = 0
    first_turn: U32 = 0  # that token 0 has among an expert's replicas


@struct
class Posters:
    """The blocks of a send that post its puts, which are its last."""

    first_block: Int = 0
    posting: Byte = 0


@struct
class DispatchSend:
    """The first half of a dispatch."""

    plan: Bytes
    posters: Posters
    routes: Routes
    x: ConstBytes
    signature: U32
    row: RowLayout
    first_copy_block: Int  # blocks before it only route
    note: U32 = 0
    tag: U32 = 0
    steps_left: U32 = 0  # of a batch, which its rank takes whatever happens
    origin: Bytes = 0  # the plan of the dispatch whose routing this one repeats
    first_token: U32 = 0  # of x in the caller's batch, for messages
    keeps_own_rows: Flag = False  # the receive reads them from x
    streams: Flag = False  # its puts go in chunks
    small_lines: U32 = 0  # that it covers of a peer's inbox, if it is small
    scales: ConstBytes = 0  # if x is quantized already
    global_scale: ConstFloats = 0
    data_in_place: U64 = 0  # offsets in the heap, if the result is read in place
    scales_in_place: U64 = 0


@struct
class DispatchReceive:
    """The second half of a dispatch."""

    plan: Bytes
    x: Bytes
    scales: Annotated[Pointer, "u32*"]
    ids: Annotated[Pointer, "int*"]
    weights: Annotated[Pointer, "float*"]
    row: RowLayout
    layout: Int
    rows: U32  # of one expert, or in all if the result has no dimension for experts
    expert_alignment: U32
    signature: U32
    first_load: U32  # of the counters in the heap to which it adds its experts' rows
    waits_for_readers: Flag
    records_ranges: Flag


@struct
class TotalsSend:
    """The first half of the call that opens a batch."""

    empty: DispatchSend  # the call, as a dispatch of no tokens
    routes: Routes  # of the whole batch
    posters: Posters


@struct
class TotalsReceive:
    """Its second half, which writes the batch's summary."""

    plan: Bytes
    expert_alignment: U32
    signature: U32
    first_load: U32
    overlaps: Flag = False  # the send before it; see csrc/sync/overlap.h


@struct
class RoundReceive:
    """The second half of one round of a batch. The result is that of all rounds."""

    x: Bytes
    scales: Annotated[Pointer, "u32*"]
    ids: Bytes
    weights: Annotated[Pointer, "float*"]
    sources: Annotated[Pointer, "u32*"]  # each row's rank, then its token, then its choices as bits
    rows: U32
    expert_alignment: U32
    signature: U32
    first_load: U32
    row: RowLayout
    scale_words: U32  # that the result keeps of a row's
    scale_row_step: U32
    scale_word_step: U32
    tiles_scales: Flag  # in place of those steps
    id_bytes: Byte
    zeroes_padding: Flag
    unweighted: Flag  # a combine ignores the weights
    is_last: Flag = False  # of those that the host launches
    overlaps: Flag = False
    tokens: U32 = 0  # that this rank has sent in the round
    round: U32 = 0
    plan: Bytes = 0
    summary: Bytes = 0  # null if the batch has only this round, which then writes it
    earlier: Bytes = 0  # the plan of the round before, or at first the summary
    own_x: ConstBytes = 0  # what the send was given, if it has kept this rank's own rows there
    own_scales: ConstBytes = 0


@struct
class RepeatCheck:
    """Follows a dispatch that has repeated the routing of another."""

    origin: Bytes  # the plans of that one, of this one's first step, and of its last
    first: Bytes
    last: Bytes
    x: Bytes
    bytes: U64


@struct
class CombineMode:
    """How a combine's outputs travel."""

    listing: Byte
    by_rank: Flag  # the dispatch's layout
    fp8: Flag
    input: Byte  # 0, or 1 + the slot of the combine input that peers read in place
    by_node: Flag  # relays sum each token's rows
    in_blocks: Flag  # the rows are sums of the tree
    bits: Byte  # to which the tree rounds, or 0 if there is none
    tag: U32  # all that these options put in the combine's tag


@struct
class KeptChoices:
    """Copies that a send makes for its receive, so that the caller may overwrite the originals."""

    weights: ConstFloats = 0
    ids: Annotated[Pointer, "const i64*"] = 0  # if the layout revises ids
    kept_weights: Annotated[Pointer, "float*"] = 0
    kept_ids: Annotated[Pointer, "i64*"] = 0
    count: U32 = 0


@struct
class CombineSend:
    """The first half of a combine."""

    plan: Bytes
    y: ConstBytes
    mode: CombineMode
    failed: Flag  # there is no y, and peers are told so
    tokens: U16  # that this rank has sent, as a guess at the work
    pitch: U32  # from one row of y to the next
    head_rows: U32 = 0  # of each message, which are staged and posted first
    keeps_own_rows: Flag = False  # the receive reads them from y
    has_homes: Flag = False  # the experts have stored outputs there
    outstanding: Byte = 0  # earlier combines, as far as the host knows
    held_slots: Byte = 0  # in place, a bit for each that this combine gives back
    marked_slots: Byte = 0  # those of them that were marked when they were taken


@struct
class LoneCombineSend:
    """The same, as a kernel of its own."""

    send: CombineSend
    choices: KeptChoices
    posters: Posters


@struct
class CombineHomes:
    """Comes before experts that store their outputs where the next combine would."""

    plan: Bytes
    y: Bytes
    homes: Annotated[Pointer, "u64*"]
    rows: U32  # of y
    listing: Byte


@struct
class AwaitReaders:
    """Frees a combine input for the experts."""

    slot: Byte


@struct
class CombineReceive:
    """The second half of a combine."""

    plan: Bytes
    weights: ConstFloats  # null keeps those of the dispatch
    ids: Annotated[Pointer, "const i64*"]  # if the layout revises ids
    out: Bytes
    tokens: U32
    mode: CombineMode
    own_y: ConstBytes = 0  # what the send was given, if it has kept this rank's own rows there
    pitch: U32 = 0
    overlaps: Flag = False


@struct
class WholeDispatch:
    """Both halves of a dispatch."""

    send_blocks: Int
    send: DispatchSend
    receive: DispatchReceive


@struct
class WholeCombine:
    """Both halves of a combine."""

    send_blocks: Int
    send: CombineSend
    receive: CombineReceive


@struct
class DispatchFetch:
    """Copies this rank's manifests from its node's relays."""

    flushes: Flag  # they do so first
    streams: Flag  # as the receive does


@struct
class DispatchRelay:
    """Flushes other nodes' dispatches for this node's ranks."""

    ahead: U32 = 0  # earlier calls that have yet to be received


@struct
class CombineRelay:
    """Sums this node's outputs for other nodes, and posts them."""

    plan: Bytes
    mode: CombineMode
    patience_ns: U64  # with the node's other ranks
    posters: Posters
    head_rows: U32  # as in a send


@struct
class FlushArrivals:
    """Waits for a call, and has the transport make its rows visible."""

    kind: Byte


@struct
class FinishPuts:
    """Waits until this rank's puts have arrived."""

    even_to_lost_peers: Flag


@struct
class Delay:
    """Holds a stream up."""

    nanoseconds: Annotated[Pointer, "const u32*"]


@struct
class ReadClock:
    """Notes the time."""

    nanoseconds: Annotated[Pointer, "u64*"]


# Each kernel of csrc/kernels.cpp, and its second argument.
KERNELS = {
    "dispatch_send": DispatchSend,
    "dispatch_receive": DispatchReceive,
    "dispatch_totals_send": TotalsSend,
    "dispatch_totals_receive": TotalsReceive,
    "dispatch_round_receive": RoundReceive,
    "dispatch_check_repeat": RepeatCheck,
    "combine_send": LoneCombineSend,
    "combine_receive": CombineReceive,
    "combine_receive_few": CombineReceive,
    "combine_round_receive": CombineReceive,
    "combine_send_sums": LoneCombineSend,
    "combine_send_sums_block12": LoneCombineSend,
    "combine_receive_sums": CombineReceive,
    "combine_receive_sums_block12": CombineReceive,
    "combine_receive_leaves": CombineReceive,
    "combine_homes": CombineHomes,
    "combine_await_readers": AwaitReaders,
    "delay": Delay,
    "read_clock": ReadClock,
}
WHOLE_KERNELS = {
    "dispatch_whole": WholeDispatch,
    "dispatch_whole_by_rank": WholeDispatch,
    "combine_whole": WholeCombine,
    "combine_whole_few": WholeCombine,
}
SMALL_KERNELS = {
    "dispatch_send_small": DispatchSend,
    "dispatch_receive_small": DispatchReceive,
    "dispatch_whole_small": WholeDispatch,
    "dispatch_whole_by_rank_small": WholeDispatch,
    "combine_send_small": LoneCombineSend,
    "combine_receive_small": CombineReceive,
    "combine_whole_small": WholeCombine,
}
FP8_KERNELS = {
    "combine_send_fp8": LoneCombineSend,
    "combine_receive_fp8": CombineReceive,
    "combine_receive_leaves_fp8": CombineReceive,
}
PUT_KERNELS = {
    "dispatch_receive_chunks": DispatchReceive,
    "flush_arrivals": FlushArrivals,
    "finish_puts": FinishPuts,
}
RELAY_KERNELS = {
    "dispatch_fetch": DispatchFetch,
    "dispatch_relay": DispatchRelay,
    "combine_relay": CombineRelay,
}
