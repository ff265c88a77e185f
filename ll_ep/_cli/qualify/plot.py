"""A report as a picture: the links' latency and bandwidth, and the round trips."""

from pathlib import Path
from typing import Any

import numpy as np

from ..bench.plot import new_figure
from ..setting import describe

_TABLES = {
    "latency_us": ("a dispatch of one token, µs", "viridis_r", ("latency", "error")),
    "gb_per_s": ("bandwidth, GB/s", "viridis", ("bandwidth", "wrong")),
}
_BARS = {"round_trip": "ll_ep", "deep_ep": "DeepEP", "baseline": "all-to-all"}
_SHOWN_FAULTS, _LINE_LENGTH = 3, 170
_MOST_LABELLED_RANKS = 8


def _draw_links(axes: Any, summary: dict[str, Any], name: str) -> None:
    title, colours, problems = _TABLES[name]
    ranks, links = len(summary["hosts"]), summary["links"]
    values = np.array(links[name] if links else [[None] * ranks] * ranks, dtype=float)
    if np.isnan(values).all():
        axes.imshow(values)
    else:
        # The scale is never narrower than a factor of 4, or healthy links would look far apart.
        low, high = np.nanmin(values), np.nanmax(values)
        margin = max(4 * low / high, 1) ** 0.5
        image = axes.imshow(values, colours, "log", vmin=low / margin, vmax=high * margin)
        bar = axes.figure.colorbar(image, shrink=0.8)
        ticks = np.geomspace(low / margin, high * margin, 5)
        bar.set_ticks(ticks, labels=[f"{float(f'{tick:.2g}'):g}" for tick in ticks])
        bar.minorticks_off()
    if ranks <= _MOST_LABELLED_RANKS:
        backing = {"color": "white", "alpha": 0.7, "pad": 1}
        for a, b in np.argwhere(~np.isnan(values)):
            label = f"{float(f'{values[a, b]:.3g}'):g}"
            axes.text(b, a, label, ha="center", va="center", fontsize=7, bbox=backing)
    bad = [link for f in summary["faults"] if f["problem"] in problems for link in f["links"]]
    if bad:
        sources, targets = zip(*bad, strict=True)
        side = max(200 / ranks, 4)
        axes.scatter(targets, sources, side**2, "none", "s", edgecolors="red", linewidths=2)
    axes.set(title=title, xlabel="to rank", ylabel="from rank")
    axes.locator_params(integer=True)


def _draw_round_trips(axes: Any, results: list[dict[str, Any]]) -> None:
    timed = [name for name in _BARS if results and all(name in each["us"] for each in results)]
    for i, name in enumerate(timed):
        places = np.arange(len(results)) + (i - (len(timed) - 1) / 2) * 0.28
        times = [result["us"][name]["p50"] for result in results]
        bars = axes.bar(places, times, 0.28, label=_BARS[name], log=True)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set_xticks(range(len(results)), [str(result["tokens"]) for result in results])
    axes.set(title="round trip, µs (p50)", xlabel="tokens per rank")
    if timed:
        axes.set_ylim(1, 2 * axes.get_ylim()[1])  # or the shorter bar would always look tiny
        axes.legend(fontsize=8)


def draw(summary: dict[str, Any], path: Path) -> None:
    figure = new_figure(path)
    figure.set_size_inches(15, 5.5)
    *tables, trips = figure.subplots(1, 3)
    for axes, name in zip(tables, _TABLES, strict=True):
        _draw_links(axes, summary, name)
    _draw_round_trips(trips, summary["bench"]["results"] if summary["bench"] else [])
    setting = describe(summary["setting"]).splitlines() if summary["setting"] else []
    lines = ["; ".join(["passed" if summary["passed"] else "FAILED", *setting])]
    for fault in summary["faults"][:_SHOWN_FAULTS]:
        lines.append(f"{fault['stage']}: {fault['message']}".splitlines()[0][:_LINE_LENGTH])
    figure.suptitle("\n".join(lines), fontsize=10, parse_math=False)
    figure.savefig(path)
