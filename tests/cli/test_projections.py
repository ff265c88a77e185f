"""tools/project-links, against measurements that it is not given."""

import contextlib
import functools
import io
import json
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from processes import ROOT

from ll_ep._abi.shape import Shape
from ll_ep._cli.bench.volume import Volume
from ll_ep._testing.checks import Recipe

# The script finds its package beside itself. Under runpy it finds the one imported here.
with mock.patch.object(sys, "path", [str(ROOT / "tools"), *sys.path]):
    from links.hardware import Hardware, Messages, Transport
    from links.published import DEEP_EP_US
    from links.traffic import Routing, Traffic, uniform_choices

REPORTS = ROOT / "docs/reports"
NODES = sorted(REPORTS.glob("nodes-*.json"))
PAGE = (ROOT / "docs/performance.md").read_text()
LIMIT = 0.10  # of a prediction's error
DEFAULT, NODE_SUMS, DIRECT = "relay, exact sums", "relay, node sums", "direct, exact sums"


def cells_of(line):
    return [cell.strip(" *") for cell in line.split("|")[1:-1]]


ROWS = [cells_of(line) for line in PAGE.splitlines()]


@functools.cache
def output_of(*arguments):
    with (
        mock.patch.object(sys, "argv", ["project-links", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(ROOT / "tools/project-links"), run_name="__main__")
    return output.getvalue()


def project(*arguments):
    """Its table, as times by tokens for each number of ranks and name."""
    head, _, *rows = map(cells_of, output_of(*arguments).splitlines())
    return {
        (int(ranks), name.removesuffix(" (default)")): {
            int(tokens): int(us) for tokens, us in zip(head[2:], times, strict=True) if us
        }
        for ranks, name, *times in rows
    }


def cluster():
    return project(*NODES, "--tokens", 1, 2, 8, 32, 128)


def report_of(name):
    return json.loads((REPORTS / f"{name}.json").read_text())


def times_in(name, kind="round_trip"):
    """The medians of a report, by tokens."""
    return {result["tokens"]: result["us"][kind]["p50"] for result in report_of(name)["results"]}


def error(predicted, measured):
    percent = round(100 * (predicted / measured - 1))
    return f"{percent:+}%" if percent else "0%"


def assert_documented(*cells):
    assert [str(cell) for cell in cells] in ROWS


# The tool gets only kernels that were timed in one process, with no network.
TWO = (REPORTS / "kernels-2.json", "--emulated", "--ranks=2", "--ranks-per-node=1", "--gbps=45")
TWO_HOSTS = ("--emulated", "--ranks=8", "--ranks-per-node=4", "--gbps=6")
EIGHT = (*NODES, *TWO_HOSTS)
RUNS = {
    "2 ranks, IBGDA": (TWO, (2, DIRECT), times_in("emulated-2")),
    "2 ranks, proxy": ((*TWO, "--proxy"), (2, DIRECT), times_in("emulated-2-proxy")),
    "8 ranks, relays": (EIGHT, (8, DEFAULT), times_in("emulated-8-relay")),
    "8 ranks, node sums": (EIGHT, (8, NODE_SUMS), times_in("emulated-8-node")),
    "8 ranks, direct": (EIGHT, (8, DIRECT), times_in("emulated-8-direct")),
}
TOO_LOW = {("8 ranks, node sums", 1)}
too_low = pytest.mark.xfail(
    reason="the simulation is too low for node sums of one token on a shared GPU",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    ("run", "tokens"),
    [
        pytest.param(run, tokens, marks=[too_low] if (run, tokens) in TOO_LOW else [])
        for run, (_, _, measured) in RUNS.items()
        for tokens in measured
    ],
)
def test_it_predicts_the_emulated_network(run, tokens):
    arguments, row, measured = RUNS[run]
    assert project(*arguments)[row][tokens] == pytest.approx(measured[tokens], rel=LIMIT)


@pytest.mark.parametrize(("run", "design"), [("direct", DIRECT), ("node", NODE_SUMS)])
def test_it_predicts_what_the_bytes_add_to_eight_ranks(run, design, tmp_path):
    """Here it is given the same run's time with free puts, which leaves only the NICs' queues. That
    does not say how much of the kernels hides under the wire, so the bytes must be many."""
    name = f"emulated-8-{run}"
    report = report_of(name)
    for result in report["results"]:
        result["us"] = {"round_trip": result["us"]["free_puts"]}
    (tmp_path / "free.json").write_text(json.dumps(report))
    predicted = project(tmp_path / "free.json", *TWO_HOSTS)[8, design][128]
    free, measured = times_in(name, "free_puts")[128], times_in(name)[128]
    assert predicted - free == pytest.approx(measured - free, rel=LIMIT)


@pytest.mark.parametrize("source", DEEP_EP_US)
def test_it_predicts_the_published_times_of_deep_ep(source):
    for ranks, measured in DEEP_EP_US[source].items():
        predicted = cluster()[ranks, "DeepEP V1"]
        assert {tokens: predicted[tokens] for tokens in measured} == pytest.approx(
            measured, rel=LIMIT
        )


def test_the_documented_projections_are_its_own():
    table = cluster()
    for ranks in (16, 32, 64, 128, 256):
        rows = (table[ranks, name] for name in (DEFAULT, NODE_SUMS, DIRECT, "DeepEP V1"))
        assert_documented(ranks, *(" / ".join(str(us[n]) for n in (1, 8, 32, 128)) for us in rows))
    us = project(REPORTS / "mapped-8.json", "--ranks=8")[8, DIRECT]
    assert f"{us[1]}, {us[8]}, {us[32]} and {us[128]} µs" in PAGE


def test_the_documented_errors_are_its_own():
    for run, (arguments, row, measured) in RUNS.items():
        us = project(*arguments)[row]
        cells = {n: f"{us[n]} ({error(us[n], measured[n])})" for n in measured}
        assert_documented(run, *(cells.get(n, "") for n in (1, 8, 32, 128)))


def test_the_documented_times_of_deep_ep_are_the_published_ones():
    h100, h800 = DEEP_EP_US.values()
    for ranks in h800:
        us = cluster()[ranks, "DeepEP V1"]
        columns = [*((h100.get(ranks, {}), n) for n in (2, 8, 32, 128)), (h800[ranks], 128)]
        cells = (
            f"{times[n]:g} ({error(us[n], times[n])})" if times else "" for times, n in columns
        )
        assert_documented(ranks, *cells)


@pytest.mark.parametrize("ranks", [8, 11])  # the second has a smaller last node, and no subtrees
@pytest.mark.parametrize("relays", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("fp8"),
        Recipe(None, combine_quant="fp8"),
        Recipe("fp8", layout="rank"),
        Recipe("fp8", reduce="local"),
        Recipe("fp8", reduce="node"),
        Recipe("fp8", reduce="node", combine_quant="block12"),
    ],
)
def test_its_messages_are_the_librarys(ranks, relays, recipe):
    """tests/calls/test_nodes.py holds Volume to what the kernels count."""
    shape = Shape(ranks, 32, 512, 4, 3, torch.bfloat16)
    ids = uniform_choices(shape, np.random.default_rng(1))
    traffic = Traffic(Routing(shape, 4, ids), relays, recipe)
    for call, puts in Volume(shape, list(torch.from_numpy(ids)), recipe).puts(4, relays).items():
        messages = getattr(traffic, call)
        assert np.where(messages.signals, messages.bytes, -1).tolist() == puts.tolist()


def test_its_routing_is_uniform_and_distinct():
    ids = uniform_choices(Shape(4, 8, 512, 3, 1000, torch.bfloat16), np.random.default_rng(1))
    assert (np.diff(np.sort(ids)) > 0).all()
    assert np.bincount(ids.ravel()) == pytest.approx([ids.size / 8] * 8, rel=0.08)


@pytest.mark.parametrize(
    ("is_emulated", "posted", "landed"),
    [(False, [0, 0, 0], 25), (False, [0, 30, 0], 45), (True, [0, 0, 0], 15)],
)
def test_messages_to_one_rank_queue_at_its_nic(is_emulated, posted, landed):
    """Two ranks send a third 9 us of bytes and 1 us of signal each."""
    sends = np.array([[0, 0, 1], [0, 0, 1], [0, 0, 0]])
    hardware = Hardware(Transport(latency_us=5, messages_per_us=1), 1, is_emulated)
    times = hardware.deliver(Messages(9000 * sends, sends, sends), np.array(posted))
    assert times.tolist() == [0, 0, landed]


def test_each_call_pays_the_latency_once():
    usual, later = (project(*TWO, f"--latency-us={us}")[2, DIRECT] for us in (5, 15))
    assert later == {tokens: us + 20 for tokens, us in usual.items()}


@pytest.mark.parametrize(("ranks", "default"), [(16, DEFAULT), (12, DIRECT), (8, DIRECT)])
def test_the_default_is_the_route_that_a_buffer_takes(ranks, default):
    output = output_of(*NODES, f"--ranks={ranks}", "--tokens=1")
    assert re.findall(r"\| ([^|]*) \(default\)", output) == [default]


def test_it_does_not_project_more_tokens_than_were_timed():
    table = project(*NODES, "--ranks=16", "--tokens", 128, 129)
    assert all(list(times) == [128] for times in table.values())


def test_it_reads_a_report_of_the_first_release():
    path = ROOT / "tests/support/reports/format-1.json"
    table = project(path, "--ranks", 4, 16)
    kernels = json.loads(path.read_text())["results"][0]["us"]["round_trip"]["p50"]
    assert kernels < table[4, DIRECT][1] < kernels + 6 < table[16, DIRECT][1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([ROOT / "README.md"], "README.md"),
        ([REPORTS / "missing.json"], "missing.json"),
        ([REPORTS / "mapped-8.json", REPORTS / "model-8.json"], "has method model, not phased"),
        ([REPORTS / "nodes-relay-016.json", "--ranks=8"], "add a report of --route direct"),
        ([REPORTS / "mapped-8.json", "--gbps=0"], "--gbps 0"),
        ([REPORTS / "mapped-8.json", "--latency-us=nan"], "--latency-us nan"),
    ],
)
def test_bad_arguments_are_named(arguments, words, capsys):
    with pytest.raises(SystemExit):
        project(*arguments)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"), [({"batch": True}, "times batches"), ({"results": []}, "has no results")]
)
def test_a_report_without_round_trips_is_refused(change, words, capsys, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(report_of("kernels-2") | change))
    with pytest.raises(SystemExit):
        project(tmp_path / "other.json")
    assert words in capsys.readouterr().err
