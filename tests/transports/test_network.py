"""NVSHMEM's own transports, IBGDA and the proxy's IBRC, over the emulated NICs of tools/softnet."""

import re
import signal
import sys

import pytest
from processes import ROOT, TORCHRUN, run

pytestmark = pytest.mark.network
ROUGH = {"NVSHMEM_IB_NUM_RC_PER_DEVICE": "4", "SOFTNIC_JITTER_US": "150"}
PROXY = {"NVSHMEM_IB_ENABLE_IBGDA": "0"}
both_ways = pytest.mark.parametrize("way", [{}, PROXY], ids=["IBGDA", "proxy"])


def on_rig(ranks, per_host, *command, mps=True, **variables):
    """Ranks are killed only without MPS, whose server would suffer too."""
    rig = [ROOT / "tools/softnet/with-softnet", ranks, per_host]
    result = run([*[ROOT / "tools/with-mps", ranks] * mps, *rig, *command], 250, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " is bad" not in result.stderr, result.stderr  # an entry or a doorbell
    return result


def posters(result):
    """Those whose entries the NICs have served."""
    return set(re.findall(r"nic: entries from each (\w+):.* [1-9]", result.stderr))


def assert_job(job, per_host, statuses, seed, **options):
    command = [sys.executable, ROOT / "tests/support/rig.py", job, len(statuses)]
    result = on_rig(len(statuses), per_host, *command, LL_EP_TEST_SEED=str(seed), **options)
    assert f"statuses {statuses}" in result.stdout, result.stdout + result.stderr
    return result


@both_ways
def test_every_way_on_both_routes(seed, way):
    result = assert_job("every_way", 2, [0] * 4, seed, **ROUGH, **way)
    assert posters(result) == {"proxy" if way == PROXY else "GPU"}


def test_own_entries_are_used_only_if_they_equal_nvshmems_and_arrive(seed):
    assert_job("own_entries_are_checked", 1, [0, 0], seed)


def test_one_rank_that_cannot_use_ibgda_takes_all_to_the_proxy(seed):
    assert posters(assert_job("one_cannot_ring", 1, [0, 0], seed)) == {"proxy"}


def test_survivors_outlive_a_peer_that_dies_as_staging_overflows(seed):
    assert_job("one_dies_and_is_masked", 1, [0] * 4, seed, SOFTNIC_RETRY_S="6")


@both_ways
@pytest.mark.parametrize(
    "flags", [["--route=direct"], ["--route=relay", "--reduce=node"]], ids=["direct", "relay"]
)
def test_a_soak_on_a_rough_network(seed, flags, way):
    shape = ["--experts=16", "--hidden=512", "--top-k=4", "--max-tokens=16", "--tokens=256"]
    job = ["--transport=nvshmem", "--ranks=4", "--timeout=10", f"--seed={seed}", "--soak=2000"]
    command = [sys.executable, "-m", "ll_ep", "verify", *shape, *job, *flags]
    result = on_rig(4, 2, *command, **ROUGH, **way)
    assert "4 of 6 pairs by puts" in result.stdout and "digest" in result.stdout


@both_ways
def test_the_soak_fails_with_sabotaged_protocols_on_both_routes(seed, way):
    assert_job("soaks_notice_sabotage", 2, [0] * 4, seed, **ROUGH, **way)


@pytest.mark.parametrize("is_relaxed", [False, True], ids=["default", "relaxed ordering"])
def test_only_a_signal_that_sets_can_pass_its_rows(seed, is_relaxed):
    """Ordering is relaxed wherever another library has started NVSHMEM with its own defaults."""
    relaxed = {"NVSHMEM_IB_ENABLE_RELAXED_ORDERING": "1"} if is_relaxed else {}
    job = "signals_add_and_then_set"
    output = assert_job(job, 1, [0, 0], seed, SOFTNIC_REORDER_US="5000", **relaxed, **PROXY).stdout
    adding, setting = map(int, re.search(r"(\d+) by adding, (\d+) by setting", output).groups())
    assert adding == 0 and (setting > 0) == is_relaxed


@both_ways
def test_a_rank_that_has_finished_gets_no_message(seed, way):
    slow = {"SOFTNIC_RETRY_S": "0.5", "SOFTNIC_GBPS": "0.001"}
    assert_job("one_ends_first", 1, [0, 0], seed, **slow, **way)


@both_ways
def test_a_killed_peer_gives_a_timeout_and_a_clean_exit(seed, way):
    assert_job("one_is_killed", 1, [0, -signal.SIGKILL.value], seed, mps=False, **way)


@both_ways
def test_a_killed_peer_is_named_before_the_retries_end(seed, way):
    statuses = [0, -signal.SIGKILL.value]
    assert_job("one_is_killed_under_the_defaults", 1, statuses, seed, mps=False, **way)


@both_ways
def test_neither_a_slow_peer_nor_a_pause_is_taken_for_a_death(seed, way):
    job = "one_is_slow_and_one_is_paused"
    assert_job(job, 1, [0, 0], seed, mps=False, SOFTNIC_RETRY_S="5", **way)


def test_a_failed_start_raises_and_ipc_still_works(seed):
    assert_job("without_a_nic", 1, [0, 0], seed, mps=False)


def test_doctor_names_the_paths_and_the_transport():
    command = [*TORCHRUN, "--nproc-per-node=4", "-m", "ll_ep", "doctor", "--transport=nvshmem"]
    lines = on_rig(4, 2, *command).stdout.splitlines()
    assert "transport nvshmem, through ibgda and ibrc" in lines
    assert "puts use IBGDA (every rank can use it), and are posted by ll_ep's kernels" in lines
    assert "ranks 2-3 map 2-3, and put to 0-1" in lines
