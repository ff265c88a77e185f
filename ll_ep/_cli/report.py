"""Results as people read them."""

import dataclasses
import platform
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from .._buffer import Buffer
from .._shape import Shape
from .._version import __version__
from .checks import Recipe
from .job import Job

FORMAT = 1  # of the JSON report
HALVES = ("dispatch_send", "dispatch_receive", "combine_send", "combine_receive")
_TIMES = {
    "round_trip": "round trip",
    "dispatch": "dispatch",
    "combine": "combine",
    **{half: f"  {half.replace('_', ' ')}" for half in HALVES},
    "host_dispatch": "dispatch, on the host",
    "host_combine": "combine, on the host",
    "shim": "round trip, by the shim",
    "baseline": "baseline",
    "flashinfer": "FlashInfer",
    "deep_ep": "DeepEP",
}


def setting(job: Job, shape: Shape, buffers: Sequence[Buffer]) -> dict[str, Any]:
    """Collective: what a run is made of."""
    on_gpu = job.device.type == "cuda"
    unmapped = sum(buffer._link.mapped.count(False) for buffer in buffers)
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(job.device) if on_gpu else f"{platform.machine()} CPU",
        "transport": buffers[0].transport,
        "unmapped_pairs": sum(job.group.all_gather(unmapped)) // 2,
        **dataclasses.asdict(shape),
        "dtype": str(shape.dtype).removeprefix("torch."),
    }


def describe(setting: dict[str, Any]) -> str:
    ranks = setting["world_size"]
    pairs = f", {setting['unmapped_pairs']} of {ranks * (ranks - 1) // 2} pairs by puts"
    return (
        f"{ranks} rank{'s' * (ranks > 1)} on {setting['device']} over {setting['transport']}"
        f"{pairs * (ranks > 1)}\n"
        "{num_experts} experts, top-{top_k}, hidden {hidden}, {dtype}".format(**setting)
    )


def conditions(summary: dict[str, Any]) -> str:
    """The options of a benchmark that are not at their defaults."""
    defaults = dataclasses.asdict(Recipe()) | {"cold": False, "max_sms": None}
    chosen = {name: summary[name] for name in defaults if summary[name] != defaults[name]}
    words = [name if value is True else f"{name}={value}" for name, value in chosen.items()]
    return ", ".join([*words, f"{summary['routing']} routing"])


def print_benchmark(summary: dict[str, Any], method: str) -> None:
    results = summary["results"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("tokens per rank", no_wrap=True)
    for result in results:
        table.add_column(str(result["tokens"]), justify="right", no_wrap=True)

    for name, label in _TIMES.items():
        times = [result["us"].get(name) for result in results]
        if any(times):
            cells = ["{p50:.1f} ({p99:.1f})".format(**time) if time else "-" for time in times]
            table.add_row(label, *cells, style="bold" if name == "round_trip" else None)
    table.add_row("floor", *(f"{result['floor_us']:.1f}" for result in results), end_section=True)
    gains = [r["us"]["baseline"]["p50"] / r["us"]["round_trip"]["p50"] for r in results]
    table.add_row("baseline / round trip", *(f"{gain:.1f}" for gain in gains))
    for kind in ("dispatch", "combine"):
        table.add_row(f"{kind} wire kB", *(f"{r['wire_bytes'][kind] / 1e3:.0f}" for r in results))
    if summary["unmapped_pairs"]:
        table.add_row("puts", *(f"{result['puts']['messages']:.1f}" for result in results))
        table.add_row("put kB", *(f"{result['puts']['bytes'] / 1e3:.0f}" for result in results))
    table.add_row("heap MB", *(f"{result['heap_bytes'] / 1e6:.1f}" for result in results))

    print(f"{describe(summary)}, {conditions(summary)}")
    print(f"{summary['method']}: {method}\nbaseline: {summary['baseline']}")
    print("microseconds, p50 (p99)\n")
    Console(width=1000).print(table)  # a narrow terminal must not cut figures short
