"""Changes what a buffer's launches are made from: fields of its kernels, or of its comm."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .._buffer import Buffer


def tune(buffer: Buffer, **values: Any) -> dict[str, Any]:
    """Returns the values that it has replaced."""
    replaced = {}
    for name, value in values.items():
        (owner,) = (o for o in (buffer._exchange.kernels, buffer._comm) if hasattr(o, name))
        replaced[name] = getattr(owner, name)
        setattr(owner, name, value)
    buffer._exchange.prepared.clear()  # their launches have the old ones
    return replaced


@contextlib.contextmanager
def tuned(buffers: Sequence[Buffer], **values: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for buffer in buffers:
            stack.callback(tune, buffer, **tune(buffer, **values))
        yield
