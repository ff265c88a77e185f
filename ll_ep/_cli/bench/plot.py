"""A benchmark as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._errors import Error
from ..setting import describe
from .report import conditions

_LINES = {
    "round_trip": ("ll_ep", "o-", "tab:blue"),
    "flashinfer": ("FlashInfer (quantized input, by rank, in place)", "s-", "tab:orange"),
    "deep_ep": ("DeepEP", "^-", "tab:red"),
    "baseline": ("", "v-", "tab:gray"),
}
_OTHER_COLOURS = ("tab:red", "tab:purple", "tab:brown")


def new_figure(path: Path) -> Any:
    """Fails before the timing starts, if the picture could not be drawn."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("--plot needs matplotlib; pip install '.[plot]' in a checkout") from error
    figure = Figure(figsize=(7.5, 4.8), dpi=110, layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot {path} has no picture's ending; use .png, .svg or .pdf")
    return figure


def draw(
    summary: dict[str, Any], path: Path, others: Mapping[str, Mapping[int, float]] | None = None
) -> None:
    """`others` has times that were taken elsewhere, by label and then by tokens."""
    figure = new_figure(path)
    axes, results = figure.subplots(), sorted(summary["results"], key=lambda r: r["tokens"])
    for name, (label, style, colour) in _LINES.items():
        if points := [(r["tokens"], r["us"][name]["p50"]) for r in results if name in r["us"]]:
            label = label or summary["baseline"]
            axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
    for (label, times), colour in zip((others or {}).items(), _OTHER_COLOURS, strict=False):
        axes.plot(list(times), list(times.values()), "^--", color=colour, label=label)
    tokens = [result["tokens"] for result in results]
    axes.plot(tokens, [result["floor_us"] for result in results], "k:", label="floor")
    axes.set(xscale="log", yscale="log", xlabel="tokens per rank", ylabel="round trip, µs (p50)")
    axes.set_xticks(tokens, map(str, tokens))
    axes.set_xticks([], minor=True)
    low, high = axes.get_ylim()
    ticks = [step * 10**power for power in range(-1, 8) for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks([], minor=True)
    axes.set_title(f"{describe(summary)}, {conditions(summary)}, {summary['method']}", fontsize=9)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    figure.savefig(path)
