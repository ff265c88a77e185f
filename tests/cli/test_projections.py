"""tools/project-links, on stored reports."""

import json
import runpy
import sys

import pytest
from processes import ROOT

REPORTS = ROOT / "docs/reports"


@pytest.fixture
def project(monkeypatch, capsys):
    """The rows of its table, without the head."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["project-links", *map(str, arguments)])
        runpy.run_path(str(ROOT / "tools/project-links"), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()[2:]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    return call


@pytest.mark.parametrize(
    ("kernels", "measured", "ranks", "gbps"),
    [
        ("kernels-2", "emulated-2", 2, 45),
        ("emulated-8-direct", "emulated-8-direct", 8, 6),
        ("emulated-8-relay", "emulated-8-relay", 8, 6),
    ],
)
def test_it_predicts_the_emulated_network(project, kernels, measured, ranks, gbps):
    links = ["--emulated", f"--ranks={ranks}", f"--ranks-per-node={ranks // 2}", f"--gbps={gbps}"]
    (row,) = project(REPORTS / f"{kernels}.json", *links)
    results = json.loads((REPORTS / f"{measured}.json").read_text())["results"]
    times = [result["us"]["round_trip"]["p50"] for result in results]
    assert list(map(float, row[2:])) == pytest.approx(times, rel=0.15)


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
