"""The addresses at which experts may store their outputs; see csrc/kernels/combine_homes.h."""

import math
from typing import Any

import torch
from torch import Tensor

from .._abi import structs
from .._abi.constants import COMBINE, SLOTS, Peers
from .._comm.order import OpenHomes, all_open_homes
from .._errors import Error
from .._tensors import for_kernel, require_aligned
from . import grids
from .call import Schedule, admit, launch
from .exchange import Exchange
from .results import Handle

_AHEAD_OF_A_SEND = Schedule(deferred=True, raises=False)


def combine_homes(exchange: Exchange, handle: Handle, y: Any) -> Tensor:
    """The arguments are `Buffer.combine_homes`'s."""
    spec, device = handle.spec, exchange.device
    if spec.is_batch:
        raise Error("a batch's outputs go home in rounds", fix="pass them to combine in y")
    rows = for_kernel("y", y, spec.y.size, exchange.dtypes, device, "a row for each of recv.x")
    require_aligned("y", rows)
    if rows.data_ptr() != y.data_ptr() or (
        handle.input is not None and handle.input.data_ptr() == y.data_ptr()
    ):
        raise ValueError("y is a combine input or a lazy view; pass an ordinary tensor")
    if handle.in_place:
        exchange.in_place.require_unspent(handle)
    is_wired = exchange.layout.topology.peers == Peers.WIRED_MIRRORS
    homes = rows.new_empty((*spec.y.size[:-1], *[2] * is_wired), dtype=torch.int64)
    exchange.comm.access.run(COMBINE, lambda _: _open(exchange, handle, rows, homes), None)
    return homes


def _open(exchange: Exchange, handle: Handle, y: Tensor, homes: Tensor) -> None:
    kernels, comm, runtime = exchange.kernels, exchange.comm, exchange.runtime
    admit(comm, COMBINE, _AHEAD_OF_A_SEND, SLOTS - 1)  # no other send may come in between
    if comm.order.homes:
        raise _another_is_open()
    stream = runtime.stream()
    capture, plan = runtime.capture(stream), handle.plan.data_ptr()
    if stream != handle.stream:
        runtime.keep([handle.plan], stream)
    rows = math.prod(y.shape[:-1])
    arguments = structs.CombineHomes(
        plan, y.data_ptr(), homes.data_ptr(), rows, handle.spec.by_rank
    )
    is_crowded = comm.order.runs_beside_siblings(stream, capture, sending=True)
    budget = kernels.budget_beside_siblings if is_crowded else kernels.budget
    work = grids.homes(exchange.layout)
    step = kernels.launch_of(COMBINE, "combine_homes", work, budget, arguments)
    launch(kernels, COMBINE, [step], stream, capture, is_left=True)
    comm.order.open_homes(OpenHomes(handle.plan, y, homes))


def require_no_homes(out: Tensor) -> None:
    """A GEMM that stored in y would leave the combine to sum an earlier call's rows."""
    for homes in all_open_homes():
        if 0 <= out.data_ptr() - homes.y.data_ptr() < homes.y.nbytes:
            raise ValueError(
                "homes=None, but out was given to combine_homes; "
                "pass its result to down_gemm as homes, or leave combine_homes out"
            )


def require_open_homes(handle: Handle, out: Tensor, given: Tensor) -> None:
    if not any(
        homes.plan is handle.plan
        and homes.y.data_ptr() == out.data_ptr()
        and homes.addresses.data_ptr() == given.data_ptr()
        for homes in all_open_homes()
    ):
        raise ValueError(
            "homes belongs to another recv or out, or to a combine that is over; "
            "call combine_homes(out, recv) before each combine"
        )


def require_their_combine(
    homes: OpenHomes, handle: Handle, y: Tensor | None, sends_y: bool
) -> None:
    """The experts store into the slot of the next combine, so that has to be the one they mean."""
    if homes.plan.data_ptr() != handle.plan.data_ptr():
        raise _another_is_open()
    if y is not None and (y.data_ptr() != homes.y.data_ptr() or not sends_y):
        raise ValueError(
            "recv's outputs are at their homes; pass combine the y that combine_homes was given, "
            'with reduce="exact" and no quant'
        )


def no_gradient() -> Error:
    return Error(
        "outputs that are stored at their homes have no gradient",
        fix="use torch.no_grad(), or leave combine_homes out",
    )


def _another_is_open() -> Error:
    return Error(
        "combine_homes was called for a result that has not been combined",
        fix="combine that one first (reset() forgets it)",
    )
