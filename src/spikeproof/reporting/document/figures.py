"""Figures for a paper: as wide as a column, with curves that differ in marker and dashes as well as in color."""

import io
import math
import warnings
from collections.abc import Sequence
from itertools import accumulate, cycle
from textwrap import fill
from typing import Any, NamedTuple

from spikeproof.progress import printable
from spikeproof.reporting.document.plots import COLORS, STYLE, Series

CREATOR = "Drawn by spikeproof"
# In inches. The width is a column's on a two-column page.
WIDTH, PANEL_HEIGHT, LEGEND_LINE = 3.3, 2.0, 0.16
LEGEND_LETTERS, HANDLE_LETTERS = 44, 8
MARKERS = "osD^vPX*<>h"
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.3, 1, 1.3)), (0, (8, 2)))
PRINT_STYLE = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    # Publishers refuse matplotlib's default, which is fonts of Type 3.
    "pdf.fonttype": 42,
    "lines.linewidth": 1.2,
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], "black"),
}


class Panel(NamedTuple):
    """Curves of accuracy in %."""

    series: Sequence[Series]
    x_label: str
    y_label: str
    x_ticks: dict[float, str]
    title: str = ""


def figure_bytes(panels: Sequence[Panel], kind: str) -> bytes:
    """`kind` is pdf or svg. Several panels stand two abreast at a page's width, and share one legend."""
    import matplotlib.style
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(line.label for panel in panels for line in panel.series))
    looks = dict(zip(labels, zip(cycle(COLORS), cycle(MARKERS), cycle(DASHES)), strict=False))
    across = min(len(panels), 2)
    down, letters = math.ceil(len(panels) / across), LEGEND_LETTERS * across
    names = [fill(printable(label), letters) for label in labels]
    lengths = sorted((len(name) + HANDLE_LETTERS for name in names), reverse=True)
    abreast = max(1, sum(total <= letters + HANDLE_LETTERS for total in accumulate(lengths)))
    lines = math.ceil(sum(name.count("\n") + 1 for name in names) / abreast)
    styles: Any = ["default", STYLE, PRINT_STYLE]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("once", "Glyph")
        figure = Figure(
            (WIDTH * across, PANEL_HEIGHT * down + LEGEND_LINE * (lines + 1)), layout="constrained"
        )
        handles = {}
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, number)
            for line in panel.series:
                color, marker, dashes = looks[line.label]
                face = "white" if labels.index(line.label) % 2 else color
                (handles[line.label],) = axes.plot(
                    line.x, line.y, color=color, marker=marker, linestyle=dashes, mfc=face, clip_on=False
                )
                if line.band:
                    axes.fill_between(line.x, *line.band, color=color, alpha=0.15, linewidth=0)
            axes.set(xlabel=panel.x_label, ylabel=panel.y_label, ylim=(0, 100))
            axes.set_title(panel.title, size=8, weight="bold")
            axes.set_xticks(list(panel.x_ticks), list(panel.x_ticks.values()))
            axes.grid(axis="y")
        spacing: Any = {"handlelength": 3, "columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.3}
        ordered = [handles[label] for label in labels]
        figure.legend(ordered, names, loc="outside lower center", ncols=abreast, frameon=False, **spacing)
        content, undated = io.BytesIO(), "CreationDate" if kind == "pdf" else "Date"
        figure.savefig(content, format=kind, metadata={"Creator": CREATOR, undated: None})
    return content.getvalue()
