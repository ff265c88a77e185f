"""Patches an engine in a process of its own, to learn whether that works. `doctor` reports it."""

import json
import os
import subprocess
import sys

from .._errors import Error
from . import Engine, take_over

_MARK = "ll_ep's verdict: "  # engines print to the same stream
_SECONDS = 300


def rehearse(engine: Engine) -> dict[str, list[str]]:
    """As `take_over`. It takes as long as importing the engine."""
    engine.require_loadable()
    command, quiet = [sys.executable, "-m", __name__, engine.package], os.environ | {"LL_EP": "0"}
    try:
        run = subprocess.run(command, env=quiet, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise Error(f"importing {engine.title} has not ended in {_SECONDS} s") from None
    if _MARK not in run.stdout:
        reason = run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}"
        raise Error(f"importing {engine.title} {engine.version()} fails with {reason}")
    verdict = json.loads(run.stdout.partition(_MARK)[2].partition("\n")[0])
    if isinstance(verdict, str):
        raise Error(verdict)
    return verdict


if __name__ == "__main__":
    try:
        print(_MARK + json.dumps(take_over(sys.argv[1])))
    except (Error, ValueError) as refusal:
        print(_MARK + json.dumps(str(refusal)))
