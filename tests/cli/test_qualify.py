"""`ll-ep qualify` on real processes, with faults planted in a link or a stage."""

import json
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from processes import DIED, MPIRUN, TORCHRUN, needs_mpi, run, run_ranks

import ll_ep
from ll_ep._cli import main, qualify
from ll_ep._errors import HeapTooLarge
from ll_ep._jit.base import CSRC, Program
from ll_ep._transports.shm import Shm

LL_EP = [sys.executable, "-m", "ll_ep"]
# With 4 ranks doctor has this shape too, which spares a compilation.
QUALIFY = ["qualify", "--experts=4", "--hidden=256", "--top-k=1", "--max-tokens=8", "--seconds=2"]
TWO_NODES = ["--ranks-per-node=2", "--route=relay"]


def files_in(folder):
    return [f"--json={folder / 'report.json'}", f"--plot={folder / 'picture.svg'}"]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def play(group, folder, plant, flags):
    """As under torchrun, in the group that has been made already."""
    os.environ.update(RANK=str(group.rank()), WORLD_SIZE=str(group.size()), MASTER_ADDR="127.0.0.1")
    dist.init_process_group = lambda backend: None
    plant(group.rank(), folder)
    return main([*QUALIFY, "--device=cpu", *files_in(folder), *flags])


@pytest.fixture
def qualify_with(tmp_path, seed):
    pytest.importorskip("matplotlib")

    def call(plant, *flags, ranks=4, **variables):
        arguments = (tmp_path, plant, [f"--seed={seed}", *flags])
        return run_ranks(ranks, play, *arguments, timeout=250, **variables), report_in(tmp_path)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(LL_EP, id="own"),
        pytest.param([*TORCHRUN, "--nproc-per-node=4", "-m", "ll_ep"], id="torchrun"),
        pytest.param([*MPIRUN, "-n", "4", *LL_EP], id="mpirun", marks=needs_mpi),
    ],
)
def test_a_sound_job_with_two_kinds_of_link_passes(tmp_path, device, launcher):
    pytest.importorskip("matplotlib")
    flags = ["--ranks=4", f"--device={device}", *TWO_NODES, *files_in(tmp_path)]
    result = run([*launcher, *QUALIFY, *flags], 250)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed in" in result.stdout and "masked" not in result.stderr
    report = report_in(tmp_path)
    assert (report["format"], report["passed"], report["faults"]) == (1, True, [])
    assert {"ranks 0-1 map 0-1, and put to 2-3", "a round trip is exact"} <= {*report["doctor"]}
    pairs = {kind: figures["pairs"] for kind, figures in report["links"]["kinds"].items()}
    assert pairs == {"mapped, one host": 2, "put, one host": 4}
    for table in ("latency_us", "gb_per_s"):
        for source, row in enumerate(report["links"][table]):
            assert row.pop(source) is None and min(row) > 0
    soaks = [(each["route"], each["reduce"], each["exact"]) for each in report["soaks"]]
    assert soaks == [("relay", "node", True), ("direct", "local", True)]
    assert {"round_trip", "baseline"} <= report["bench"]["results"][0]["us"].keys()
    assert "bandwidth, GB/s" in (tmp_path / "picture.svg").read_text()


def faulty_link(rank, folder):
    csrc = Path(shutil.copytree(CSRC, folder / f"csrc{rank}"))
    (csrc / "transport/copy.h").rename(csrc / "transport/sound.h")
    shutil.copy(Path(__file__).with_name("faulty_link.h"), csrc / "transport/copy.h")
    ll_ep._comm.programs.Program = partial(Program, csrc=csrc)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "problem", "link", "is_soak_exact"),
    [
        ("crawls 3 0", "bandwidth", [3, 0], True),
        ("flips 1 2", "wrong", [1, 2], False),
        # A slow host has time for only 8 round trips of the soak, in which a race may not show.
        ("reorders 2 0", "wrong", [2, 0], None),
        ("overtakes 0 3", "wrong", [0, 3], None),
        ("loses 3 1", "error", [1, 3], False),
    ],
    ids=["crawls", "flips", "reorders", "overtakes", "loses"],
)
def test_a_faulty_link_is_named(qualify_with, tmp_path, fault, problem, link, is_soak_exact):
    flags = ["--ranks-per-node=2", "--route=direct", "--max-tokens=64"]
    flags += ["--timeout=2"] * (fault.split()[0] in ("overtakes", "loses"))
    statuses, report = qualify_with(faulty_link, *flags, FAULTY_LINK=fault)
    assert statuses == [1] * 4 and not report["passed"]
    found = [each for each in report["faults"] if each["stage"] == "links"]
    assert (found[0]["problem"], found[0]["links"]) == (problem, [link]), found
    assert all(sorted(other) == sorted(link) for each in found for other in each["links"]), found
    assert is_soak_exact in (report["soaks"][0]["exact"], None)
    assert report["links"]["untried_pairs"] == 0 and "bench" in report["seconds"]
    assert "FAILED" in (tmp_path / "picture.svg").read_text()


