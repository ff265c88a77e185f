"""What tools do to a model without asking its tensors. Each hook leaves other models alone."""

import functools

from . import checkpoints, ddp, optimizers, trainers


@functools.cache
def install() -> None:
    for tool in (checkpoints, ddp, optimizers, trainers):
        tool.install()
