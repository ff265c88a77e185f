"""tools/project-links, on stored reports."""

import json
import runpy
import sys

import pytest
from processes import ROOT

REPORTS = ROOT / "docs/reports"
LIMIT = 0.15  # of a prediction's error
GBPS = {2: 45, 8: 6}  # of the emulated NICs, by the number of ranks


@pytest.fixture
def project(monkeypatch, capsys):
    """The rows of its table, without the head."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["project-links", *map(str, arguments)])
        runpy.run_path(str(ROOT / "tools/project-links"), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()[2:]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    return call


def times_in(name, kind):
    """The medians of a report, by tokens."""
    results = json.loads((REPORTS / f"{name}.json").read_text())["results"]
    return {result["tokens"]: result["us"][kind]["p50"] for result in results}


@pytest.fixture
def predict(project, tmp_path):
    """Round trips on the emulated network, by tokens, from a report that has none left in it."""

    def call(name, ranks):
        report = json.loads((REPORTS / f"{name}.json").read_text())
        for result in report["results"]:
            result["us"] = {"free_puts": result["us"]["free_puts"]}
        (tmp_path / "kernels.json").write_text(json.dumps(report))
        nodes = [f"--ranks={ranks}", f"--ranks-per-node={ranks // 2}"]
        (row,) = project(tmp_path / "kernels.json", "--emulated", *nodes, f"--gbps={GBPS[ranks]}")
        return dict(zip(times_in(name, "free_puts"), map(float, row[2:]), strict=True))

    return call


def test_it_predicts_two_emulated_ranks_from_kernels_without_a_network(predict):
    measured = times_in("emulated-2", "round_trip")
    assert predict("kernels-2", 2) == pytest.approx(measured, rel=LIMIT)


too_low = pytest.mark.xfail(
    reason="eight ranks that share one GPU at once take longer than phased kernels do",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    ("route", "tokens"),
    [
        pytest.param("direct", 1, marks=too_low),
        ("direct", 32),
        ("direct", 128),
        *(pytest.param("relay", tokens, marks=too_low) for tokens in (1, 32, 128)),
    ],
)
def test_it_predicts_eight_emulated_ranks_from_phased_kernels(predict, route, tokens):
    measured = times_in(f"emulated-8-{route}", "round_trip")
    assert predict(f"nodes-{route}-016", 8)[tokens] == pytest.approx(measured[tokens], rel=LIMIT)


@pytest.mark.parametrize("route", ["direct", "relay"])
def test_it_predicts_what_the_network_adds_to_eight_ranks(predict, route):
    """Here it is given the time of the kernels in the same run, with puts that cost nothing."""
    name = f"emulated-8-{route}"
    kernels, measured = times_in(name, "free_puts"), times_in(name, "round_trip")
    predicted = predict(name, 8)
    assert predicted == pytest.approx(measured, rel=LIMIT)
    for tokens in (32, 128):  # the bytes of one token take only a few microseconds
        added = measured[tokens] - kernels[tokens]
        assert predicted[tokens] - kernels[tokens] == pytest.approx(added, rel=LIMIT)


def test_the_documented_projections_are_its_own(project):
    arguments = [*REPORTS.glob("nodes-*.json"), "--ranks", 16, 64]
    faster = ["--latency-us=6", "--messages-per-us=50"]
    page, rows = (ROOT / "docs/performance.md").read_text(), project(*arguments)
    assert len(rows) == 6
    for first, second in zip(rows, project(*arguments, *faster), strict=True):
        pairs = zip(first[2:], second[2:], strict=True)
        assert " | ".join(a if "DeepEP" in first[1] else f"{a}, {b}" for a, b in pairs) in page


def test_it_reads_a_report_of_the_first_release(project):
    path = ROOT / "tests/support/reports/format-1.json"
    one_node, two_nodes = project(path, "--ranks", 4, 16)
    kernels = json.loads(path.read_text())["results"][0]["us"]["round_trip"]["p50"]
    assert kernels < int(one_node[2]) < kernels + 6 < int(two_nodes[2])


def test_a_file_that_is_no_report_is_named(project, capsys):
    with pytest.raises(SystemExit):
        project(ROOT / "README.md")
    assert "README.md" in capsys.readouterr().err


def test_a_report_on_batches_is_refused(project, capsys, tmp_path):
    report = json.loads((REPORTS / "kernels-2.json").read_text()) | {"batch": True}
    (tmp_path / "batch.json").write_text(json.dumps(report))
    with pytest.raises(SystemExit):
        project(tmp_path / "batch.json")
    assert "times batches" in capsys.readouterr().err
