"""On a switch, a send that served one peer after another would leave most links idle."""

import ctypes
import dataclasses
import shutil

import numpy as np
import pytest
import torch
from helpers import batches, wait_all

from ll_ep._abi.shape import Shape
from ll_ep._comm.programs import Programs
from ll_ep._jit.base import CSRC, Program

SHAPE = Shape(world_size=8, num_experts=256, hidden=128, top_k=8, max_tokens=1024)
PARTS, MOST = 14, 0.2  # in no fourteenth of a send does one peer get more than this
LOGGED_COPY = """
extern "C" {
__attribute__((visibility("default"))) void* targets[1 << 16];
__attribute__((visibility("default"))) unsigned stores;
}
#define memcpy(to, from, bytes) memcpy(targets[stores++ % (1 << 16)] = to, from, bytes)
"""


@pytest.fixture(scope="module")
def logging_csrc(tmp_path_factory):
    csrc = shutil.copytree(CSRC, tmp_path_factory.mktemp("logging") / "csrc")
    movers = csrc / "rows/cpu.h"
    movers.write_text(
        movers.read_text().replace("namespace ll_ep {", f"{LOGGED_COPY}namespace ll_ep {{")
    )
    return csrc


@pytest.fixture
def logged(local, logging_csrc, monkeypatch):
    monkeypatch.setattr(
        Programs, "program_for", lambda _, layout: Program(layout, csrc=logging_csrc)
    )
    return lambda shape: local(shape, "cpu")


def peers_served(buffers, send):
    """The result of send(rank) for each rank, and the other ranks to which it stored, in order."""
    library = buffers[0]._exchange.runtime.library
    stores, results, served = ctypes.c_uint.in_dll(library, "stores"), [], []
    heaps = np.array([buffer._comm.memory.data_ptr() for buffer in buffers])
    for rank in range(len(buffers)):
        stores.value = 0
        results.append(send(rank))
        targets = np.array((ctypes.c_int64 * stores.value).in_dll(library, "targets"))
        offsets = targets[:, None] - heaps
        peers = ((offsets >= 0) & (offsets < buffers[0].nbytes)).nonzero()[1]
        served.append(peers[peers != rank])
    return results, served


def assert_spread(served):
    for peers in served:
        for part in np.array_split(peers, PARTS):
            assert np.bincount(part).max() <= MOST * len(part)


@pytest.mark.parametrize(
    ("method", "dispatch", "combine"),
    [
        ("dispatch", {"quant": "fp8"}, {}),
        ("dispatch", {"layout": "packed"}, {"reduce": "local", "quant": "fp8"}),
        ("dispatch", {"layout": "rank"}, {}),
        ("dispatch_any", {"layout": "dense", "bound": 1024}, {}),
        ("dispatch_any", {"layout": "packed", "bound": 1024}, {}),
    ],
)
def test_every_send_serves_all_peers_throughout(logged, method, dispatch, combine):
    buffers = logged(SHAPE)
    everyones = batches(SHAPE, np.random.default_rng(0), [1024] * 8, unrouted=0)
    sent, served = peers_served(
        buffers, lambda r: getattr(buffers[r], method)(*everyones[r], **dispatch, async_op=True)
    )
    assert_spread(served)
    received = wait_all(sent)
    ys = [torch.empty(recv._handle.spec.y.size, dtype=SHAPE.dtype) for recv in received]
    sent, served = peers_served(
        buffers, lambda r: buffers[r].combine(ys[r], received[r], **combine, async_op=True)
    )
    assert_spread(served)
    wait_all(sent)


def test_tokens_begin_with_different_peers(logged, rng):
    """A GPU has all their first stores in flight together."""
    shape = dataclasses.replace(SHAPE, max_tokens=64)
    buffers, ids = logged(shape), torch.arange(0, 256, 32).repeat(64, 1)
    everyones = [batch._replace(topk_idx=ids) for batch in batches(shape, rng, [64] * 8)]
    sent, served = peers_served(
        buffers, lambda r: buffers[r].dispatch(*everyones[r], async_op=True)
    )
    for peers in served:
        for step in peers.reshape(64, 7).T:
            assert np.bincount(step).max() <= 64 / 4
    wait_all(sent)
