"""What a paired test showed, in sentences and as a table. Reports and studies both say it this way."""

from collections.abc import Sequence

from spikeproof.records.ranking import Difference, Ranking
from spikeproof.reporting.document.tables import Cell, Points, Table, cell_text, uncertainty_text

BOLD = "Bold: above every other trusted row that was audited alike, at p < 0.05."


def finding(ranking: Ranking) -> str:
    """The leader against the rival from which it is least clearly apart."""
    leads = ranking.leads
    leader, closest = leads[0].first, max(leads, key=lambda each: each.p)
    cell = _points(closest)
    ends = uncertainty_text(cell).strip("()")
    figures = f"{cell_text(cell)} points (95% interval {ends}; {_p_text(closest.p)})"
    if ranking.winner:
        rivals = "every other method, and leads " if len(leads) > 1 else ""
        return f"“{leader}” beats {rivals}“{closest.second}” by {figures}."
    alone = {
        name for each in leads for name, n in zip((leader, each.second), each.seeds, strict=True) if n == 1
    }
    if closest.shown:
        sentence = f"As trained here, “{leader}” leads “{closest.second}” by {figures}."
    else:
        sentence = (
            f"There is too little to tell “{leader}” from “{closest.second}”: they differ by {figures}."
        )
        if beaten := [each.second for each in leads if each.shown and each.of_methods]:
            sentence += f" “{leader}” does beat {listed(beaten)}."
    if alone:
        whose = "each" if len(alone) > len(leads) else f"of {listed(sorted(alone))}"
        sentence += f" One seed {whose} compares checkpoints, and is too little to tell methods apart."
    return sentence


def how_tested(ranking: Ranking) -> str:
    over = "samples and seeds" if any(max(each.seeds) > 1 for each in ranking.differences) else "samples"
    corrected = f", Bonferroni-corrected for {ranking.comparisons} pairs" if ranking.comparisons > 1 else ""
    return f"Paired test over {over}{corrected}."


def differences_table(ranking: Ranking) -> Table:
    rows: list[list[Cell]] = [
        [each.first, each.second, _points(each), _p_text(each.p), _outcome(each)]
        for each in ranking.differences
    ]
    caption = f"Differences in audited accuracy, in points with 95% intervals. {how_tested(ranking)}"
    return Table(["Method", "Against", "Difference", "Test", "Finding"], rows, caption)


def listed(labels: Sequence[str]) -> str:
    return " and ".join(f"“{label}”" for label in labels)


def _points(difference: Difference) -> Points:
    return Points(difference.difference, (difference.low, difference.high))


def _p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def _outcome(difference: Difference) -> str:
    if not difference.shown:
        return "too little to tell"
    return "better" if difference.of_methods else "better as trained here"
