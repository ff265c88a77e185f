"""What tools do to a model without asking its tensors. Each hook leaves other models alone."""

import functools

from ..tensor import ExpertShard
from . import checkpoints, ddp, optimizers, trainers
from .patching import when_imported


@functools.cache
def install() -> None:
    for tool in (checkpoints, ddp, optimizers, trainers):
        tool.install()
    # A compiled graph would take a shard for a plain tensor, and sum over this rank's part alone.
    when_imported(
        "torch._dynamo",
        lambda dynamo: dynamo.config.nontraceable_tensor_subclasses.add(ExpertShard),
    )
