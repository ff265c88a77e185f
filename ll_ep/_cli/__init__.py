"""The ll-ep command."""

from collections.abc import Sequence

from . import bench, build, doctor, qualify, record, shim, verify
from .options import parser
from .output import guarded

_COMMANDS = {
    "qualify": qualify,
    "verify": verify,
    "bench": bench,
    "record": record,
    "doctor": doctor,
    "build": build,
    "shim": shim,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = parser(_COMMANDS).parse_args(argv)
    return guarded(lambda: _COMMANDS[args.command].run(args))
