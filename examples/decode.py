"""Decodes a prompt on each rank, with the model's experts spread over all of them.

torchrun --nproc-per-node 2 examples/decode.py [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from ll_ep.compat.transformers import shard

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
prompts = ["The capital of France is", "A mixture-of-experts model saves computation because"]

dist.init_process_group("gloo")
rank, gpus = dist.get_rank(), torch.cuda.device_count()
device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
inputs = tokenizer(prompts[rank % 2], return_tensors="pt").to(device)
greedy = {"do_sample": False, "max_new_tokens": 16 + 16 * rank}

whole = model.generate(**inputs, **greedy)
with shard(model, dist.group.WORLD):  # a rank that is done serves the others as it leaves
    tokens = model.generate(**inputs, **greedy)

same = torch.equal(tokens, whole)
print(f"rank {rank}: {tokenizer.decode(tokens[0])!r}\nsame as the whole model: {same}")
dist.destroy_process_group()
sys.exit(not same)
