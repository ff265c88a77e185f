"""Whatever goes wrong, a token is exact, or NaN with an error, or there is only an error."""

import os

import pytest
from helpers import RELAY, SMALL
from processes import DIED, run_ranks
from schedules import play

PROGRAMS = int(os.environ.get("LL_EP_TEST_PROGRAMS", 0))
USUAL_PROGRAMS = {"cpu": 16, "cuda": 6}  # processes that share a GPU take turns, which is slow
OTHERS = [{"on_timeout": "mask"}, RELAY, {"unmapped": True, "on_timeout": "mask"}]
OPTIONS = [{}, *(pytest.param(options, marks=pytest.mark.slow) for options in OTHERS)]


@pytest.mark.timeout(600 + 10 * PROGRAMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_random_programs_with_faults(device, seed, options):
    arguments = (SMALL, device, options, seed, PROGRAMS or USUAL_PROGRAMS[device])
    outcomes = run_ranks(SMALL.world_size, play, *arguments, timeout=500 + 10 * PROGRAMS)
    assert outcomes.count(DIED) == 1
    assert all(totals.outputs > 30 for totals in outcomes if totals != DIED)
