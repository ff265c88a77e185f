"""The one path from a call to its launches, which every interface takes.

    options.py    A hashable record of all about a call that is neither an address nor a count.
    launches.py   Made once for each: a table of the kernels, their grids and their arguments.
    dispatch.py   Checks the tensors, allocates the result, and writes the addresses into the table.
    combine.py    The same.
    call.py       Launches the table, in order with other calls: the send now, the rest in `wait`.

A batch is several such calls; see rounds.py.
"""

from .batches import Batch, dispatch_again
from .call import AT_ONCE, BORROWING, DEFERRED, Call, Schedule
from .combine import Combine, combine_weights
from .dispatch import Dispatch
from .exchange import Exchange
from .options import CombineOptions, DispatchOptions
from .results import Handle, Pending, Received

__all__ = [
    "AT_ONCE",
    "BORROWING",
    "DEFERRED",
    "Batch",
    "Call",
    "Combine",
    "CombineOptions",
    "Dispatch",
    "DispatchOptions",
    "Exchange",
    "Handle",
    "Pending",
    "Received",
    "Schedule",
    "combine_weights",
    "dispatch_again",
]
