"""Small SVG plots, drawn without pyplot and whatever the caller's matplotlib settings are."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from spikeproof.records.diagnosis import Histogram
from spikeproof.reporting.document.blocks import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREEN, GREY = "#1f5fbf", "#d9822b", "#1b8a6b", "#8792a2"
COLORS = (BLUE, ORANGE, GREEN, "#b5448f", "#5bb2e0", "#7a5bc7", "#a39a1f", "#c43d3d", "#3d4756", GREY)
DASHES = ("-", "--", ":")
MOST_MARKERS = 25
# A raster's most cells along time and along its channels: about one for each pixel on the page.
RASTER_CELLS = (250, 175)

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "spikeproof",
    "text.parse_math": False,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b6bec9",
    "axes.labelcolor": "#4a5565",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": "#4a5565",
    "ytick.color": "#4a5565",
    "ytick.major.size": 0,
    "grid.color": "#e6e9ee",
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
}


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    color: str | None = None


def line_plot(
    title: str,
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    caption: str = "",
    *,
    y_range: tuple[float | None, float | None] = (None, None),
    x_ticks: dict[float, str] | None = None,
    log_x: bool = False,
    marks: Sequence[tuple[str, float]] = (),
    thin: bool = False,
) -> Plot:
    """`marks` are labelled vertical lines."""
    legend = []
    with _axes(x_label, y_label) as axes:
        for i, line in enumerate(series):
            color, dashes = line.color or COLORS[i % len(COLORS)], DASHES[i // len(COLORS) % len(DASHES)]
            marker = "o" if len(line.x) <= MOST_MARKERS else ""
            axes.plot(
                line.x, line.y, dashes, color=color, marker=marker, clip_on=False, lw=0.9 if thin else None
            )
            if line.band:
                axes.fill_between(line.x, *line.band, color=color, alpha=0.14, linewidth=0)
            legend.append((line.label, color))
        legend += _mark(axes, marks)
        _set_x_axis(axes, [x for line in series for x in line.x], x_ticks, log_x)
        axes.set_ylim(*y_range)
        return Plot(title, _svg(axes), [entry for entry in legend if entry[0]], caption)


def histogram_plot(
    title: str, histogram: Histogram, x_label: str, marks: Sequence[tuple[str, float]] = ()
) -> Plot:
    with _axes(x_label, "Share, %") as axes:
        axes.stairs(
            [100 * share for share in histogram.shares], histogram.edges, fill=True, color=BLUE, alpha=0.75
        )
        legend = _mark(axes, marks)
        axes.locator_params(axis="x", nbins=6)
        return Plot(title, _svg(axes), legend)


def cosine_plot(title: str, cosines: Sequence[Sequence[float]], label: str, caption: str = "") -> Plot:
    """A square matrix with entries in [−1, 1]; rows and columns count from 1."""
    size = len(cosines)
    edges = [i + 0.5 for i in range(size + 1)]
    with _axes(label, label) as axes:
        axes.pcolormesh(edges, edges, cosines, cmap="RdBu", vmin=-1.2, vmax=1.2, edgecolors="white", lw=1)
        for row in range(size if size <= 8 else 0):
            for column, value in enumerate(cosines[row]):
                ink = "white" if abs(value) > 0.65 else "#1c2430"
                text = f"{round(value, 2) + 0.0:.2f}"
                axes.text(column + 1, row + 1, text, ha="center", va="center", color=ink, size=10 - size / 4)
        ticks = range(1, size + 1, math.ceil(size / 10))
        axes.set(xticks=ticks, yticks=ticks, ylim=(size + 0.5, 0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(False)
        return Plot(title, _svg(axes), (), caption)


def raster_plot(title: str, values: np.ndarray, peak: float, signed: bool, caption: str = "") -> Plot:
    """values: [T, F]. A value of `peak` is black, or with `signed` red, and its negative blue."""
    steps, channels = values.shape
    for axis, cells in enumerate(RASTER_CELLS):
        # Each cell shows the strongest value in it, since resampling would drop most of the sparse spikes.
        starts = np.arange(0, values.shape[axis], math.ceil(values.shape[axis] / cells))
        high, low = np.maximum.reduceat(values, starts, axis), np.minimum.reduceat(values, starts, axis)
        values = np.where(high >= -low, high, low)
    with _axes("Time step", "Channel") as axes:
        axes.imshow(
            values.T / (peak or 1.0),
            cmap="bwr" if signed else "Greys",
            clim=(-1 if signed else 0, 1),
            origin="lower",
            aspect="auto",
            interpolation="none",
            extent=(-0.5, steps - 0.5, -0.5, channels - 0.5),
        )
        axes.locator_params(nbins=5, integer=True)
        axes.grid(False)
        return Plot(title, _svg(axes), (), caption)


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@contextmanager
def _axes(x_label: str, y_label: str) -> Iterator["Axes"]:
    # Imported here because only the HTML page needs matplotlib, and the import is slow.
    import matplotlib.style
    from matplotlib.figure import Figure

    styles: Any = ["default", STYLE]
    with matplotlib.style.context(styles):
        axes = Figure(figsize=(4.2, 2.7)).add_axes((0.155, 0.175, 0.81, 0.785))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(axis="y", nbins=5)
        axes.grid(axis="y")
        yield axes


def _mark(axes: "Axes", marks: Sequence[tuple[str, float]]) -> list[tuple[str, str]]:
    colors = ("#c43d3d", "#1c2430", GREEN)
    for (_, x), color in zip(marks, colors, strict=False):
        axes.axvline(x, color=color, linewidth=1.2, linestyle="--")
    return [(label, color) for (label, _), color in zip(marks, colors, strict=False)]


def _set_x_axis(axes: "Axes", xs: Sequence[float], ticks: dict[float, str] | None, log: bool) -> None:
    if log:
        axes.set_xscale("log")
        axes.minorticks_off()
    if ticks:
        axes.set_xticks(list(ticks), list(ticks.values()))
    elif not log:
        axes.locator_params(axis="x", nbins=6, integer=all(x == int(x) for x in xs), min_n_ticks=1)


def _svg(axes: "Axes") -> str:
    content = io.BytesIO()
    figure: Any = axes.figure
    figure.savefig(content, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return data_uri(content.getvalue(), "image/svg+xml")
