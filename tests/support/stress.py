"""Ranks as threads at their own pace, on a copy of the kernels that may be sabotaged.

It runs as a process of its own, because sabotaged kernels may crash:
    python stress.py CSRC_FOLDER BUFFER_OPTIONS_AS_JSON SEED
"""

import ctypes
import itertools
import json
import os
import shutil
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import numpy as np
import torch
from batch_trips import assert_batch_trip
from edits import replace_once
from helpers import (
    IN_PLACE,
    ROOMY,
    SMALL,
    answer,
    assert_same_bits,
    batches,
    crowded,
    return_all,
    send_all,
    tune,
    unguarded,
    with_nans_as_sentinels,
    with_sentinels,
)
from processes import run, run_function

import ll_ep
from ll_ep._jit.base import CSRC, Program, Runtime
from ll_ep._testing.checks import Arrivals, Recipe, distinct

SUCCESS = "all exact"
RECIPES = [
    Recipe(),
    Recipe("fp8", reduce="local", combine_quant="fp8"),
    Recipe("nvfp4", layout="packed", alignment=8, combine_input=True),
    Recipe("mxfp8", prequantized=True, layout="rank", combine_input=True),
]
POLLING = {"max_tokens": ROOMY.max_tokens}  # the options with which ranks play small calls
LATE_WORDS = [
    (
        "cpu.h",
        '#include "platform/builtins.h"',
        '#include "platform/builtins.h"\n#include "late_words.h"',
    ),
    ("cpu.h", "  fesetenv(&callers);", "  late_words.land(), fesetenv(&callers);"),
    ("cpu.h", " release_fence() {}", " release_fence() { late_words.land(); }"),
    ("cpu.h", "device_release_fence() {}", "device_release_fence() { late_words.land(); }"),
    (
        "cpu.h",
        "  constexpr timespec NAP",
        "  late_words.land(late_words.held.size() / 2);\n  constexpr timespec NAP",
    ),
    (
        "cpu_data.h",
        "__atomic_store_n((u32*)to + i, word[i], __ATOMIC_RELEASE)",
        "late_words.held.push_back({(u32*)to + i, word[i]})",
    ),
]


def stress(folder, options, seed, hostile=False, edit=None, **variables):
    """Runs this file. `edit` is a file, some text in it, and what to put in its place."""
    csrc = Path(shutil.copytree(CSRC, folder / "csrc"))
    if hostile:
        shutil.copy(Path(__file__).with_name("hostile.h"), csrc / "transport" / "copy.h")
        shutil.copy(Path(__file__).with_name("late_words.h"), csrc)
        for name, old, new in LATE_WORDS:
            replace_once(csrc / "platform" / name, old, new)
    if edit:
        name, old, new = edit
        replace_once(csrc / name, old, new)
    if "LD_PRELOAD" in variables:  # which only a new program reads
        return run([sys.executable, __file__, csrc, json.dumps(options), seed], **variables)
    return run_function(main, csrc, options, seed, **variables)


def dawdle(rng):
    if rng.random() < 0.15:
        time.sleep(0.01)


def two_at_a_time(rng, sends):
    pending, results = [], []
    for send in sends:
        if len(pending) == 2:
            dawdle(rng)
            results.append(pending.pop(0).wait())
        dawdle(rng)
        pending += send()
    return results + [each.wait() for each in pending]


def play_small_calls(buffer, seed):
    """Most are polled. Some are larger than the last in their slot, and a few are not small."""
    rng, recipes = np.random.default_rng(seed), [Recipe(), Recipe("fp8", layout="rank")]
    own = np.random.default_rng(seed + 1 + buffer.rank)

    def drawn(most=40):
        counts = rng.choice([8, 3, 0, 40], SMALL.world_size, p=[0.8, 0.1, 0.07, 0.03]).clip(0, most)
        everyones = batches(SMALL, rng, counts)
        return [batch._replace(x=with_sentinels(batch.x, rng, 0.002)) for batch in everyones]

    def answered(recv):
        return with_nans_as_sentinels(answer(buffer, recv)), recv

    # Calls of 2 tokens blank only a part of what those before them left for those after them.
    for recipe, sizes in itertools.product(recipes * 3, ([40] * 6, [8, 8, 2, 2, 8, 8])):
        data = [drawn(most) for most in sizes]
        received = two_at_a_time(own, (partial(send_all, [buffer], each, recipe) for each in data))
        for recv, everyones in zip(received, data, strict=True):
            assert list(Arrivals(buffer, recv).faults(everyones, recipe)) == []
        combines = [partial(buffer.combine, *answered(recv)) for recv in received]
        outputs = two_at_a_time(own, (lambda call=call: [call(async_op=True)] for call in combines))
        for everyones in [drawn(), drawn()]:  # each of these calls is one kernel
            recv = buffer.dispatch(**recipe.dispatch_arguments(everyones[buffer.rank], "cpu"))
            outputs.append(buffer.combine(*answered(recv)))
            data.append(everyones)
        for out, everyones in zip(outputs, data, strict=True):
            assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], distinct))
    buffer.check()


