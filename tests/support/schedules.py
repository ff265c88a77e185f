"""Random programs of all calls, with random faults. Every rank draws the same program.

A program serves requests, each of which passes some layers. A caller that gets an exception takes
the next request. A token's right value follows from its own rank's input and its layer alone, so
each rank can judge by itself.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import signal
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from helpers import answer, join, tokens, without
from interrupts import Alarm, interrupting
from shims import Trip as ShimTrip
from shims import hint

import ll_ep
from ll_ep import moe, reference
from ll_ep._testing.checks import Recipe, differences, distinct
from ll_ep.compat import deep_ep

LAYERS, REQUESTS, SHORT_TIMEOUT = 3, 3, 0.25
FAULTS = ["bad id", "bad argument", "memory", "interrupt", "alarm", "other option", "late"]
# D and C send a dispatch and a combine, and d and c wait for them. Each rank takes the steps in
# brackets in an order of its own, and may drop the call of a step that ends in a question mark.
ORDERS = [
    "Da da Ca ca",
    "Da da Ca Db (ca db) Cb cb",
    "Da da Db Ca (db? ca)",
    "Da da Ca Db (ca? db) Cb cb",
    "Da Db da db Ca Cb ca cb",
]


def done(result):
    return lambda: result


def scrambled(call, *tensors):
    """Makes a call on copies, and overwrites those."""
    copies = [tensor.clone() for tensor in tensors]
    result = call(*copies)
    for tensor in copies:
        tensor.fill_(1)
    return result


class Trip:
    """One round trip. `dispatch` and `combine` return what waits for them."""

    is_batch = False

    def __init__(self, rank, draw, layer, is_async):
        self.rank, self.buffer, self.shape = rank, rank.buffer, rank.shape
        self.tag, self.gain = layer * rank.has_tags, 2.0**layer
        self.is_async, self.recipe = is_async, Recipe()
        self.choose(draw)
        count = rank.rng.integers(0, self.shape.max_tokens * (3 if self.is_batch else 1) + 1)
        self.batch = tokens(self.shape, count, rank.rng)

    def choose(self, draw):
        pass

    def call(self, method, *tensors, **options):
        method = functools.partial(method, **options, async_op=self.is_async)
        sent = scrambled(method, *tensors)
        return sent.wait if self.is_async else done(sent)

    def expected(self, batch):
        groups = {"reduce": self.recipe.reduce, "num_experts": self.shape.num_experts}
        if self.recipe.by_rank:
            groups["ranks"] = reference.ranks_of(
                batch.topk_idx, self.shape.num_experts, self.shape.world_size
            )
        return self.gain * reference.round_trip(*batch, distinct, quant=self.recipe.quant, **groups)


class Ordinary(Trip):
    layouts = ("expert", "packed", "rank")

    def choose(self, draw):
        layout = draw.choice(self.layouts)
        reduce = draw.choice(["exact", "local"]) if layout in ("expert", "packed") else "exact"
        self.recipe = Recipe(draw.choice([None, "fp8"]), layout=layout, reduce=reduce)
        self.late_weights = not self.recipe.sums_locally and draw.random() < 0.5
        self.method, self.options = self.buffer.dispatch, {}

    def dispatch(self, x, ids, weights):
        options = {"quant": self.recipe.quant, "layout": self.recipe.layout, "tag": self.tag}
        inputs = (x, ids) if self.late_weights else (x, ids, weights)
        return self.call(self.method, *inputs, **options, **self.options)

    def combine(self, recv):
        weights = [self.batch.topk_weights.to(self.buffer.device)] * self.late_weights

        def combine(y, *weights, **options):
            return self.buffer.combine(y, recv, *weights, reduce=self.recipe.reduce, **options)

        return self.call(combine, self.gain * answer(self.buffer, recv), *weights)


class Batch(Ordinary):
    is_batch, layouts = True, ("packed", "dense")

    def choose(self, draw):
        super().choose(draw)
        self.method = self.buffer.dispatch_any
        self.options = {"bound": draw.choice([None, 3 * self.shape.max_tokens])}


class BatchAgain(Batch):
    """The first dispatch has other rows, and the weights come home by combine_weights."""

    def choose(self, draw):
        super().choose(draw)
        self.recipe, self.late_weights = Recipe(layout="packed"), True

    def dispatch(self, x, ids, weights):
        first = super().dispatch(-x, ids, weights)()
        return self.call(lambda x, **options: self.buffer.dispatch_again(x, first, **options), x)

    def combine(self, recv):
        values = self.buffer.combine_weights(torch.ones_like(recv.row_weights), recv)
        ones = self.batch.topk_weights.to(values.device) * values
        return self.call(
            lambda y, ones, **options: self.buffer.combine(y, recv, ones, **options),
            *(self.gain * answer(self.buffer, recv), ones),
        )


class Experts(torch.nn.Module):
    def __init__(self, buffer, gain):
        super().__init__()
        self.buffer, self.gain = buffer, gain

    def forward(self, x, recv, out):
        return self.gain * answer(self.buffer, recv)


class Layer(Trip):
    is_batch = True

    def dispatch(self, *inputs):
        return done(self.rank.layers[self.gain](*inputs))

    def combine(self, out):
        return done(out)


class LowLatency(Trip):
    def dispatch(self, *inputs):
        self.trip = ShimTrip(self.buffer, self.shape, self.batch, self.recipe.quant)
        self.trip.x, self.trip.ids, _ = inputs
        self.buffer._tag = done(self.tag)  # as a plug-in does
        return self.trip.dispatch(return_recv_hook=self.is_async).hook or done(None)

    def combine(self, _):
        def combine(y, *choices):
            options = {"return_recv_hook": self.is_async}
            return self.buffer.low_latency_combine(y, *choices, self.trip.handle, **options)

        trip = self.trip
        out, _, hook = scrambled(combine, self.gain * trip.outputs(), trip.ids, trip.weights)
        return lambda: (hook and hook(), out)[1]


class Normal(Trip):
    is_batch = True

    def choose(self, draw):
        self.recipe, self.repeats = Recipe(layout="dense"), draw.random() < 0.5

    def send(self, x, ids, weights):
        counts = self.buffer.get_dispatch_layout(ids, self.shape.num_experts)[2]
        options = {"num_tokens_per_expert": counts, "topk_idx": ids, "topk_weights": weights}
        rows, ids, weights, _, handle, _ = self.buffer.dispatch(x, **options)
        return rows, ids, weights, handle

    def dispatch(self, x, ids, weights):
        self.buffer._tag = done(self.tag)
        rows, *choices, handle = self.send(-x if self.repeats else x, ids, weights)
        rows = self.buffer.dispatch(x, handle=handle)[0] if self.repeats else rows
        return done((rows, *choices, handle))

    def combine(self, received):
        rows, ids, weights, handle = received
        first = self.shape.experts_of(self.rank.number).start
        y = reference.combine(distinct(first + ids[..., None], rows[:, None]), ids, weights)
        return done(self.buffer.combine(self.gain * y, handle)[0])


class Elastic(Normal):
    def choose(self, draw):
        super().choose(draw)
        self.waits = draw.random() < 0.5

    def send(self, *inputs):
        options = {"num_max_tokens_per_rank": 3 * self.shape.max_tokens, "do_cpu_sync": self.waits}
        return self.buffer.dispatch(*inputs, num_experts=self.shape.num_experts, **options)[:4]


TRIPS = {
    "native": [Ordinary, Ordinary, Batch, Batch, BatchAgain, Layer],
    "V1": [LowLatency, LowLatency, Normal],
    "V2": [Elastic],
}


class Rank:
    """One process's part in one program, on a buffer of its own."""

    def __init__(self, group, shape, device, interface, options, seed, fault):
        self.number, self.shape, self.device, self.seed = group.rank(), shape, device, seed
        self.rng, self.own = np.random.default_rng([seed, self.number]), random.Random()
        self.own.seed(int(self.rng.integers(2**32)))
        self.interface, self.fault, draw = interface, fault, random.Random(seed)
        # Only tags can show that a caller has skipped calls after an exception of its own.
        self.has_tags = fault not in (None, "bad id", "late", "kill") or draw.random() < 0.5
        self.faulty = (draw.randrange(shape.world_size), draw.randrange(2), draw.randrange(LAYERS))
        self.buffer, self.results, self.errors = self.connect(group, options), [], []
        if interface == "native":
            gains = [2.0**layer for layer in range(LAYERS)]
            self.layers = {g: moe.MoE(self.buffer, Experts(self.buffer, g)) for g in gains}
        if fault:
            self.buffer._comm.status.timeout = SHORT_TIMEOUT
            self.buffer._comm.status.limit_waits(SHORT_TIMEOUT)
        dist.barrier(group)

    def connect(self, group, options):
        shape, common = self.shape, {"device": self.device, "timeout": 60}
        if self.interface == "native":
            return join(group, shape, **common, **options)
        if self.interface == "V1":
            masks = options.get("on_timeout") == "mask"
            return deep_ep.Buffer(group, 0, hint(shape), True, enable_shrink=masks, **common)
        sizes = (shape.max_tokens, shape.hidden, shape.top_k)
        return deep_ep.ElasticBuffer(group, None, 0, *sizes, device=self.device)

    def serve(self):
        for request in range(REQUESTS):
            try:
                for layer in range(LAYERS):
                    is_faulty = self.faulty == (self.number, request, layer)
                    self.run_layer(layer, self.fault if is_faulty else None)
            except (ll_ep.Error, Alarm, KeyboardInterrupt, torch.OutOfMemoryError) as error:
                self.errors.append(error.with_traceback(None))
            except ValueError as error:
                if self.fault != "bad argument":
                    raise
                self.errors.append(error.with_traceback(None))

    def run_layer(self, layer, fault):
        draw = random.Random(self.seed * LAYERS + layer)
        kinds = dict(zip("ab", draw.choices(TRIPS[self.interface], k=2), strict=True))
        order = draw.choice(ORDERS[: -1 if any(k.is_batch for k in kinds.values()) else None])
        # These make calls of both kinds in one step, so they have the buffer to themselves.
        order = ORDERS[0] if {Layer, BatchAgain} & {*kinds.values()} else order
        is_async = order != ORDERS[0] or self.own.random() < 0.5
        trips = {name: kind(self, draw, layer, is_async) for name, kind in kinds.items()}
        with self.injecting(fault, trips["a"]):
            self.take_steps(order, trips)

    def take_steps(self, order, trips):
        before, shuffled, after = ([*order.replace(")", "(").split("("), "", ""])[:3]
        shuffled, state = shuffled.split(), {}
        self.own.shuffle(shuffled)
        for step in [*before.split(), *shuffled, *after.split()]:
            action, name, trip = step[0], step[1], trips[step[1]]
            if step.endswith("?") and self.own.random() < 0.5:
                del state[name]
            elif action == "D":
                state[name] = trip.dispatch(*trip.batch.to(self.device))
            elif action == "C":
                state[name] = trip.combine(state[name])
            else:
                state[name] = state[name]()
                self.results += [(trip, state[name])] * (action == "c")

    @contextlib.contextmanager
    def injecting(self, fault, trip):
        moment = int(2 ** self.own.uniform(0, 11))
        if fault == "bad id":
            trip.batch.topk_idx[-1:, 0] = self.shape.num_experts
        elif fault == "bad argument":
            trip.batch = trip.batch._replace(topk_idx=trip.batch.topk_idx.new_zeros(99, 3))
        elif fault == "other option":
            quant = None if trip.recipe.quant or isinstance(trip, Layer | Normal) else "fp8"
            trip.recipe = dataclasses.replace(trip.recipe, quant=quant)
        elif fault == "late":
            time.sleep(1.5 * SHORT_TIMEOUT)
        elif fault == "memory":
            raise torch.OutOfMemoryError
        kind = {"interrupt": KeyboardInterrupt, "alarm": Alarm, "kill": Kill}.get(fault)
        with interrupting(moment, kind, catches=False) if kind else contextlib.nullcontext():
            yield
        if fault == "kill":
            Kill()

    def close(self):
        """Returns the ranks that this one has masked."""
        comm = self.buffer._comm
        if not comm.status.has_failed:  # as in close(), which comes too late to read the masks
            comm.serve_peers()
        comm.synchronize()
        masked = comm.region("lost").nonzero().flatten().tolist() if comm.masking else []
        try:
            self.buffer._close(float("inf"), None)
        except (ll_ep.Error, ValueError) as error:
            self.errors.append(error)
        return masked

    def judge(self, masked):
        """Each token is exact, or NaN on a rank that has had an error."""
        assert self.fault or not self.errors, self.errors
        subsets = [s for n in range(len(masked) + 1) for s in itertools.combinations(masked, n)]
        for trip, out in self.results:
            out, batch = out.cpu(), trip.batch
            is_bad = (batch.topk_idx >= self.shape.num_experts).any(1)
            batch = batch._replace(topk_idx=batch.topk_idx.masked_fill(is_bad[:, None], -1))
            is_fine = out.isnan().all(1) & bool(self.errors)
            for ranks in subsets:
                right = trip.expected(without(batch, self.shape, ranks))
                is_fine |= ~differences(out, right).any(1) & ~is_bad
            assert is_fine.all(), (type(trip).__name__, trip.recipe, self.errors)


