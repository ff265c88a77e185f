"""A rank's hold on the heaps: its set-up and closing, and all that must be kept in order on it.

Calls of several shapes can share one `Comm`.
"""

from .comm import HURRIED_SECONDS, Comm
from .connect import connect, reconnect
from .owner import CommOwner
from .settings import CommSettings, Settings
from .status import Reports

__all__ = [
    "HURRIED_SECONDS",
    "Comm",
    "CommOwner",
    "CommSettings",
    "Reports",
    "Settings",
    "connect",
    "reconnect",
]
