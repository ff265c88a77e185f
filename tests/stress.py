"""Ranks as threads at their own pace, on a copy of the kernels that may be sabotaged.

It runs as a process of its own, because sabotaged kernels may crash:
    python stress.py CSRC_FOLDER UNMAPPED_RANKS SEED
"""

import ctypes
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from helpers import SMALL, answer, assert_same_bits, batches, expected, unguarded
from processes import run

import ll_ep
from ll_ep._runtimes.base import CSRC, Program

SUCCESS = "all exact"


def stress(folder, unmapped, seed, hostile=False, edit=None, **variables):
    """Runs this file. `edit` is a file, some text in it, and what to put in its place."""
    csrc = Path(shutil.copytree(CSRC, folder / "csrc"))
    if hostile:
        shutil.copy(Path(__file__).with_name("hostile.h"), csrc / "transport" / "copy.h")
    if edit:
        name, old, new = edit
        text = (csrc / name).read_text()
        assert text.count(old) == 1
        (csrc / name).write_text(text.replace(old, new))
    return run([sys.executable, __file__, csrc, json.dumps(unmapped), seed], **variables)


def play(buffer, seed):
    rng = np.random.default_rng(seed + buffer.rank)

    def dawdle():
        if rng.random() < 0.15:
            time.sleep(0.01)

    def two_at_a_time(sends):
        pending, results = [], []
        for send in sends:
            if len(pending) == 2:
                dawdle()
                results.append(pending.pop(0).wait())
            dawdle()
            pending.append(send())
        return results + [each.wait() for each in pending]

    for quant in (None, "fp8") * 4:
        data = [batches(SMALL, rng)[buffer.rank] for _ in range(5)]
        received = two_at_a_time(
            lambda batch=batch, quant=quant: buffer.dispatch(*batch, quant=quant, async_op=True)
            for batch in data
        )
        outputs = two_at_a_time(
            lambda recv=recv: buffer.combine(answer(buffer, recv), recv, async_op=True)
            for recv in received
        )
        for out, batch in zip(outputs, data, strict=True):
            assert_same_bits(out, expected(batch, quant))
    buffer.check()


def guard_the_gaps(buffer):
    """Under AddressSanitizer, makes any access between the regions of the heap an error."""
    poison = getattr(ctypes.CDLL(None), "__asan_poison_memory_region", None)
    end = buffer._endpoint
    for region in end.layout.heap.values() if poison else []:
        poison(ctypes.c_void_p(end.memory.data_ptr() + region.end), ctypes.c_size_t(128))


if __name__ == "__main__":
    torch.set_num_threads(1)
    ll_ep._connect.Program = lambda layout: Program(layout, csrc=Path(sys.argv[1]))
    options = {"device": "cpu", "unmapped": json.loads(sys.argv[2]), "timeout": 5}
    buffers = unguarded(ll_ep.Buffer.local(**vars(SMALL), **options))
    for buffer in buffers:
        guard_the_gaps(buffer)
        buffer._endpoint.processors = 4 * (1 + buffer.rank)  # a different grid on each rank
    with ThreadPoolExecutor(len(buffers)) as pool:
        errors = [f.exception() for f in [pool.submit(play, b, int(sys.argv[3])) for b in buffers]]
    print(SUCCESS if not any(errors) else f"failed: {errors!r}")
