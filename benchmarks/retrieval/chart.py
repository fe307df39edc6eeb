"""The chart in docs/benchmarks.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _LIMIT, _PEER = "#1f6feb", "#57606a", "#afb8c1"
_PEERS = ("#bf8700", "#8250df", "#cf222e", "#57606a", "#1a7f37")


def draw(figures: Mapping[str, Any], file: Path) -> None:
    """A panel for each section that ran, of those that have one."""
    panels = [
        panel for panel, needs in ((_exhaustive, "one_ms"), (_approximate, "curves")) if needs in figures
    ]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "adloom", "font.size": 11}):
        figure = Figure(figsize=(8, 3.3 * max(len(panels), 1)), layout="constrained")
        for panel, part in zip(panels, figure.subfigures(len(panels) or 1, squeeze=False).flat, strict=False):
            part.suptitle(panel(figures, part.subplots()))
        figure.savefig(file, metadata={"Date": None})


def _exhaustive(figures: Mapping[str, Any], axes: Axes) -> str:
    bars = [
        ("adloom", figures["one_ms"], _OURS),
        ("A plain read of every ad's bytes", figures["read_ms"], _LIMIT),
        ("FAISS SQ8, 4 vectors", figures["faiss_sq8_ms"], _PEER),
        ("FAISS flat, 4 vectors", figures["faiss_flat_ms"], _PEER),
        ("Eager torch", figures["torch_ms"], _PEER),
    ]
    labels, times, colours = zip(*sorted(bars, key=lambda bar: -bar[1]), strict=True)
    axes.bar_label(axes.barh(labels, times, color=colours), fmt="{:,.1f}", padding=4)
    axes.set(xticks=[], xlim=(0, max(times) * 1.12))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    setting = f"{figures['ads'] / 1e6:g}M ads, {figures['threads']} threads, {figures['kernel']}"
    return f"Milliseconds for one request ({setting})"


def _approximate(figures: Mapping[str, Any], axes: Axes) -> str:
    for (name, curve), colour in zip(figures["curves"].items(), (_OURS, *_PEERS), strict=False):
        times, recalls = zip(*curve, strict=True)
        style = {"marker": "*", "markersize": 15, "ls": ""} if colour == _OURS else {"marker": "."}
        axes.plot(recalls, [1000 / ms for ms in times], color=colour, label=name, **style)
    axes.set(xlim=(0.6, 1.005), yscale="log", xlabel="Recall of the top 200", ylabel="Requests a second")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return f"Speed against recall ({figures['approximate_ads'] / 1e6:g}M ads, one thread)"
