"""Results as people read them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..._testing.checks import Recipe
from ..output import say
from ..setting import describe

FORMAT = 1  # of the JSON report
METHODS = {
    "mirror": "one rank's calls between other work, with peers that send exactly when it does",
    "wire": "the same with a link's latency and bandwidth, for which PCIe stands in",
    "model": "one rank's synchronous calls between other work, after its peers have sent",
    "pcie": "the same in halves, with the peers' rows in host memory",
    "phased": "all ranks on one stream, all sends and then all receives; time per rank",
    "solo": "one rank",
    "concurrent": "a stream for each rank; time for all of them",
    "processes": "a process for each rank; time of the slowest",
}
MIRROR_METHODS = ("mirror", "wire")
ONE_RANK_METHODS = (*MIRROR_METHODS, "model", "pcie")
HALVES = ("dispatch_send", "dispatch_receive", "combine_send", "combine_receive")
_TIMES = {
    "round_trip": "round trip",
    "dispatch": "dispatch",
    "combine": "combine",
    **{half: f"  {half.replace('_', ' ')}" for half in HALVES},
    "in_halves": "round trip, in halves",
    "host_dispatch": "dispatch, on the host",
    "host_combine": "combine, on the host",
    "free_puts": "round trip, puts free",
    "overlapped": "with a GEMM before each wait",
    "in_turn": "  with it after each wait",
    "gemms": "  the GEMMs alone",
    "shim": "round trip, by the shim",
    "baseline": "baseline",
    "flashinfer": "FlashInfer",
    "deep_ep": "DeepEP",
}


def conditions(summary: dict[str, Any]) -> str:
    """The options of a benchmark that are not at their defaults."""
    defaults = dataclasses.asdict(Recipe()) | {"cold": False, "max_sms": None}
    defaults |= {
        "batch": False,
        "bound": None,
        "max_send_sms": None,
    }  # which a saved report may lack
    chosen = {
        name: summary[name] for name, usual in defaults.items() if summary.get(name, usual) != usual
    }
    words = [name if value is True else f"{name}={value}" for name, value in chosen.items()]
    return ", ".join([*words, f"{summary['routing']} routing"])


def _table(results: Sequence[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("tokens per rank", no_wrap=True)
    for result in results:
        table.add_column(str(result["tokens"]), justify="right", no_wrap=True)
    return table


def _add_times(table: Table, results: Sequence[dict[str, Any]], labels: dict[str, str]) -> None:
    """The first is the headline."""
    for name, label in labels.items():
        times = [result["us"].get(name) for result in results]
        if any(times):
            cells = ["{p50:.1f} ({p99:.1f})".format(**time) if time else "-" for time in times]
            table.add_row(label, *cells, style=None if table.rows else "bold")


def _print(summary: dict[str, Any], table: Table, *lines: str) -> None:
    say(*f"{describe(summary)}, {conditions(summary)}".splitlines(), *lines, "")
    # A narrow terminal must not cut figures short.
    Console(width=1000, markup=False, emoji=False).print(table)


def _print_trips(summary: dict[str, Any], table: Table) -> None:
    method = f"{summary['method']}: {METHODS[summary['method']]}"
    _print(summary, table, method, f"baseline: {summary['baseline']}", "microseconds, p50 (p99)")


def _hidden_share(times: dict[str, dict[str, float]]) -> str:
    """What overlapping saves, against the time that the puts' bytes add to a round trip."""
    plain, free, overlapped, in_turn = (
        times[name]["p50"] for name in ("round_trip", "free_puts", "overlapped", "in_turn")
    )
    return f"{(in_turn - overlapped) / (plain - free):.0%}" if plain > free else "-"


def _link_share(result: dict[str, Any], kind: str) -> str:
    """The rate of a send against cudaMemcpy's."""
    link, time = result["link"], result["us"][f"{kind}_send"]["p50"]
    return f"{link[f'{kind}_bytes'] / time / link['copy_bytes_per_us']:.0%}"


def _print_exchange(summary: dict[str, Any]) -> None:
    table = _table(results := summary["results"])
    _add_times(table, results, _TIMES)
    table.add_row("floor", *(f"{result['floor_us']:.1f}" for result in results), end_section=True)
    gains = [r["us"]["baseline"]["p50"] / r["us"]["round_trip"]["p50"] for r in results]
    table.add_row("baseline / round trip", *(f"{gain:.1f}" for gain in gains))
    for kind in ("dispatch", "combine"):
        table.add_row(f"{kind} wire kB", *(f"{r['wire_bytes'][kind] / 1e3:.0f}" for r in results))
    if "link" in results[0]:
        # A combine's send stores no rows if they are read in place.
        for kind in ("dispatch",) if summary["combine_input"] else ("dispatch", "combine"):
            table.add_row(f"{kind} send / cudaMemcpy", *(_link_share(r, kind) for r in results))
    if summary["unmapped_pairs"]:
        table.add_row("messages", *(f"{r['traffic']['messages']:.1f}" for r in results))
        table.add_row("network kB", *(f"{r['traffic']['bytes'] / 1e3:.0f}" for r in results))
    if "overlapped" in results[0]["us"]:
        table.add_row("wire time hidden", *(_hidden_share(result["us"]) for result in results))
    table.add_row("heap MB", *(f"{result['heap_bytes'] / 1e6:.1f}" for result in results))
    _print_trips(summary, table)


def _print_layer(summary: dict[str, Any]) -> None:
    parts = {"dispatch": "  dispatch", "gemms": "  GEMMs", "combine": "  combine"}
    labels = {"layer": "layer", **parts, "exchange": "  all the rest", "eager": "layer, eagerly"}
    for name in ("fp8", "mxfp4"):
        labels |= {name: f"layer in {name.upper()}", f"{name}_deep_gemm": "  DeepGEMM"}
    if "fp8_deep_gemm" in summary["results"][0]["us"]:
        summary = summary | {"baseline": "DeepGEMM's fused kernel"}
    else:
        labels |= {"baseline": "baseline"} | {f"baseline_{k}": v for k, v in parts.items()}
    _add_times(table := _table(summary["results"]), summary["results"], labels)
    _print_trips(summary, table)


def _print_gemms(summary: dict[str, Any]) -> None:
    table = _table(results := summary["results"])
    table.add_row("rows per expert", *(f"{result['rows']:.1f}" for result in results))
    for name in results[0]["us"]:
        cells = []
        for result in results:
            time, size = result["us"][name]["p50"], result["weight_bytes"][name]
            cells.append(f"{time:.1f} ({size / time / summary['copy_bytes_per_us']:.0%})")
        table.add_row(name.replace("_gate_up", ", gate and up").replace("_down", ", down"), *cells)
    copy = f"a copy's {summary['copy_bytes_per_us'] / 1e3:.0f} GB/s"
    _print(summary, table, f"one rank's microseconds (weights read, as a share of {copy})")


PRINTERS = {"exchange": _print_exchange, "gemms": _print_gemms, "layer": _print_layer}
