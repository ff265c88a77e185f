"""Counts what each expert gets, moves the experts to a better plan, and compares the logits.

torchrun --nproc-per-node 4 examples/balance.py [MODEL]
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from ll_ep import balance
from ll_ep.compat.transformers import load

TOKENS = 256  # on each rank in a step
name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
text = (Path(__file__).parents[1] / "docs/moe.md").read_text()

dist.init_process_group("gloo")
rank, ranks, gpus = dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
tokens = AutoTokenizer.from_pretrained(name)(text * ranks, return_tensors="pt").input_ids
# The plan is made from one part of the text, and judged on another.
seen, unseen = tokens[0, : 2 * ranks * TOKENS].view(2, ranks, 1, TOKENS)[:, rank]


def step(shards, ids):
    """The logits, and how many times the mean the busiest rank's rows are, over all layers."""
    shards.finish()
    shards.buffer.reset()  # which clears the counters
    logits = shards.model(ids.to(shards.model.device)).logits
    by_layer = shards.buffer.stats().expert_tokens_by_tag  # each layer has a tag
    own = {tag: sum(by_slot.values()) for tag, by_slot in by_layer.items()}
    dist.all_gather_object(by_rank := [None] * ranks, own)
    rows = torch.tensor([[each.get(tag, 0) for each in by_rank] for tag in set().union(*by_rank)])
    return logits, ranks * rows.amax(1).sum() / rows.sum()


with torch.no_grad(), load(name, dist.group.WORLD, spare_slots=4, timeout=600) as shards:
    before, skew_before = step(shards, unseen)
    step(shards, seen)
    loads = shards.expert_loads()  # the same counters, by expert and over all ranks
    slots, top_k = shards.buffer.num_experts, shards.buffer.top_k
    plan = balance.plan(loads, world_size=ranks, slots=slots, tokens=TOKENS, top_k=top_k)

    start = time.perf_counter()
    shards.move_experts(plan)
    seconds = time.perf_counter() - start
    after, skew_after = step(shards, unseen)

if rank == 0:
    replicas = int((plan.experts >= 0).sum()) - loads.numel()
    print(f"moved {len(loads)} layers in {seconds:.1f} s, with {replicas} replicas in all")
    print(f"the busiest rank had {skew_before:.2f} times the mean rows, and now {skew_after:.2f}")
print(f"rank {rank}: the logits are {'the same' if torch.equal(before, after) else 'DIFFERENT'}")
dist.destroy_process_group()