class Kill(BaseException):
    def __init__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def assert_no_rank_is_split_off(group, masked, errors):
    """Of two ranks that have masked each other, one has raised."""
    dist.all_gather_object(everyones := [None] * group.size(), (masked, bool(errors)), group)
    for peer in masked:
        assert errors or everyones[peer][1] or group.rank() not in everyones[peer][0], everyones


@torch.no_grad()
def play(group, shape, device, options, seed, programs):
    """The last program loses a rank. Returns how many outputs and errors this rank has had."""
    draw, totals = random.Random(seed), SimpleNamespace(outputs=0, errors=0)
    interfaces = ["native"] if options.keys() - {"on_timeout"} else ["native", *TRIPS]
    # The first of each have no short timeout, as they compile.
    plan = [(each, None) for each in interfaces for _ in range(3)]
    plan += [(draw.choice(interfaces), draw.choice([None, *FAULTS])) for _ in range(programs)]
    for interface, fault in [*plan, (draw.choice(interfaces), "kill")]:
        rank = Rank(group, shape, device, interface, options, draw.getrandbits(32), fault)
        try:
            rank.serve()
            masked = rank.close()
            rank.judge(masked)
            if fault == "kill":
                assert masked or rank.errors
            else:
                assert_no_rank_is_split_off(group, masked, rank.errors)
        except BaseException as error:
            error.add_note(f"{interface}, {fault} at {rank.faulty}, program {rank.seed}")
            raise
        totals.outputs += len(rank.results)
        totals.errors += len(rank.errors)
    return totals
