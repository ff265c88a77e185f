"""The dispatch of any number of tokens: its totals, and then its rounds.

Peers wait for every step. So a rank that cannot go through with a batch still takes them all, tells
the peers that it refuses, and raises only afterwards.
"""

import copy
import operator
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from .._abi.bits import WORDS
from .._abi.constants import DISPATCH, MAX_BATCH_TOKENS, Refusal, Step
from .._abi.formats import PLAIN
from .._comm import Reports
from .._comm.totals import NO_LOAD
from .._errors import Error, TooManyTokens
from .call import AT_ONCE, Call, Schedule
from .choices import choices_of
from .dispatch import Dispatch
from .exchange import Exchange
from .launches import BatchStep, DispatchLaunches, dispatch_variant
from .options import DispatchOptions, check_bound
from .results import Handle, Received
from .rounds import Rounds, Steps, all_rounds, certain_rounds, copy_of, in_turn, part_of

_TOKENS, _BOUNDED, _REFUSAL = WORDS["batch_note"].values()


class Batch(Dispatch):
    """A batch of one round is an ordinary call. A longer one makes a copy of itself for each step.

    Args:
        bound: On the tokens of any rank. With None the result has its exact size.
        is_exact: So it has in spite of a bound. For that the host waits once.
        rows: Of the result, if the caller knows them to be enough.
        bound_name: For messages.
    """

    is_batch = True
    is_load = True  # or else, in a batch of exact size, its rows count in no expert's totals
    _refusal = Refusal.NOT_REFUSED  # that the peers have yet to be told
    # For one step.
    _round: int | None = 0  # None for the totals, whose plan is the summary of all rounds
    _steps_left = 0  # which this rank takes even if this one fails
    _may_be_last = True  # of the rounds that run
    _keeps_own_rows = False  # in x, from which the receive reads them

    def __init__(
        self,
        exchange: Exchange,
        options: DispatchOptions,
        x: Any,
        topk_idx: Any,
        topk_weights: Any = None,
        global_scale: Any = None,
        tag: Any = 0,
        expert_table: Tensor | None = None,
        *,
        bound: Any,
        is_exact: bool = False,
        rows: int | None = None,
        bound_name: str = "bound",
    ) -> None:
        inputs = (x, topk_idx, topk_weights, global_scale, tag, expert_table)
        super().__init__(exchange, options, *inputs)
        self._bound = MAX_BATCH_TOKENS if bound is None else check_bound(bound, bound_name)
        self._is_exact = is_exact or bound is None
        self._result_rows = rows
        if self.tokens > self._bound:
            self._refuse(Refusal.TOO_MANY_TOKENS, _too_many(self.tokens, bound_name, bound))
            self.tokens = 0

    def start(self, schedule: Schedule = AT_ONCE) -> Call[Received]:
        exchange = self.exchange
        if not (self._is_exact or self.origin or self._bound > exchange.shape.max_tokens):
            # The manifests of a lone round tell all, so it needs no totals.
            exchange.comm.access.run(DISPATCH, self.send, schedule)
            if self.error:
                exchange.comm.status.unclaimed.append(self.error)
            return self
        if self._is_exact and exchange.comm.capturing():
            raise Error(
                "a result of exact size needs a wait on the host, which a graph cannot hold",
                fix="give every rank the same bound on the tokens",
            )
        return Rounds(self.kernels, DISPATCH, self._steps(schedule)).start(schedule)

    def _steps(self, schedule: Schedule) -> Steps[Received]:
        exchange = self.exchange
        if schedule.copies_inputs and not self.error:
            self.rows, self.choices = ([*map(copy_of, pair)] for pair in (self.rows, self.choices))
            self.global_scale = copy_of(self.global_scale)
            self.expert_table = copy_of(self.expert_table)
        summary, host_summary = exchange.new_bytes(exchange.layout.plan.fixed_bytes), None
        if self._is_exact:
            try:
                host_summary = yield from self._agree_on_size(summary)
            except Error as error:  # on every rank, so none goes on
                return None, self.error or error
        self._allocate_result(summary)
        self.handle.host_summary, rounds = host_summary, self.handle.rounds
        note = self._bound | 1 << _BOUNDED.shift
        totals = [] if self._is_exact else [self._totals(summary, self.tokens, note, rounds)]
        yield from all_rounds(self.handle, exchange.layout, self._step_for_round, totals)
        return self.result, self.error

    def _refuse(self, refusal: Refusal, error: Exception) -> None:
        if self.exchange.comm.capturing():  # nothing has run, so nobody waits
            raise error
        if not self.error:
            self._refusal, self.error = refusal, error

    def _step(self, round_: int | None, plan: Tensor, tokens: int, steps_left: int) -> "Batch":
        step = copy.copy(self)
        step._round, step.plan, step.tokens, step._steps_left = round_, plan, tokens, steps_left
        self._refusal = Refusal.NOT_REFUSED  # it is told once, and each plan passes it on
        return step

    def _totals(self, plan: Tensor, tokens: int, note: int, steps_left: int = 0) -> "Batch":
        step = self._step(None, plan, tokens, steps_left)
        step.note, step.outputs = note, []
        return step

    def _step_for_round(self, number: int) -> "Batch":
        handle, size = self.handle, self.exchange.shape.max_tokens
        first, plans = number * size, handle.plans
        tokens = min(max(self.tokens - first, 0), size)
        step = self._step(number, plans[number], tokens, handle.rounds - 1 - number)  # type: ignore[index]
        step.rows = [part_of(tensor, first, tokens) for tensor in self.rows]
        step.choices = [part_of(tensor, first, tokens) for tensor in self.choices]
        step.first_token += first
        step._may_be_last = number + 1 >= certain_rounds(handle, self.exchange.layout)
        return step

    def _allocate(self, schedule: Schedule) -> None:
        if self._round is None:
            part = BatchStep(Step.TOTALS_STEP, 0, self.overlaps, may_be_last=False)
            self.variant = dispatch_variant(False, None, part)
            return
        if not schedule.is_round:
            self._allocate_result(summary=None)
        size = self.exchange.shape.max_tokens
        most = min(self._bound - self._round * size, size)
        part = BatchStep(Step.ROUND_STEP, most, self.overlaps, self._may_be_last)
        self.variant = dispatch_variant(False, None, part)
        self.note = self._bound | 1 << _BOUNDED.shift
        is_quantizing = self.rows[1] is None and self.prepared.form.format is not PLAIN
        self._keeps_own_rows = not (schedule.copies_inputs or is_quantizing)

    def _allocate_result(self, summary: Tensor | None) -> None:
        exchange, prepared, heap = self.exchange, self.prepared, self.exchange.layout
        if (rows := self._result_rows) is None:
            rows = prepared.form.batch_rows(heap, self._bound)
        rounds, width = heap.rounds(self._bound), heap.round_plan_bytes
        spec, plans = prepared.batch_spec(rows), None
        try:
            plans = exchange.new_bytes(rounds * width)
            plans = plans if summary is None else plans.view(rounds, width)
            self.outputs = [*map(operator.call, spec.allocators)]
        except RuntimeError as error:  # PyTorch has a class of its own only for GPUs
            needed = sum(part.nbytes for part in spec.parts if part) + rounds * width
            self._refuse(Refusal.NO_MEMORY, _does_not_fit(rows, needed, exchange.device, error))
            spec = prepared.spec
            self.outputs = [*map(operator.call, spec.allocators)]
        if plans is None:  # sharing one gets the rounds done, but peers will object to a combine
            plans = exchange.new_bytes(width)
            plans = plans if summary is None else plans.expand(rounds, width)

        self.plan = plans if summary is None else summary
        stream, is_scaled = exchange.runtime.stream(), self.global_scale is not None
        self.handle = handle = Handle(exchange.key, spec, self.tokens, self.plan, stream, is_scaled)
        handle.bound, handle.rounds = self._bound, rounds
        handle.plans = None if summary is None else plans
        handle.sources = self.outputs[-1]
        self.result = Received(handle, self.outputs)

    def _address_send(self, table: DispatchLaunches) -> None:
        super()._address_send(table)
        send = table.send_arguments
        send.note |= self._refusal << _REFUSAL.shift
        send.steps_left = self._steps_left
        send.keeps_own_rows = self._keeps_own_rows

    def _let_go(self) -> None:
        if not self._keeps_own_rows:
            super()._let_go()

    def _address_receive(self, table: DispatchLaunches) -> None:
        receive = table.receive_arguments
        if self._round is None:
            receive.plan = self.plan.data_ptr()
            receive.first_load = self.exchange.load_places[self.tag if self.is_load else NO_LOAD]
            return
        super()._address_receive(table)
        handle, (x, scales) = self.handle, self.rows if self._keeps_own_rows else (None, None)
        receive.rows = handle.spec.rows[0]
        receive.sources = self.outputs[-1].data_ptr()
        receive.round = self._round
        receive.is_last = not self._steps_left
        receive.scale_row_step, receive.scale_word_step = handle.spec.scale_steps
        receive.own_x = 0 if x is None else x.data_ptr()
        receive.own_scales = 0 if scales is None else scales.data_ptr()
        receive.summary = receive.earlier = 0
        if handle.plans is not None:
            earlier = handle.plans[self._round - 1] if self._round else handle.plan
            receive.summary, receive.earlier = handle.plan.data_ptr(), earlier.data_ptr()

    def _agree_on_size(self, summary: Tensor) -> Generator[None, None, Tensor]:
        """Finds the bound and this rank's rows, and returns the summary as the host has it."""
        exchange = self.exchange
        summary = yield from self._read(self._totals(summary, self.tokens, self.tokens))
        self._bound = max(self._counts_in(summary))
        if exchange.layout.masking:
            # The totals of a rank that dies may reach only some. Each survivor's count is enough
            # for all survivors, so they take the least.
            vote = self._totals(exchange.new_bytes(len(summary)), 0, self._bound)
            self._bound = min(self._counts_in((yield from self._read(vote))))
        if self.prepared.form.by_rank:
            self._result_rows = int(self._words(summary, "next_rows")[-1, -1])
        else:
            ends = self._words(summary, "offsets")[: len(exchange.experts)].tolist()
            self._result_rows = max(ends, default=0)
        return summary

    def _read(self, totals: "Batch") -> Generator[None, None, Tensor]:
        """Makes the call, and brings its plan to the host."""
        yield from in_turn([totals])
        yield
        status, summary = self.exchange.comm.status, totals.plan.cpu()
        status.raise_reported(Reports.FATAL)
        if self._words(summary, "poisoned"):
            status.raise_reported(Reports.SHARED)
            raise Error("another rank has refused this dispatch; see its error")
        return summary

    def _words(self, summary: Tensor, name: str) -> Tensor:
        return self.exchange.layout.plan[name].view(summary, torch.int32)

    def _counts_in(self, summary: Tensor) -> list[int]:
        """Of the ranks that were heard from."""
        notes = self._words(summary, "notes")[self._words(summary, "first_places")[0] >= 0]
        return list(map(_TOKENS.of, notes.tolist()))


