"""The host's part in ordering streams, on a CPU that keeps the books which a GPU would."""

import contextlib
import ctypes
from collections import defaultdict
from functools import partial

import pytest
from helpers import ALLOCATORS, ALONE, answer, assert_same_bits, expected, tokens

from ll_ep._comm.streams import StreamChain
from ll_ep._jit.cpu import CpuRuntime


def addresses_in(arguments):
    for name, cpp_type in arguments.cpp_types.items():
        if isinstance(value := getattr(arguments, name), ctypes.Structure):
            yield from addresses_in(value)
        elif "*" in cpp_type:
            yield value


class Streams:
    """Kernels still run at once. This notes what a GPU could have run in another order."""

    def __init__(self, monkeypatch):
        self.current, self.faults = 0, []
        self.after = defaultdict(set)  # for each stream, the launches that its next one follows
        self.launches = {"dispatch": [], "combine": []}
        self.allocations = {}  # each storage's address: itself, and the streams that may use it
        runtime = {
            "stream": lambda _: self.current,
            "using": lambda _, stream: self.using(stream),
            "new_event": lambda _: [set()],
            "mark": lambda _, event, stream: event.append(set(self.after[stream])),
            "follow": lambda _, event, stream: self.after[stream].update(event[-1]),
            "keep": lambda _, tensors, stream: self.keep(tensors, stream),
            "kernel": self.watching(CpuRuntime.kernel),
        }
        for name, method in runtime.items():
            monkeypatch.setattr(CpuRuntime, name, method)
        for owner, name in ALLOCATORS:
            monkeypatch.setattr(owner, name, self.noting(getattr(owner, name)))

    @contextlib.contextmanager
    def using(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier

    def noting(self, allocate):
        def allocator(*arguments, **options):
            tensor = allocate(*arguments, **options)
            storage = tensor.untyped_storage()
            self.allocations[storage.data_ptr()] = (storage, {self.current})
            return tensor

        return allocator

    def keep(self, tensors, stream):
        for tensor in tensors:
            start = None if tensor is None else tensor.untyped_storage().data_ptr()
            if start in self.allocations:
                self.allocations[start][1].add(stream)

    def watching(self, make_kernel):
        def kernel(runtime, name, me):
            real = make_kernel(runtime, name, me)

            def launch(blocks, threads, stream, early, arguments):
                self.note(name, stream, set(addresses_in(arguments)))
                real(blocks, threads, stream, early, arguments)

            return launch

        return kernel

    def note(self, name, stream, addresses):
        earlier = self.launches["dispatch" if "dispatch" in name else "combine"]
        if earlier and earlier[-1] not in self.after[stream]:
            self.faults.append(f"{name} may overtake {earlier[-1]}")
        earlier.append(f"{name} {len(earlier)}")
        self.after[stream].add(earlier[-1])
        for start in (addresses - {0}) & self.allocations.keys():
            if stream not in self.allocations[start][1]:
                self.faults.append(f"{name} uses memory that another stream may hand out again")

    def require_done(self, launch):
        if launch not in self.after[self.current]:
            self.faults.append(f"a result is used before {launch}")


def play(streams, buffer, rng):
    """Each half is on any stream. A batch may be ended by a later call, before its own wait."""

    def anywhere():
        return streams.using(int(rng.integers(3)))

    def finished(kind, send, is_ended_early=False):
        with anywhere():
            pending = send(async_op=True)
        if is_ended_early:
            with anywhere():
                buffer.dispatch(*tokens(ALONE, 2, rng))  # which is one launch
        for _ in range(2):
            with anywhere():
                result = pending.wait()
                streams.require_done(streams.launches[kind][-1 - is_ended_early])
        return result

    for _ in range(60):
        bound, is_batch = [None, 8, 20][rng.integers(3)], rng.random() < 0.7
        batch = tokens(ALONE, bound if is_batch and bound else 8, rng)
        dispatch = partial(buffer.dispatch_any, bound=bound) if is_batch else buffer.dispatch
        recv = finished("dispatch", partial(dispatch, *batch[:2]), is_batch and rng.random() < 0.5)
        combine = partial(buffer.combine, answer(buffer, recv), recv, batch.topk_weights)
        with anywhere():
            out = finished("combine", combine) if rng.random() < 0.5 else combine()
        assert_same_bits(out, expected(batch))


def test_halves_keep_their_order_and_their_memory_on_any_streams(local, rng, monkeypatch):
    streams = Streams(monkeypatch)
    play(streams, *local(ALONE, "cpu"), rng)
    assert streams.faults == []


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (StreamChain, "move_to", "may overtake"),
        (StreamChain, "fork", "is used before"),
        (CpuRuntime, "keep", "hand out again"),
    ],
)
def test_that_fails_without(local, rng, monkeypatch, owner, method, fault):
    streams = Streams(monkeypatch)
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    play(streams, *local(ALONE, "cpu"), rng)
    assert any(fault in each for each in streams.faults)
