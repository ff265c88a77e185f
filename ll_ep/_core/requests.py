"""What an interface asks of an exchange. Everything in a request has been checked."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._abi.batch_outputs import BatchForm
from .._abi.constants import MAX_BLOCKS, Payload, Purpose
from .._abi.outputs import OutputSpec
from .handle import BatchHandle, Handle


class Identity(NamedTuple):
    """Which call of a program a dispatch is. Ranks that differ in it are out of step."""

    tag: int = 0
    purpose: int = int(Purpose.PLAIN_CALL)


UNTAGGED = Identity()


@dataclass(slots=True)
class DispatchRequest:
    spec: OutputSpec
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # if x is quantized already
    global_scale: torch.Tensor | None = None
    out: tuple[torch.Tensor, torch.Tensor | None] | None = None  # for the data and the scales
    identity: Identity = UNTAGGED
    origin: torch.Tensor | None = None  # the plan of the dispatch whose routing this one repeats
    steps_left: int = 0  # of its batch, which this rank takes even if this one fails
    may_stay_in_place: bool = True  # the result may be a view of the heap
    records_ranges: bool = False  # the plan says where each source's rows for an expert lie
    note: int = 0  # a word for every rank
    micro_batch: int = 0  # 1 or 2 if a layer overlaps them, which all ranks must agree on
    first_token: int = 0  # of x in the caller's batch, for messages
    first_turn: int = 0  # of x's first token among an expert's replicas, on rank 0
    expert_table: torch.Tensor | None = None  # in place of the buffer's own
    send_sms: int = MAX_BLOCKS  # the most that the send occupies
    keeps_own_rows: bool = False  # the receive reads them from x

    @property
    def tensors(self) -> list[torch.Tensor | None]:
        """Those that the send reads."""
        return [self.x, self.scales, self.ids, self.weights, self.global_scale, self.origin]


@dataclass(slots=True)
class BatchRequest:
    """A dispatch of any number of tokens."""

    form: BatchForm
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bound: int | None = None  # on the tokens of any rank
    waits: bool = False  # on the host, for a result of exact size. Otherwise there is a bound
    rows: int | None = None  # of the result, if the caller knows them to be enough
    origin: BatchHandle | None = None  # the batch whose routing this one repeats
    identity: Identity = UNTAGGED
    expert_table: torch.Tensor | None = None  # in place of the buffer's own
    # Takes this rank's refusal in place of its being raised. The result is then void and empty.
    holds_back: Callable[[Exception], None] | None = None
    bound_name: str = "bound"  # for messages, as is the next
    first_token: int = 0
    send_sms: int = MAX_BLOCKS

    def too_many(self, most: int) -> ValueError:
        if self.bound is None:
            return ValueError(f"x has {len(self.x)} tokens; dispatch at most {most} at a time")
        return ValueError(
            f"x has {len(self.x)} tokens but {self.bound_name}={most}; dispatch fewer at a time, "
            "or raise that limit on every rank"
        )


@dataclass(slots=True)
class CombineRequest:
    handle: Handle
    y: torch.Tensor | None  # None tells the peers that this rank's experts have failed
    weights: torch.Tensor | None = None
    by_token: bool = False  # each rank returns one sum for a token
    fp8: bool = False
    out: torch.Tensor | None = None
    pitch: int = 0  # the bytes from one row of y to the next, if they lie apart
    ids: torch.Tensor | None = None  # int64, needed if the layout revises ids
    by_node: bool = False  # and relays add those up for their nodes
    send_sms: int = MAX_BLOCKS
    payload: int = int(Payload.OUTPUTS)
    keeps_own_rows: bool = False  # in y, which must then stay as it is until the receive

    @property
    def sums_rows(self) -> bool:
        """Whether an output is the sum of a token's rows of y, rather than one of them."""
        return self.by_token and not self.handle.spec.by_rank


class Schedule(NamedTuple):
    """When and where the halves of a call are launched."""

    deferred: bool = False  # only send
    raises: bool = True  # what kernels have reported, before sending
    stream: int | None = None  # in place of the current one, after all that this holds
    # Entered round the receive, given the call's handle and the stream.
    observer: Callable[[Handle, int], AbstractContextManager[None]] | None = None
    in_run: bool = False  # the call is one step of a longer one
    borrows: bool = False  # the inputs of a deferred call stay as they are until its receive

    @property
    def copies_inputs(self) -> bool:
        return self.deferred and not self.borrows


AT_ONCE, DEFERRED = Schedule(), Schedule(deferred=True)
BORROWING = Schedule(deferred=True, borrows=True)
ROUND = Schedule(deferred=True, raises=False, in_run=True, borrows=True)