def play(buffer, seed):
    rng = np.random.default_rng(seed + buffer.rank)
    by_node = [Recipe(layout="rank", reduce="node")] * buffer._comm.topology.relays
    tune(buffer, patience_ns=(rng.integers(5_000_000),) * 2)  # so nodes join only some calls
    for recipe in (RECIPES + by_node * 3) * 2:
        data = [batches(SMALL, rng) for _ in range(1 if recipe.layout == "rank" else 4)]
        data.append(crowded(SMALL, rng, [3, 4, 5]))  # rank 1's outputs overflow its staging
        received = two_at_a_time(rng, (partial(send_all, [buffer], each, recipe) for each in data))
        combines = (partial(return_all, [buffer], [recv], recipe) for recv in received)
        outputs = two_at_a_time(rng, combines)
        for out, everyones in zip(outputs, data, strict=True):
            assert_same_bits(out, recipe.expected(buffer, everyones[buffer.rank], distinct))
    for recipe in by_node:
        tune(buffer, patience_ns=(10**9,) * 2)
        # A rank's own signals pause while its relay speaks for it, here until their laps repeat.
        for how in [Recipe()] * 2 + [recipe] * 6 + [Recipe()] * 2:
            everyones = batches(SMALL, rng)
            recv = send_all([buffer], everyones, how)[0].wait()
            time.sleep(0.02 * (buffer.rank == 1))
            out = return_all([buffer], [recv], how)[0].wait()
            assert_same_bits(out, how.expected(buffer, everyones[buffer.rank], distinct))
    shared = np.random.default_rng(seed)  # a batch is checked against every rank's tokens
    for bound, layout in ((None, "packed"), (30, "dense"), (SMALL.max_tokens, "packed")):
        everyones = batches(SMALL, shared, shared.integers(0, bound or 30, SMALL.world_size))
        dawdle(rng)
        assert_batch_trip([buffer], everyones, Recipe("fp8", layout=layout), bound)
    buffer.check()


def guard_the_gaps(buffer):
    """Under AddressSanitizer, makes any access between the regions of the heap an error."""
    poison = getattr(ctypes.CDLL(None), "__asan_poison_memory_region", None)
    for region in buffer._exchange.layout.heap.values() if poison else []:
        poison(ctypes.c_void_p(buffer._comm.memory.data_ptr() + region.end), ctypes.c_size_t(128))


def main(csrc, options, seed):
    torch.set_num_threads(1)
    ll_ep._comm.programs.Program = partial(Program, csrc=csrc)
    Runtime.polls = True
    game, in_place = (play_small_calls, ()) if options == POLLING else (play, IN_PLACE)
    options = {**vars(SMALL), "device": "cpu", "timeout": 5, "in_place": in_place, **options}
    buffers = unguarded(ll_ep.Buffer.local(**options))
    for buffer in buffers:
        guard_the_gaps(buffer)
        tune(buffer, streamed_tokens=(6, 6), flushes="HOSTILE_HIDES_PUTS" in os.environ)
        tune(buffer, budget=1 + buffer.rank)  # a different grid on each rank
    pool = ThreadPoolExecutor(len(buffers))
    ranks = as_completed([pool.submit(game, buffer, seed) for buffer in buffers])
    if error := next(filter(None, (rank.exception() for rank in ranks)), None):
        print(f"failed: {error!r}", *traceback.format_exception(error), flush=True)
        os._exit(1)  # the other ranks may be following garbage for long
    print(SUCCESS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]))