def small_heaps(rank, folder):
    allocate = Shm.allocate

    def refusing(transport, nbytes):
        def check():
            if rank == 1 and nbytes > 4e6:
                raise HeapTooLarge.of(nbytes, "cpu", "planted")

        transport.group.attempt(check)
        return allocate(transport, nbytes)

    Shm.allocate = refusing


@pytest.mark.slow
def test_links_are_timed_with_less_where_a_heap_cannot_grow(qualify_with):
    statuses, report = qualify_with(small_heaps)
    assert statuses == [0] * 4 and report["links"]["bulk_bytes"] < 2**18


def mishap_in_links(mishap, rank, folder):
    """Stages that need no kernels. Rank 1 has the mishap between two gathers."""

    def links(job, report):
        job.group.barrier()
        if rank == 1:
            mishap()
        job.group.attempt(job.group.barrier)
        report.doctor.append("links went on")

    def bench(job, report):
        report.doctor += job.group.all_gather(f"bench on {rank}")

    qualify._doctor = qualify.soaks.soak_route = lambda *_, **__: None
    qualify.links.measure, qualify.timings.measure = links, bench
    qualify.stages.SETUP_SECONDS = 3 if mishap is hang else 100
    qualify.stages._PUBLISHING_SECONDS = 0


def fail():
    raise MemoryError("no room")


def hang():
    time.sleep(100)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_an_error_on_one_rank_ends_only_its_stage(qualify_with):
    statuses, report = qualify_with(partial(mishap_in_links, fail), ranks=2)
    (fault,) = report["faults"]
    assert statuses == [1, 1] and report["doctor"] == ["bench on 0", "bench on 1"]
    assert (fault["stage"], fault["ranks"]) == ("links", [1]) and "no room" in fault["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("mishap", "words"), [(die, "left the job"), (hang, "stood still")])
def test_a_lost_rank_leaves_a_report_and_a_picture(qualify_with, tmp_path, mishap, words):
    plant = partial(mishap_in_links, mishap)
    statuses, report = qualify_with(plant, "--timeout=0.1", ranks=2)
    assert statuses[1] == DIED and statuses[0] in (1, DIED) and not report["passed"]
    assert report["faults"][0]["stage"] == "links" and words in report["faults"][0]["message"]
    assert words in (tmp_path / "picture.svg").read_text()


def all_die_in_links(rank, folder):
    mishap_in_links(die, rank, folder)
    qualify.links.measure = lambda job, report: die()


@pytest.mark.slow
def test_a_killed_job_leaves_a_failed_report_and_no_old_picture(qualify_with, tmp_path):
    (tmp_path / "picture.svg").write_text("passed")
    statuses, report = qualify_with(all_die_in_links, ranks=2)
    assert statuses == [DIED, DIED] and not report["passed"]
    assert [(each["stage"], each["problem"]) for each in report["faults"]] == [
        ("links", "unfinished")
    ]
    assert not (tmp_path / "picture.svg").exists()


def test_bad_flags(capsys):
    for flags, message in [
        (["--ranks=1"], "start 2 or more"),
        (["--transport=local"], "leave it out"),
        (["--top-k=5"], "lower --top-k"),
    ]:
        assert main([*QUALIFY, *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_bad_file_is_refused_before_any_stage(tmp_path):
    for flag, message in [
        (f"--json={tmp_path}", "not an ordinary file"),
        (f"--plot={tmp_path / 'picture.txt'}", "picture's ending"),
    ]:
        flags = [*files_in(tmp_path), flag, "--device=cpu"]
        result = run([*LL_EP, *QUALIFY, *flags])
        assert result.returncode == 2 and message in result.stderr, result.stderr
        assert "doctor" not in result.stderr


@pytest.mark.network
@pytest.mark.parametrize(
    ("fault", "problem"),
    [({}, None), ({"SOFTNIC_BAD_GBPS": "0.5"}, "bandwidth"), ({"SOFTNIC_BAD_US": "2000"}, "wrong")],
    ids=["sound", "slow", "reordering"],
)
def test_on_the_emulated_network(tmp_path, seed, fault, problem):
    tools = Path(__file__).parents[2] / "tools"
    rig = [tools / "with-mps", 4, tools / "softnet/with-softnet", 4, 2]
    flags = ["--ranks=4", "--transport=nvshmem", "--route=direct", "--max-tokens=64"]
    flags += [f"--seed={seed}", f"--json={tmp_path / 'report.json'}"]
    command = ["env", "-C", tmp_path, *rig, *LL_EP, *QUALIFY, *flags]
    link = {"SOFTNIC_BAD_FROM": "3", "SOFTNIC_BAD_TO": "0"}
    result = run(command, 250, LL_EP_FORMATS="fp8", **link, **fault)
    assert result.returncode == bool(problem), result.stdout + result.stderr
    report = report_in(tmp_path)
    found = [(f["problem"], f["links"]) for f in report["faults"] if f["stage"] == "links"]
    assert found[:1] == [(problem, [[3, 0]])] * bool(problem), result.stdout
    assert all(sorted(link) == [0, 3] for _, links in found for link in links), result.stdout
    assert report["soaks"][0]["exact"] or problem == "wrong"
    if problem == "bandwidth":
        assert report["links"]["gb_per_s"][3][0] < 0.6 < report["links"]["gb_per_s"][0][3]
