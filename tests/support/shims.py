"""Round trips through DeepEP's interface."""

import contextlib

import torch
from helpers import assert_same_bits, batches, expected

from ll_ep import reference
from ll_ep._testing.checks import distinct
from ll_ep.compat import deep_ep

FLAGS = {
    None: {"use_fp8": False},
    "fp8": {},
    "fp8_pow2": {"round_scale": True},
    "fp8_ue8m0": {"round_scale": True, "use_ue8m0": True},
    "nvfp4": {"use_fp8": False, "use_nvfp4": True},
}
HOOK = {"return_recv_hook": True}


def hint(shape):
    sizes = (shape.max_tokens, shape.hidden, shape.world_size, shape.num_experts)
    return deep_ep.Buffer.get_low_latency_rdma_size_hint(*sizes)


def join_shim(group, shape, device, **options):
    options = {"low_latency_mode": True, "device": device, "timeout": 60, **options}
    return deep_ep.Buffer(group, 0, hint(shape), **options)


@contextlib.contextmanager
def local_shims(shape, device, **options):
    buffers = deep_ep.Buffer._local(shape.world_size, hint(shape), device=device, **options)
    yield buffers
    for buffer in buffers:
        buffer.destroy()


class Trip:
    """One rank's round trip, a step at a time."""

    def __init__(self, buffer, shape, batch, quant=None):
        self.buffer, self.shape, self.batch, self.quant = buffer, shape, batch, quant
        self.x, self.ids, self.weights = batch.to(buffer._comm.device)
        self.experts = shape.experts_of(buffer.rank)

    def dispatch(self, **options):
        sizes = (self.shape.max_tokens, self.shape.num_experts)
        self.recv, self.counts, self.handle, self.event, self.hook = (
            self.buffer.low_latency_dispatch(
                self.x, self.ids, *sizes, **FLAGS[self.quant], **options
            )
        )
        return self

    def outputs(self):
        rows = self.recv
        if self.quant:
            rows = reference.dequantize(*rows, self.shape.dtype, self.quant)
        return distinct(
            self.experts.start + torch.arange(len(rows), device=rows.device)[:, None, None], rows
        )

    def combine(self, y=None, **options):
        y = self.outputs() if y is None else y
        self.out, self.event, self.hook = self.buffer.low_latency_combine(
            y, self.ids, self.weights, self.handle, **options
        )
        return self

    def verify(self, batch=None):
        assert_same_bits(self.out, expected(batch or self.batch, self.quant))


def each(trips, step, **options):
    """Sends on all ranks of this process, and then receives."""
    for trip in [getattr(trip, step)(**HOOK, **options) for trip in trips]:
        trip.hook()
    return trips


def trips_for(buffers, shape, rng, quant=None, counts=None):
    everyones = batches(shape, rng, counts)
    return [Trip(buffer, shape, everyones[buffer.rank], quant) for buffer in buffers]


def assert_exact(trips):
    for trip in each(each(trips, "dispatch"), "combine"):
        trip.verify()
