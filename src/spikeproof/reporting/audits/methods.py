"""Audits with one label, as the seeds of one method, and the conditions that audits must share to be compared."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf
from statistics import mean, median_low

import numpy as np

from spikeproof.records.audit import AuditRecord
from spikeproof.records.ranking import Ranking, rank
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.audits.names import threat_text


@dataclass(frozen=True)
class Method:
    """`seeds` are audits of different models under the same conditions."""

    label: str
    seeds: Sequence[Entry]

    @property
    def audits(self) -> list[AuditRecord]:
        return [entry.audit for entry in self.seeds]

    @property
    def trusted(self) -> bool:
        return all(audit.trusted for audit in self.audits)

    @property
    def robust(self) -> float:
        return mean(audit.robust.accuracy for audit in self.audits)

    @property
    def scores(self) -> np.ndarray | None:
        """[seeds, samples], or None if a seed lacks its samples' results."""
        rows = [row for entry in self.seeds if (row := entry.scores) is not None]
        return np.stack(rows) if len(rows) == len(self.seeds) else None

    @property
    def budgets(self) -> list[float]:
        """The values of ε at which every seed was audited."""
        return sorted(set.intersection(*({point.eps for point in entry.points} for entry in self.seeds)))

    @property
    def median_breaking_eps(self) -> float:
        """Over the samples of all seeds. It is infinite where no audited ε broke half of them."""
        if all(audit.breaking_eps for audit in self.audits):
            return median_low(inf if eps is None else eps for a in self.audits for eps in a.breaking_eps)
        # Without each sample's ε, the curve still shows where half of them have fallen.
        curves = [
            {0.0: entry.audit.clean.accuracy} | {point.eps: point.robust.accuracy for point in entry.points}
            for entry in self.seeds
        ]
        return next((eps for eps in (0.0, *self.budgets) if mean(c[eps] for c in curves) <= 0.5), inf)


def methods_of(entries: Iterable[Entry]) -> list[Method]:
    """Audits that share a label but not their conditions stay apart. A model counts once, by its lowest figure."""
    groups: list[list[Entry]] = []
    for entry in entries:
        alike = (group for group in groups if group[0].method == entry.method)
        if group := next((group for group in alike if not mismatches([group[0], entry])), None):
            group.append(entry)
        else:
            groups.append([entry])
    labels, methods = [group[0].method for group in groups], []
    for group in groups:
        rising = sorted(group, key=lambda entry: entry.audit.robust.accuracy)
        again = {id(later) for first, later in combinations(rising, 2) if first.weights & later.weights}
        label = group[0].method if labels.count(group[0].method) == 1 else group[0].label
        methods.append(Method(label, [entry for entry in group if id(entry) not in again]))
    return methods


def ranking_of(methods: Sequence[Method], comparisons: int | None = None) -> Ranking | None:
    """Of the trusted methods, if there are two and all were audited alike, with a result for each sample."""
    if mismatches([method.seeds[0] for method in methods]):
        return None
    trusted = [method for method in methods if method.trusted]
    scores = {m.label: table for m in trusted if (table := m.scores) is not None and table.shape[1] > 1}
    return rank(scores, comparisons) if len(trusted) == len(scores) > 1 else None


def mismatches(entries: Sequence[Entry]) -> list[str]:
    """One line for each condition that the audits do not share."""
    conditions: dict[str, Callable[[AuditRecord], str]] = {
        "The data differ": lambda audit: audit.subject.data or "unnamed",
        "The threats differ": lambda audit: threat_text(audit.threat),
        "The numbers of samples differ": lambda audit: f"{audit.samples:,}",
        "The audit levels differ": lambda audit: audit.level or f"only {_named_attacks(audit)}",
    }
    lines = [
        f"{title}: {'; '.join(values)}."
        for title, read in conditions.items()
        if len(values := dict.fromkeys(read(entry.audit) for entry in entries)) > 1
    ]
    subjects = [entry.audit.subject for entry in entries]
    if len({subject.split_hash for subject in subjects} - {None}) > 1:
        lines.append("The test splits differ.")
    if len({(s.input.range, s.input.channel_ranges) for s in subjects if s.input}) > 1:
        lines.append("The ranges differ within which an attacker had to stay.")
    if len({tuple(sorted(entry.audit.sample_ids)) for entry in entries} - {()}) > 1:
        lines.append("Different samples were audited. The same --samples and --seed choose the same ones.")
    elif len({subject.data_hash for subject in subjects} - {None}) > 1:
        lines.append("The audited samples differ in content or preprocessing.")
    return lines


def _named_attacks(audit: AuditRecord) -> str:
    return (
        ", ".join(sorted(attack.name for attack in audit.attacks if attack.role == "named"))
        or "named attacks"
    )
