"""A dispatch of which some chunks have yet to land, made by undoing them in the heap."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import as_recipe, crowded, send_all

from ll_ep._abi.bits import pack
from ll_ep._abi.constants import CHUNKS, DISPATCH, EPOCH_TICKS, SLOTS, Half
from ll_ep._abi.formats import FORMATS


class LateChunks:
    """Every token goes to rank 0. From `source` only the first chunk is there, and the rest of its
    rows are garbage. On the relay route it must be the first rank of the second node."""

    def __init__(self, buffers, shape, rng, source, how=None):
        self.everyones = crowded(shape, rng, [k % 2 for k in range(shape.top_k)])
        self.sent = send_all(buffers, self.everyones, how)
        comm, layout = buffers[0]._comm, buffers[0]._exchange.layout
        slot = int(comm.region("progress")[DISPATCH, Half.RECEIVE]) // EPOCH_TICKS % SLOTS
        if layout.topology.relays:
            inbox, sender = layout.heap["relay_inbox"], 0
            self.signal = comm.region("relay_signals")[source, slot]
        else:
            inbox, sender = layout.heap["dispatch_inbox"], source
            self.signal = comm.region("signals")[DISPATCH, source, slot]
        end = inbox.offset_of(slot * inbox.dims[1] + sender + 1) - layout.budget.message_manifests
        stride = layout.row_layouts[FORMATS[as_recipe(how).quant]].token_stride
        rows, size = comm.memory[:end], shape.max_tokens // CHUNKS * stride
        self.chunks = {c: rows[-(c + 1) * size : -c * size] for c in range(1, CHUNKS)}
        self.right = {c: chunk.to("cpu", copy=True) for c, chunk in self.chunks.items()}
        self.complete = int(self.signal)
        for chunk in self.chunks.values():
            chunk.fill_(0x7F)
        self._announce()
        self.stream = torch.cuda.Stream() if self.signal.is_cuda else None

    def _announce(self):
        missing = pack("put_signal", MISSING=sum(1 << (chunk - 1) for chunk in self.chunks))
        self.signal.copy_(torch.tensor(self.complete + (missing << 32)))

    def _land(self, order, pause):
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            for chunk in order:
                time.sleep(pause)
                self.chunks.pop(chunk).copy_(self.right[chunk])
                self._announce()

    def received(self, order, pause=0.02):
        """Waits for the dispatches, while the chunks in `order` land."""
        with ThreadPoolExecutor(1) as pool:
            landing = pool.submit(self._land, order, pause)
            results = [each.wait() for each in self.sent]
            landing.result()
        return results
