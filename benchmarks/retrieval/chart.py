"""The chart in docs/benchmarks.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

_OURS, _LIMIT, _PEER = "#1f6feb", "#57606a", "#afb8c1"


def draw(figures: Mapping[str, Any], file: Path) -> None:
    def rate(name: str) -> float:
        return figures["ads"] / figures[f"{name}_ms"] / 1000

    bars = [
        ("adloom, 16 requests at once", figures["batch_ads_per_s"] / 1e6, _OURS),
        ("A plain read of the same bytes", rate("read"), _LIMIT),
        ("adloom, one request", rate("one"), _OURS),
        ("FAISS SQ8, 4 vectors", rate("faiss_sq8"), _PEER),
        ("FAISS flat, 4 vectors", rate("faiss_flat"), _PEER),
        ("Eager torch", rate("torch"), _PEER),
    ]
    labels, rates, colours = zip(*sorted(bars, key=lambda bar: bar[1]), strict=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "adloom", "font.size": 11}):
        figure = Figure(figsize=(8, 3), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh(labels, rates, color=colours), fmt="{:,.0f}", padding=4)
        setting = f"{figures['ads'] / 1e6:g}M ads, {figures['threads']} threads, {figures['kernel']}"
        figure.suptitle(f"Millions of ads scored a second ({setting})")
        axes.set(xticks=[], xlim=(0, max(rates) * 1.1))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(file, metadata={"Date": None})
