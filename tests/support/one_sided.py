"""Stands in on the CPU for the kernels of FlashInfer's one-sided all-to-all.

Like them it keeps its state in the workspace, gives rows their places in any order, and signals
with one flag for each pair of ranks. Where they would wait for ever, it raises.
"""

import itertools
from types import SimpleNamespace

import torch

from ll_ep import reference
from ll_ep._abi.shape import round_up

FIELDS = [
    "FLAG_VAL_OFFSET",
    "DISPATCH_COMPLETION_FLAGS_OFFSET",
    "COMBINE_COMPLETION_FLAGS_OFFSET",
    "DISPATCH_PAYLOAD_OFFSET",
    "COMBINE_INPUT_OFFSET",
    "WORKSPACE_SIZE",
]
ALIGNMENT = 256


def aligned_offsets(first, sizes):
    return list(itertools.accumulate((round_up(n, ALIGNMENT) for n in sizes), initial=first))


def field(layout, name):
    return int(layout[FIELDS.index(name)])


class OneSided:
    def __init__(self, rng):
        self.rng, self.places = rng, {}
        self.signals_awaited = 0  # that had not been preset

    def get_nvlink_one_sided_alltoall_module(self):
        return self

    def layout_constants(self):
        indices = {f"{name}_INDEX": index for index, name in enumerate(FIELDS)}
        return SimpleNamespace(
            NUM_METAINFO_FIELDS=len(FIELDS), WORKSPACE_ALIGNMENT=ALIGNMENT, **indices
        )

    def moe_a2a_sentinel_available(self):
        return False

    def moe_a2a_get_workspace_layout(self, ranks, tokens, top_k, sent, returned, *rest):
        rest[-1][:] = torch.tensor(aligned_offsets(0, [4, 4 * ranks, 4 * ranks, sent, returned]))

    def moe_a2a_initialize(self, memory, layout, rank, ranks):
        memory[rank] = 0

    def meet(self, memory, layout, rank, kind):
        words = memory.view(torch.int32)
        epoch = words[rank, field(layout, "FLAG_VAL_OFFSET") // 4].add_(1)
        first = field(layout, f"{kind}_COMPLETION_FLAGS_OFFSET") // 4
        flags = words[:, first : first + len(memory)]
        self.signals_awaited += int(flags[rank, rank] != epoch)
        flags[:, rank] = epoch
        if (flags[rank] != epoch).any():
            raise TimeoutError(f"rank {rank} has the flags {flags[rank]} in epoch {epoch}")

    def moe_a2a_dispatch(self, ids, payloads, memory, layout, tokens, rank, ranks, _, experts, *__):
        sizes = [ranks * part.nbytes for part in payloads]
        *offsets, end = aligned_offsets(field(layout, "DISPATCH_PAYLOAD_OFFSET"), sizes)
        assert end <= field(layout, "COMBINE_INPUT_OFFSET")
        self.places[rank] = []
        for peer in range(ranks):
            (sent,) = (reference.ranks_of(ids, experts, ranks) == peer).any(1).nonzero().T
            self.places[rank].append(sent := sent[self.rng.permutation(len(sent))])
            for offset, size, part in zip(offsets, sizes, payloads, strict=True):
                rows = memory[peer, offset : offset + size].view(ranks, tokens, -1)
                rows[rank, : len(sent)] = part[sent]
        self.meet(memory, layout, rank, "DISPATCH")
        return offsets, field(layout, "COMBINE_INPUT_OFFSET"), -1

    def moe_a2a_combine(self, y, tokens, memory, layout, _, rank, ranks, top_k, offset, *rest):
        assert y.data_ptr() == memory[rank, offset:].data_ptr()
        self.meet(memory, layout, rank, "COMBINE")
        sums = torch.zeros(tokens, y.shape[-1])
        for peer, sent in enumerate(self.places[rank]):
            rows = memory[peer, offset : offset + y.nbytes].view(y.dtype).view(y.shape)
            sums[sent] += rows[rank, : len(sent)]
        rest[5].copy_(sums)
