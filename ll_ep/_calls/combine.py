"""A combine: its checks, its result, and the addresses that its kernels get."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._abi.constants import COMBINE, Merging, Payload
from .._tensors import ALIGNMENT, aligned, for_kernel, overlap
from .call import AT_ONCE, Call, Round, Schedule
from .choices import choices_of, choices_of_rows, first_choices
from .exchange import Exchange
from .homes import require_their_combine
from .launches import CombineLaunches, combine_launches, combine_variant
from .options import CombineOptions, check_combine, merging_for
from .results import Handle
from .rounds import Rounds, Steps, all_rounds, copy_of, part_of

_FLOAT32 = (torch.float32,)
_KEPT_TABLES = 1024  # of about 2 KB, one for each number of tokens


class PreparedCombine:
    """What all combines with the same options have in common."""

    def __init__(self, exchange: Exchange, options: CombineOptions, by_rank: bool) -> None:
        check_combine(options, exchange.kernels.formats)
        self.options = options
        self.merging = merging_for(options, exchange.layout, by_rank)
        self.sums_by_node = self.merging == Merging.AT_RELAYS
        # Whether the receive adds rows as they are in y, so that it may read them there.
        self.sends_y = self.merging == Merging.NO_TREE and options.quant is None
        self.has_slots = bool(exchange.layout.in_place)
        launches = functools.partial(combine_launches, exchange.kernels, options, by_rank)
        self.launches = functools.lru_cache(_KEPT_TABLES)(launches)


class Combine(Round[Tensor]):
    """The arguments are `Buffer.combine`'s, with `name` for y as the caller knows it.

    With `is_checked`, y may be None. That tells the peers that this rank's experts have failed.
    """

    kind = COMBINE
    ids: Tensor | None = None  # int64, which DeepEP's low-latency mode is given again
    _has_homes = False  # at which the experts have stored their outputs
    _kept: tuple[Tensor, Tensor | None] | None = None  # the send's copies of the weights and ids

    def __init__(
        self,
        exchange: Exchange,
        options: CombineOptions | tuple[Any, Any],  # its first fields are quicker to make
        handle: Handle,
        y: Any,
        topk_weights: Any = None,
        out: Any = None,
        name: str = "y",
        is_checked: bool = False,
    ) -> None:
        spec, tokens, weights = handle.spec, handle.tokens, topk_weights
        if weights is not None and options[0] != "exact":
            options = CombineOptions(*options)._replace(weighs_late=True)
        try:
            prepared = exchange.prepared.get((options, spec.by_rank))
        except TypeError:  # the checks name an option that is not even hashable
            prepared = None
        if prepared is None:
            prepared = PreparedCombine(exchange, CombineOptions(*options), spec.by_rank)
            exchange.prepared[options, spec.by_rank] = prepared

        if not is_checked:
            shape, device, dtypes = exchange.shape, exchange.device, exchange.dtypes
            if handle.in_place:  # or a spent one would show as a strange y
                exchange.in_place.require_unspent(handle)
            y = for_kernel(name, y, spec.y.size, dtypes, device, "a row for each of recv.x")
            y = aligned(y) if y.data_ptr() % ALIGNMENT else y
            if weights is not None:
                size, meaning = (tokens, shape.top_k), "[tokens, top_k]"
                weights = for_kernel("topk_weights", weights, size, _FLOAT32, device, meaning)
                if spec.by_rank:
                    raise _weights_too_late(handle)
            if out is not None:
                size, meaning = (tokens, shape.hidden), "[tokens, hidden]"
                out = for_kernel("out", out, size, dtypes, device, meaning)

        if homes := exchange.comm.order.homes:
            is_as_in_y = prepared.sends_y and prepared.options.payload == Payload.OUTPUTS
            require_their_combine(homes, handle, y, is_as_in_y)
            self._has_homes = y is not None

        self.exchange = exchange
        self.kernels = exchange.kernels
        self.prepared: PreparedCombine = prepared
        self.tokens = tokens
        self.handle = handle
        self.is_batch = spec.is_batch
        self.plan = handle.plan if handle.plans is None else handle.plans
        self.y: Tensor | None = y
        self.weights: Tensor | None = weights
        self.out: Tensor | None = out

    def start(self, schedule: Schedule = AT_ONCE) -> Call[Tensor]:
        if self.handle.rounds > 1:
            rounds = Rounds(self.kernels, COMBINE, self._in_rounds(schedule))
            self.claim = rounds.claim_of_steps()
            return rounds.start(schedule)
        self.kernels.comm.access.run(COMBINE, self.send, schedule)
        return self

    def tensors(self) -> Sequence[Tensor | None]:
        plans, kept = (self.plan, self.handle.plan), self._kept or ()
        return [*plans, self.y, self.weights, self.ids, *kept, self._sums, self.out]

    def _in_rounds(self, schedule: Schedule) -> Steps[Tensor]:
        """Each round is an ordinary combine, whose plan names rows of the whole y."""
        exchange, size = self.exchange, self.exchange.shape.max_tokens
        y, weights, out = self.y, self.weights, self.out
        if schedule.copies_inputs:
            y, weights = copy_of(y), copy_of(weights)
        if out is None or overlap(out, y):  # y is read until the last round has been summed
            out = exchange.new_rows(self.tokens)

        def round_(number: int) -> "Combine":
            call = copy.copy(self)
            call.plan, call.y = self.plan[number], y
            call.weights, call.out = (part_of(each, number * size, size) for each in (weights, out))
            call.tokens = min(max(self.tokens - number * size, 0), size)
            return call

        yield from all_rounds(self.handle, exchange.layout, round_)
        if self.out is not None and self.out is not out and not self.is_dropped:
            out = self.out.copy_(out)
        return out, None

    def _allocate(self, schedule: Schedule) -> None:
        exchange, handle, prepared = self.exchange, self.handle, self.prepared
        y, out, input_slot = self.y, self.out, None
        if handle.in_place:
            exchange.in_place.require_unspent(handle)
            input_slot = exchange.in_place.slot_of(handle, y) if prepared.sends_y else None
        if handle.stream != self.home:
            self.home = None

        # A fused kernel, like a batch's receive, reads this rank's own outputs as they are in y.
        # For sums or FP8 it would have to wait for the send. On an H100 that saves under 1 us with
        # few tokens, and costs up to 3 with many.
        can_fuse = self.kernels.can_fuse and not schedule.deferred and y is not None
        self._reads_y = is_fused = can_fuse and prepared.sends_y
        if self.is_batch and not is_fused and y is not None and prepared.sends_y:
            is_large = handle.tokens > self.kernels.few_tokens and not schedule.copies_inputs
            self._reads_y = is_large or handle.rounds > 1
        polls = self.tokens <= self.kernels.small_tokens and prepared.sends_y and not self.is_batch
        if self._has_homes and not is_fused:  # that receive can neither poll nor read in place
            self._reads_y = not (polls or prepared.has_slots)
        hurries = prepared.sums_by_node and schedule.deferred and not schedule.is_round
        is_small = polls and not (handle.in_place or y is None or self._has_homes)
        self.variant = combine_variant(
            is_fused,
            input_slot,
            self._reads_y,
            self.overlaps,
            hurries,
            polls,
            is_small,
            self._has_homes,
            schedule.follows_gemm,
        )

        if out is None or out.data_ptr() % ALIGNMENT or (self._reads_y and overlap(out, y)):
            self._sums = exchange.new_rows(self.tokens)
        else:
            self._sums = out
        self.result = self._sums if out is None else out
        self.has_epilogue = handle.in_place or self.result is not self._sums
        if schedule.copies_inputs and self.weights is not None:
            ids = None if self.ids is None else torch.empty_like(self.ids)
            self._kept = (torch.empty_like(self.weights), ids)

    def _address_send(self, table: CombineLaunches) -> None:
        handle, y, outstanding = self.handle, self.y, self.kernels.comm.order.outstanding[COMBINE]
        if outstanding and outstanding[-1].needs_relay:  # this send overwrites its messages
            outstanding[-1].relay(outstanding[-1].stream)
        if table.relay_arguments:
            self._address_relay(table)
        if self.kernels.comm.order.homes:
            self.kernels.comm.order.close_homes()
        send = table.send_arguments
        send.plan = self.plan.data_ptr()
        send.y = 0 if y is None else y.data_ptr()
        send.failed = y is None
        send.outstanding = len(outstanding)
        if self.prepared.has_slots:
            send.held_slots, send.marked_slots = handle.held_slots, handle.marked_slots
            handle.is_spent = handle.in_place
        if choices := table.kept_choices:
            choices.count = 0
            if self._kept and self.weights is not None:
                weights, ids = self._kept
                choices.count = weights.numel()
                choices.weights, choices.kept_weights = self.weights.data_ptr(), weights.data_ptr()
                if ids is not None and self.ids is not None:
                    choices.ids, choices.kept_ids = self.ids.data_ptr(), ids.data_ptr()

    def _let_go(self) -> None:
        if self.handle.in_place:
            self.exchange.in_place.take_back(self.handle)
        if self._kept:
            self.weights, self.ids = self._kept
        if not self._reads_y:
            self.y = None

    def _address_relay(self, table: CombineLaunches) -> None:
        if table.relay_arguments:
            table.relay_arguments.plan = self.plan.data_ptr()

    def _address_receive(self, table: CombineLaunches) -> None:
        receive, y, weights, ids = table.receive_arguments, self.y, self.weights, self.ids
        if self.claim and self.out is not None and self.is_dropped:
            with self.kernels.runtime.using(self.stream):  # its caller may be using `out` again
                self._sums, self.out = torch.empty_like(self.out), None
        receive.plan = self.plan.data_ptr()
        receive.out = self._sums.data_ptr()
        receive.own_y = 0 if y is None else y.data_ptr()
        receive.weights = 0 if weights is None else weights.data_ptr()
        if ids is not None:
            receive.ids = ids.data_ptr()

    def _epilogue(self) -> None:
        if self.out is not None and self.out is not self._sums:
            with self.kernels.runtime.using(self.stream):
                self.out.copy_(self._sums)
        if self.handle.in_place:
            self.exchange.in_place.take_back(self.handle)
            self.exchange.in_place.release(self.handle)


def _weights_too_late(handle: Handle) -> ValueError:
    return ValueError(
        f'topk_weights cannot be given to combine with layout="{handle.spec.layout}", which '
        "applies them on the experts' ranks; give them to dispatch"
    )


def combine_weights(
    exchange: Exchange,
    handle: Handle,
    values: Tensor | None,
    sums_ranks: bool = False,  # a row's values for other ranks' choices count too
    payload: int = Payload.CHOICE_VALUES,
) -> Combine:
    """Brings a float32 home for each choice. That is a combine whose rows have K channels, in which
    each is zero but for the choices that the row stands for."""
    by_rank = handle.spec.by_rank
    if values is not None and not sums_ranks:
        is_own = choices_of_rows(exchange, handle)
        values = torch.where(is_own, values if by_rank else values[..., None], 0)
    weights = None if by_rank else first_choices(choices_of(exchange, handle)[0])
    options = CombineOptions(payload=payload)
    return Combine(
        exchange.for_weights(), options, handle.without_slots(), values, weights, is_checked=True
    )
