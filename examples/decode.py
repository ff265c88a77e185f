"""Decodes a prompt on each rank, with the model's experts spread over all of them.

torchrun --nproc-per-node 2 examples/decode.py [MODEL]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from ll_ep.compat.transformers import load

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
prompts = ["The capital of France is", "A mixture-of-experts model saves computation because"]

dist.init_process_group("gloo")
rank, gpus = dist.get_rank(), torch.cuda.device_count()
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
tokenizer = AutoTokenizer.from_pretrained(name)
# On a GPU, a static cache makes transformers compile the decode step and replay it as a CUDA graph.
options = {"cache_implementation": "static", "do_sample": False, "max_new_tokens": 32 + 16 * rank}

with load(name, dist.group.WORLD, timeout=600) as shards:  # ranks wait for each other's compiler
    inputs = tokenizer(prompts[rank % 2], return_tensors="pt").to(shards.model.device)
    for _ in range(2):  # the first pass compiles
        start = time.perf_counter()
        tokens = shards.model.generate(**inputs, **options)[0].tolist()
        rate = (len(tokens) - inputs.input_ids.shape[1]) / (time.perf_counter() - start)
        shards.finish()  # a rank that is done serves the others

print(f"rank {rank}, {rate:.1f} tokens a second: {tokenizer.decode(tokens)!r}")
dist.destroy_process_group()