def dispatch_again(
    exchange: Exchange,
    options: DispatchOptions,  # all but the layout
    x: Any,
    origin: Handle,
    topk_weights: Any = None,
    global_scale: Any = None,
    tag: int = 0,
) -> Dispatch:
    """Other rows, with the routing and the layout of an earlier dispatch, or else NaN."""
    spec, data = origin.spec, x[0] if isinstance(x, tuple) and x else x
    if isinstance(data, Tensor) and data.ndim == 2 and data.size(0) != origin.tokens:
        raise ValueError(
            f"x has {data.size(0)} tokens but the earlier dispatch had {origin.tokens}; "
            "pass a row for each of those"
        )
    options = options._replace(layout=spec.layout, alignment=spec.form.alignment)
    options = options._replace(is_batch=spec.is_batch, repeats=True, may_stay_in_place=False)
    ids, weights = choices_of(exchange, origin)
    weights = weights if topk_weights is None else topk_weights
    arguments = (exchange, options, x, ids, weights, global_scale, tag)
    call: Dispatch
    if spec.is_batch:
        call = Batch(*arguments, bound=origin.bound, rows=spec.rows[0])
    else:
        call = Dispatch(*arguments)
    call.origin = origin
    call.expert_table = exchange.identity_table  # these ids have been mapped
    return call


def _too_many(tokens: int, name: str, bound: int | None) -> ValueError:
    if bound is None:
        return ValueError(f"x has {tokens} tokens; dispatch at most {MAX_BATCH_TOKENS} at a time")
    return TooManyTokens.of(tokens, name, bound)


def _does_not_fit(rows: int, nbytes: int, device: torch.device, cause: Exception) -> Exception:
    error = torch.OutOfMemoryError(
        f"a result of {rows} rows takes {nbytes / 1e6:.0f} MB, which {device} does not have; "
        "free some memory, or dispatch fewer tokens at a time on every rank"
    )
    error.__cause__ = cause
    return error
