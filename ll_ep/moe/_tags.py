"""The tags by which ranks know that they are in the same layer."""

import weakref
import zlib
from collections import Counter

from .._buffer import Buffer

_MADE: "weakref.WeakKeyDictionary[Buffer, Counter[int | None]]" = weakref.WeakKeyDictionary()


def next_tag(buffer: Buffer, original: int | None = None) -> int:
    """For a buffer's next layer, or for the next copy of the one with the tag `original`.

    Copies are counted apart, since one rank alone may make some, for instance to save them.
    """
    made = _MADE.setdefault(buffer, Counter())
    made[original] += 1
    return zlib.crc32(f"{original} {made[original]}".encode())
