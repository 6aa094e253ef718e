"""Draws how many times as fast as stock each call is."""

from __future__ import annotations

from pathlib import Path

from calls import IDLE
from groups import NATIVE, STOCK, Figures

LABELS = {"host": "Same host", "tcp": "TCP", "delayed": "TCP, 1 ms each way"}


def draw_chart(calls_by_link: dict[str, dict[str, Figures]], path: Path) -> None:
    # Not at the top: the workers that are forked from this process should not carry it.
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorway"})
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(calls_by_link)
    for index, (link, figures) in enumerate(calls_by_link.items()):
        ratios = {
            name: stock / figures[NATIVE][name] for name, stock in figures[STOCK].items() if name != IDLE
        }
        places = [row - 0.42 + (index + 0.5) * height for row in range(len(ratios))]
        bars = axes.barh(places, list(ratios.values()), height, label=LABELS[link])
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        if index == 0:
            axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_title("tensorway.rpc: times as fast as torch.distributed.rpc")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
