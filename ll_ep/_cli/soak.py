"""Many round trips with fresh data, random delays and no barriers.

Rounds run in bursts. Between bursts the device checks all outputs and draws new inputs, so that
during one the ranks do little but exchange. Where small calls are polled, every other burst has
only those, with rows full of the words that have a meaning for polling.
"""

import contextlib
import itertools
import random
import resource
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import reference
from .._abi.constants import BLANK, ESCAPE
from .._abi.shape import Shape
from .._buffer import Buffer
from .._calls import Pending, Received
from .._testing import checks
from .._testing.clock import delay
from .._testing.tuning import tuned
from .job import Job
from .output import progress_bar
from .workload import Tokens

_BURST_ELEMENTS = 2**27
_GROWTH_BYTES = 2**26  # more than this after the warm-up is a leak
# D and C send a dispatch and a combine, d and c receive them: one round alone, then three with two
# calls outstanding, in which senders have to ask for credit. One round is quantized, and one sums
# as --reduce says. Then come two batches, the second beside the first one's combine. A rank that
# has a process to itself makes the first round's calls synchronously, which may fuse their halves.
_CALLS = "D0 d0 C0 c0 D1 D2 d1 D3 d2 C1 d3 C2 c1 C3 c2 c3"
_CYCLE = f"{_CALLS} D4 d4 C4 D7 c4 d7 C7 c7"
_SMALL_CYCLE = f"{_CALLS} D4 d4 C4 D5 c4 d5 C5 c5 D6 d6 C6 c6 D7 d7 C7 c7"  # without batches
_ROUNDS_PER_CYCLE, _QUANTIZED, _REDUCED = 8, 3, 2
_BATCH_ROUNDS = {4: 3, 7: 1}  # by the first of them


