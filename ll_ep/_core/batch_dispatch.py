"""The steps of one batch's dispatch: its totals, and then its rounds.

Peers wait for every step. So a rank that cannot go through with a batch still takes them all, tells
the peers that it refuses, and raises only afterwards.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._abi.batch_outputs import BatchSpec
from .._abi.bits import BATCH_NOTE
from .._abi.constants import MAX_BATCH_TOKENS, Refusal
from .._abi.formats import PLAIN
from .._errors import Error
from .._results import BatchReceived
from .arguments import round_arguments
from .exchange import Exchange
from .handle import BatchHandle, Handle
from .order import Call
from .requests import ROUND, BatchRequest, DispatchRequest
from .runs import Steps
from .status import Reports

_TOKENS, _BOUNDED, _REFUSAL = BATCH_NOTE.values()


def in_rounds(exchange: Exchange, sends: Iterable[Callable[[], Call[Any]]]) -> Iterator[None]:
    """Each round is sent before the one ahead of it is received, which keeps the link busy."""
    earlier = None
    for send in sends:
        call = send()
        yield
        if earlier:
            exchange.halves.wait(earlier, on_its_stream=True)
            yield
        earlier = call
    if earlier:
        exchange.halves.wait(earlier, on_its_stream=True)


def part_of(tensor: torch.Tensor | None, first: int, tokens: int) -> Any:
    return None if tensor is None else tensor[first : first + tokens]


def copy_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()


def _with_copies(exchange: Exchange, request: BatchRequest) -> BatchRequest:
    names = ("x", "ids", "weights", "scales", "global_scale")
    table = exchange.expert_table if request.expert_table is None else request.expert_table
    copies = {name: copy_of(getattr(request, name)) for name in names}
    return replace(request, **copies, expert_table=copy_of(table))


class BatchDispatch:
    def __init__(self, exchange: Exchange, request: BatchRequest, copies_inputs: bool) -> None:
        self._exchange, self._request, self._size = exchange, request, exchange.shape.max_tokens
        self._tokens, self._refusal = len(request.x), Refusal.NOT_REFUSED
        self._error: Exception | None = None
        self._summary: torch.Tensor | None = None
        self._host_summary: torch.Tensor | None = None
        most = MAX_BATCH_TOKENS if request.bound is None else request.bound
        if self._tokens > most:
            self._refuse(Refusal.TOO_MANY_TOKENS, request.too_many(most))
            self._tokens = 0
        self._has_totals = bool(request.waits or request.origin or most > self._size)
        # Without totals the first send is the only one, and can take all that is needed.
        self._keeps_inputs = self._has_totals or not copies_inputs
        if copies_inputs and self._has_totals and not self._error:
            self._request = _with_copies(exchange, request)

    def steps(self) -> Steps[BatchReceived]:
        request, bound = self._request, self._request.bound or 0
        sends: list[Callable[[], Call[None]]] = []
        if self._has_totals:
            self._summary = self._exchange.new_bytes(self._exchange.layout.plan.fixed_bytes)
            sends = [partial(self._send_own_totals, self._summary)]
        if request.waits:
            try:
                bound, rows = yield from self._agree_on_size(sends.pop())
            except Error as error:  # on every rank, so none goes on
                return self._error or error
        elif request.rows is not None:
            rows = request.rows
        else:
            rows = request.form.most_rows(self._exchange.layout, bound)
        handle, outputs = self._allocate(rows, bound)
        numbers = range(self._exchange.layout.rounds(bound))
        sends += [partial(self._send_round, handle, outputs, number) for number in numbers]
        yield from in_rounds(self._exchange, sends)
        if request.origin:
            plans = (request.origin.plan, handle.plan, handle.rounds[-1].plan)
            self._exchange.check_repeat(plans, outputs[0])
        if self._error:
            if not request.holds_back:
                return self._error
            request.holds_back(self._error)
        return BatchReceived(handle, outputs)

    def _refuse(self, refusal: Refusal, error: Exception) -> None:
        if self._exchange.comm.capturing():  # nothing has run, so nobody waits
            raise error
        if not self._error:
            self._refusal, self._error = refusal, error

    def _spec(self, rows: int) -> BatchSpec:
        exchange, form = self._exchange, self._request.form
        return BatchSpec(exchange.layout, exchange.device, len(exchange.experts), form, rows)

    def _part(
        self, spec: BatchSpec, first: int, tokens: int, note: int, steps_left: int
    ) -> DispatchRequest:
        """The dispatch of some of the tokens."""
        request = self._request
        tensors = (request.x, request.ids, request.weights, request.scales)
        x, ids, weights, scales = (part_of(tensor, first, tokens) for tensor in tensors)
        # A refusal is told once. Each plan passes it on to the next.
        refusal, self._refusal = self._refusal, Refusal.NOT_REFUSED
        return DispatchRequest(
            *(spec, x, ids, weights, scales, request.global_scale),
            note=note | refusal << _REFUSAL.shift,
            first_token=request.first_token + first,
            first_turn=request.first_token + first,
            identity=request.identity,
            origin=request.origin.plan if request.origin else None,
            steps_left=steps_left,
            expert_table=request.expert_table,
            send_sms=request.send_sms,
        )

    def _send_own_totals(self, summary: torch.Tensor) -> Call[None]:
        request = self._request
        if request.waits:
            return self._send_totals(summary, self._tokens, self._tokens, steps_left=0)
        bound = request.bound or 0
        note, rounds = bound | 1 << _BOUNDED.shift, self._exchange.layout.rounds(bound)
        return self._send_totals(summary, self._tokens, note, rounds)

    def _send_totals(
        self, summary: torch.Tensor, tokens: int, note: int, steps_left: int
    ) -> Call[None]:
        exchange, kernels = self._exchange, self._exchange.kernels
        whole = self._part(self._spec(0), 0, tokens, note, steps_left)
        return exchange.start_dispatch(
            Handle(exchange.key, whole.spec, 0, summary),
            lambda stream: kernels.send_totals(stream, whole, summary),
            lambda stream, wanted: kernels.receive_totals(stream, whole, summary),
            ROUND,
        )

    def _agree_on_size(
        self, send_totals: Callable[[], Call[None]]
    ) -> Generator[None, None, tuple[int, int]]:
        """Waits on the host. Returns the most tokens of any rank, and this rank's rows."""
        exchange = self._exchange
        self._host_summary = summary = yield from self._read(send_totals, self._summary)
        most = max(self._counts_in(summary))
        if exchange.layout.masking:
            # The totals of a rank that dies may reach only some. Each survivor's count is enough
            # for all survivors, so they take the least.
            plan = exchange.new_bytes(len(summary))
            votes = yield from self._read(partial(self._send_totals, plan, 0, most, 0), plan)
            most = min(self._counts_in(votes))
        ends = [0, *self._words(summary, "offsets")[: len(exchange.experts)].tolist()]
        is_dense = self._request.form.layout == "dense"
        return most, int(self._words(summary, "next_rows")[-1, -1] if is_dense else ends[-1])

    def _read(
        self, send: Callable[[], Call[None]], plan: Any
    ) -> Generator[None, None, torch.Tensor]:
        """Makes a call of totals, and brings its plan to the host."""
        yield from in_rounds(self._exchange, [send])
        yield
        status, summary = self._exchange.comm.status, plan.cpu()
        status.raise_reported(Reports.FATAL)
        if self._words(summary, "poisoned"):
            status.raise_reported(Reports.SHARED)
            raise Error("another rank has refused this dispatch; see its error")
        return summary

    def _words(self, summary: torch.Tensor, name: str) -> torch.Tensor:
        return self._exchange.layout.plan[name].view(summary, torch.int32)

    def _counts_in(self, summary: torch.Tensor) -> list[int]:
        """Of the ranks that were heard from."""
        notes = self._words(summary, "notes")[self._words(summary, "first_places")[0] >= 0]
        return list(map(_TOKENS.of, notes.tolist()))

    def _allocate(self, rows: int, bound: int) -> tuple[BatchHandle, list[Any]]:
        exchange, rounds = self._exchange, self._exchange.layout.rounds(bound)
        spec, width, plans = self._spec(rows), exchange.layout.round_plan_bytes, None
        try:
            plans = exchange.new_bytes((rounds, width))
            outputs = [new() for new in spec.allocators]
        except RuntimeError as error:  # PyTorch has a class of its own only for GPUs
            needed = sum(part.nbytes for part in spec.parts if part) + rounds * width
            self._refuse(Refusal.NO_MEMORY, _does_not_fit(rows, needed, exchange.device, error))
            spec = self._spec(0)
            outputs = [new() for new in spec.allocators]
        if plans is None:  # sharing one gets the rounds done, but peers will object to a combine
            plans = exchange.new_bytes(width).expand(rounds, width)
        key, stream = exchange.key, exchange.runtime.stream()
        counts = [min(max(self._tokens - n * self._size, 0), self._size) for n in range(rounds)]
        plan = plans[0] if self._summary is None else self._summary
        handle = BatchHandle(
            *(key, spec, self._tokens, plan, stream),
            scaled=self._request.global_scale is not None,
            bound=bound,
            rounds=[Handle(key, spec, *part, stream) for part in zip(counts, plans, strict=True)],
            plans=plans,
            sources=outputs[-1],
            host_summary=self._host_summary,
        )
        return handle, outputs

    def _send_round(self, batch: BatchHandle, outputs: list[Any], number: int) -> Call[None]:
        exchange, handle = self._exchange, batch.rounds[number]
        note = batch.bound | 1 << _BOUNDED.shift
        steps_left = len(batch.rounds) - 1 - number
        request = self._part(batch.spec, number * self._size, handle.tokens, note, steps_left)
        is_quantizing = request.scales is None and batch.spec.format != PLAIN
        request.keeps_own_rows = self._keeps_inputs and not is_quantizing
        return exchange.start_dispatch(
            handle,
            lambda stream: exchange.kernels.send_dispatch(stream, request, handle),
            lambda stream, wanted: self._receive_round(stream, batch, outputs, number, request),
            ROUND,
        )

    def _receive_round(
        self,
        stream: int,
        batch: BatchHandle,
        outputs: list[Any],
        number: int,
        sent: DispatchRequest,
    ) -> None:
        handle, first = batch.rounds[number], number * self._size
        args = round_arguments(batch.spec, outputs, sent)
        args.plan, args.tokens, args.first_token = handle.plan.data_ptr(), handle.tokens, first
        args.is_last = number == len(batch.rounds) - 1
        if self._summary is not None:
            earlier = batch.rounds[number - 1].plan if number else self._summary
            args.summary, args.earlier = self._summary.data_ptr(), earlier.data_ptr()
        self._exchange.kernels.receive_round(stream, args, min(batch.bound - first, self._size))


def _does_not_fit(rows: int, nbytes: int, device: torch.device, cause: Exception) -> Exception:
    error = torch.OutOfMemoryError(
        f"a result of {rows} rows takes {nbytes / 1e6:.0f} MB, which {device} does not have; "
        "free some memory, or dispatch fewer tokens at a time on every rank"
    )
    error.__cause__ = cause
    return error
