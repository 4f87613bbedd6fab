"""The curves, sentences and sections of stress tests."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import mean

from spikeproof.reporting.audits.curves import ACCURACY
from spikeproof.reporting.audits.entries import StressEntry
from spikeproof.reporting.audits.figure import BANDS, seeds_curve
from spikeproof.reporting.document.blocks import Block, Notice, Plots, Section
from spikeproof.reporting.document.figures import Panel
from spikeproof.reporting.document.plots import Series, line_plot
from spikeproof.reporting.stress import tables


def verdict(tests: Sequence[StressEntry]) -> str:
    methods, columns = tables.by_method(tests), tables.chosen_columns(tests)
    if len(methods) > 1:
        return f"{len(methods)} models are set side by side under noise and faults, and are not ranked."
    ((label, seeds),) = methods.items()
    kept = {c: mean(p.accuracy for p in points) for c in columns if (points := tables.points_at(seeds, *c))}
    if not kept:
        return f"No condition could be measured on “{label}”."
    name, strength = min(kept, key=kept.__getitem__)
    clean = mean(seed.clean.accuracy for seed in seeds)
    lowest = ", the lowest at any condition's headline strength" * (len(kept) > 1)
    return f"From {clean:.1%} clean, “{label}” keeps {kept[name, strength]:.1%} under {name}={strength:g}{lowest}."


def panels(tests: Sequence[StressEntry], names: Sequence[str] = ()) -> list[Panel]:
    """One for each condition, or each of `names`. Its strengths are evenly spaced, since most grow by a factor."""
    sweeps = [(name, sweep) for test in tests for name, sweep in test.record.conditions.items()]
    found = []
    for name in dict.fromkeys(names or (name for name, _ in sweeps)):
        strengths = sorted(
            {point.strength for each, sweep in sweeps if each == name for point in sweep.points}
        )
        series = []
        for label, seeds in tables.by_method(tests).items():
            points = {
                float(n): at for n, s in enumerate(strengths, 1) if (at := tables.points_at(seeds, name, s))
            }
            clean = {0.0: [seed.clean for seed in seeds]}
            # A method without this condition keeps its place, and so its color in the other plots.
            series.append(seeds_curve(label, {**clean, **points}) if points else Series(label, [], []))
        ticks = {float(place): f"{strength:g}" for place, strength in enumerate([0, *strengths])}
        found.append(Panel(series, dict(sweeps)[name].unit, ACCURACY, ticks, name))
    return found


def notices(tests: Sequence[StressEntry]) -> list[Notice]:
    lines: dict[str, dict[str, None]] = {}
    for test in tests:
        for line in tables.caveats(test.record):
            lines.setdefault(line, {})[f"“{test.method}”"] = None
    everyone = len(tables.by_method(tests))
    texts = [
        line if len(about) == everyone else f"{', '.join(about)}: {line}" for line, about in lines.items()
    ]
    return [Notice("neutral", "About noise and faults.", texts)] if texts else []


def sections(tests: Sequence[StressEntry], columns: Sequence[tables.Column], pictures: bool) -> list[Section]:
    blocks: list[Block] = [tables.methods_table(tests, columns) if len(tests) > 1 else tables.BY_CHANCE]
    if pictures:
        plots = [
            line_plot(p.title, p.series, p.x_label, p.y_label, y_range=(0, 100), x_ticks=p.x_ticks)
            for p in panels(tests)
        ]
        plots = plots if len(tests) > 1 else [replace(plot, legend=()) for plot in plots]
        blocks += [Plots(plots), f"{BANDS} Only the marked points were measured."]
    points = [tables.points_table(test.label, test.record) for test in tests]
    return [Section("Noise and faults", blocks), Section("Every strength", points, folded=len(tests) > 1)]
