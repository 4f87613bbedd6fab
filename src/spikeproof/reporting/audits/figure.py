"""The audited accuracy of all methods against ε, in one figure."""

from collections.abc import Mapping, Sequence
from statistics import mean, stdev

from spikeproof.errors import InputError
from spikeproof.records.audit import Accuracy
from spikeproof.reporting.audits.comparison import marked_label
from spikeproof.reporting.audits.curves import ACCURACY, spaced_ticks
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.methods import Method
from spikeproof.reporting.audits.names import norm_text
from spikeproof.reporting.document.blocks import Plot
from spikeproof.reporting.document.figures import Panel
from spikeproof.reporting.document.plots import Series, line_plot

BANDS = "A band is the standard deviation over seeds, or the 95% interval of a single one."


def eps_panel(entries: Sequence[Entry]) -> Panel:
    """Audits with one label make one curve, whether each holds one ε or several."""
    if len({(norm_text(entry.audit.threat), entry.audit.subject.data) for entry in entries}) > 1:
        raise InputError("These audits differ in their norm or their data. Draw a figure for each.")
    labels = dict.fromkeys(entry.method for entry in entries)
    series = [_curve(Method(label, [e for e in entries if e.method == label])) for label in labels]
    ticks = spaced_ticks(sorted({eps for line in series for eps in line.x}))
    return Panel(series, f"ε ({norm_text(entries[0].audit.threat)})", f"Audited {ACCURACY.lower()}", ticks)


def methods_plot(entries: Sequence[Entry]) -> Plot:
    series, x_label, y_label, ticks, _ = eps_panel(entries)
    caption = f"{BANDS} Only the marked points were measured."
    return line_plot("Accuracy against ε", series, x_label, y_label, caption, y_range=(0, 100), x_ticks=ticks)


def seeds_curve(label: str, points: Mapping[float, Sequence[Accuracy]]) -> Series:
    """`points` has each seed's accuracy at each place on the axis."""
    places = sorted(points)
    middle, low, high = zip(*(_with_band(points[place]) for place in places), strict=True)
    return Series(label, places, middle, (low, high))


def _curve(method: Method) -> Series:
    by_model: dict[float, dict[object, Accuracy]] = {}
    for entry in method.seeds:
        for eps, score in [(0.0, entry.audit.clean), *((p.eps, p.robust) for p in entry.points)]:
            known, weights = by_model.setdefault(eps, {}), entry.subject.model_hash or entry.model
            known[weights] = min(known.get(weights, score), score, key=lambda each: each.accuracy)
    if len({frozenset(known) for known in by_model.values()}) > 1:
        raise InputError(
            f"The seeds of “{method.label}” were audited at different values of ε, so their mean makes no curve. "
            "Audit each with the same --eps."
        )
    return seeds_curve(marked_label(method), {eps: list(known.values()) for eps, known in by_model.items()})


def _with_band(seeds: Sequence[Accuracy]) -> tuple[float, float, float]:
    if len(seeds) == 1:
        return 100 * seeds[0].accuracy, 100 * seeds[0].low, 100 * seeds[0].high
    values = [100 * seed.accuracy for seed in seeds]
    return mean(values), max(mean(values) - stdev(values), 0), min(mean(values) + stdev(values), 100)
