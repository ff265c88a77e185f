"""The real protocol over a hostile transport, and proof that this can fail."""

import signal

import pytest
from stress import SUCCESS, stress

SABOTAGE = {
    "fence": ("kernels/put.h", "transport::fence(me);", ";"),
    "quiet": ("kernels/put.h", "transport::quiet(me);", ";"),
    "confirm": ("paths/put.h", "!transport::confirm(signal, word)", "false"),
    "credit": ("sync/credits.h", " || !with_path(me, index, peer, has_credit)", ""),
}


@pytest.mark.parametrize("unmapped", [True, [1]])
def test_the_protocol_survives(tmp_path, seed, unmapped):
    result = stress(tmp_path, unmapped, seed, hostile=True)
    assert SUCCESS in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("step", SABOTAGE)
def test_it_fails_without_its(tmp_path, seed, step):
    result = stress(tmp_path, True, seed, hostile=True, edit=SABOTAGE[step])
    assert "failed: " in result.stdout or result.returncode == -signal.SIGSEGV, result.stderr