class Burst:
    """Some rounds on the ranks of this process, over tensors of `[rank, round, token, ...]`."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        shape: Shape,  # with the most tokens of a round
        rounds: int,
        seed: int,
        reduce: str,
        is_small: bool,
    ) -> None:
        self.recipe, self.is_small = checks.Recipe(reduce=reduce), is_small
        self.steps = (_SMALL_CYCLE if is_small else _CYCLE).split()
        self.batch_rounds = {} if is_small else _BATCH_ROUNDS
        self.buffers, self.shape, self.device = buffers, shape, buffers[0].device
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.random, self.rounds = random.Random(seed), rounds
        size = (len(buffers), rounds, shape.max_tokens)
        x = torch.empty((*size, shape.hidden), dtype=shape.dtype, device=self.device)
        ids = x.new_empty((*size, shape.top_k), dtype=torch.int64)
        self.tokens, self.out = Tokens(x, ids, ids.float()), torch.empty_like(x)
        self.delays = ids.new_empty((len(buffers), rounds, 2), dtype=torch.int32)
        self.counts: dict[tuple[int, int], int] = {}  # of a rank's call, by its first round
        self.sent = torch.zeros(size, dtype=torch.bool, device=self.device)
        self._draw_counts()
        experts = torch.arange(shape.num_experts, device=x.device)[:, None]
        self.gains = checks.distinct(experts, x.new_ones((shape.num_experts, shape.hidden)))
        self.graph = self._capture() if self.device.type == "cuda" else None

    def _draw_counts(self) -> None:
        """Half of the calls are full, and the others have any number of tokens."""
        firsts = [int(step[1]) for step in self.steps if step[0] == "D"]
        cycles = range(0, self.rounds, _ROUNDS_PER_CYCLE)
        for rank, cycle, first in itertools.product(range(len(self.buffers)), cycles, firsts):
            most = self.batch_rounds.get(first, 1) * self.shape.max_tokens
            self.counts[rank, cycle + first] = min(self.random.randint(0, 2 * most), most)
            self._of_call(self.sent, rank, cycle + first).fill_(True)

    def _of_call(self, tensor: torch.Tensor, rank: int, number: int) -> torch.Tensor:
        return tensor[rank, number:].flatten(0, 1)[: self.counts[rank, number]]

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in self.buffers]
        with torch.cuda.graph(graph):
            for stream in streams:
                stream.wait_stream(torch.cuda.current_stream())
            self._enqueue([torch.cuda.stream(stream) for stream in streams])
            for stream in streams:
                torch.cuda.current_stream().wait_stream(stream)
        return graph

    def _run_experts(self, buffer: Buffer, recv: Received) -> torch.Tensor:
        if recv.expert_ids is not None and recv.offsets is not None:
            rows = slice(None if self.device.type == "cuda" else max([0, *recv.offsets.tolist()]))
            recv.x[rows] *= self.gains[buffer.local_experts.start + recv.expert_ids[rows]]
            return recv.x
        gains = self.gains[buffer.local_experts.start : buffer.local_experts.stop, None]
        y = recv.dequantize()
        used = slice(None if self.device.type == "cuda" else max(recv.counts.tolist(), default=0))
        y[:, used] = self._outputs(y[:, used], gains)
        return y

    def _outputs(self, rows: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        """The experts tell the two words apart, and send one of them home."""
        y = rows * gains
        if self.is_small:
            words, outputs = rows.view(torch.int32), y.view(torch.int32)
            outputs.masked_fill_(words == BLANK, 0).masked_fill_(words == ESCAPE, BLANK)
        return y

    def _is_async(self, number: int) -> Any:
        return len(self.buffers) > 1 or number % _ROUNDS_PER_CYCLE > 0

    def _dispatch(self, rank: int, number: int) -> Received | Pending[Received]:
        buffer, (cycle, place) = self.buffers[rank], divmod(number, _ROUNDS_PER_CYCLE)
        inputs = [self._of_call(tensor, rank, number) for tensor in self.tokens]
        if place not in self.batch_rounds:
            quant = "fp8" if place == _QUANTIZED else None
            return buffer.dispatch(
                *inputs, quant=quant, tag=number, async_op=self._is_async(number)
            )
        is_exact = self.device.type == "cpu" and cycle % 2  # which a graph cannot hold
        bound = None if is_exact else self.batch_rounds[place] * self.shape.max_tokens
        return buffer.dispatch_any(*inputs, bound=bound, tag=number, async_op=True)

    def _step(self, step: str, rank: int, number: int, state: dict) -> None:
        buffer, place = self.buffers[rank], number % _ROUNDS_PER_CYCLE
        if self.random.random() < 0.5:
            delay(buffer, self.delays[rank, number, int(step in "Cc")])
        if step == "D":
            state[rank, number] = self._dispatch(rank, number)
        elif step == "C":
            recv, out = state[rank, number], self._of_call(self.out, rank, number)
            y = self._run_experts(buffer, recv)
            reduce = self.recipe.reduce if place == _REDUCED else "exact"
            state[rank, number] = buffer.combine(
                y, recv, reduce=reduce, out=out, async_op=self._is_async(number)
            )
        elif self._is_async(number):
            state[rank, number] = state[rank, number].wait()

    def _enqueue(self, contexts: Sequence[contextlib.AbstractContextManager]) -> None:
        for first in range(0, self.rounds, _ROUNDS_PER_CYCLE):
            state: dict = {}
            for step in self.steps:
                for rank, context in enumerate(contexts):
                    with context:
                        self._step(step[0], rank, first + int(step[1]), state)

    def _draw(self) -> None:
        generator = self.generator
        self.tokens.x.normal_(generator=generator)
        self.tokens.topk_weights.uniform_(generator=generator)
        self.tokens.topk_idx.random_(-1, self.shape.num_experts, generator=generator)
        # One round in seven crowds two experts. Most delays are tiny, and a few last 100 us.
        self.tokens.topk_idx[:, self.random.randrange(7) :: 7] %= min(2, self.shape.num_experts)
        luck = torch.rand(self.delays.shape, generator=generator, device=self.device)
        self.delays.copy_(luck * 2e3 + luck**128 * 1e5)
        self.out.fill_(torch.nan)
        if self.is_small:  # a third of the rows have none, and a third little else
            words = self.tokens.x.view(torch.int32)
            shares = torch.rand((*words.shape[:-1], 1), generator=generator, device=self.device)
            luck = torch.rand(words.shape, generator=generator, device=self.device)
            luck /= (3 * shares - 1).clamp(0, 1) ** 4
            words.masked_fill_(luck < 1, BLANK).masked_fill_(luck < 0.5, ESCAPE)

    def _expected(self) -> torch.Tensor:
        rows = self.tokens.x.clone()
        quantized = rows[:, _QUANTIZED::_ROUNDS_PER_CYCLE]
        quantized.copy_(reference.dequantize(*reference.quantize(quantized), rows.dtype))
        expected = self._sums(rows, *self.tokens[1:])
        for rank, buffer in enumerate(self.buffers if self.recipe.sums_locally else []):
            some = (rank, slice(_REDUCED, None, _ROUNDS_PER_CYCLE))
            ids, weights = (tensor[some] for tensor in self.tokens[1:])
            groups = self.recipe.groups(buffer, ids.flatten(0, -2))
            expected[some] = self._sums(rows[some], ids, weights, **groups)
        return expected

    def _sums(self, rows: torch.Tensor, *choices: torch.Tensor, **groups: Any) -> torch.Tensor:
        ids, weights = (tensor.flatten(0, -2) for tensor in choices)
        outputs = self._outputs(rows.flatten(0, -2)[:, None], self.gains[ids])
        return reference.combine(outputs, ids, weights, **groups).view_as(rows)

    def run(self, first_round: int) -> str | None:
        """Describes the first wrong value, if there is one."""
        self._draw()
        if self.graph:
            self.graph.replay()
        else:
            self._enqueue([contextlib.nullcontext()] * len(self.buffers))
        expected = self._expected()
        wrong = checks.differences(self.out, expected) & self.sent[..., None]
        for buffer in self.buffers:
            buffer.check()
        if not wrong.any():
            return None
        rank, number, token, channel = at = tuple(wrong.nonzero()[0].tolist())
        return (
            f"round {first_round + number}: combine on rank {self.buffers[rank].rank}, "
            f"token {token}, experts {self.tokens.topk_idx[at[:3]].tolist()}, channel {channel}: "
            f"got {float(self.out[at])}, expected {float(expected[at])}"
        )


def _peak_memory(device: torch.device) -> tuple[int, int]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return host, torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def soak(job: Job, buffers: Sequence[Buffer], shape: Shape) -> tuple[str, list[str]]:
    """A summary, and the faults of all ranks. Fuller calls stream, however small the shape is."""
    usual = buffers[0]._exchange.kernels.streamed_tokens
    with tuned(buffers, streamed_tokens=tuple(min(each, shape.max_tokens // 2) for each in usual)):
        return _soak(job, buffers, shape)


def _soak(job: Job, buffers: Sequence[Buffer], shape: Shape) -> tuple[str, list[str]]:
    per_round = len(buffers) * shape.max_tokens * shape.top_k * shape.hidden
    cycles = (
        min(_BURST_ELEMENTS // per_round, 128, job.args.soak + _ROUNDS_PER_CYCLE - 1)
        // _ROUNDS_PER_CYCLE
    )
    rounds = max(cycles, 1) * _ROUNDS_PER_CYCLE
    seed = job.args.seed * shape.world_size + job.group.rank
    kinds = [Burst(buffers, shape, rounds, seed, job.args.reduce, is_small=False)]
    if (small_tokens := buffers[0]._exchange.kernels.small_tokens) > 0:
        small = replace(shape, max_tokens=small_tokens)
        kinds.append(Burst(buffers, small, rounds, seed, job.args.reduce, is_small=True))
    bursts = range(0, job.args.soak, rounds)
    fault, warm = None, _peak_memory(job.device)
    job.group.barrier()
    with progress_bar(job.leads) as bar:
        task = bar.add_task("soak", total=len(bursts))
        for index, first_round in enumerate(bursts):
            # It goes on after a fault, as the other ranks do.
            found = kinds[index % len(kinds)].run(first_round)
            fault = fault or found
            if index <= max(3, len(bursts) // 10):
                warm = _peak_memory(job.device)
            bar.update(task, advance=1, refresh=True)
    growth = [end - start for start, end in zip(warm, _peak_memory(job.device), strict=True)]
    shares = job.group.all_gather((fault, growth))
    host, device = (max(growth[i] for _, growth in shares) for i in range(2))
    memory = f"memory grew by {host / 1e6:.1f} MB on the host and {device / 1e6:.1f} MB on the GPU"
    faults = [fault for fault, _ in shares if fault] + [memory] * (
        max(host, device) > _GROWTH_BYTES
    )
    return f"{len(bursts) * rounds} round trips on each rank; after warming up, {memory}", faults
