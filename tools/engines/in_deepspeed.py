"""DeepSpeed's autograd functions for expanded rows, against one process."""

import functools
from typing import Any
from unittest.mock import Mock

import gradients
import torch
import torch.distributed as dist
import trials
from torch.utils.checkpoint import checkpoint
from wheels import StandIn

from ll_ep._testing.tokens import Tokens

PACKAGE, VERSIONS = "deepspeed", ["0.20.4"]
REAL = ["module_inject.auto_ep_comm"]
GIVEN: dict[str, Any] = {"utils.logger": Mock()}


def _layer(comm: Any, exchange: Any, replay: Any, batch: Tokens, gains: Any) -> torch.Tensor:
    """It reads the handle as DeepSpeed's own layer does."""
    rows, weights, _ = comm.deepep_dispatch(exchange, *batch, replay=replay)
    handle = exchange.last_handle
    arrived, ends = handle.num_expanded_tokens, handle.psum_num_recv_tokens_per_expert
    experts = torch.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), output_size=arrived)
    answers = gradients.experts(gains, rows[:arrived], experts[:, None], weights[:arrived, None])
    return comm.deepep_combine(exchange, answers, handle)


def run() -> None:
    from deepspeed.module_inject import auto_ep_comm as comm

    def recomputed(batch: Tokens, gains: torch.Tensor) -> torch.Tensor:
        replay = comm.DeepEPCheckpointReplay()
        return checkpoint(_layer, comm, exchange, replay, batch, gains, use_reentrant=False)

    shape = trials.shape()
    StandIn.armed = True
    sizes = (shape.num_experts, shape.top_k, shape.hidden, trials.PREFILL)
    exchange = comm.shared_exchange(0, dist.group.WORLD, *sizes)
    gradients.compare("expanded", functools.partial(_layer, comm, exchange, None))
    gradients.compare("with activation checkpointing", recomputed)
    exchange.release()
