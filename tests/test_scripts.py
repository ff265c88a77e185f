"""The shell scripts, of which most need a GPU to run."""

import subprocess

import pytest
from processes import ROOT

FILES = [file for folder in ("tools", ".ci") for file in sorted((ROOT / folder).rglob("*"))]
SCRIPTS = [f for f in FILES if f.is_file() and f.read_bytes().startswith(b"#!/usr/bin/env bash")]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_bash_can_read_it(script):
    result = subprocess.run(["bash", "-n", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
