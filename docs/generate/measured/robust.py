"""The robust recipe beside its twin, its levers, and the confirmation of its gain."""

from typing import TYPE_CHECKING

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table
from docs.generate.measured.about import version
from docs.generate.measured.studies import measured, read
from docs.generate.pages import Drawing
from spikeproof.reporting.document.plots import COLORS, GREY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LINES = {"Converted, random membranes": "random membranes", "Converted": "fixed membranes"}


def confirmation() -> str:
    rows = [
        [
            "" if place else data,
            name,
            found["samples"],
            *map(percent, (found["clean"], found["audited"])),
            percent(found.get("after_tries", {}).get("20", found["audited"])),
        ]
        for data, audits in results.read("robust/confirmation").items()
        for place, (name, found) in enumerate(audits.items())
    ]
    head = ["Data", "Network and audit", "Samples", "Clean", "Audited", "After 20 tries"]
    return paragraphs(table(head, rows), version("robust/confirmation"))


def plot() -> Drawing:
    record = results.path("studies/robust-ablation-small")
    return Drawing("robust-recipe.svg", "Audited accuracy against spikes per image", record, _draw)


def _draw(figure: "Figure") -> None:
    (part,) = read("robust-ablation", "small").tables
    found = [(row, measured(row)[0]) for row in part.rows]
    points = [(row, m.spikes / 1000, 100 * m.audited.accuracy) for row, m in found if m.spikes]
    figure.set_size_inches(7, 3.6)
    axes = figure.subplots()
    axes.axhline(100 * found[0][1].audited.accuracy, color=GREY, linestyle="--", label="twin")
    for color, (series, label) in zip(COLORS, LINES.items(), strict=False):
        line = [(x, y) for row, x, y in points if row.series == series]
        axes.plot(*zip(*line, strict=True), "o-", color=color, label=f"{label}, T = 1, 2, 4, 8")
    others = [(x, y) for row, x, y in points if row.series not in LINES]
    axes.plot(*zip(*others, strict=True), "x", color=GREY, label="the other rows, T = 4")
    axes.set(title=found[0][1].data, xlabel="Thousands of spikes per image", xmargin=0.1)
    axes.set_ylabel("Audited accuracy, %")
    axes.legend(frameon=False, loc="lower right")
