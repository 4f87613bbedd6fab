"""The plots of an audit report: against ε, against draws, and over training."""

from collections.abc import Sequence

from spikeproof.records.audit import Protocols
from spikeproof.reporting.audits.entries import Entry, History
from spikeproof.reporting.audits.names import claimed_key, eps_text, literature_name, norm_text
from spikeproof.reporting.document.blocks import Plot
from spikeproof.reporting.document.plots import BLUE, GREEN, ORANGE, Series, line_plot

ACCURACY = "Accuracy, %"
# About how many digits fit along an axis.
AXIS_LETTERS = 38
TRAINING_PLOTS = (
    ("loss", "Training loss", "Loss", 1, "Defenses add their own terms, so losses differ in meaning."),
    ("accuracy", "Validation accuracy", ACCURACY, 100, "On clean samples held out of the training data."),
    ("gtc", "Gradient temporal collinearity", "GTC", 1, "The mean cosine between the time steps' gradients."),
)


def eps_plot(entry: Entry) -> Plot:
    clean = entry.audit.clean
    scores = {0.0: clean} | {point.eps: point.robust for point in entry.points}
    audited = {eps: 100 * score.accuracy for eps, score in scores.items()}
    proved = {point.eps: 100 * point.certified.accuracy for point in entry.points if point.certified}
    if proved:
        # With no change allowed, every right answer is certain, unless the attacker still orders the events.
        proved = proved if entry.audit.threat.asynchronous else {0.0: audited[0.0]} | proved
        bracket = (list(proved.values()), [audited[eps] for eps in proved])
        series = [
            Series("Audited", list(audited), list(audited.values()), color=BLUE),
            Series("Certified", list(proved), bracket[0], bracket, GREEN),
        ]
        band = "At each ε, these samples' true accuracy lies within the band."
    else:
        interval = ([100 * s.low for s in scores.values()], [100 * s.high for s in scores.values()])
        series = [Series("Audited", list(audited), list(audited.values()), interval, BLUE)]
        band = "The band is the 95% interval."
    if key := claimed_key(entry.audit.literature):
        claims = {0.0: clean.accuracy} | {
            p.eps: p.literature[key] for p in entry.points if key in p.literature
        }
        label = f"Claimed ({literature_name(key)})"
        series.append(Series(label, list(claims), [100 * claim for claim in claims.values()], color=ORANGE))
    return line_plot(
        "Claimed, audited and certified" if proved else "Claimed and audited",
        series,
        f"ε ({norm_text(entry.audit.threat)})",
        ACCURACY,
        f"{band} Only the marked points were measured.",
        y_range=(0, 100),
        x_ticks=spaced_ticks(list(scores)),
    )


def draws_plots(protocols: Protocols) -> list[Plot]:
    draws = {point.draws: point.accuracy for point in protocols.draws}
    tries = {point.tries: point.accuracy for point in protocols.resubmissions}
    converged = "If the line still falls at its right end, an attack with more draws would break more."
    repeated = "Accuracy left when the attacker may send the same input again until one answer is wrong."
    plots = [
        (draws, "Accuracy against draws", "Draws averaged in each gradient", converged),
        (tries, "Accuracy against resubmissions", "Submissions of the same input", repeated),
    ]
    return [_count_plot(*plot) for plot in plots if plot[0]]


def training_plots(histories: Sequence[History]) -> list[Plot]:
    plots = []
    for key, title, y_label, scale, caption in TRAINING_PLOTS:
        lines = [[e for e in history.epochs if getattr(e, key) is not None] for history in histories]
        # A run without this value keeps its place, and so its color in the other plots.
        series = [
            Series(
                history.label if line else "",
                [e.epoch for e in line],
                [scale * getattr(e, key) for e in line],
            )
            for history, line in zip(histories, lines, strict=True)
        ]
        if values := [y for line in series for y in line.y]:
            y_range = (min(0, *values), 1) if key == "gtc" else (None, None)
            plots.append(line_plot(title, series, "Epoch", y_label, caption, y_range=y_range))
    return plots


def _count_plot(accuracies: dict[int, float], title: str, x_label: str, caption: str) -> Plot:
    counts = sorted(accuracies)
    series = [Series("", counts, [100 * accuracies[count] for count in counts])]
    ticks = {float(count): str(count) for count in counts}
    top = min(100, 115 * max(accuracies.values()) + 1)
    return line_plot(title, series, x_label, ACCURACY, caption, y_range=(0, top), x_ticks=ticks, log_x=True)


def spaced_ticks(values: list[float]) -> dict[float, str]:
    """As many of the measured values as can be labelled without overlap, always with the largest."""
    ticks = {values[-1]: eps_text(values[-1])}
    for value in reversed(values[:-1]):
        last, text = min(ticks), eps_text(value)
        if (last - value) * AXIS_LETTERS > values[-1] * ((len(ticks[last]) + len(text)) / 2 + 1):
            ticks[value] = text
    return ticks
